"""From comparisons to a verdict. A claim holds only if all of its comparisons do, so none needs correcting for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from worldprobe.analysis.jackknife import Estimate
from worldprobe.studies.notes import finite

TAIL = 0.01
FEWEST_OBJECTS = 20
# For an agent and for a table, in R² or accuracy: above a floor, the most that an MLP may add, and ahead of a rival.
READABLE, MLP_MAY_ADD, LEAD = 0.05, 0.05, 0.02


@dataclass(frozen=True)
class Comparison:
    """The model's statistic less that of the `comparator`, and the `smallest` such effect that counts."""

    comparator: str
    effect: Estimate
    smallest: float

    @property
    def verdict(self) -> str:
        low, high = self.effect.bounds(TAIL)
        return "supported" if low > self.smallest else "not supported" if high < self.smallest else "inconclusive"

    def record(self) -> dict[str, Any]:
        low, high = self.effect.bounds(TAIL)
        figures = {"effect": finite(self.effect.value), "low": finite(low), "high": finite(high)}
        return {"verdict": self.verdict, **figures, "comparator": self.comparator, "smallest": self.smallest}


@dataclass(frozen=True)
class Evidence:
    """What bears on one claim. `finding` gives it in plain words, and `obstacle` says why it cannot be judged."""

    comparisons: Sequence[Comparison]
    finding: str
    site: int | str
    obstacle: str | None = None


def _too_little_data(effect: Estimate, resampled: str) -> str | None:
    """`effect.objects` counts only the replicates that are defined, and R² on a single row is not."""
    count = len(effect.replicates) - 1
    if count < FEWEST_OBJECTS:
        subject = f"1 test {resampled.removesuffix('s')} is" if count == 1 else f"{count} test {resampled} are"
        return f"{subject} too few to judge by ({FEWEST_OBJECTS} are needed)"
    if effect.objects < FEWEST_OBJECTS:
        return f"the score is undefined on these {count} test {resampled}, as when they all have the same true value"
    return None


def judge(evidence: Evidence, resampled: str = "objects") -> dict[str, Any]:
    """The verdict, with the effect and one-sided 99% bounds of the comparison that decides it."""
    order = ("not supported", "inconclusive", "supported")
    deciding = min(
        evidence.comparisons, key=lambda one: (order.index(one.verdict), one.effect.bounds(TAIL)[0] - one.smallest)
    )
    record = deciding.record() | {"site": evidence.site, "sentence": f"{evidence.finding}."}
    obstacle = _too_little_data(deciding.effect, resampled) or evidence.obstacle
    if obstacle:
        record |= {"verdict": "inconclusive", "sentence": f"{evidence.finding}, but {obstacle}."}
    return record | {"comparisons": [comparison.record() for comparison in evidence.comparisons]}


def not_run(claim: str, experiment: str, needed: str, command: str | None = None) -> dict[str, Any]:
    record = {"verdict": "not run", "claim": claim, "experiment": experiment, "sentence": f"This needs {needed}."}
    return record | ({"command": command} if command else {})
