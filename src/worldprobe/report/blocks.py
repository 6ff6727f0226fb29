"""What a page is made of. Every string here is plain text: the templates and scripts do all the escaping."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from worldprobe.report.styles import Series

Figure = dict[str, Any]
"""JSON for the script of its `kind`: see `charts`."""

_LONGEST_OPEN_TABLE, _LONGEST_OPEN_WORDS = 6, 15


class Cell(NamedTuple):
    text: str
    interval: str = ""
    n: int | None = None
    row: int | None = None
    differs: bool = False  # From most of its column.


class Line(NamedTuple):
    label: str
    cells: Sequence[Cell]
    link: str = ""


@dataclass(frozen=True)
class Table:
    """`groups` of lines under their headings, which may be empty. `columns` come after the `corner`'s."""

    caption: str
    columns: Sequence[Series | str]
    groups: dict[str, list[Line]]
    corner: str = ""
    words: bool = False
    aside: bool = False

    @property
    def length(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def folded(self) -> bool:
        return self.aside or self.length > (_LONGEST_OPEN_WORDS if self.words else _LONGEST_OPEN_TABLE)


@dataclass(frozen=True)
class View:
    """Shown while its `layer` and its panel's `choice` are selected. None fits any. `search` is for `search.js`.

    The `note` says what the figure shows, and is saved with it. Advice to the reader goes in the panel's `reading`.
    """

    figure: Figure | None = None
    tables: Sequence[Table] = ()
    note: str = ""
    layer: int | None = None
    choice: str | None = None
    search: dict[str, Any] | None = None

    def at(self, layer: int | None = None, choice: str | None = None) -> "View":
        return replace(self, layer=layer, choice=choice)


class Panel:
    """A figure with its tables, and a sentence on `reading` it. Views with nothing to show are dropped."""

    def __init__(self, name: str, title: str, reading: str, views: Iterable[View]) -> None:
        self.name = name
        self.title = title
        self.reading = reading
        self.views = [
            view for view in views if view.figure or view.search or any(table.length for table in view.tables)
        ]
        self.choices = list(dict.fromkeys(view.choice for view in self.views if view.choice))


class Section:
    """The panels of some `experiments`. Panels with nothing to show are dropped."""

    def __init__(self, experiments: Sequence[str], title: str, opening: str, panels: Iterable[Panel]) -> None:
        self.experiments = experiments
        self.title = title
        self.opening = opening
        self.name = experiments[0]
        self.panels = [panel for panel in panels if panel.views]


class Answer(NamedTuple):
    """To one of the summary's questions: a `headline` of a few words, coloured as the `verdict`, and its reasons.

    The headline links to the card of the `claim` that it rests on most.
    """

    target: str
    verdict: str
    headline: str
    reasons: str
    claim: str = ""


@dataclass(frozen=True)
class Overview:
    """What a reader sees first: `terms` that the rest needs, the `answers` by question, and further `paragraphs`."""

    paragraphs: Sequence[str]
    terms: str = ""
    answers: Mapping[str, Sequence[Answer]] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """A study's part of the page. `key` lists series to explain beyond its conditions,
    and `method` how the run was made. `layers` are what the reader chooses among: layers, or steps of training.
    """

    subject: str
    layers: Sequence[int]
    sections: Sequence[Section]
    method: dict[str, str]
    layer_name: str = "Layer"
    key: Sequence[Series] = ()
    question: str = ""
    picture: Panel | None = None  # Of the finding, for the first screen.
    methods: Sequence[str] = ()  # Paragraphs for a paper.
    bibtex: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)  # By name. The page carries them, to be downloaded.
    key_note: str = (
        "Controls go through the same steps as the model, and keep one colour and shape throughout. A result means "
        "little where a control matches it. Bars, ribbons and the small numbers in tables are 95% intervals. Click "
        "a name in a legend, or press Enter on it, to hide its series. “Save SVG” saves a figure for a paper."
    )
