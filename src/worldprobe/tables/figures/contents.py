"""The table study's page: its sections in order, its key, and how the run was made."""

from typing import Any

from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.report.blocks import Contents, View
from worldprobe.report.citations import Citation
from worldprobe.report.provenance import ContentKey, language_model_facts
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run, read_predictions
from worldprobe.tables.figures.neurons import neurons_section
from worldprobe.tables.figures.predictions import predicted_targets, predicted_view, predictions_section

CITATION = Citation(["Gurnee, Wes", "Tegmark, Max"], "Language Models Represent Space and Time", "2310.02207")
_TOKENS = {
    "last": "the name's last token",
    "mean": "the mean over the name's tokens",
    "first": "the class token",
    "all": "the mean over the name's tokens, or without a template over all tokens",
}
_PATCHES = dict.fromkeys(["last", "first"], "the class token, or without one the whole map") | {
    "mean": "the mean over the patches"
}


def _method(run: Run) -> dict[str, str]:
    settings, table, model = (run.record[name] for name in ("settings", "table", "model"))
    if settings["model"]:
        subject = language_model_facts(run) | {
            "Prompt": settings["template"] or f"{{{settings['text']}}}",
            "Read at": (_PATCHES if model.get("reads") == "images" else _TOKENS)[settings["at"]],
        }
    else:
        widths = ", ".join(f"{site} ({width:,})" for site, width in model["widths"].items())
        subject = {"Activations": model["name"], "Sites and widths": widths}
    return subject | {
        "Table": f"{table['name']}. {table['credit']}".strip(),
        "Targets": ", ".join(f"{target['name']} ({target['kind']})" for target in table["targets"]),
        "Rows": ", ".join(f"{side}: {count:,}" for side, count in table["rows"].items()),
        "Split": table["split"],
        "Preset": settings["preset"],
        "Intervals": f"95%, by leaving out test rows, with those of one {settings['group'] or 'text'} together",
    }


def table_contents(run: Run) -> Contents:
    view = RunView(run)
    subject = f"{run.record['model']['name']}, on {run.record['table']['name']}"
    return Contents(subject, [], [predictions_section(run), neurons_section(view)], _method(run))


def splits(run: Run) -> str:
    table = run.record["table"]
    counts = "{train:,} training, {validation:,} validation and {test:,} test rows".format(**table["rows"])
    facts = _method(run)
    sentences = [f"The rows of {table['name']} were split {table['split']}, into {counts}.", *table["notes"]]
    if "Prompt" in facts:
        sentences.append(
            f"{run.record['model']['name']} was given “{facts['Prompt']}”, and read at {facts['Read at']}."
        )
    if "loss" in table:
        sentences.append(f"The loss was {table['loss']}.")
    return " ".join(sentences)


def pictures(run: Run) -> dict[str, View]:
    """A place is best seen on a map."""
    view = RunView(run)
    return {one["name"]: predicted_view(view, one) for one in predicted_targets(view) if one["kind"] == "place"}


def terms(run: Run) -> dict[str, Any]:
    table = run.record["table"]
    settings = run.record["settings"]
    return {
        "list of targets": ", ".join(target["name"] for target in table["targets"]),
        "prompts and values": ContentKey(table["content"]),
        "split": table["split"],
        "sample": settings["rows"] or "all rows",
        "reading": settings["at"] or "given activations",
    }


def test_rows(run: Run) -> str | None:
    """Returns a hash of the test rows' true values, which does not depend on the model or on how they were chosen."""
    try:
        truth = read_predictions(run).query("split == 'test'").filter(regex="^true_")
    except InputError:
        return None
    return digest(run.record["settings"]["hold_out"] is None, truth.to_json(orient="records"))
