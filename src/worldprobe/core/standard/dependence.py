"""Rows that depend on each other across the splits, and whether that alone could give a probe its score."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.dependence import are_alike_within, is_serial, near_copies, shifted_orders, traded_orders
from worldprobe.analysis.neighbours import Neighbours
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import in_order, robust_scaler, thinned
from worldprobe.core.claims import Contrast
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset, examples_of, grouping_of
from worldprobe.core.scan import Scan, fit_and_read, fit_at, output_on_test_rows, states_at, task_of
from worldprobe.core.standard.held_out import FOLDS, HeldOut, few_columns
from worldprobe.core.standard.planting import history_control
from worldprobe.core.standard.step_choice import judged_scan
from worldprobe.core.steps import Steps, example_numbers
from worldprobe.core.subject import Subject
from worldprobe.machine.fitting import product

log = logging.getLogger("worldprobe")

_SKETCH_WIDTH = 96
_MOST_SKETCHED = 2**16
_MOST_ANCHORS = 4_096
_MOST_NEIGHBOURS = 4_096
_REGIONS = 40
# A number with no more values than this is taken for the conditions of an experiment, as classes are.
_MOST_CONDITIONS = 8
# As shares of the usual distance between two rows: that to the next frame of a recording, and to a very loose copy.
_NEXT_FRAME = 0.5
_LOOSE_COPY = 0.7
# A surrogate is a little harder to read than the real labels, since it has seams. So it counts for this much more.
_SURROGATE_WEIGHT = 1.25
# A null that is read less well than this share of the real labels does not explain their score.
_LEAST_NULL = 0.2
# Inputs that are repeats of a few things read traded labels at least this share as well as the real ones.
_OF_REPEATS = 0.4
_SHIFTED = "labels that are shifted in time"
_TRADED = "labels that are traded among such rows"
REPEATED_VALUES = "rows with one value look like repeats of one thing"
_BY_TIME = "Split by blocks of time, with `time=` or --time, or by recording, with `groups=` or --group"
_BY_THING = "Keep the rows of one thing together, with `groups=` or --group"
_OR_DECLARE = "If the examples are independent, give each its own group: `groups=range(n)`, or --group with their ids"


class _Dependence(NamedTuple):
    """`orders` are its surrogates, among the `rows` (m,). A reading that holds in unseen `sets` (m,) is sound."""

    labels: str
    cause: str
    advice: str
    rows: Tensor
    orders: list[Tensor]
    sets: Tensor | None = None


def _sketch(scan: Scan, rows: Tensor) -> Tensor:
    """The chosen site's `rows` (m,), with each unit scaled, in few enough dimensions to compare them quickly."""
    states = states_at(scan)
    masks = task_of(scan).masks
    scale = robust_scaler(states, masks["train"])
    width = next(iter(states()))[1].shape[1]
    if width <= _SKETCH_WIDTH:
        return in_order(states, len(masks["train"]), [scale])[0][rows]
    projection = torch.linalg.qr(torch.randn(width, _SKETCH_WIDTH, generator=generator_for(0, "sketch"))).Q
    return in_order(states, len(masks["train"]), [lambda block: product(scale(block), projection)])[0][rows]


def _numbered(labels: np.ndarray) -> Tensor:
    return torch.from_numpy(pd.factorize(labels, use_na_sentinel=False)[0])


def _is_sorted(target: Tensor) -> bool:
    """Whether the `target` (m, k) is sorted by one of its columns, or has each value in one run."""
    steps = target.diff(dim=0)
    runs = 1 + int(steps.any(dim=1).sum())
    is_monotone = ((steps >= 0).all(dim=0) | (steps <= 0).all(dim=0)) & steps.any(dim=0)
    return bool(is_monotone.any()) or (2 * runs < len(target) and runs == len(target.unique(dim=0)))


def _in_time(scan: Scan, rows: Tensor, states: Tensor, has_inputs: bool) -> Iterator[_Dependence]:
    data = task_of(scan).dataset
    target = scan.target.encoded[rows]
    given = grouping_of(data)
    clusters = example_numbers(data)[rows] if given.groups is None else _numbered(given.groups[rows.numpy(), 0])
    if not is_serial(target, states, clusters):
        return
    orders = shifted_orders(len(rows), generator_for(data.seed, "shifted labels"))
    cause = "neighbouring rows are alike"
    if given.time is not None:
        yield _Dependence(_SHIFTED, cause, "Give a longer recording, or several that are independent", rows, orders)
        return
    # Inputs that are laid out by the target owe their order to that. They are still judged by their neighbours.
    if has_inputs and _is_sorted(target):
        return
    # Texts, tokens and images are often made in a loop, and then one part of the list teaches the next.
    inputs = examples_of(data).inputs
    parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    is_list = has_inputs and not any(isinstance(part, Tensor) and part.is_floating_point() for part in parts)
    stretches = torch.arange(len(rows)) * FOLDS // len(rows) if is_list else None
    yield _Dependence(_SHIFTED, cause, f"{_BY_TIME}. {_OR_DECLARE}", rows, orders, stretches)


def _conditions(scan: Scan) -> int:
    """How many classes or few values the target has, or 0 if it has many."""
    if scan.target.classes:
        return len(scan.target.classes)
    values = len(scan.target.encoded[task_of(scan).used].unique(dim=0))
    return values if values <= _MOST_CONDITIONS else 0


def _are_things(scan: Scan, sets: Tensor) -> bool:
    """Whether the `sets` (m,) are more than the classes themselves, which other labels would only rename."""
    sizes = sets.unique(return_counts=True)[1].sort(descending=True).values
    repeated = sizes[sizes > 1]
    return bool(repeated[: max(2, _conditions(scan))].sum() < 0.9 * repeated.sum())


def _traded(scan: Scan, rows: Tensor, sets: Tensor, cause: str, advice: str) -> Iterator[_Dependence]:
    if _are_things(scan, sets):
        orders = traded_orders(sets, generator_for(task_of(scan).dataset.seed, "traded labels"))
        yield _Dependence(_TRADED, cause, advice, rows, orders, sets)


def _cut_groups(scan: Scan, rows: Tensor) -> Iterator[_Dependence]:
    data = task_of(scan).dataset
    labels = grouping_of(data).groups
    if labels is not None and labels.shape[1] == 1:
        groups = _numbered(labels[rows.numpy(), 0])
        tested = data.test[rows]
        if torch.isin(groups[tested], groups[~tested]).any():
            yield from _traded(scan, rows, groups, "the split cuts through groups", _BY_THING)


def _sampled_neighbours(points: Tensor) -> Neighbours:
    return Neighbours.among(points[_compared(len(points))])


def _compared(count: int) -> Tensor:
    """A mask (count,) of so few rows that each can be compared with every other."""
    return thinned(torch.ones(count, dtype=torch.bool), _MOST_NEIGHBOURS)


def _reads_any_labels(scan: Scan, kind: _Dependence) -> bool:
    """Whether a typical surrogate is read about as well as the real labels."""
    own, *surrogates = _null_scores(scan, kind.rows, kind.orders)[:, 0].tolist()
    return bool(np.nanmedian(surrogates) > _OF_REPEATS * max(own, 0))


def _repeats(scan: Scan, rows: Tensor, points: Tensor, source: Scan) -> Iterator[_Dependence]:
    """Yields each kind of repeat among the `points` (m, d) of the `rows` (m,), which sketch what `source` reads."""
    data = task_of(scan).dataset
    advice = f"{_BY_THING}. {_OR_DECLARE}"
    anchors = min(_MOST_ANCHORS, 16 * scan.probe().weights.shape[0])
    # Copies can explain no more of the score than their share of the rows.
    least_share = max(scan.score().value - max(scan.constant_score().value, 0), 0.1) / 2
    copies = near_copies(points, data.test[rows], anchors, least_share, generator_for(data.seed, "copies"))
    if copies is not None:
        cause = "test rows have near copies among those that the probe is fitted on"
        yield from _traded(scan, rows, copies, cause, advice)
    values = scan.target.encoded[rows].unique(dim=0, return_inverse=True)[1]
    if not scan.target.classes and not isinstance(data.inputs, Steps) and are_alike_within(points, values):
        for kind in _traded(scan, rows, values, REPEATED_VALUES, advice):
            # A network may rightly give each value a state of its own. Repeats show in its inputs as well.
            if source is scan or (_sampled_neighbours(points).differ_by_noise and _reads_any_labels(source, kind)):
                yield kind


def _null_scores(scan: Scan, rows: Tensor, orders: list[Tensor]) -> Tensor:
    """R² (1 + len(orders), replicates) of ridge, for the target and then each surrogate, on the `rows` (m,)."""
    masks = task_of(scan).masks
    encoded = few_columns(scan.target.encoded[rows])
    looked_at = torch.zeros_like(masks["test"]).index_fill_(0, rows, True)
    train, validation, test = (mask & looked_at for mask in masks.values())
    blank = torch.zeros(len(test), encoded.shape[1])
    labels = [encoded, *(encoded[order] for order in orders)]
    targets = [blank.index_copy(0, rows, one) for one in labels]
    outputs = fit_and_read(RidgeSearch(), states_at(scan), targets, train, validation, test)
    jackknife = task_of(scan).jackknife.only(test[masks["test"]])
    pairs = zip(outputs, targets, strict=True)
    return torch.stack([jackknife.r2(one[masks["test"]], truth[masks["test"]]).replicates for one, truth in pairs])


def _follows_changes(scan: Scan, time: np.ndarray) -> bool:
    """Whether the reading follows the target from one test block of `time` to the next.

    Two unrelated drifts can run side by side, but they do not turn together.
    """
    test = fit_at(scan).masks["test"]
    data = task_of(scan).dataset
    both = pd.DataFrame(torch.cat([scan.target.encoded, output_on_test_rows(scan)], dim=1)[test].numpy())
    both.index = pd.Index(data.clusters[test.numpy(), 0])
    in_order_of_time = both.iloc[time[test.numpy()].argsort(kind="stable")]
    true, read = np.split(np.diff(in_order_of_time.groupby(level=0, sort=False).mean(), axis=0), 2, axis=1)
    return bool(np.square(read - true).sum() < 0.9 * np.square(true).sum())


def _null_read(scan: Scan, kind: _Dependence, smallest: float) -> str | None:
    """Says in words how well a surrogate is read, or returns None if the real labels lead it by `smallest`."""
    own, *surrogates = map(task_of(scan).jackknife.estimate, _null_scores(scan, kind.rows, kind.orders))
    best = max(surrogates, key=lambda one: np.nan_to_num(one.value, nan=-np.inf))
    # Only the real score's sampling error counts. That of the null is in the choice of its best draw.
    leads = Contrast("", own, best.value, smallest, _SURROGATE_WEIGHT).verdict == "supported"
    if leads or not best.value > max(_LEAST_NULL * own.value, 0):
        return None
    return f"{kind.labels} are read too: with R² up to {best.value:.2f}, against {own.value:z.2f}"


def _why_it_may_explain(scan: Scan, kind: _Dependence, smallest: float) -> str | None:
    if not (null := _null_read(scan, kind, smallest)):
        time = grouping_of(task_of(scan).dataset).time
        if time is not None and kind.labels == _SHIFTED and not _follows_changes(scan, time):
            return f"{kind.cause}, and the probe does not follow the changes from block to block. {kind.advice}"
        return None
    if kind.sets is not None:
        held_out = HeldOut(scan, kind.rows)
        if held_out.loses_little(kind.sets) if kind.labels == _SHIFTED else held_out.carries_over(kind.sets):
            return None
    return f"{kind.cause}, and {null}. {kind.advice}"


def _may_be_frames(near: Neighbours, held_out: HeldOut, small: Tensor) -> bool:
    """Whether the rows look like a shuffled recording, and the reading fails in its unseen `small` regions (m,)."""
    is_trail = near.nearness < _NEXT_FRAME and near.form_a_trail
    if is_trail and not (held_out.follows_within(small) or held_out.loses_little(near.regions(FOLDS))):
        return True
    # In a few dimensions a trail looks like any other line or cloud. Only a target that drifts along it gives it away.
    drifts = near.span_their_space and near.is_rough(held_out.target)
    is_flat_chain = drifts and near.are_flat and near.form_a_chain
    if is_flat_chain and not (held_out.follows_within(small) or held_out.loses_little(small)):
        return True
    may_drift = drifts or (near.lie_on_a_line and not near.are_flat)
    return may_drift and held_out.shares_errors(near) and not held_out.follows_between(near, small)


def _why_neighbours_may_explain(scan: Scan, rows: Tensor, points: Tensor) -> str | None:
    """Whether the `points` (m, d) of the `rows` (m,) are frames or things that the probe has learned by heart."""
    near = _sampled_neighbours(points)
    if not near.nearness < _LOOSE_COPY:
        return None
    held_out = HeldOut(scan, rows[_compared(len(rows))])
    small = near.regions(_REGIONS)
    if _may_be_frames(near, held_out, small):
        return (
            "the rows lie along a trail, as the frames of a recording do, and in stretches that it has not seen the "
            f"probe neither reads the target as well nor follows its changes. {_BY_TIME}. {_OR_DECLARE}"
        )
    # With many classes, to hold out a region is to hold out a class, which no probe could then name.
    if near.differ_by_noise and 4 * _conditions(scan) <= _REGIONS and held_out.loses_all(small):
        return (
            "the rows look like loose copies of fewer things, and the probe reads nothing of those that it has not "
            f"seen. {_BY_THING}. {_OR_DECLARE}"
        )
    return None


def _last_steps(data: Dataset, rows: Tensor) -> Tensor:
    """A mask (m,) of the `rows` (m,) that stand for their examples. Independent walks are all alike at their start."""
    if not isinstance(data.inputs, Steps):
        return torch.ones(len(rows), dtype=torch.bool)
    example = data.inputs.example[rows]
    step = data.inputs.step[rows]
    return step == step.new_zeros(int(example.max()) + 1).scatter_reduce_(0, example, step, "amax")[example]


def _reasons(context: Context, target: str, smallest: float) -> Iterator[str | None]:
    """Yields a reason for each kind of dependence, which is None if that kind does not explain the score."""
    scan = judged_scan(context, context.model, target)
    data = task_of(scan).dataset
    given = grouping_of(data)
    fit = fit_at(scan)
    rows = thinned(fit.kept, _MOST_SKETCHED).nonzero()[:, 0]
    if given.time is not None:
        rows = rows[torch.from_numpy(given.time[rows.numpy()].argsort(kind="stable"))]
    has_inputs = type(context.model.subject).history is not Subject.history
    if given.time is not None or not given.has_own_groups:
        for kind in _in_time(scan, rows, _sketch(scan, rows), has_inputs):
            yield _why_it_may_explain(scan, kind, smallest)
    for kind in _cut_groups(scan, rows):
        yield _why_it_may_explain(scan, kind, smallest)
    # A network may rightly give many inputs one state. So where it has inputs, only those can show what is alike.
    history = history_control(context)
    last_rows = rows[_last_steps(data, rows)]
    fills_splits = all(mask[last_rows].any() for mask in fit.masks.values())
    if given.has_own_groups or (has_inputs and not history) or not fills_splits:
        return
    source = history.scan(target) if history else scan
    points = _sketch(source, last_rows)
    for kind in _repeats(scan, last_rows, points, source):
        yield _why_it_may_explain(scan, kind, smallest)
    if given.time is None:
        yield _why_neighbours_may_explain(scan, last_rows, points)


def dependence_of(context: Context, target: str, smallest: float) -> str | None:
    """Why the score may come from dependence between rows alone, if it may."""

    def first_reason() -> str | None:
        if reason := next(filter(None, _reasons(context, target, smallest)), None):
            log.warning("For %s, %s.", target, reason)
        return reason

    return context.once(first_reason, (dependence_of, context.model, target, smallest))
