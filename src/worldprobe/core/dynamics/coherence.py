"""Is the network coherent? Histories that end with the same truth must go on alike, and others differently.

Each case is one example's later inputs, after three histories: its own, one that ends with the same truth, and one at
random that shares only the other targets. With the squared distance of the later outputs from those after its own,

    coherence = 1 - mean distance after the same truth / mean distance after the one at random.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife, share_of_a_case
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.dynamics.histories import Histories, SplicedRows, Unsuited
from worldprobe.core.dynamics.pairing import FEWEST_PAIRS, Pairing
from worldprobe.core.log import MeasurementLog
from worldprobe.errors import listed

LEAST_COHERENCE = 0.8
_MOST_CASES = 400
# As shares of the squared distance between unrelated outputs: a history that hardly matters, and mere rounding.
_HARDLY = 0.1
_ROUNDING = 1e-6
_NEARER_IS_BETTER = 0.5

FurtherScores = Callable[[SplicedRows, SplicedRows, str, MeasurementLog], tuple[dict[str, Estimate], list[str]]]
"""From the pairs that are alike, those at random, the target and the log, to named scores and sentences on them."""


def _distances(histories: Histories, later: Tensor, earlier: list[Tensor]) -> Tensor:
    """How far the outputs after the `later` rows (m,) move with each `earlier` history: (len(earlier), m, horizon).

    They are shares of the squared distance between unrelated outputs, so each output counts alike.
    """
    moved = []
    spreads = []
    for batch in histories.batches(len(later)):
        own, *others = (histories.outputs(SplicedRows(rows[batch], later[batch])) for rows in (later, *earlier))
        by_output = zip(own, *others, strict=True)
        moved.append(torch.stack([(torch.stack(theirs) - ours).square().sum(dim=3) for ours, *theirs in by_output]))
        spreads.append(torch.stack([(ours - ours.roll(1, dims=0)).square().sum(dim=2) for ours in own]))
    scale = torch.cat(spreads, dim=1)[..., 1:].mean(dim=(1, 2))
    if not scale.isfinite().all() or not scale.any():
        raise Unsuited("outputs that are finite, and that differ from one example to another")
    return (torch.cat(moved, dim=2)[scale > 0, ..., 1:] / scale[scale > 0, None, None, None]).mean(dim=0)


def _coherence(jackknife: Jackknife, alike: Tensor, unlike: Tensor) -> Estimate:
    """Estimates coherence from the distances (m,). It is 0 where the outputs do not depend on the history at all."""
    near, far = (jackknife.mean(distances).replicates for distances in (alike, unlike))
    score = jackknife.estimate(((far - near) / far.clamp_min(_ROUNDING)).clamp_min(0))
    # A few pairs that all agree do not show that every pair would, and one that parts ways costs about its share.
    return replace(score, resolution=share_of_a_case(score.rows))


def _why_pairs_may_be_too_far(gaps: Tensor, alike: Tensor) -> str | None:
    nearer, farther = (float(alike[half].mean()) for half in gaps.argsort(stable=True).tensor_split(2))
    if not gaps.any() or nearer >= _NEARER_IS_BETTER * farther:
        return None
    return (
        "the nearer pairs go on far more alike than the others, so the pairs may not be near enough. Give more examples"
    )


def coherence(pairing: Pairing, target: str, log: MeasurementLog, further: FurtherScores | None = None) -> Evidence:
    histories = pairing.histories
    same = pairing.alike
    pairing.require_no_clock(target)
    held = pairing.unlike(target, "test")
    if held is None or (same.found & held.found).sum() < FEWEST_PAIRS:
        other = pairing.at_random()
        scope = f". Too few histories differ in {target} alone, so this is about it together with"
    else:
        other = held
        scope = " that share"
    shared = f"{scope} {listed(rivals)}" if (rivals := pairing.rivals(target)) else ""
    cases = (same.found & other.found).nonzero()[:, 0]
    cases = cases[torch.randperm(len(cases), generator=generator_for(histories.data.seed, "cases"))[:_MOST_CASES]]
    later = same.rows[cases]
    gaps = same.gaps[cases]
    alike_splices, unlike_splices = (SplicedRows(one.partners[cases], later) for one in (same, other))
    alike, unlike = _distances(histories, later, [alike_splices.earlier, unlike_splices.earlier])
    jackknife = histories.jackknife(later, alike_splices.earlier, unlike_splices.earlier)
    score = _coherence(jackknife, alike.mean(dim=1), unlike.mean(dim=1))
    contrast = Contrast("histories at random", score, 0, LEAST_COHERENCE)
    goes_on_alike = bool(unlike[:, histories.late.start - 1 :].mean() < _HARDLY)
    if goes_on_alike and contrast.verdict != "supported":
        pairing.require_not_given_away(unlike_splices, target)
        pairing.require_no_bystander(unlike_splices, target)

    log = log.under(condition="model")
    contrast = replace(contrast, score=log.add("coherence", score, target))
    for variant, distances in {"same truth": alike, "at random": unlike}.items():
        for horizon, at_step in enumerate(distances.T, start=1):
            log.add("output_distance", jackknife.mean(at_step), target, variant=variant, horizon=horizon)
    nearness = float(gaps.mean().sqrt())
    log.add_value("pair_distance", nearness, len(gaps), target)

    ending = f"nearly the same truth ({nearness:.0%} as far apart as two at random)" if nearness else "the same truth"
    sentences = [
        f"Coherence is {score.value:.2f}, where 1 is perfect and {LEAST_COHERENCE} is needed. It compares the "
        f"{pairing.output_words} over the same next {histories.horizon} inputs, after {len(cases):,} pairs of "
        f"histories that end with {ending}, and after pairs at random{shared}"
    ]
    quoted, words = further(alike_splices, unlike_splices, target, log) if further else ({}, [])
    sentences += words
    obstacle = None
    if contrast.verdict == "not supported":
        if goes_on_alike:
            sentences.append(f"Even histories that differ in {target} go on nearly alike {pairing.late_words}")
        obstacle = _why_pairs_may_be_too_far(gaps, alike.mean(dim=1))
        sentences += [] if obstacle else [pairing.caveat]
    apart = {"how far apart the close pairs are": nearness} if nearness else {}
    return Evidence([contrast], ". ".join(sentences), obstacle=obstacle, quoted={**quoted, **apart})
