"""Does the agent use what it holds? Steered rollouts, and erasure."""

from functools import partial

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.view import TARGETS, facet
from worldprobe.report import pictures
from worldprobe.report.blocks import Panel, View
from worldprobe.report.charts import figure
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Rows
from worldprobe.report.styles import PERCENT, Scale
from worldprobe.report.view import RunView

_LINES = {"real": "What happened", "unsteered": "Imagined", "model": "Steered to night", "random": "At random"}
_PUSHES = {"once": "Steered once", "held": "Steered at every step"}
_FRAME_PIXELS = 110
_OWN_PART = (
    "The state of an imagined rollout loses what goes with a target, while any other targets are held fixed. The error "
    "is that of the frame 5 steps on. The control is the worst of the random edits of the same rank and size."
)
_LEACE = (
    "LEACE removes what is linear in a target from deter, at the start and at each step of an imagined rollout. "
    "The error is that of the frame 5 steps on. The controls remove a random subspace of the same rank, or the "
    "one that fits the labels of other episodes."
)


def _strip(episode: int, rows: Rows) -> View:
    strip = rows.where(episode=episode).one()
    if not strip:
        return View()
    side = strip["side"]
    steps = strip["steps"]
    lines = strip["lines"]
    across = {(at + 0.5) * side: f"+{step}" for at, step in enumerate(steps)}
    down = {(at + 0.5) * side: _LINES[name] for at, name in enumerate(lines)}
    plot = {
        "title": f"From step {strip['episode_step']}, and so many steps on",
        "traces": [pictures.image(strip["png"])],
        "xaxis": pictures.named_axis(across, -0.5, len(steps) * side - 0.5) | {"constraintoward": "left"},
        "yaxis": pictures.named_axis(down, len(lines) * side - 0.5, -0.5),
        "height": _FRAME_PIXELS * len(lines),
    }
    note = f"{_PUSHES[strip['variant']]}, as the validation episodes chose, at strength {strip['strength']:g}."
    return View(figure([plot], [], 200), note=note)


def _doses(rows: Rows) -> list[Facet]:
    return [facet(title, PERCENT, rows.where(variant=name).along("strength"), 1) for name, title in _PUSHES.items()]


def steering_topic(source: RunView) -> Topic:
    rows = source.measured("steer")
    strips = source.exhibit("dreams")
    views = [source.by_step(strips, partial(_strip, one), f"Episode {one}") for one in strips.distinct("episode")]
    parts: list[Chart | Panel] = [
        Panel(
            "dreams",
            "Steered rollouts",
            "All three rollouts take the real actions and make the same draws, so they differ only by the steering.",
            [view for each in views for view in each],
        ),
        Chart(
            "nightfall",
            "Darkening through the rollout",
            "At the chosen setting; 100% is as much darker as real midnight is than real noon.",
            rows,
            {"Chosen": lambda own: [facet("Darkening", PERCENT, own.along("steps"), 1)]},
            "Steps imagined",
        ),
        Chart(
            "doses",
            "Darkening against the strength of the steering",
            "This is the mean over steps 5, 10 and 15; a strength of 1 is as far as the mean state moves from noon "
            "to midnight.",
            rows.where(steps=None),
            {"Both": _doses},
            "Strength",
            doubling=True,
        ),
    ]
    opening = "Starting by day, deter is steered along the direction of night. The agent then imagines what follows."
    return Topic("steer", "Does night fall?", opening, parts)


def _losses(rows: Rows) -> list[Facet]:
    items = {item: TARGETS.get(item, item) for item in rows.distinct("item")}
    return [
        facet("Rise in the prediction error", PERCENT, rows.where(metric="extra_error").each("item", items)),
        facet("Change in the policy (KL, nats)", Scale(4), rows.where(metric="divergence").each("item", items)),
    ]


def erasure_topic(source: RunView) -> Topic:
    rows = source.measured("erase")
    # A stored run from before the general causal test has erased in another way.
    by_leace = rows.where(variant="history")
    chart = Chart(
        "erasure",
        "What erasure costs",
        "The agent relies on a target if removing it costs more than any of the controls does.",
        by_leace or rows.where(variant="chosen"),
        {"Both": _losses},
    )
    return Topic("erase", "Erasing each target", _LEACE if by_leace else _OWN_PART, [chart])
