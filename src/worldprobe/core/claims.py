"""From contrasts to a verdict. A claim holds only if all of its contrasts do, so none needs correcting for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.log import MeasurementLog, finite
from worldprobe.errors import InputError, with_options

Verdict = dict[str, Any]

_WORST_FIRST = ("not supported", "inconclusive", "supported")


@dataclass(frozen=True)
class Contrast:
    """The model's `score` must lead `weight` times the `control`, which `comparator` names, by `smallest`."""

    comparator: str
    score: Estimate
    control: Estimate | float
    smallest: float
    weight: float = 1
    tail: ClassVar[float] = 0.01  # Of each of its one-sided bounds.
    fewest_clusters: ClassVar[int] = 20

    def __post_init__(self) -> None:
        if not isinstance(self.score, Estimate):
            raise InputError(f"The score against {self.comparator} has no interval. Give an Estimate, as a scan does.")

    @property
    def effect(self) -> Estimate:
        return self.score - self.control * self.weight

    @property
    def verdict(self) -> str:
        low, high = self.effect.bounds(self.tail)
        return "supported" if low > self.smallest else "not supported" if high < self.smallest else "inconclusive"


@dataclass(frozen=True)
class Evidence:
    """What bears on one claim. `finding` gives it in plain words, and `obstacle` says why it cannot be judged.

    With no `contrasts` the claim is not run, and `finding` names what it would need.
    """

    contrasts: Sequence[Contrast]
    finding: str
    site: int | str | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class Claim:
    """A `statement`, and the function that gives its `Evidence` from the context once its `experiment` has run.

    It is inconclusive unless every claim that it `requires`, as a positive control, is supported. It is not run if the
    study `lacks` something, and `command` is what would run it. `rule` is the version of the way that it is judged.
    """

    statement: str
    evidence: Callable[[Any], Evidence]
    experiment: str = "decode"
    requires: Sequence[str] = ()
    lacks: str | None = None
    command: str | None = None
    rule: int = 1


def not_run(claim: Claim, needed: str) -> Verdict:
    sentence = with_options(f"This needs {needed}.")
    verdict = {"verdict": "not run", "claim": claim.statement, "experiment": claim.experiment, "sentence": sentence}
    return verdict | ({"command": claim.command} if claim.command else {})


def judge(title: str, claim: Claim, evidence: Evidence, log: MeasurementLog, clusters: str) -> Verdict:
    """With the effect and bounds of the contrast that decides it. `clusters` names what intervals leave out."""
    if not evidence.contrasts:
        return not_run(claim, evidence.finding)
    deciding = min(
        evidence.contrasts,
        key=lambda one: (_WORST_FIRST.index(one.verdict), one.effect.bounds(one.tail)[0] - one.smallest),
    )
    verdict = _record(deciding) | {"site": evidence.site, "sentence": f"{evidence.finding}."}
    if obstacle := _too_little_data(deciding.effect, clusters) or evidence.obstacle:
        verdict |= {"verdict": "inconclusive", "sentence": f"{evidence.finding}, but {obstacle}."}
    measurements: list[dict[str, Any]] = []
    for contrast in evidence.contrasts:
        for condition, term in (("model", contrast.score), (contrast.comparator, contrast.control)):
            if isinstance(term, Estimate):
                unlabelled = {"condition": condition, "item": title, "source": contrast.comparator}
                row = _measurement(term, term.labels or unlabelled, log)
                measurements += [] if row in measurements else [row]
    about = {"claim": claim.statement, "experiment": claim.experiment, "rule": claim.rule}
    return verdict | about | {"comparisons": list(map(_record, evidence.contrasts)), "measurements": measurements}


def _record(contrast: Contrast) -> Verdict:
    low, high = contrast.effect.bounds(contrast.tail)
    figures = {"effect": finite(contrast.effect.value), "low": finite(low), "high": finite(high)}
    bar = {"comparator": contrast.comparator, "smallest": float(contrast.smallest)}
    return {"verdict": contrast.verdict, **figures, **bar}


def _measurement(term: Estimate, labels: Mapping[str, Any], log: MeasurementLog) -> dict[str, Any]:
    """The row of the table that is this very estimate. One that the experiment has not logged goes under "claims"."""
    apart = {"metric": "score", **labels, "experiment": "claims", "variant": log.labels["experiment"]}
    figures = {"value": finite(term.value), "n": term.rows}
    for wanted in ({**labels, **figures}, apart | figures):
        for row in log._findings.measurements:
            if all(row.get(name) == value for name, value in wanted.items()):
                return row
    log.add(estimate=term, **apart)
    return log._findings.measurements[-1]


def _too_little_data(effect: Estimate, clusters: str) -> str | None:
    """`effect.clusters` counts only the replicates that are defined, and R² on a single row is not."""
    count = len(effect.replicates) - 1
    if count < Contrast.fewest_clusters:
        subject = f"1 test {clusters.removesuffix('s')} is" if count == 1 else f"{count} test {clusters} are"
        return f"{subject} too few to judge by ({Contrast.fewest_clusters} are needed)"
    if effect.clusters < Contrast.fewest_clusters:
        return f"the score is undefined on these {count} test {clusters}, as when they all have the same true value"
    return None


def with_positive_controls(claims: Mapping[str, Claim], verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """In the order of the `claims`, each of which requires only earlier ones."""
    settled: dict[str, Verdict] = {}
    for name, claim in claims.items():
        settled[name] = verdict = verdicts.get(name) or not_run(
            claim, claim.lacks or f"the experiment {claim.experiment}"
        )
        failed = [other for other in claim.requires if settled[other]["verdict"] != "supported"]
        if failed and verdict["verdict"] != "not run":
            reason = f"Its positive control, {failed[0]}, is {settled[failed[0]]['verdict']}."
            settled[name] = verdict | {"verdict": "inconclusive", "sentence": f"{verdict['sentence']} {reason}"}
    return settled
