"""Rows that depend on each other across the splits, and a null that keeps their dependence."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.dependence import are_alike_within, is_serial, near_copies, shifted_orders, traded_orders
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import in_order, only, robust_scaler, thinned
from worldprobe.core.claims import Contrast
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan
from worldprobe.core.standard.planting import history_control
from worldprobe.core.standard.step_choice import judged_scan
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject

log = logging.getLogger("worldprobe")

_SKETCH_WIDTH, _MOST_SKETCHED, _MOST_ANCHORS = 96, 2**16, 4_096
_MOST_COLUMNS, _LOOSE = 8, 0.2
# A surrogate is a little harder to read than the real labels, since it has seams. So it counts for this much more.
_SURROGATE_WEIGHT = 1.25
_SHIFTED = "labels that are shifted in time"
_BY_TIME = "Split by blocks of time, with `time=` or --time, or by recording, with `groups=` or --group"
_BY_THING = "Keep the rows of one thing together, with `groups=` or --group"


class _Dependence(NamedTuple):
    """`orders` are its surrogates, among the rows that were looked at. If it is not `binding`, it is only reported."""

    labels: str
    cause: str
    advice: str
    orders: list[Tensor]
    binding: bool = True


def _sketch(scan: Scan, rows: Tensor) -> Tensor:
    """The chosen site's `rows` (m,), with each unit scaled, in few enough dimensions to compare them quickly."""
    states, masks = scan._fits.activations.stream(scan.site), scan._task.masks
    scale, width = robust_scaler(states, masks["train"]), next(iter(states()))[1].shape[1]
    if width <= _SKETCH_WIDTH:
        return in_order(states, len(masks["train"]), [scale])[0][rows]
    projection = torch.linalg.qr(torch.randn(width, _SKETCH_WIDTH, generator=generator_for(0, "sketch"))).Q
    return in_order(states, len(masks["train"]), [lambda block: scale(block) @ projection])[0][rows]


def _numbered(labels: np.ndarray) -> Tensor:
    return torch.from_numpy(pd.factorize(labels, use_na_sentinel=False)[0])


def _is_sorted(target: Tensor) -> bool:
    """By one of its columns (m, k), or with each value in one run."""
    steps = target.diff(dim=0)
    runs = 1 + int(steps.any(dim=1).sum())
    is_monotone = ((steps >= 0).all(dim=0) | (steps <= 0).all(dim=0)) & steps.any(dim=0)
    return bool(is_monotone.any()) or (2 * runs < len(target) and runs == len(target.unique(dim=0)))


def _in_time(data: Dataset, rows: Tensor, target: Tensor, states: Tensor, has_inputs: bool) -> Iterator[_Dependence]:
    clusters = data.inputs.example[rows] if isinstance(data.inputs, Steps) else torch.arange(len(rows))
    if not is_serial(target, states, clusters if data._groups is None else _numbered(data._groups[rows.numpy(), 0])):
        return
    orders = shifted_orders(len(rows), generator_for(data.seed, "shifted labels"))
    labels, cause = _SHIFTED, "neighbouring rows are alike"
    if data._time is not None:
        yield _Dependence(labels, cause, "Give a longer recording, or several that are independent", orders)
        return
    inputs = data.inputs.examples.inputs if isinstance(data.inputs, Steps) else data.inputs
    # Lists of texts and images are often sorted or made in a loop, and so are inputs that are laid out by the target.
    may_be_a_list = has_inputs and (not isinstance(inputs, Tensor | Mapping) or _is_sorted(target))
    yield _Dependence(
        labels, cause, f"{_BY_TIME}. If their order means nothing, shuffle them", orders, not may_be_a_list
    )


def _repeats(scan: Scan, rows: Tensor, states: Tensor, inputs: Tensor | None) -> Iterator[_Dependence]:
    """A network may rightly give many inputs one state, so copies are sought in the `inputs` where they are known."""
    data, target = scan._task.dataset, scan.target.encoded[rows]
    tested, generator = data.test[rows], generator_for(data.seed, "traded labels")
    anchors = min(_MOST_ANCHORS, 16 * scan.probe().weights.shape[0])
    # Copies can explain no more of the score than their share of the rows.
    least_share = max(scan.score().value - max(scan.constant_score().value, 0), 0.1) / 2
    copies = near_copies(states if inputs is None else inputs, tested, anchors, least_share, generator)
    found: list[tuple[str, Tensor, bool]] = []
    if copies:
        # An experiment often shows a few stimuli again and again, with noise. `learned` is the test of those.
        binding = inputs is None or copies.looseness < _LOOSE
        found.append(("test rows have near copies among those that the probe is fitted on", copies.clusters, binding))
    if data._groups is not None and data._groups.shape[1] == 1:
        groups = _numbered(data._groups[rows.numpy(), 0])
        if torch.isin(groups[tested], groups[~tested]).any():
            found.append(("the split cuts through groups", groups, True))
    if inputs is None and not scan.target.classes and not isinstance(data.inputs, Steps):
        values = target.unique(dim=0, return_inverse=True)[1]
        has_own_groups = data._groups is not None and len(np.unique(data._groups[:, 0])) < len(data)
        if not has_own_groups and are_alike_within(states, values):
            found.append(("rows with one value look like repeats of one thing", values, True))
    for cause, clusters, binding in found:
        # Where the clusters are the classes themselves, other labels would only be other names for them.
        if int((clusters.unique(return_counts=True)[1] > 1).sum()) > max(2, len(scan.target.classes)):
            orders = traded_orders(clusters, generator)
            yield _Dependence("labels that are traded among such rows", cause, _BY_THING, orders, binding)


def _null_scores(scan: Scan, rows: Tensor, orders: list[Tensor]) -> Tensor:
    """R² (1 + len(orders), replicates) of ridge, for the target and then each surrogate, on the `rows` (m,)."""
    masks, encoded = scan._task.masks, scan.target.encoded[rows]
    if encoded.shape[1] > _MOST_COLUMNS:
        encoded = encoded.float() @ torch.randn(encoded.shape[1], _MOST_COLUMNS, generator=generator_for(0, "columns"))
    looked_at = torch.zeros_like(masks["test"]).index_fill_(0, rows, True)
    train, validation, test = (mask & looked_at for mask in masks.values())
    blank = torch.zeros(len(test), encoded.shape[1])
    targets = dict(enumerate(blank.index_copy(0, rows, encoded[order].float()) for order in [slice(None), *orders]))
    states = scan._fits.activations.stream(scan.site)
    fitted = RidgeSearch().fit(only(states, train | validation), train, validation, targets)
    outputs = in_order(only(states, test), len(test), [one.probe.predict for one in fitted.values()])
    jackknife = scan._task.jackknife.only(test[masks["test"]])
    pairs = zip(outputs, targets.values(), strict=True)
    return torch.stack([jackknife.r2(one[masks["test"]], truth[masks["test"]]).replicates for one, truth in pairs])


def _follows_changes(scan: Scan) -> bool:
    """From one test block of time to the next. Two unrelated drifts can run side by side, but do not turn together."""
    test, data = scan._masks(scan.site)["test"], scan._task.dataset
    both = pd.DataFrame(torch.cat([scan.target.encoded, scan._test_output(scan.site)], dim=1)[test].numpy())
    both.index = pd.Index(data.clusters[test.numpy(), 0])
    in_order_of_time = both.iloc[data._time[test.numpy()].argsort(kind="stable")]  # type: ignore[index]
    true, read = np.split(np.diff(in_order_of_time.groupby(level=0, sort=False).mean(), axis=0), 2, axis=1)
    return bool(np.square(read - true).sum() < 0.9 * np.square(true).sum())


def dependence_of(context: Context, target: str, smallest: float) -> tuple[str | None, bool]:
    """Why the score may come from dependence between rows alone, if it may, and whether that bars a verdict."""
    scan = judged_scan(context, context.model, target)
    data, masks = scan._task.dataset, scan._masks(scan.site)
    rows = thinned(masks["train"] | masks["validation"] | masks["test"], _MOST_SKETCHED).nonzero()[:, 0]
    rows = rows if data._time is None else rows[torch.from_numpy(data._time[rows.numpy()].argsort(kind="stable"))]
    states, inputs = _sketch(scan, rows), None
    # Without the controls its inputs are not read, and its states would be no fair stand-in.
    has_inputs = type(context.model.subject).history is not Subject.history
    if history := history_control(context):
        inputs = _sketch(history.scan(target), rows)
    elif has_inputs:
        inputs = torch.zeros(len(rows), 1)
    in_time = _in_time(data, rows, scan.target.encoded[rows], states, has_inputs)
    kinds = sorted([*in_time, *_repeats(scan, rows, states, inputs)], key=lambda kind: not kind.binding)
    for kind in kinds:
        own, *surrogates = map(scan._task.jackknife.estimate, _null_scores(scan, rows, kind.orders))
        best = max(surrogates, key=lambda one: np.nan_to_num(one.value, nan=-np.inf))
        # Only the real score's sampling error counts. That of the null is in the choice of its best draw.
        if best.value > 0 and Contrast("", own, best.value, smallest, _SURROGATE_WEIGHT).verdict != "supported":
            reason = (
                f"{kind.cause}, and {kind.labels} are read too: with R² up to {best.value:.2f}, against "
                f"{own.value:z.2f}. {kind.advice}"
            )
        elif data._time is not None and kind.labels == _SHIFTED and not _follows_changes(scan):
            reason = f"{kind.cause}, and the probe does not follow the changes from block to block. {kind.advice}"
        else:
            continue
        log.warning("For %s, %s.", target, reason)
        return reason, kind.binding
    return None, False
