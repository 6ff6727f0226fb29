"""What a page is made of. Every string here is plain text: the templates and scripts do all the escaping."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from worldprobe.report.styles import Series

Figure = dict[str, Any]
"""JSON for the script of its `kind`: see `charts`."""

_LONGEST_OPEN_TABLE = 6
_LONGEST_OPEN_WORDS = 15


class Cell(NamedTuple):
    text: str
    interval: str = ""
    n: int | None = None
    row: int | None = None
    differs: bool = False  # Whether its text differs from most in its column.


class Line(NamedTuple):
    label: str
    cells: Sequence[Cell]
    link: str = ""


@dataclass(frozen=True)
class Table:
    """A table whose lines come in `groups`, each under a heading that may be empty.

    `corner` heads the column of labels, and `columns` the others. A table of `words` has text in place of numbers. A
    table that is long, or is set `aside`, is folded until the reader opens it.
    """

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
    """One state of a panel. It is shown while its `layer` and its `choice` are selected, where None fits any.

    The `note` says what the figure shows, and is saved with it. Advice to the reader goes in the panel's `reading`.
    `search` has the rows for `search.js`.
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
    """An answer to one of the summary's questions: a `headline` of a few words, and its `reasons`.

    The headline has the colour of the `verdict`, and links to the card of the `claim` that it rests on most.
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
    """A study's part of the page.

    `method` has the facts on how the run was made. `layers` are the layers, or the steps of training, that the reader
    chooses among. `key` lists the series that need explaining besides the run's conditions.
    """

    subject: str
    layers: Sequence[int]
    sections: Sequence[Section]
    method: dict[str, str]
    layer_name: str = "Layer"
    key: Sequence[Series] = ()
    question: str = ""
    picture: Panel | None = None  # The picture of the main finding, for the first screen.
    methods: Sequence[str] = ()  # Paragraphs for a paper.
    bibtex: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)  # Files for download, by name. The page embeds them.
    key_note: str = (
        "Controls go through the same steps as the model, and keep one colour and shape throughout. A result means "
        "little where a control matches it. Bars, ribbons and the small numbers in tables are 95% intervals. Click "
        "a name in a legend, or press Enter on it, to hide its series. “Save SVG” saves a figure for a paper."
    )
