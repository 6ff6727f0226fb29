"""How much the table study does, and what makes one of its runs another."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class TablePreset:
    most_rows: int | None
    cities: int | None
    decays: tuple[float, ...]  # Of the MLP's weights, to choose among.


PRESETS = {
    "smoke": TablePreset(most_rows=300, cities=4_000, decays=(0.1,)),
    "quick": TablePreset(most_rows=None, cities=4_000, decays=(0.1,)),
    "paper": TablePreset(most_rows=None, cities=None, decays=(0.01, 0.03, 0.1, 0.3)),
}


@dataclass(frozen=True)
class TableSettings:
    """`model`, `revision`, `dtype` and `at` are None where the user gave the activations."""

    model: str | None
    revision: str | None
    dtype: str | None
    at: str | None
    text: str | None
    template: str | None
    split: str | None
    group: str | None
    hold_out: str | None
    rows: int | None
    layers: list[int | str]
    preset: str
    seed: int
    controls: bool
    time: str | None
    answer: str | None = None

    @property
    def record(self) -> dict[str, Any]:
        """`time` and `answer` stand in it only if given, so that a run of an earlier release is still the same run."""
        return {name: value for name, value in asdict(self).items() if name not in ("time", "answer") or value}
