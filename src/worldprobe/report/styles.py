"""How series look, and how numbers are written."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

from worldprobe.report.rows import Mark

# Okabe and Ito's palette. Shapes and dashes repeat what the colours say.
BLUE, ORANGE, GREEN, PINK, RED, SKY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"
INDIGO, BROWN = "#332288", "#7a4f01"
INK, SLATE, GREY, FAINT = "#1b2430", "#55606e", "#8d949c", "#d5d9de"
WHITE, GRID, BAND = "#ffffff", "#e8eaed", "rgba(27,36,48,0.04)"
PALETTE = (BLUE, ORANGE, GREEN, PINK, RED, SKY, INDIGO, BROWN, SLATE, GREY)

# What takes the place of a colour on a dark page, so that it stands out there, and apart from the others.
ON_DARK = {
    BLUE: "#2f8be0",
    SKY: "#9be8f7",
    INDIGO: "#b09cff",
    BROWN: "#a8783c",
    PINK: "#e070a8",
    RED: "#f0602a",
    ORANGE: "#f2b41e",
    GREEN: "#19b885",
    INK: "#f0f2f5",
    SLATE: "#b0b9c5",
    GREY: "#757d87",
    FAINT: "#555e6b",
    BAND: "rgba(230,233,238,0.06)",
    GRID: "#323944",
    WHITE: "#1d222a",
    "#5fb0e0": "#9be8f7",
    "#882255": "#e8456f",
    "#117733": "#49b56d",
    "#e58a9a": "#ffdcd0",
}

# Plotly's markers as SVG paths about 10 wide, for drawing them outside Plotly.
SHAPES = {
    "circle": "M-4.5,0a4.5,4.5 0 1,0 9,0a4.5,4.5 0 1,0 -9,0",
    "square": "M-4,-4h8v8h-8z",
    "diamond": "M0,-5.5L5.5,0L0,5.5L-5.5,0z",
    "triangle-up": "M0,-5L5,4H-5z",
    "triangle-down": "M0,5L5,-4H-5z",
    "triangle-left": "M-5,0L4,5V-5z",
    "triangle-right": "M5,0L-4,5V-5z",
    "x": "M0,2L3,5L5,3L2,0L5,-3L3,-5L0,-2L-3,-5L-5,-3L-2,0L-5,3L-3,5z",
    "cross": "M-1.6,-5h3.2v3.4H5v3.2H1.6V5h-3.2V1.6H-5v-3.2h3.4z",
    "hexagon": "M0,-5L4.4,-2.5V2.5L0,5L-4.4,2.5V-2.5z",
    "hourglass": "M-4.5,-4.5h9l-9,9h9z",
    "bowtie": "M-4.5,-4.5v9l9,-9v9z",
    "star": "M0,-6L1.4,-1.9H5.7L2.2,0.7L3.5,4.9L0,2.3L-3.5,4.9L-2.2,0.7L-5.7,-1.9H-1.4z",
}


@dataclass(frozen=True)
class Series:
    """One thing that is drawn the same way wherever it appears. `symbol` is a key of SHAPES, perhaps with "-open"."""

    name: str
    colour: str
    symbol: str
    dash: str = "solid"
    meaning: str = ""

    @property
    def path(self) -> str:
        return SHAPES[self.symbol.removesuffix("-open")]

    @property
    def either_colour(self) -> str:
        """A CSS colour that has one value on a light page, and another on a dark one."""
        return f"light-dark({self.colour}, {ON_DARK.get(self.colour, self.colour)})"

    @property
    def hollow(self) -> bool:
        return self.symbol.endswith("-open")


def distinct_series(names: Iterable[str]) -> list[Series]:
    """Returns a series for each name, with the colours and the shapes in turn."""
    return [Series(*look) for look in zip(names, cycle(PALETTE), cycle(SHAPES))]


@dataclass(frozen=True)
class Scale:
    """How a kind of number is written and drawn: times the `factor`, with so many `digits`, and then the `unit`.

    An axis covers at least the `span`. It is marked at the `ticks`, or by default at round numbers.
    """

    digits: int
    span: tuple[float, float] | None = None
    factor: float = 1
    unit: str = ""
    ticks: tuple[float, ...] = ()

    def number(self, value: float, digits: int | None = None) -> str:
        return f"{value * self.factor:z.{self.digits if digits is None else digits}f}".replace("-", "\N{MINUS SIGN}")

    def value(self, mark: Mark) -> str:
        # A published number keeps every digit that was printed.
        printed = len(f"{mark.value * self.factor:.8f}".rstrip("0").partition(".")[2]) if mark.row is None else 0
        return self.number(mark.value, max(self.digits, printed)) + self.unit

    def interval(self, mark: Mark, with_unit: bool = False) -> str:
        if mark.low is None or mark.high is None:
            return ""
        return " to ".join(self.number(end) + (self.unit if with_unit else "") for end in (mark.low, mark.high))


CHANCE = Series("Chance", INK, "circle", "solid")
THRESHOLD = Series("The threshold", INK, "circle", "dot")

SHARE = Scale(1, (0, 1), 100, "%")
PERCENT = Scale(1, None, 100, "%")
POINTS = Scale(1, None, 100)
COSINE = Scale(3, (-1, 1))
ANGLE = Scale(1, (0, 180), unit="°", ticks=(0, 45, 90, 135, 180))
NUMBER = Scale(2)
