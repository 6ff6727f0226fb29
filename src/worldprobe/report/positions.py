"""Texts with named spans: the map of holding and use over sites and positions, and its summary in words."""

from worldprobe.report.blocks import Figure, Panel, View
from worldprobe.report.charts import heatmaps
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import in_words, metric_of
from worldprobe.report.pictures import named_axis
from worldprobe.report.prose import sentence_case
from worldprobe.report.rows import Rows
from worldprobe.report.styles import Scale
from worldprobe.report.view import RunView, ScanRows, site_name

_WHOLE_TEXT = {
    "last": "the last token",
    "first": "the first token",
    "mean": "the mean of all tokens",
    "all": "the mean of all tokens, special ones too",
}
_OTHERS = _WHOLE_TEXT | {"read": "the span that is read"}
_USES = {"share_lost": "Needed: share lost", "share_followed": "Steerable: share followed"}


def position_name(position: str) -> str:
    return _OTHERS.get(position, f"the span {position}")


def _lies_in_picture(site: int | str | None) -> bool:
    """Such a site is scanned beside the reading of the whole text, though it has none of the text's tokens."""
    return str(site).partition(".")[0] in ("vision", "image")


def position_after(site: int | str | None, link: str, position: object) -> str:
    """Returns the words that follow a site's name, such as " of the last token", where " of" is the `link`.

    They are empty for a step's number, and for a site that has no tokens of the text.
    """
    return f"{link} {position_name(position)}" if isinstance(position, str) and not _lies_in_picture(site) else ""


def held_rows(run: RunView, scan: ScanRows) -> Rows:
    return run.measured("locate", variant="by position", item=scan.item, metric=scan.metric)


def other_positions(run: RunView, scan: ScanRows, judged: str) -> str:
    """Returns a sentence for each position but the `judged` one, on the site that validation rows chose there."""
    sentences = []
    rows = held_rows(run, scan).where(condition="model")
    for chosen in run.exhibit("positions", target=scan.item, condition="model"):
        for row in rows.where(position=chosen["position"]):
            if str(row["site"]) == chosen["site"] and row["position"] != judged and row["value"] is not None:
                score = in_words(scan.metric, row["value"])
                place = position_after(row["site"], "At", row["position"]) or "In the picture"
                sentences.append(f"{place}, {site_name(row['site'])} gives {score}.")
    return " ".join(sentences)


def _in_order(run: RunView, rows: Rows) -> list[str]:
    """Returns the positions: the spans in the order of the first text, and then the reading of the whole text."""
    starts = {span["position"]: span["start"] for span in run.exhibit("spans")}
    return sorted(rows.distinct("position"), key=lambda name: (name in _WHOLE_TEXT, starts.get(name, 0)))


def _map(parts: dict[str, Rows], positions: list[str]) -> Figure | None:
    """Draws a heatmap for each of the `parts`. Layers run across, and named sites, which may be many, run down."""
    sites = next(iter(parts.values())).distinct("site")
    scale = Scale(2, (0, 1))
    if all(isinstance(site, int) for site in sites):
        grids = {
            title: {at: {site: rows.where(position=at, site=site).mark() for site in sites} for at in positions}
            for title, rows in parts.items()
        }
        shown = heatmaps(grids, scale)
        return shown and shown | {"plots": [plot | {"height": 32 * len(positions)} for plot in shown["plots"]]}
    grids = {
        title: {
            site_name(site): {place: rows.where(position=at, site=site).mark() for place, at in enumerate(positions)}
            for site in sites
        }
        for title, rows in parts.items()
    }
    shown = heatmaps(grids, scale, "Position")
    across = named_axis(dict(enumerate(positions)), -0.5, len(positions) - 0.5)
    return shown and shown | {"plots": [plot | {"xaxis": across} for plot in shown["plots"]]}


def map_panel(run: RunView, scan: ScanRows, legend: Legend, number: int) -> Panel:
    held = held_rows(run, scan)
    used = run.rows.where(variant="by site", item=scan.item)
    name = f"map-{number}"
    title = f"{sentence_case(scan.title)}, by site and position"
    if not held:
        return Panel(name, title, "", [])
    words, scale = metric_of(scan.metric)
    score = words.partition(":")[0]
    parts = {f"Held: {score}": held.where(condition="model")}
    for twin in run.controls.with_role("twin")[:1]:
        parts[f"Untrained: {score}"] = held.where(condition=twin)
    parts |= {about: used.where(condition="model", metric=metric) for metric, about in _USES.items()}
    positions = _in_order(run, held)
    measured = [(words, scale, held), *((*metric_of(metric), used.where(metric=metric)) for metric in _USES)]
    facets = [
        legend.facet(f"{about}, at {position_name(at)}", scale, _by_site(rows.where(position=at)))
        for about, scale, rows in measured
        for at in positions
    ]
    examples = [f"{span['position']} is “{span['words']}”" for span in run.exhibit("spans")]
    text = next(iter(run.exhibit("spans").distinct("text")), None)
    note = f"In “{text}”, {', '.join(examples)}. " if text else ""
    note += "Each cell has its own probe. Scores below 0 or above 1 have the colour of that end."
    note += " A cell is edited alone, and only if it holds some of the target." if used else ""
    if any(map(_lies_in_picture, held.distinct("site"))):
        note += f" The picture's sites have no words. They are read as means, and stand under “{positions[-1]}”."
    drawn = _map({about: rows for about, rows in parts.items() if rows}, positions)
    reading = "A word often holds its own target in an untrained network too. An edit shows where it is read from."
    return Panel(name, title, reading, [View(drawn, [table("The numbers", facets, "Site")], note)])


def _by_site(rows: Rows) -> dict[str, Rows]:
    return {site_name(site): rows.where(site=site) for site in rows.distinct("site")}
