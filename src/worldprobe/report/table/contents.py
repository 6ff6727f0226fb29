"""The table study's page: its sections in order, its key, and how the run was made."""

from worldprobe.report.blocks import Contents
from worldprobe.report.provenance import language_model_facts, versions
from worldprobe.report.table.predictions import predictions_section
from worldprobe.report.table.scores import neurons_section, scores_section
from worldprobe.report.table.source import PROBES, Source
from worldprobe.runs.folder import Run

_TOKENS = {"last": "the name's last token", "mean": "the mean over the name's tokens"}


def _method(run: Run) -> dict[str, str]:
    settings, table, model = (run.record[name] for name in ("settings", "table", "model"))
    if settings["model"]:
        subject = language_model_facts(run) | {
            "Prompt": settings["template"] or f"{{{settings['text']}}}",
            "Read at": _TOKENS[settings["at"]],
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
        "Seed": str(settings["seed"]),
        "Intervals": f"95%, by leaving out test rows, with those of one {settings['group'] or 'text'} together",
        "Versions": versions(run),
    }


def table_contents(run: Run) -> Contents:
    source = Source(run)
    key = [series for (name, probe), series in PROBES.items() if source.decoded.where(condition=name, probe=probe)]
    sections = [scores_section(source), predictions_section(source), neurons_section(source)]
    question = f"Does it hold a linear model of {' and '.join(target['name'] for target in source.targets)}?"
    subject = f"{run.record['model']['name']}, on {run.record['table']['name']}"
    return Contents(question, subject, [], key, sections, _method(run))
