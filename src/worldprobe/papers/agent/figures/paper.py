"""The paper's protocol beside its published figures, and what each departure from it does."""

from dataclasses import replace
from functools import partial

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.view import R2, SITES, TARGETS, by_site, facet
from worldprobe.report.citations import Citation
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.styles import BLUE, INK, NUMBER, RED, SLATE, Series
from worldprobe.report.view import RunView

CITATION = Citation(
    ["Nonaka, Hiroshi", "Imadate, Asato", "Ogawa, Tatsuya"],
    "Investigating the Understanding of Spatio-temporal Information in World Models",
)
PAPER = (
    Series("Paper, at 1.1", INK, "star", meaning=f"{CITATION}: the default size, presumably after 1.1 million steps."),
    Series("Paper, at 1.6", SLATE, "star-open", meaning="The same, presumably after 1.6 million steps."),
)

# Each line is deter and stoch at 1.1, and then at 1.6.
_PUBLISHED = {
    ("ridge", "x", "r2"): (-6.5e-4, 0.21, -5.9e-3, 0.24),
    ("ridge", "y", "r2"): (-5.6e-5, 0.23, -9.4e-4, 0.23),
    ("ridge", "position", "r2"): (-3.5e-4, 0.22, -3.4e-3, 0.23),
    ("ridge", "x", "mae"): (8.4, 7.3, 9.5, 8.0),
    ("ridge", "y", "mae"): (8.6, 7.8, 9.7, 8.2),
    ("ridge", "position", "mae"): (8.5, 7.5, 9.6, 8.1),
    ("ridge", "position", "rmse"): (11.6, 10.3, 12.3, 10.8),
    ("mlp", "x", "r2"): (-1.9e-3, 0.22, -2.4e-3, 0.25),
    ("mlp", "y", "r2"): (-1.1e-4, 0.25, -7.4e-3, 0.24),
    ("mlp", "position", "r2"): (-1.0e-3, 0.23, -4.9e-3, 0.24),
    ("mlp", "position", "mae"): (8.5, 7.4, 9.6, 8.1),
    ("mlp", "position", "rmse"): (11.7, 10.2, 12.3, 10.7),
    ("ridge", "time", "r2"): (-4.8e-4, 3.3e-4, -2.3e-3, -8.9e-4),
    ("ridge", "time", "mae"): (65.9, 65.8, 63.5, 63.5),
    ("ridge", "time", "rmse"): (75.6, 75.6, 73.7, 73.7),
    ("mlp", "time", "r2"): (-3.4e-4, 5.6e-3, -4.5e-3, -2.6e-2),
    ("mlp", "time", "mae"): (65.9, 65.4, 63.6, 64.2),
    ("mlp", "time", "rmse"): (75.6, 75.4, 73.8, 74.6),
}
_TABLES = {
    "Position, ridge (Table 3)": ("ridge", "position"),
    "Position, MLP (Table 4)": ("mlp", "position"),
    "Step, ridge (Table 5)": ("ridge", "time"),
    "Step, MLP (Table 6)": ("mlp", "time"),
    "Episode, ridge (Table 5)": ("ridge", "episode"),
    "Episode, MLP (Table 6)": ("mlp", "episode"),
}
_PROTOCOLS = {
    ("lone_frames", "rows"): Series("Single frames, random rows (the paper's)", RED, "square-open"),
    ("with_history", "rows"): Series("History, random rows", BLUE, "circle-open"),
    ("lone_frames", "episodes"): Series("Single frames, by episode", RED, "square"),
    ("with_history", "episodes"): Series("History, by episode (ours)", BLUE, "circle"),
}


def _table(probe: str, target: str, is_crafter: bool, rows: Rows) -> list[Facet]:
    items = {"x": " of x", "y": " of y", target: " of both"} if target == "position" else {target: ""}
    wanted = [(item, metric) for metric in ("r2", "mae") for item in items] + [(target, "rmse")]
    facets = []
    for item, metric in wanted:
        title, scale = ("R²", R2) if metric == "r2" else (metric.upper(), NUMBER)
        own = facet(title + items[item], scale, by_site(rows.where(probe=probe, item=item, metric=metric)))
        lines = {label: dict(marks) for label, marks in own.lines.items()}
        published = _PUBLISHED.get((probe, item.replace("episode", "time"), metric), ())
        # An error in tiles or steps depends on the size of the world, so only R² carries over to another.
        for place, value in enumerate(published if is_crafter or metric == "r2" else ()):
            lines.get(("deter", "stoch")[place % 2], {})[PAPER[place // 2]] = Mark(value)
        facets.append(replace(own, lines=lines))
    return facets


def _protocols(rows: Rows) -> list[Facet]:
    def marks(own: Rows) -> dict[Series, Mark]:
        found = {series: own.where(variant=view, split=by).mark() for (view, by), series in _PROTOCOLS.items()}
        return {series: mark for series, mark in found.items() if mark}

    return [
        Facet(f"{name}: R²", R2, {site: marks(rows.where(item=item, site=site)) for site in (*SITES, "pixels")}, 0)
        for item, name in TARGETS.items()
    ]


def _constant_sites(source: RunView) -> str:
    """Which of the agent's sites are the same for every single frame, and why. Empty if none is."""
    sites = source.exhibit("constant", condition="model").distinct("site")
    sentences = []
    if "deter" in sites:
        sentences.append(
            "On single frames deter is constant, because it is computed before the frame is seen. "
            "Its R² of about 0 there says nothing about the agent."
        )
    if others := [site for site in sites if site != "deter"]:
        sentences.append(f"At some checkpoint {', '.join(others)} does not respond to the frame, and so is constant.")
    return " ".join(sentences)


def paper_topic(source: RunView) -> Topic:
    frames = source.record["frames"]
    origin = {
        "training": "kept during training, one in every 100 steps",
        "episodes": "drawn from the recorded episodes, as the agent has no probing set of 100 frames or more",
    }[frames["lone_from"]]
    tables = Chart(
        "tables",
        "The paper's Tables 3 to 6",
        "Stars are the published figures, for a far larger agent on its own frames of Crafter.",
        source.measured("decode", variant="paper"),
        {name: partial(_table, *table, "environment" not in source.record) for name, table in _TABLES.items()},
        note="The paper calls its time target both elapsed time and episode count, so its figures stand beside both. "
        "It captions Tables 5 and 6 alike, and Table 5 is taken here as ridge.",
    )
    opening = (
        f"The agent sees {frames['lone']:,} frames one by one, with no history. They were {origin}. "
        f"Rows are split 80/20 at random. {_constant_sites(source)}"
    )
    return Topic("paper", "The paper's protocol", opening, [tables])


def protocols_topic(source: RunView) -> Topic:
    chart = Chart(
        "changes",
        "From the paper's protocol to ours",
        "From red to blue is what history adds; from hollow to filled is what a split by episode takes away.",
        source.measured("protocols"),
        {"All sites": _protocols},
        own=list(_PROTOCOLS.values()),
    )
    opening = (
        "The same frames and the same ridge probe, under four protocols. Rows split at random leak: each episode has "
        "its own map, and a probe that has seen part of it can recognise the rest."
    )
    return Topic("protocols", "What each change does", opening, [chart])
