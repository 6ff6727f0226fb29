"""What an ordinary Crafter episode ties together, taken apart."""

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.view import R2, TARGETS, facet
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Rows
from worldprobe.report.view import RunView

_MOVES = {"free": "A free move", "blocked": "A blocked move"}
_UNTIED = {
    "position": "Position on the map",
    "displacement": "Displacement from the start",
    "time": "Step in the episode",
    "time_of_day": "Time of day",
}
_PLAYERS = {"wander": "Played by the wanderer", "agent": "Played by the agent"}


def _moves(rows: Rows) -> list[Facet]:
    advance = rows.where(metric="advance").each("item", _MOVES | {"difference": "Their difference"})
    return [
        facet("Tiles that the reading advances", R2, advance),
        facet("R² of position, just after", R2, rows.where(metric="r2").each("item", _MOVES)),
    ]


def blocked_topic(source: RunView) -> Topic:
    share = source.measured("blocked", metric="share").mark()
    opening = (
        "When the agent walks into a tree or a wall, the sum of its actions goes on, and its position does not. "
        + (f"That happens on {share.value:.0%} of the moves here." if share else "")
    )
    reading = "A perfect model advances one tile on a free move, and none on a blocked one."
    chart = Chart("moves-blocked", "Free moves and blocked ones", reading, source.measured("blocked"), {"All": _moves})
    return Topic("blocked", "Does it notice a blocked move?", opening, [chart])


def starts_topic(source: RunView) -> Topic:
    chart = Chart(
        "anywhere",
        "Starting anywhere, at any hour",
        "Each condition is read at its own best site.",
        source.measured("starts"),
        {"All": lambda rows: [facet("R²", R2, rows.each("item", _UNTIED))]},
    )
    opening = (
        "Crafter always starts at one tile and one hour. These episodes start on any tile of grass, at any hour. So "
        "position is no longer displacement, and the time of day is no longer the step."
    )
    return Topic("starts", "Other starts", opening, [chart])


def _players(rows: Rows) -> list[Facet]:
    return [facet(f"{name}: R²", R2, rows.where(item=item).each("variant", _PLAYERS)) for item, name in TARGETS.items()]


def players_topic(source: RunView) -> Topic:
    reading = "Each condition is read at its own best site, by probes that are fitted on that player's episodes."
    chart = Chart("own-play", "The wanderer's play and its own", reading, source.measured("players"), {"All": _players})
    opening = "The wanderer only walks, which covers the map but is unlike anything that the agent was trained on."
    return Topic("players", "Its own play", opening, [chart])
