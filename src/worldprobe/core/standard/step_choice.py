"""The step at which a target of the whole example is judged. A memory may end before its sequence does."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.claims import Contrast
from worldprobe.core.context import Condition, Context, capture_prefix, dataset_name, targets_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan, fit_at, scan_targets, share_explained
from worldprobe.core.sites import position_words
from worldprobe.core.splits import SPLITS
from worldprobe.core.standard.position_choice import best_position, position_scores, scan_at
from worldprobe.core.steps import are_aligned, evenly, step_columns
from worldprobe.store.activations import in_memory

# The survey reads as many steps as fit in `_SURVEYED_NUMBERS`. A narrow site still costs a fit, and counts as wider.
_MOST_EXAMPLES = 4_000
_SURVEYED_NUMBERS = 2**26
_LEAST_WIDTH = 128
_FEWEST_STEPS, _MOST_STEPS = 12, 128
# The smallest difference in a score that counts. On n validation rows it is at least `_NOISE` / √n, which is twice
# the largest standard error of an R².
_SMALLEST = 0.05
_NOISE = 1.5


class StepChoice(NamedTuple):
    """The `step` that is judged, or None for the usual reading at the end of an example.

    In texts with named spans it is the name of one of the dataset's `positions`.

    `span` is the first and the last of the steps around it that hold the target, if any do.
    A step `is_given_away` if its own input shows the target as well as the network's states do.
    """

    step: int | str | None = None
    span: tuple[int, int] | None = None
    is_given_away: bool = False

    @property
    def words(self) -> str:
        """What follows a site's name in a sentence."""
        if self.step is None:
            return ""
        giver = "where the inputs give" if isinstance(self.step, str) else "whose own input gives"
        return f", at {position_words(self.step)}{f', {giver} it away' if self.is_given_away else ''}"


class _StepScore(NamedTuple):
    """The share of the validation rows that one probe `explains`, and its `lead` over a constant on the test rows."""

    explains: float
    lead: Contrast


_ByStep = dict[int | None, dict[str, _StepScore]]
"""Each target's score at each step, where None is the usual reading at the end of an example."""


def chosen_step(context: Context, target: str) -> StepChoice:
    """The step at which the `target` is judged.

    The newest checkpoint chooses it, also for the others and the controls.
    """
    dataset = dataset_name(context, target)
    choices = context.once(lambda: _choices(context, dataset), (chosen_step, dataset))
    return choices.get(target, StepChoice())


def judged_scan(context: Context, condition: Condition, target: str, probe: str = "ridge") -> Scan:
    """The scan on which the claims about holding the `target` rest."""
    if isinstance(step := chosen_step(context, target).step, str):
        return scan_at(context, condition, target, step, probe)
    return condition.scan(target, probe=probe, step=step)


def corrupt_rows(context: Context, target: str) -> Tensor:
    """A mask (m,) of the target's rows that its probe or another target's leaves out, for a -999 or a broken state.

    A few such rows would decide the regressions of the causal test, and its edit would miss the real code.
    """
    alike = [name for name in targets_of(context) if dataset_name(context, name) == dataset_name(context, target)]
    scans = [judged_scan(context, context.model, name) for name in alike]
    return torch.stack([fit_at(scan).left_out for scan in scans]).any(dim=0)


def fills_splits(data: Dataset) -> bool:
    """Whether each target has rows in all three splits, which a sample of a dataset may not."""
    return all((getattr(data, split) & target.known).any() for target in data.truth.values() for split in SPLITS)


def _margin(data: Dataset, target: str) -> float:
    return max(_SMALLEST, _NOISE / math.sqrt(int((data.validation & data.truth[target].known).sum())))


def _position_choice(context: Context, data: Dataset, target: str) -> StepChoice:
    scores = position_scores(context, target)
    position = best_position(scores, _margin(data, target))
    model = context.models[-1]
    if model.scan(target, step=position).site not in model.subject.sites_of(data.at_position(data.positions[-1])):
        return StepChoice()  # The site has no words, as a vision tower has none.
    return StepChoice(position, is_given_away=scores[position].is_given_away)


def _choices(context: Context, dataset: str) -> dict[str, StepChoice]:
    model = context.models[-1]
    data = model.dataset(dataset)
    if len(data.positions) > 1:
        return {name: _position_choice(context, data, name) for name in data.truth}
    if not model.subject.reads_any_step or data.mask is None or data.mask.sum(dim=1).max() < 2:
        return {}
    drawn = (torch.randperm(len(data), generator=generator_for(data.seed, "steps")) < _MOST_EXAMPLES).nonzero()[:, 0]
    sample = data.take(drawn)
    at_end = model.read(dataset).activations.take(drawn)
    sites = model.subject.sites_of(sample.at_step(-1))
    if not sites or not fills_splits(sample):
        return {}
    at_the_end: dict[str, _StepScore] = {}
    for site in at_end.sites:
        _keep_best(at_the_end, _readings(at_end[site], sample))
    width = sum(max(next(at_end.blocks(site))[1].shape[1], _LEAST_WIDTH) for site in sites)
    count = min(max(_SURVEYED_NUMBERS // (len(sample) * width), _FEWEST_STEPS), _MOST_STEPS)
    # Where the end leaves nothing to gain, the survey has only the span to find.
    is_settled = all(one.explains > 1 - _SMALLEST for one in at_the_end.values())
    series = _candidate_steps(data.mask, _FEWEST_STEPS if is_settled else count)
    columns = {step: step_columns(data.mask, step)[drawn] for steps in series for step in steps}
    surveyed, rows = _rows_at(sample, columns)
    activations = model.subject.capture(surveyed, capture_prefix(context, "survey", dataset))
    readings: _ByStep = {None: at_the_end, **{step: {} for step in columns}}
    for site in activations.sites:
        states = activations[site]
        for number, at_step in rows.items():
            _keep_best(readings[number], _readings(states[at_step], sample))

    # A step's own input matters only where the network holds something.
    from_input: _ByStep = {}
    for step, found in readings.items():
        if any(one.explains >= _SMALLEST for one in found.values()):
            own_input = model.subject.sample_input(sample if step is None else surveyed.take(rows[step]))
            if own_input is not None:
                from_input[step] = _readings(torch.as_tensor(own_input).reshape(len(sample), -1).float().cpu(), sample)
    return {name: _step_choice(name, readings, from_input, series, _margin(sample, name)) for name in sample.truth}


def _step_choice(
    target: str, readings: _ByStep, from_input: _ByStep, series: Sequence[list[int]], margin: float
) -> StepChoice:
    """Chooses from the `readings` of the states at each step, and those `from_input` of some steps' own inputs."""
    own = {step: found[target] for step, found in readings.items()}
    held = {step: one.explains for step, one in own.items()}
    given = {step: max(from_input[step][target].explains, 0) if step in from_input else 0.0 for step in own}
    step = _best_step(held, given, margin)
    is_given_away = step is not None and held[step] - given[step] < margin
    return StepChoice(step, _span(own, series, step), is_given_away)


def _candidate_steps(mask: Tensor, count: int) -> list[list[int]]:
    """About `count` steps that half of the examples reach, as series in the order of time.

    Where the examples' steps differ, one series counts from their starts and a second from their ends.
    """
    if are_aligned(mask):
        return [evenly(mask[0].nonzero()[:, 0], count)]
    length = int(mask.sum(dim=1).median())
    return [evenly(torch.arange(length), count // 2), evenly(torch.arange(-length, 0), count // 2)]


def _rows_at(examples: Dataset, columns: Mapping[int, Tensor]) -> tuple[Dataset, dict[int, Tensor]]:
    """A dataset of all the steps in the `columns`, each (n,), and for each of those the row (n,) of each example."""
    assert examples.mask is not None
    every = torch.arange(len(examples))
    chosen = torch.zeros_like(examples.mask).scatter_(1, torch.stack(list(columns.values()), dim=1), True)
    row = chosen.flatten().cumsum(dim=0).view_as(chosen) - 1
    return examples.by_step(chosen, []), {step: row[every, column] for step, column in columns.items()}


def _readings(states: Tensor, examples: Dataset) -> dict[str, _StepScore]:
    """Scores a probe on the `states` (n, d) for each target."""
    readings = {}
    for name, scan in scan_targets(in_memory(examples.rows, {0: states}, "derived"), examples, "ridge", {}).items():
        floor: Estimate | float = scan.constant_score() if scan.target.classes else 0
        readings[name] = _StepScore(share_explained(scan), Contrast("a constant", scan.score(), floor, _SMALLEST))
    return readings


def _keep_best(best: dict[str, _StepScore], found: Mapping[str, _StepScore]) -> None:
    best |= {name: one for name, one in found.items() if name not in best or one.explains > best[name].explains}


def _best_step(held: Mapping[int | None, float], given: Mapping[int | None, float], margin: float) -> int | None:
    """Chooses a step by the share of the target that its states have `held`, and that its own input has `given`.

    The best step leads its own input by most, or if none leads it by the `margin`, holds most. The steps come in the
    order of time, and of those within the `margin` of the best the latest is taken, since it has remembered longest.
    """
    leads = {step: held[step] - given[step] for step in held}
    has_clear_step = max(leads.values()) >= margin
    merits = leads if has_clear_step else held
    best = max(merits.values())
    if merits[None] >= max(best - margin, best / 2) or best < margin:
        return None
    step = [step for step in merits if step is not None and merits[step] >= max(best - margin, 0.9 * best)][-1]
    # The end is kept if it holds as much and its own input supplies only a part, or if the step holds a mere trace.
    is_as_good = leads[None] >= margin and held[None] >= held[step] - margin
    return None if is_as_good or held[None] > 2 * held[step] else step


def _span(
    readings: Mapping[int | None, _StepScore], series: Sequence[list[int]], chosen: int | None
) -> tuple[int, int] | None:
    """The unbroken run of steps around the `chosen` one that are readable, with at least half of its score."""
    steps = next((steps for steps in series if chosen in steps), series[-1])
    place = len(steps) - 1 if chosen is None else steps.index(chosen)

    def holds(step: int) -> bool:
        lead = readings[step].lead
        return lead.verdict == "supported" and lead.effect.value >= readings[chosen].lead.effect.value / 2

    earlier = list(takewhile(holds, reversed(steps[: place + 1])))
    later = list(takewhile(holds, steps[place:]))
    return (earlier[-1], later[-1]) if earlier else None
