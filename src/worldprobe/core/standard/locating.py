"""Where is the target held? In all sites together, in how many dimensions, and at which steps or spans."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from textwrap import shorten
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.spectrum import principal_axes
from worldprobe.core.context import Condition, Context, Observations, capture_prefix, target_datasets, targets_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, fit_at, output_on_test_rows, scan_targets, search_of, task_of
from worldprobe.core.standard.planting import history_control
from worldprobe.core.standard.step_choice import chosen_step, fills_splits, judged_scan
from worldprobe.core.steps import Steps, evenly, last_steps, sample_examples
from worldprobe.core.targets import predicted_codes
from worldprobe.machine.fitting import in_float32
from worldprobe.store.activations import Activations, SiteName, in_memory

_WIDEST = 2_048
_MOST_DIMENSIONS = 256
_HELD_NUMBERS = 2**26
_MOST_SCORED_STEPS = 32
_MOST_FITTED_STEPS = 12
_MOST_EXAMPLES_BY_STEP = 4_000
_DRAWN_ROWS, _DRAWN_GRIDS = 1_500, 4
_SHOWN_CHARACTERS = 200


def locate(context: Context, log: MeasurementLog) -> None:
    """Measures where each target is held, in the model and its first twin, and by step also in the inputs."""
    networks = [context.model, *context.with_role("twin")[:1]]
    inputs = [history] if (history := history_control(context)) else []
    for dataset in target_datasets(context):
        data = context.dataset(dataset)
        steps = {name: chosen_step(context, name).step for name in data.truth}
        for condition, step in product(networks, dict.fromkeys(steps.values())):
            scans = {name: judged_scan(context, condition, name) for name in steps if steps[name] == step}
            _log_spread(condition.read(dataset, step), scans, log.under(**condition.labels))
        _plot_spans(data, log)
        for condition in networks + inputs:
            here = log.under(variant="by step", **condition.labels)
            if len(data.positions) > 1:
                _log_scores_by_position(condition, data, log.under(variant="by position"))
            elif isinstance(data.inputs, Steps):
                _log_scores_by_step(context, condition, data, here)
            elif data.mask is not None:
                _log_probes_by_step(context, condition, dataset, here)
    for name in targets_of(context):
        _plot_readings(judged_scan(context, context.model, name), log)


def _scans(states: Mapping[SiteName, Tensor], dataset: Dataset) -> dict[str, Scan]:
    return scan_targets(in_memory(dataset.rows, states, "derived"), dataset, "ridge", {})


def _leading_components(states: Tensor, train: Tensor, most: int) -> Tensor:
    """The `states` (n, d) along up to `most` of the principal axes that they have in the `train` (n,) rows."""
    return (in_float32(states) @ in_float32(principal_axes(states[train], most))).cpu()


def _log_spread(data: Observations, scans: Mapping[str, Scan], log: MeasurementLog) -> None:
    """Probes all sites side by side, and the chosen site's leading principal components. Both are held in memory."""
    data = data.replace(truth={name: data.truth[name] for name in scans})
    widths = {site: next(data.activations.blocks(site))[1].shape[1] for site in data.activations.sites}
    most_rows = _HELD_NUMBERS // max(min(sum(widths.values()), _WIDEST), *widths.values())
    is_sampled = len(data) > most_rows
    if is_sampled:
        examples = len(data.inputs.examples) if isinstance(data.inputs, Steps) else len(data)
        everything = torch.ones(len(data), dtype=torch.bool)
        generator = generator_for(data.seed, "locate")
        data = data.take(sample_examples(data, everything, examples * most_rows // len(data), generator))
    if not fills_splits(data):
        return

    if len(widths) > 1:
        is_whole = sum(widths.values()) <= _WIDEST or len(data) <= min(_WIDEST, _HELD_NUMBERS // sum(widths.values()))
        parts = []
        for site, width in widths.items():
            states = data.states(site)
            share = _WIDEST // len(widths)
            parts.append(states if is_whole or width <= share else _leading_components(states, data.train, share))
        # Deep layers are often far larger than early ones, and would otherwise take all of the penalty's attention.
        together = torch.cat([part / part[data.train].var(dim=0).sum().sqrt().clamp_min(1e-30) for part in parts], 1)
        for name, scan in _scans({"all": together}, data).items():
            here = log.under(variant="together", dimensions=together.shape[1], space=None if is_whole else "components")
            here.add(scan.target.metric, scan.score("all"), name)

    for name in data.truth:
        site = scans[name].site
        states = data.states(site)
        components = _leading_components(states, data.train, _MOST_DIMENSIONS)
        counts = [count for count in (2**power for power in range(9)) if count <= components.shape[1]]
        kept: dict[SiteName, Tensor] = {count: components[:, :count] for count in counts if count < states.shape[1]}
        scan = _scans(kept | {states.shape[1]: states}, data.replace(truth={name: data.truth[name]}))[name]
        # On the same rows, the probe of all dimensions is the one that the site has already.
        is_known = not is_sampled and search_of(scans[name]) == search_of(scan)
        for count in scan.sites:
            score = scans[name].score() if is_known and count not in kept else scan.score(count)
            log.add(scan.target.metric, score, name, variant="dimensions", site=site, dimensions=count)


def _test_readings(scan: Scan, site: SiteName) -> tuple[Tensor, Tensor]:
    """The numbers (m,) of the test rows, and the probe's output (m, k) for them."""
    test = fit_at(scan, site).scored
    return test.nonzero()[:, 0], output_on_test_rows(scan, site)[test]


def _plot_spans(data: Dataset, log: MeasurementLog) -> None:
    """The words of each span in the first text, as an example."""
    texts = data.inputs.get("text") if isinstance(data.inputs, Mapping) else data.inputs
    if len(data.positions) > 1 and isinstance(texts, Sequence) and isinstance(text := texts[0], str):
        shown = partial(shorten, width=_SHOWN_CHARACTERS, placeholder=" ...")
        for name, pairs in data.scanned_spans.items():
            start, end = pairs[0].tolist()
            words = text[start : None if end == -1 else end]
            log.plot_data("spans", position=name, start=start, words=shown(words), text=shown(text))


def _log_scores_by_position(condition: Condition, data: Dataset, log: MeasurementLog) -> None:
    """Logs the score of each site at each position, where each has a probe of its own."""
    for name, position in product(data.truth, data.positions):
        scan = condition.scan(name, step=position)
        for site in scan.sites:
            log.add(scan.target.metric, scan.score(site), name, site=site, position=position, **condition.labels)
        log.plot_data("positions", target=name, position=position, site=str(scan.site), **condition.labels)


def _log_scores_by_step(context: Context, condition: Condition, data: Dataset, log: MeasurementLog) -> None:
    """Logs the score at each step of the one probe that serves all steps."""
    for name in data.truth:
        scan = condition.scan(name)
        for site in scan.sites if condition is context.model else [scan.site]:
            rows, output = _test_readings(scan, site)
            steps = data.inputs.step[rows]
            for step in evenly(steps, _MOST_SCORED_STEPS):
                at = steps == step
                jackknife = task_of(scan).jackknife_at(rows[at])
                scores = scan.target.take(rows[at]).scores(output[at], at[at], jackknife)
                log.add(scan.target.metric, scores[None, scan.target.metric], name, site=site, steps=step)


def _by_position(data: Dataset) -> tuple[Dataset, Tensor]:
    """Some steps of some examples as a dataset, and each row's position.

    Where lengths differ, positions count back from the end, since that is where the target is read.
    """
    assert data.mask is not None
    last = last_steps(data.mask)
    position = torch.arange(data.mask.shape[1]) - (0 if last.min() == last.max() else last[:, None] + 1)
    position = position.expand_as(data.mask)
    # A position that few examples reach could not be split three ways.
    values, counts = position[data.mask].unique(return_counts=True)
    chosen = torch.isin(position, torch.tensor(evenly(values[2 * counts >= len(data)], _MOST_FITTED_STEPS)))
    drawn = torch.randperm(len(data), generator=generator_for(data.seed, "positions")) < _MOST_EXAMPLES_BY_STEP
    steps = data.replace(split=data.split).by_step(chosen & drawn[:, None], list(data.truth))
    return steps, position[steps.inputs.example, steps.inputs.step]


class PositionStates(NamedTuple):
    steps: Dataset
    position: Tensor
    activations: Activations


def read_by_position(context: Context, condition: Condition, dataset: str) -> PositionStates | None:
    """The states at some steps of some examples, unless no site has steps."""

    def read() -> PositionStates | None:
        steps, position = _by_position(condition.dataset(dataset))
        if not condition.subject.sites_of(steps):
            return None
        prefix = capture_prefix(context, *condition.labels.values(), "positions")
        return PositionStates(steps, position, condition.subject.capture(steps, prefix))

    return context.once(read, (read_by_position, condition, dataset))


def _log_probes_by_step(context: Context, condition: Condition, dataset: str, log: MeasurementLog) -> None:
    """Fits a probe at each step, since a target of the whole example may lie elsewhere at each."""
    if (found := read_by_position(context, condition, dataset)) is None:
        return
    steps, position, activations = found
    parts = {at: steps.take(position == at) for at in position.unique().tolist()}
    judged = {judged_scan(context, condition, name).site for name in steps.truth}
    chosen = judged & set(activations.sites) or {activations.sites[-1]}
    for site in activations.sites:
        if condition is context.model or site in chosen:
            states = activations[site]
            for at, part in parts.items():
                if fills_splits(part):
                    for name, scan in _scans({site: states[position == at]}, part).items():
                        log.add(scan.target.metric, scan.score(site), name, site=site, steps=at)


def _plot_readings(scan: Scan, log: MeasurementLog) -> None:
    """What the probe reads on some test rows, beside the truth."""
    rows, output = _test_readings(scan, scan.site)
    drawn = torch.randperm(len(rows), generator=generator_for(0, "drawn rows"))[:_DRAWN_ROWS]
    target = scan.target.take(rows)
    here = log.under(target=scan.name, site=str(scan.site))
    if target.grid:
        true, read = (
            codes.reshape(len(rows), -1, target.grid[-1]) for codes in (target.codes, predicted_codes(target, output))
        )
        shown = {"true": true[drawn[:_DRAWN_GRIDS]], "read": read[drawn[:_DRAWN_GRIDS]]}
        here.plot_data(
            "grids", classes=list(map(str, target.classes)), accuracy=(true == read).double().mean(dim=0), **shown
        )
    elif not target.classes:
        true = target.encoded[drawn].double()
        read = output[drawn].double()
        # More than two columns are drawn in the plane in which the truth varies most.
        plane = principal_axes(true, 2) if true.shape[1] > 2 else torch.eye(true.shape[1]).double()
        size = 10 ** true.std(dim=0).max().clamp_min(1e-30).log10().floor()
        here.plot_data(
            "readings",
            true=true @ plane / size,
            read=read @ plane / size,
            unit=float(size),
            is_projected=true.shape[1] > 2,
        )
