"""What a table run found, in plain words."""

from typing import Any

from worldprobe.report.answers import RunFacts, standard_overview
from worldprobe.report.blocks import Overview
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run
from worldprobe.tables.figures.predictions import predicted_targets


def _error(source: RunView, target: dict[str, Any]) -> str:
    """Returns a sentence on how far off the predictions of a place, a date or a number are."""
    (scan,) = (scan for scan in source.scans() if scan.item == target["name"])
    rows = scan.at_chosen_sites.where(item=target["name"], condition="model", probe="ridge")
    if median := rows.where(metric="median_km").mark():
        return f"Half of the test places are put within {median.value:,.0f} km."
    if mean := rows.where(metric="mae").mark():
        size = f"{mean.value:,.0f}" if mean.value >= 1000 else f"{mean.value:.3g}"
        return f"On average, {target['name']} is off by {size}{' years' if target['kind'] == 'date' else ''}."
    return ""


def table_overview(run: Run) -> Overview:
    source = RunView(run)
    table = run.record["table"]
    paragraphs = [[_error(source, target) for target in predicted_targets(source)], table["notes"], [table["credit"]]]
    texts = [text for sentences in paragraphs if (text := " ".join(filter(None, sentences)))]
    return standard_overview(RunFacts(source), texts)
