"""Is a code stable, or does it move? A probe is fitted at one step, and tested at each other."""

from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, mean_of
from worldprobe.core.claims import Contrast
from worldprobe.core.context import Context
from worldprobe.core.geometry.carrying import KEPT_SHARE, Carrier
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Task
from worldprobe.core.sites import site_words
from worldprobe.core.standard.decoding import is_decodable
from worldprobe.core.standard.locating import read_by_position
from worldprobe.core.standard.step_choice import evenly, fills_splits, judged_scan
from worldprobe.core.steps import Steps
from worldprobe.store.activations import SiteName

_MOST_STEPS, _MOST_COLUMNS = 8, 32
_READABLE = 0.05
_WORDS = {
    "stable": "The code is stable",
    "shifts": "The code keeps its directions, but shifts along them",
    "moves": "The code moves",
    "unsettled": "It is open whether the code moves",
}

Pair = tuple[int, int]
"""The step at which a probe is fitted, and that at which it is tested."""


def _rows_by_step(context: Context, name: str) -> tuple[Carrier, Tensor, SiteName] | None:
    """The probes at the chosen site, or at the last before it that has steps, and each row's step (n,)."""
    scan = judged_scan(context, context.model, name)
    data, search = scan._task.dataset, scan._fits.search_for(scan._task)
    if isinstance(data.inputs, Steps):
        states = scan._fits.activations.stream(scan.site)
        return Carrier(scan._task, states, search, ~scan._at(None).left_out), data.inputs.step, scan.site
    if data.mask is None or len(data.positions) > 1:
        return None
    found = read_by_position(context.model, context._dataset_of(name))
    if found is None or not fills_splits(found.steps):
        return None
    site = scan.site if scan.site in found.activations.sites else found.activations.sites[-1]
    kept = ~scan._at(None).left_out[found.steps.inputs.example]
    return Carrier(Task(found.steps, name), found.activations.stream(site), search, kept), found.position, site


def _kept_share(scores: Mapping[Pair, Estimate], pairs: list[Pair], chances: Mapping[int, float]) -> Estimate:
    """Of the weaker step's lead over chance, on average over the `pairs`. A reading worse than chance keeps none."""
    shares = []
    for fitted, tested in pairs:
        own = torch.minimum(*((scores[step, step] - chances[step]).replicates for step in (fitted, tested)))
        share = (scores[fitted, tested] - chances[tested]).replicates / own
        shares.append(Estimate(share.clamp(0, 1), scores[fitted, tested].rows))
    return mean_of(shares)


def measure_steps(context: Context, name: str, log: MeasurementLog) -> None:
    if judged_scan(context, context.model, name).target.encoded.shape[1] > _MOST_COLUMNS or not is_decodable(
        context, name
    ):
        return
    if (found := _rows_by_step(context, name)) is None:
        return
    carrier, step_of, site = found
    steps, counts = step_of.unique(return_counts=True)
    rows = {step: step_of == step for step in evenly(steps[2 * counts >= counts.max()], _MOST_STEPS)}
    rows = {step: own for step, own in rows.items() if carrier.can_be_probed(own)}
    if len(rows) < 2:
        return
    here, everywhere = log.under(site=site, **context.model.labels), torch.stack(list(rows.values())).any(dim=0)
    probes = {step: carrier.fitted(own).probe for step, own in rows.items()}
    outputs = {step: carrier.read(probe, everywhere) for step, probe in probes.items()}
    scores = {(fitted, tested): carrier.score(outputs[fitted], rows[tested]) for fitted, tested in product(rows, rows)}
    for (fitted, tested), score in scores.items():
        here.add(carrier.metric, score, name, variant="steps", fitted_at=fitted, steps=tested)

    chances = {step: carrier.chance(own) for step, own in rows.items()}
    best = max((scores[step, step] - chances[step]).value for step in rows)
    least = max(_READABLE, best / 2)
    holding = [
        step for step in rows if Contrast("chance", scores[step, step], chances[step], least).verdict == "supported"
    ]
    if len(holding) < 2:
        sentence = (
            f"At {site_words(site)}, fewer than two of these steps hold it clearly, so there are none to compare."
        )
        here.plot_data("over steps", target=name, site=str(site), course="unsettled", sentence=sentence)
        return
    # Neighbouring steps are alike even where a code turns steadily.
    distant = [pair for pair in product(holding, holding) if 2 * abs(pair[0] - pair[1]) >= holding[-1] - holding[0]]
    kept = here.add("share_kept", _kept_share(scores, distant, chances), name, variant="distant steps")
    low, high = kept.bounds()
    course, shifted_words = "stable", ""
    if (verdict := Contrast("half", kept, KEPT_SHARE, 0).verdict) != "supported":
        for fitted, tested in distant:
            output = carrier.read(probes[fitted], rows[tested], shift=carrier.shift(rows[fitted], rows[tested]))
            scores[fitted, tested] = carrier.score(output, rows[tested])
        shifted = _kept_share(scores, distant, chances)
        here.add("share_kept", shifted, name, variant="distant steps, less the shift")
        after = Contrast("half", shifted, KEPT_SHARE, 0).verdict
        course = {"supported": "shifts", "not supported": "moves"}.get(after, "unsettled")
        course = course if verdict == "not supported" else "unsettled"
        shifted_words = f", and {shifted.value:.0%} with the mean shift of the states taken out"
    sentence = (
        f"{_WORDS[course]} from step {holding[0]} to step {holding[-1]}, at {site_words(site)}. Between distant "
        f"steps a probe keeps {kept.value:.0%} ({max(low, 0):.0%} to {min(high, 1):.0%}) of its lead over "
        f"chance{shifted_words}."
    )
    here.plot_data("over steps", target=name, site=str(site), course=course, sentence=sentence)
