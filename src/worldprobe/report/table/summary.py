"""What a table run found, in plain words."""

from typing import Any

from worldprobe.report.prose import by_verdict, tally
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run


def _answer(name: str, verdicts: dict[str, Any]) -> str:
    decodable, linear, learned = (verdicts[f"{name}_{kind}"]["verdict"] for kind in ("decodable", "linear", "learned"))
    if decodable == "not supported":
        return f"A linear probe finds too little sign of {name}."
    if decodable != "supported":
        return f"This run does not settle whether a linear probe reads {name}."
    against = {
        "supported": ", better than from the controls",
        "not supported": ", but a control does about as well",
        "inconclusive": ", but not clearly better than from the controls",
        "not run": ", and no untrained control was run",
    }
    return f"A linear probe reads {name}{against[learned]}." + " Part of the code is not linear." * (
        linear == "not supported"
    )


def _error(source: RunView, target: dict[str, Any]) -> str:
    (scan,) = (scan for scan in source.scans() if scan.item == target["name"])
    rows = scan.at_chosen_sites.where(item=target["name"], condition="model", probe="ridge")
    if median := rows.where(metric="median_km").mark():
        return f"Half of the test places are put within {median.value:,.0f} km."
    if mean := rows.where(metric="mae").mark():
        size = f"{mean.value:,.0f}" if mean.value >= 1000 else f"{mean.value:.3g}"
        return f"On average, {target['name']} is off by {size}{' years' * (target['kind'] == 'date')}."
    return ""


def table_summary(run: Run) -> list[str]:
    source, verdicts, table = RunView(run), run.record["verdicts"], run.record["table"]
    answers = [_answer(target["name"], verdicts) for target in table["targets"]]
    counts = table["rows"]
    split = (
        f"Split {table['split']}: {counts['train']:,} training, {counts['validation']:,} validation and "
        f"{counts['test']:,} test rows."
    )
    errors = [_error(source, target) for target in table["targets"]]
    paragraphs = [[*answers, tally(by_verdict(verdicts))], [split, *errors], table["notes"], [table["credit"]]]
    return [text for sentences in paragraphs if (text := " ".join(filter(None, sentences)))]
