"""A policy's page: that of any network, with its returns after each edit and the paths that it then takes."""

from dataclasses import replace
from typing import Any

from worldprobe.report import examine, planes
from worldprobe.report.blocks import Contents, Panel, Section, View
from worldprobe.report.charts import Plot, figure, labelled_dots, trace
from worldprobe.report.facets import Facet, table
from worldprobe.report.figures import StudyFigures
from worldprobe.report.legend import usual
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import GREEN, INK, ORANGE, Scale, Series
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

_RESTORED = {
    "own state": Series("Its own state", GREEN, "diamond", "solid"),
    "unedited": Series("Another episode's state", ORANGE, "square", "dash"),
    "model": usual("model", name="The same, with this part put back"),
    "random": usual("random", name="The same, with the best random edit"),
}
_ERASED = {
    "unedited": usual("unedited", name="Nothing erased"),
    "model": usual("model", name="This part erased"),
    "random": usual("random", name="The worst random edit"),
    "constant": usual("constant", name="A player that sees nothing"),
}
_SPLICE = Series("Where the state is exchanged", INK, "circle-open", "solid")
# Paths often coincide, so each is narrower than the one beneath it.
_WIDTHS = {"own state": 9, "unedited": 4.5, "model": 2}
_PATH_PIXELS = 150


def _returns(rows: Rows, looks: dict[str, Series]) -> View:
    marks = {series: rows.where(metric="return", condition=condition).mark() for condition, series in looks.items()}
    facet = Facet("The mean return", Scale(3), {one.name: {one: mark} for one, mark in marks.items() if mark})
    return View(labelled_dots([facet], 1), [table("The numbers", [facet], aside=True)]) if facet.lines else View()


def _in_words(values: list[float]) -> str:
    shown = ", ".join(f"{value:g}" for value in values[:3]) + (", ..." if len(values) > 3 else "")
    return shown if len(values) == 1 else f"({shown})"


def _places(points: list[list[float]]) -> dict[str, list[float]]:
    """Each point is [step, x, y], or [step, value] to be drawn against the step."""
    return {"x": [point[-2] for point in points], "y": [point[-1] for point in points]}


def _path(record: Record) -> dict[str, Any]:
    series = _RESTORED[record["condition"]]
    width = _WIDTHS[record["condition"]]
    points = record["points"]
    line = {"color": series.colour, "width": width, "dash": "solid"}
    sizes = [0] * (len(points) - 1) + [9 + width]
    marker = {"color": series.colour, "symbol": series.symbol, "size": sizes, "opacity": 1, "line": {"width": 0}}
    hover = [f"{series.name}\nStep {point[0]}, of an episode that returns {record['earned']:.3g}" for point in points]
    return trace(series, mode="lines+markers", line=line, marker=marker, hovertext=hover, **_places(points))


def _episode_plot(records: Rows, every: dict[str, list[float]], names: list[str]) -> Plot:
    own = records.records[0]
    exchanged = [point for point in own["points"] if point[0] > own["step"]][:1]
    traces = [*map(_path, records), trace(_SPLICE, 14, hovertext=_SPLICE.name, **_places(exchanged))]
    title = f"{own['target']} is {_in_words(own['truth'])}, and the donor's {_in_words(own['donor_truth'])}"
    axes = {
        f"{axis}axis": {"range": _with_room(values), "nticks": 6, "title": {"text": name}}
        for (axis, values), name in zip(every.items(), names, strict=True)
    }
    return {"title": title, "traces": traces, "height": _PATH_PIXELS} | axes


def _with_room(values: list[float]) -> list[float]:
    return planes.span(planes.span(values))


def _never_part(records: Rows) -> bool:
    """Whether each episode takes one course from all three states, as it does if no action moves what is followed."""
    episodes = (records.where(episode=episode) for episode in records.distinct("episode"))
    return all(record["points"] == own.records[0]["points"] for own in episodes for record in own)


def _paths(records: Rows) -> View:
    points = [point for record in records for point in record["points"]]
    if not points or _never_part(records):
        return View()
    name = records.records[0]["follows"] or "the action"
    names = ["Step", name] if len(points[0]) == 2 else [f"{name}[0]", f"{name}[1]"]
    episodes = records.distinct("episode")
    plots = [_episode_plot(records.where(episode=one), _places(points), names) for one in episodes]
    key = [*(_RESTORED[condition] for condition in _WIDTHS), _SPLICE]
    note = (
        f"Each line follows {name}, and its marker is the end. These are the first test episodes whose donor differs."
    )
    return View(figure(plots, key, 230), note=note)


def _guide_reading(records: Rows) -> str:
    reading = "The effect is the gain in return over the other episode's state as it is."
    if not (records and _never_part(records)):
        return reading
    return (
        f"{reading} No paths are drawn, since {records.records[0]['follows'] or 'the action'} took the same course "
        "from all three states. To follow something that the actions move, give examine_policy a path."
    )


def _play_section(view: RunView) -> Section:
    panels = []
    for number, target in enumerate((one["name"] for one in view.record["examples"]["targets"]), start=1):
        paths = view.exhibit("policy paths", target=target)
        panels += [
            Panel(
                f"paths-{number}",
                f"Paths before and after {target} is put back",
                "If the part guides the policy, the edited path leaves the donor's way and follows its own.",
                [_paths(paths)],
            ),
            Panel(
                f"guide-{number}",
                f"Putting {target} back",
                _guide_reading(paths),
                [_returns(view.measured("guide", variant="chosen", item=target), _RESTORED)],
            ),
            Panel(
                f"played-{number}",
                f"Playing with {target} erased",
                "The part is erased at every step, and the policy acts on what is left.",
                [_returns(view.measured("erase", variant="chosen", item=target), _ERASED)],
            ),
        ]
    opening = (
        "The policy plays while its states are edited, and the return says what that does. To test whether a "
        "part guides it, an episode goes on from the state that the policy had in another episode, its donor."
    )
    return Section(["guide"], "Whether it guides behaviour", opening, panels)


def _contents(run: Run) -> Contents:
    played = run.record["environment"]
    general = examine.examine_contents(run)
    actions = "its likeliest actions" if run.record["settings"]["deterministic"] else "actions drawn from its outputs"
    facts = {
        "Environment": f"{played['name']}, which {'replays' if played['replays'] else 'does not replay'} from its seed",
        "Episodes": (
            f"{played['episodes']:,} of {played['shortest']:,} to {played['longest']:,} steps, with {actions}. "
            f"The mean return is {played['mean_return']:.3g}"
        ),
    }
    sections = [_play_section(RunView(run))]
    return replace(
        general, subject=f"{general.subject} in {played['name']}", sections=sections, method=facts | general.method
    )


def _splits(run: Run) -> str:
    counts = "{train:,} training, {validation:,} validation and {test:,} test".format(**run.record["examples"]["split"])
    played = f"It played {counts} episodes of {run.record['environment']['name']}, each from a seed of its own."
    scored = "Erasures and restored states were scored by the return that it then earned."
    if loss := run.record["examples"].get("loss"):
        scored += f" For other edits, the loss was {loss}."
    return f"{examine.what_was_examined(run)} {played} {scored}"


POLICY = StudyFigures(examine.examine_overview, _contents, _splits, terms=examine.terms)
