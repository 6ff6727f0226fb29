"""What the report shows of any run, from its folder alone. A study's own figures go between."""

from dataclasses import replace

from worldprobe.report import planes
from worldprobe.report.answers import RunFacts, standard_overview
from worldprobe.report.blocks import Cell, Contents, Line, Overview, Panel, Section, Table, View
from worldprobe.report.boards import boards
from worldprobe.report.cards import labels_text, read_cards, value_cell
from worldprobe.report.charts import figure
from worldprobe.report.dynamics import dynamics_section
from worldprobe.report.evidence import evidence_section
from worldprobe.report.finding import finding_panel
from worldprobe.report.geometry import shape_section, transfer_section
from worldprobe.report.legend import Legend
from worldprobe.report.locating import locating_section
from worldprobe.report.prose import by_verdict, tally
from worldprobe.report.provenance import language_model_facts
from worldprobe.report.rows import Rows
from worldprobe.report.scores import scores_section
from worldprobe.report.styles import distinct_series
from worldprobe.report.tuning import tuning_section
from worldprobe.report.use import use_section
from worldprobe.report.view import RunView, site_name
from worldprobe.store.folder import Run

_EVERY_RUNS = ("seed", "controls", "revision", "dtype")


def plain_contents(run: Run) -> Contents:
    """Returns the facts of a study that has no figures of its own."""
    record = run.record
    view = RunView(run)
    facts = language_model_facts(run) if "depth" in record["model"] else {"Subject": record["model"]["name"]}
    facts |= {f"Setting: {name}": str(value) for name, value in record["settings"].items() if name not in _EVERY_RUNS}
    return Contents(record["model"]["name"], view.steps if len(view.steps) > 1 else [], [], facts, "Training step")


def plain_overview(run: Run) -> Overview:
    claims = by_verdict(run.record["verdicts"])
    groups = [f"{verdict.capitalize()}: {', '.join(names)}." for verdict, names in claims.items() if names]
    paragraph = " ".join([tally(claims), *groups]) if groups else "The study makes no claim, and only measures."
    return standard_overview(RunFacts(RunView(run)), [paragraph])


def with_general_parts(view: RunView, own: Contents, legend: Legend | None, pictures: dict[str, View]) -> Contents:
    """Returns the study's `own` contents, with the sections that every run has before and after them."""
    record = view.record
    drawn = Rows([row for row in view.rows if row["experiment"] != "claims"])
    # A table draws its own predictions.
    with_readings = not (view.exhibit("points") or view.exhibit("confusion"))
    legend = legend or Legend.of(drawn, view.controls)
    facts = {
        "Seed": str(record["seed"]),
        "Experiments": ", ".join(record["experiments"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
    }
    return replace(
        own,
        question=record["question"],
        picture=finding_panel(view, legend, pictures),
        key=[*legend.key(drawn), *own.key],
        sections=[
            evidence_section(read_cards(record["verdicts"]), legend, view.controls),
            scores_section(view, legend),
            *own.sections,
            locating_section(view, legend, with_readings),
            shape_section(view, legend),
            tuning_section(view, legend),
            transfer_section(view),
            use_section(view, legend),
            dynamics_section(view),
            _plots_section(view),
            _table_section(view),
        ],
        method=own.method | facts,
    )


def _plots_section(run: RunView) -> Section:
    every = run.exhibit("plots")
    panels = []
    for number, title in enumerate(every.distinct("title")):
        records = every.where(title=title)
        plots = []
        names = dict.fromkeys(name for record in records for name in record["names"])
        looks = distinct_series(names)
        for record in records:
            pairs = list(zip(record["points"], record["names"], strict=True))
            clouds = [planes.cloud(one, [at for at, name in pairs if name == one.name], 9) for one in looks]
            place = [record.get("condition"), None if record.get("site") is None else site_name(record["site"])]
            plots.append(planes.plane(", ".join(filter(None, place)), clouds, planes.reach(record["points"])))
        panels.append(
            Panel(f"plot-{number + 1}", title, records.records[0]["caption"], [View(figure(plots, looks, 220))])
        )
    for number, record in enumerate(run.exhibit("boards")):
        drawn = View(boards(record["grids"], record["classes"], 3))
        panels.append(Panel(f"boards-{number + 1}", record["title"], record["caption"], [drawn]))
    return Section(["plots"], "The study's figures", "The study drew these itself.", panels)


def _table_section(run: RunView) -> Section:
    groups: dict[str, list[Line]] = {}
    for row in run.rows:
        groups.setdefault(row["experiment"], []).append(
            Line(labels_text(row), [value_cell(row), Cell(f"{row['n']:,}")])
        )
    listed = View(tables=[Table("The table", ["Value", "Rows"], groups, "Measurement")])
    panel = Panel("every-row", "Row by row", "These are all the rows of measurements.csv.", [listed])
    return Section(["measurements"], "The measurements", "Every figure and verdict is drawn from this table.", [panel])
