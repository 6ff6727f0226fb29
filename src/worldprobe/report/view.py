"""A run as a report's sections see it. A study's own figures may add look-ups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from worldprobe.report.blocks import View
from worldprobe.report.rows import Rows
from worldprobe.store.folder import CONTROLS, Run

_RIVALS = ("twin", "inputs", "null")


class RecordedControl(NamedTuple):
    role: str | None
    description: str


class Controls:
    """The role and the description of each control of a run, by the name of its condition."""

    def __init__(self, recorded: Mapping[str, Mapping[str, Any]]) -> None:
        self._controls = {name: RecordedControl(one["role"], one["description"]) for name, one in recorded.items()}

    def __contains__(self, condition: str | None) -> bool:
        return condition in self._controls

    def role(self, condition: str | None) -> str | None:
        return self._controls[condition].role if condition in self._controls else None

    def with_role(self, role: str) -> list[str]:
        return [name for name, control in self._controls.items() if control.role == role]

    def description(self, condition: str | None) -> str | None:
        return self._controls[condition].description if condition in self._controls else None

    def rival(self, condition: str | None) -> str | None:
        """The description of a control that a probe's score must lead, and None for any other condition."""
        return self.description(condition) if self.role(condition) in _RIVALS else None

    def has_sites(self, condition: str | None) -> bool:
        """The inputs and the outputs belong to no site of the network."""
        return self.role(condition) not in ("inputs", "outputs")


@dataclass(frozen=True)
class ScanRows:
    """One target's scores: its `rows` at every site under all conditions, and the site that each has `chosen`."""

    title: str
    item: str
    metric: str
    columns: list[str]
    chance: float | None
    rows: Rows
    chosen: Rows

    @property
    def at_chosen_sites(self) -> Rows:
        def place(row: dict[str, Any]) -> tuple:
            return row["condition"], row.get("probe"), row.get("checkpoint"), str(row["site"])

        chosen = set(map(place, self.chosen))
        return Rows([row for row in self.rows if place(row) in chosen])


class RunView:
    def __init__(self, run: Run) -> None:
        self.record = run.record
        self._exhibits = run.exhibits
        self.controls = Controls(run.record[CONTROLS])
        self.rows = Rows.of(run.measurements)
        self.steps: list[int] = sorted(self.rows.distinct("checkpoint"))

    def measured(self, experiment: str, **labels: Any) -> Rows:
        return self.rows.where(experiment=experiment, **labels)

    def exhibit(self, name: str, **labels: Any) -> Rows:
        return Rows.of(self._exhibits.get(name)).where(**labels)

    def scans(self) -> list[ScanRows]:
        every = self.exhibit("scans")
        scans = []
        for title, where in dict.fromkeys((one["title"], tuple(one["where"].items())) for one in every):
            chosen = every.where(title=title, where=dict(where))
            item, metric, columns, chance = [
                chosen.records[0][name] for name in ("item", "metric", "columns", "chance")
            ]
            # Rows with a label that only other scans have belong to those.
            others = dict.fromkeys(name for one in every if one["where"].items() >= set(where) for name in one["where"])
            if rows := self.rows.where(**others | dict(where)):
                chance = self._chance(item, metric) if chance is None else chance
                scans.append(ScanRows(title, item, metric, columns, chance, rows, chosen))
        return scans

    def _chance(self, item: str, metric: str) -> float | None:
        """Returns what a probe scores by always giving the same answer."""
        if metric in ("r2", "skill"):
            return 0
        return next(iter(self.rows.where(condition="constant", item=item, metric=metric).distinct("value")), None)

    def newest(self, rows: Rows) -> Rows:
        return at_step(rows, self.steps[-1]) if self.steps else rows

    def by_step(self, rows: Rows, view: Callable[[Rows], View], choice: str | None = None) -> list[View]:
        """A view for each checkpoint, if there are several."""
        if len(self.steps) < 2:
            return [view(rows).at(None, choice)] if rows else []
        return [view(at_step(rows, step)).at(step, choice) for step in self.steps if rows]


def at_step(rows: Rows, step: int) -> Rows:
    """One checkpoint's rows, and those of the controls that all checkpoints share."""
    return Rows([row for row in rows if row.get("checkpoint") in (step, None)])


def site_name(site: int | str) -> str:
    is_layer = str(site).isdecimal() and str(int(site)) == str(site)
    return f"layer {site}" if is_layer else str(site)
