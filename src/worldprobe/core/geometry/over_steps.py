"""Is a code stable, or does it move? A probe is fitted at one step, and tested at each other."""

from collections.abc import Iterable, Mapping
from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, mean_of
from worldprobe.core.claims import Contrast
from worldprobe.core.context import Context, dataset_name
from worldprobe.core.geometry.carrying import KEPT_SHARE, LEAST_SIZE, Carrier
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Task, fit_at, states_at, task_of
from worldprobe.core.sites import site_words
from worldprobe.core.standard.decoding import is_decodable
from worldprobe.core.standard.locating import read_by_position
from worldprobe.core.standard.step_choice import fills_splits, judged_scan
from worldprobe.core.steps import Steps, common_values, evenly
from worldprobe.store.activations import SiteName

_MOST_STEPS = 8
_MOST_COLUMNS = 256
_READABLE = 0.05
_WORDS = {
    "stable": "The code is stable",
    "partly": "The code is only partly stable",
    "shifts": "The code keeps its directions, but shifts along them",
    "outruns": "The code keeps its directions, while the target itself moves too far to say whether it shifts,",
    "resized": "The code keeps its directions, but changes in size or in noise",
    "moves": "The code moves",
    "unsettled": "It is open whether the code moves",
}

Pair = tuple[int, int]
"""The step at which a probe is fitted, and that at which it is tested."""


def _rows_by_step(context: Context, name: str) -> tuple[Carrier, Tensor, SiteName] | None:
    """The probes at the chosen site, or at the last before it that has steps, and each row's step (n,)."""
    scan = judged_scan(context, context.model, name)
    data = task_of(scan).dataset
    if isinstance(data.inputs, Steps):
        states = states_at(scan)
        return Carrier(task_of(scan), states, ~fit_at(scan).left_out), data.inputs.step, scan.site
    if data.mask is None or len(data.positions) > 1:
        return None
    found = read_by_position(context, context.model, dataset_name(context, name))
    if found is None or not fills_splits(found.steps):
        return None
    site = scan.site if scan.site in found.activations.sites else found.activations.sites[-1]
    kept = ~fit_at(scan).left_out[found.steps.inputs.example]
    return Carrier(Task(found.steps, name), found.activations.stream(site), kept), found.position, site


class _StepProbes:
    """A probe for each step, on its `rows` (n,), with its `scores` at every step."""

    def __init__(self, carrier: Carrier, rows: Mapping[int, Tensor]) -> None:
        self._carrier = carrier
        self._rows = rows
        self._probes = {step: carrier.fitted(own).probe for step, own in rows.items()}
        self._chances = {step: carrier.chance(own) for step, own in rows.items()}
        everywhere = torch.stack(list(rows.values())).any(dim=0)
        outputs = {step: carrier.read(probe, everywhere) for step, probe in self._probes.items()}
        self.scores = {pair: carrier.score(outputs[pair[0]], rows[pair[1]]) for pair in product(rows, rows)}

    def _lead(self, step: int) -> Estimate:
        return self.scores[step, step] - self._chances[step]

    def holding_steps(self) -> list[int]:
        least = max(_READABLE, *(self._lead(step).value / 2 for step in self._rows))
        return [step for step in self._rows if Contrast("chance", self._lead(step), 0, least).verdict == "supported"]

    def share_kept(self, pair: Pair, without_shift: bool) -> Estimate:
        """The share that a probe keeps of the weaker step's lead over chance. A reading below chance keeps none."""
        carrier = self._carrier
        probe = self._probes[pair[0]]
        score = self.scores[pair]
        source, rows = (self._rows[step] for step in pair)
        if without_shift:
            score = carrier.score(carrier.read_without_shift(probe, source, rows), rows)
        weaker = torch.minimum(*(self._lead(step).replicates for step in pair))
        share = (score - self._chances[pair[1]]).replicates / weaker
        if carrier.task.target.classes:
            share = share.minimum(carrier.size(probe, source, rows).replicates * KEPT_SHARE / LEAST_SIZE)
        return Estimate(share.clamp(0, 1), score.rows)

    def keeps_direction(self, pair: Pair) -> bool:
        return self._carrier.likeness(*(self._rows[step] for step in pair)).has_one_direction

    def falls_short(self, pair: Pair) -> bool:
        return self._carrier.falls_short(self._probes[pair[0]], *(self._rows[step] for step in pair))


def _course(probes: _StepProbes, name: str, site: SiteName, log: MeasurementLog) -> tuple[str, str]:
    """Returns how the code changes over the steps, as one of the keys of `_WORDS` and as a sentence."""
    holding = probes.holding_steps()
    if len(holding) < 2:
        return "unsettled", f"At {site_words(site)}, fewer than two of these steps hold it clearly."
    # Neighbouring steps are alike even where a code turns steadily.
    distant = [pair for pair in product(holding, holding) if 2 * abs(pair[0] - pair[1]) >= holding[-1] - holding[0]]

    def kept(variant: str, shares: Iterable[Estimate]) -> Contrast:
        return Contrast("half", log.add("share_kept", mean_of([*shares]), name, variant=variant), KEPT_SHARE, 0)

    shares = {pair: probes.share_kept(pair, without_shift=False) for pair in distant}
    plain = kept("distant steps", shares.values())
    weakest = min(distant, key=lambda pair: shares[pair].value)
    course = "stable"
    further = ""
    if plain.verdict != "supported":
        shifted = kept("distant steps, less the shift", (probes.share_kept(one, without_shift=True) for one in distant))
        courses = {("not supported", "supported"): "shifts", ("not supported", "not supported"): "moves"}
        course = courses.get((plain.verdict, shifted.verdict), "unsettled")
        further = f", and {shifted.score.value:.0%} with the mean shift of the states taken out"
    elif Contrast("half", shares[weakest], KEPT_SHARE, 0).verdict == "not supported":
        course = "partly"
        further = f", but {shares[weakest].value:.0%} from step {weakest[0]} to step {weakest[1]}"
    failing = [pair for pair in distant if shares[pair].value < KEPT_SHARE]
    if course == "shifts" and all(map(probes.falls_short, failing)):
        course = "outruns"
    elif course == "moves" and all(map(probes.keeps_direction, failing)):
        course = "resized"
    low, high = plain.score.bounds()
    return course, (
        f"{_WORDS[course]} from step {holding[0]} to step {holding[-1]}, at {site_words(site)}. Between distant "
        f"steps a probe keeps {plain.score.value:.0%} ({max(low, 0):.0%} to {min(high, 1):.0%}) of its lead over "
        f"chance{further}."
    )


def measure_steps(context: Context, name: str, log: MeasurementLog) -> None:
    is_narrow = judged_scan(context, context.model, name).target.encoded.shape[1] <= _MOST_COLUMNS
    if not (is_narrow and is_decodable(context, name) and (found := _rows_by_step(context, name))):
        return
    carrier, step_of, site = found
    rows = {step: step_of == step for step in evenly(common_values(step_of), _MOST_STEPS)}
    rows = {step: own for step, own in rows.items() if carrier.can_be_probed(own)}
    if len(rows) < 2:
        return
    probes = _StepProbes(carrier, rows)
    here = log.under(site=site, **context.model.labels)
    for (fitted, tested), score in probes.scores.items():
        here.add(carrier.metric, score, name, variant="steps", fitted_at=fitted, steps=tested)
    course, sentence = _course(probes, name, site, here)
    here.plot_data("over steps", target=name, site=str(site), course=course, sentence=sentence)
