"""A run as a report's sections see it. Each study adds its own look-ups."""

from typing import Any

from worldprobe.report.rows import Rows
from worldprobe.runs.folder import Run


class RunSource:
    def __init__(self, run: Run) -> None:
        self.record, self._exhibits = run.record, run.exhibits
        self.rows = Rows.of(run.measurements)

    def measured(self, experiment: str, **labels: Any) -> Rows:
        return self.rows.where(experiment=experiment, **labels)

    def exhibit(self, name: str, **labels: Any) -> Rows:
        return Rows.of(self._exhibits.get(name)).where(**labels)
