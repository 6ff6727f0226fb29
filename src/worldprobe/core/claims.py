"""From contrasts to a verdict. A claim holds only if all of its contrasts do, so none needs correcting for."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from worldprobe.analysis.jackknife import Estimate, mean_of
from worldprobe.core.log import MeasurementLog, finite, row_of
from worldprobe.errors import InputError, with_options

Verdict = dict[str, Any]

_WORST_FIRST = ("not supported", "inconclusive", "supported")
_IN_A_FIGURE = ("value", "low", "high", "condition", "site", "probe")


class FailedCheck(str):
    """The words of an obstacle that a number has decided. The verdict records that number, and the report draws it."""

    check: Mapping[str, Any]

    @classmethod
    def of(cls, words: str, name: str, value: float, must: str, limit: float, metric: str = "share") -> Self:
        """The `value` of what `name` says `must` "reach", or "stay under", the `limit`."""
        obstacle = cls(words)
        obstacle.check = {"name": name, "value": finite(value), "must": must, "limit": limit, "metric": metric}
        return obstacle


@dataclass(frozen=True)
class Contrast:
    """The model's `score` must lead `weight` times the `control`, which `comparator` names, by `smallest`.

    An `obstacle` says why it cannot be judged. Where the control comes from random `draws`, as twins do, their spread
    is in the bounds. The score must then lead `any_draw` that might be made, or else their mean. If they are too few
    to show their own standard deviation, give it as `spread`.

    Examples:
        >>> score = wp.scan(X, data)["position"].score()
        >>> wp.Contrast("chance", score, 0.0, smallest=0.05).verdict
        'supported'
    """

    comparator: str
    score: Estimate
    control: Estimate | float
    smallest: float
    weight: float = 1
    _: KW_ONLY
    obstacle: str | None = None
    draws: Sequence[Estimate] = ()
    spread: float | None = None
    any_draw: bool = True
    tail: ClassVar[float] = 0.01  # Of each of its one-sided bounds.
    fewest_clusters: ClassVar[int] = 20

    def __post_init__(self) -> None:
        if not isinstance(self.score, Estimate):
            raise InputError(f"The score against {self.comparator} has no interval. Give an Estimate, as a scan does.")

    @property
    def effect(self) -> Estimate:
        """The score less the weighted control."""
        return self.score - self.control * self.weight

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound of the `effect`. Each is one-sided, with the probability `tail` beyond it.

        Without `draws` they are the effect's own jackknife bounds. With m draws, let L be the score's lead over their
        weighted mean, w the distance from L to its own lower bound, and d their weighted standard deviation. Then

            lower bound = L - sqrt(w^2 + (q d)^2 (1 + 1 / m)), and at most the effect itself.

        q is Student's quantile at 1 - `tail` / 2. With a `spread`, q is the normal quantile, and d is the greater of
        that spread and the draws' range, weighted. The upper bound stays the effect's own, since one draw that does as
        well refutes a claim about `any_draw`. Against their mean, 1 / m takes the place of 1 + 1 / m, and the upper
        bound lies as far above L.
        """
        own_low, own_high = self.effect.bounds(self.tail)
        if not self.draws:
            return own_low, own_high
        lead = self.score - mean_of(self.draws) * self.weight
        sampling_reach = lead.value - lead.bounds(self.tail)[0]
        reach = math.hypot(sampling_reach, self._reach_of_the_draws)
        low = min(lead.value - reach, self.effect.value)
        return low, own_high if self.any_draw else lead.value + reach

    @property
    def _reach_of_the_draws(self) -> float:
        """How far above the mean of the `draws` a further draw may lie, or without `any_draw` their true mean."""
        values = np.array([draw.value for draw in self.draws])
        count = len(self.draws)
        level = 1 - self.tail / 2  # It is stricter, since the bound is looked at again after each further draw.
        if self.spread is None:
            deviation = values.std(ddof=1)
            quantile = stdtrit(count - 1, level)
        else:
            deviation = max(self.spread, np.ptp(values))
            quantile = ndtri(level)
        # The mean of the draws has 1 / count of the variance of one draw, and a further draw adds all of its own.
        variances = 1 + 1 / count if self.any_draw else 1 / count
        return self.weight * deviation * quantile * math.sqrt(variances)

    @property
    def verdict(self) -> str:
        """The verdict is supported if the lower bound is above `smallest`, and not supported if the upper is below it.

        Otherwise, or if there is an `obstacle`, it is inconclusive.
        """
        low, high = self.bounds
        if self.obstacle or not (low > self.smallest or high < self.smallest):
            return "inconclusive"
        return "supported" if low > self.smallest else "not supported"


def hangs_on_draws(contrast: Contrast) -> bool:
    """Whether the `contrast` is inconclusive, and many more draws like its own would settle it."""
    if not contrast.draws or contrast.verdict != "inconclusive":
        return False
    return replace(contrast, draws=[*contrast.draws] * 100, spread=None).verdict != "inconclusive"


@dataclass(frozen=True)
class Evidence:
    """What bears on one claim. `finding` gives it in plain words, and `obstacle` says why it cannot be judged.

    With no `contrasts` the claim is not run, and `finding` names what it would need. The contrasts that it `presumes`
    are its positive control. They must hold too, and while one of them is inconclusive, so is the claim.
    `positive_control` says in a clause what that gave, or whatever else shows that the test could have passed.
    `quoted` names the other numbers that those words give, so that the report draws them. A plain number is a share.
    `position` is where in an example the target was read, and `steps` the first and the last of those that hold it.
    `left_out` is a sentence on any rows that were neither fitted nor scored, and `random_controls` the number from
    which a random control was picked. `has_stake` is False if the scores are shares of an amount that may be 0.

    Examples:
        >>> score = wp.scan(X, data)["position"].score()
        >>> evidence = wp.Evidence([wp.Contrast("chance", score, 0.0, 0.05)], f"The R² is {score.value:.2f}.")
    """

    contrasts: Sequence[Contrast]
    finding: str
    site: int | str | None = None
    obstacle: str | None = None
    presumes: Sequence[Contrast] = ()
    positive_control: str | None = None
    quoted: Mapping[str, Estimate | float] = field(default_factory=dict)
    position: int | str | None = None
    steps: tuple[int, int] | None = None
    left_out: str | None = None
    random_controls: int | None = None
    has_stake: bool = True


@dataclass(frozen=True)
class Claim:
    """A `statement`, and the function that gives its `Evidence` from the context once its `experiment` has run.

    It is inconclusive unless every claim that it `requires`, as a positive control, is supported. It is not run if the
    study `lacks` something, and `command` is what would run it. `rule` is the version of the way that it is judged.
    With `each_checkpoint` it is also judged with each earlier checkpoint as `context.model`, for a curve over training.

    Examples:
        >>> def above_a_half(context):
        ...     contrast = wp.Contrast("a half", context.model.scan("position").score(), 0.5, smallest=0.1)
        ...     return wp.Evidence([contrast], "The probe explains most of the position.")
        >>> study = wp.Study("mine", data, claims={"most": wp.Claim("Most of it is read.", above_a_half)})
        >>> wp.run(study, X, out="runs/claim").verdicts["most"]["verdict"]
        'supported'
    """

    statement: str
    evidence: Callable[[Any], Evidence]
    experiment: str = "decode"
    requires: Sequence[str] = ()
    lacks: str | None = None
    command: str | None = None
    rule: int = 1
    each_checkpoint: bool = False


def not_run(claim: Claim, needed: str) -> Verdict:
    sentence = with_options(f"This needs {needed}.")
    verdict = {"verdict": "not run", "claim": claim.statement, "experiment": claim.experiment, "sentence": sentence}
    return verdict | ({"command": claim.command} if claim.command else {})


def judge(title: str, claim: Claim, evidence: Evidence, log: MeasurementLog, clusters: str) -> Verdict:
    """Returns the verdict, with the effect and bounds of the contrast that decides it.

    `clusters` names what intervals leave out.
    """
    if not evidence.contrasts:
        # Its experiment has run, so the command that runs it would change nothing.
        return not_run(replace(claim, command=None), evidence.finding)
    deciding = _worst(evidence.contrasts)
    if evidence.presumes and (presumed := _worst(evidence.presumes)).verdict != "supported":
        deciding = presumed
    verdict: Verdict = _record(deciding) | {"site": evidence.site, "sentence": f"{evidence.finding}."}
    verdict |= {"position": evidence.position} | ({"steps": list(evidence.steps)} if evidence.steps else {})
    verdict |= {name: getattr(evidence, name) for name in ("left_out", "random_controls", "has_stake")}
    if obstacle := _too_little_data(deciding.effect, clusters) or evidence.obstacle or deciding.obstacle:
        verdict |= {"verdict": "inconclusive", "sentence": f"{evidence.finding}, but {obstacle}."}
        verdict["obstacle"] = str(obstacle)
        if isinstance(obstacle, FailedCheck):
            verdict["check"] = obstacle.check
    elif deciding.verdict == "inconclusive":
        verdict["sentence"] += f" {_why_it_is_open(deciding)}."
    if evidence.positive_control:
        verdict["sentence"] += f" As a positive control, {evidence.positive_control}."
    about = {"claim": claim.statement, "experiment": claim.experiment, "rule": claim.rule}
    comparisons = [
        _record(contrast) | {"metric": contrast.score.labels.get("metric"), "presumed": is_presumed}
        for contrasts, is_presumed in ((evidence.contrasts, False), (evidence.presumes, True))
        for contrast in contrasts
    ]
    return verdict | about | {"comparisons": comparisons} | _numbers_behind(title, evidence, log)


def _numbers_behind(title: str, evidence: Evidence, log: MeasurementLog) -> Verdict:
    """The rows of the table that a verdict rests on, and as `figures` every number that it gives, with its name."""
    measurements: list[dict[str, Any]] = []
    figures: dict[Any, dict[str, Any]] = {}

    def add(name: str, term: Estimate | float, condition: str, source: str, metric: str | None) -> dict[str, Any]:
        if isinstance(term, Estimate):
            row = row_of(log, term, term.labels or {"condition": condition, "item": title, "source": source})
            if row not in measurements:
                measurements.append(dict(row))
            metric = term.labels.get("metric", metric)
        else:
            row = {"value": finite(term)}
        figure = {label: row.get(label) for label in _IN_A_FIGURE} | {"name": name, "metric": metric}
        # One number can stand in several contrasts. A control may also be as good as the model, to the last digit.
        place = (*(figure[label] for label in ("value", "metric", "site", "probe")), figure["condition"] or name)
        return figures.setdefault((place, row.get("variant")), figure)

    for contrast in [*evidence.contrasts, *evidence.presumes]:
        name = contrast.comparator
        metric = contrast.score.labels.get("metric")
        add("the model", contrast.score, "model", name, metric)
        add(name, contrast.control, name, name, metric)
        for number, draw in enumerate(contrast.draws, start=1):
            add(f"twin {number}", draw, f"draw {number}", name, metric)
    for name, term in evidence.quoted.items():
        add(name, term, name, "quoted", None if isinstance(term, Estimate) else "share")["name"] = name
    return {"measurements": measurements, "figures": list(figures.values())}


def _worst(contrasts: Sequence[Contrast]) -> Contrast:
    """The contrast with the worst verdict.

    Among equals, one with an obstacle comes first, since more data would not remove that, and then one that lags.
    """

    def standing(one: Contrast) -> tuple[int, bool, bool, float]:
        is_ahead = bool(one.effect.value > one.smallest)
        return _WORST_FIRST.index(one.verdict), not one.obstacle, is_ahead, one.bounds[0] - one.smallest

    return min(contrasts, key=standing)


def _why_it_is_open(contrast: Contrast) -> str:
    """A sentence on why the `contrast` is inconclusive.

    It names no amount of data that would settle it, since that turns on the true effect, which is not known.
    """
    if hangs_on_draws(contrast) or (contrast.draws and replace(contrast, draws=()).verdict != "inconclusive"):
        if len(contrast.draws) == 1:
            return "One untrained network is too few for so small a difference, since another draw might change it"
        more = ". More of them could settle it" if hangs_on_draws(contrast) else ""
        least, most = (pick(draw.value for draw in contrast.draws) for pick in (min, max))
        return f"The draws score from {least:z.3f} to {most:z.3f}, which leaves it open{more}"
    low, high = contrast.bounds
    return (
        f"The lead over {contrast.comparator} lies between {low:z.3f} and {high:z.3f}, which leaves open whether it "
        f"is above {contrast.smallest:g}"
    )


def _record(contrast: Contrast) -> Verdict:
    low, high = contrast.bounds
    figures = {"effect": finite(contrast.effect.value), "low": finite(low), "high": finite(high)}
    bar = {"comparator": contrast.comparator, "smallest": float(contrast.smallest)}
    return {"verdict": contrast.verdict, **figures, **bar}


def _too_little_data(effect: Estimate, clusters: str) -> str | None:
    """An obstacle, if the `effect` rests on too few test clusters.

    `effect.clusters` counts only the replicates that are defined, and R² on a single row is not.
    """
    count = len(effect.replicates) - 1
    if count < Contrast.fewest_clusters:
        singular = re.sub(r"s\b", "", clusters, count=1)
        subject = f"1 test {singular} is" if count == 1 else f"{count} test {clusters} are"
        words = f"{subject} too few to judge by ({Contrast.fewest_clusters} are needed)"
        return FailedCheck.of(
            words, f"the number of test {clusters}", count, "reach", Contrast.fewest_clusters, "count"
        )
    if effect.clusters < Contrast.fewest_clusters:
        return f"the score is undefined on these {count} test {clusters}, as when they all have the same true value"
    return None


def with_positive_controls(claims: Mapping[str, Claim], verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """Returns a verdict for each of the `claims`.

    One is inconclusive unless each earlier claim that it requires is supported.
    """
    settled: dict[str, Verdict] = {}
    for name, claim in claims.items():
        verdict = verdicts.get(name) or not_run(claim, claim.lacks or f"the experiment {claim.experiment}")
        settled[name] = verdict
        failed = [other for other in claim.requires if settled[other]["verdict"] != "supported"]
        if failed and verdict["verdict"] != "not run":
            reason = f"positive control, {failed[0]}, is {settled[failed[0]]['verdict']}"
            overruled = {"verdict": "inconclusive", "sentence": f"{verdict['sentence']} Its {reason}."}
            settled[name] = {"obstacle": f"its {reason}"} | verdict | overruled
    return settled
