"""What such a model offers beyond `Network`. Its calls are written once, on top of this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from worldprobe.core.dataset import Dataset
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import Batch, Network, SiteInfo, VisitApart
from worldprobe.subjects.hooks import Point
from worldprobe.subjects.language.interventions import Active
from worldprobe.subjects.language.tokens import Encoded, Text, Tokens


@dataclass(frozen=True)
class Query:
    """A prompt as tokens, and the tokens of an `answer` that is to be scored."""

    text: Encoded  # Its tokens are the main stream of steps.
    context: Any  # What else the model is given: the pictures, or the decoder's first tokens. It has a `content_key`.
    answer: Tokens = ()

    @property
    def fed(self) -> Tokens:
        """The answer's tokens from which later ones are predicted."""
        return self.answer[:-1]

    @property
    def scored(self) -> int:
        """The number of steps whose logits are wanted. With no answer, that is the prompt's last."""
        return len(self.answer) or 1


class Conditioned(Network, Protocol):
    """A batch's `inputs` are `Query`s. Its outputs are the logits of each one's next token, (n, vocabulary)."""

    module: nn.Module
    tokenizer: Any
    revision: str | None
    depth: int  # The number of blocks that its default sites span.
    width: int
    active: list[Active]  # The interventions that are on.
    default_sites: Sequence[SiteName]
    grids: Sequence[str]  # What `patch` may go `over`.
    places_to_read: Sequence[str]
    method: str  # How its passes are computed, in a word or two.

    def checked_sites(self, sites: Any) -> list[SiteName]:
        """Returns one site or several in the order that they run, each once."""

    def info(self, site: SiteName) -> SiteInfo: ...

    def point(self, site: SiteName) -> Point:
        """Returns where a layer's states can be hooked, in a call that the user makes."""

    def grid(self, over: str, layers: Any) -> list[SiteName]:
        """The sites of one of the `grids`, in these `layers`, or with None in all."""

    def as_inputs(self, given: Any, folder: Path = Path()) -> list[Text]:
        """Returns a row for each prompt. The paths of image files count from `folder`."""

    def questions(self, inputs: Sequence[Text], answers: Sequence[str] | None = None, room: int = 0) -> list[Query]:
        """Tokenizes the prompts and any answers. Each must leave `room` for so many more tokens."""

    def batch_of(self, questions: Sequence[Query], room: int = 0) -> Batch:
        """Returns a batch whose masks cover the answers that are fed, and `room` for so many more tokens."""

    def answer_logits(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart) -> list[Tensor]:
        """Returns each question's logits, as float32 (scored, vocabulary)."""

    def generate(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, most: int) -> list[str]:
        """Returns each question's greedy answer, of at `most` so many tokens."""

    def input_features(self, dataset: Dataset) -> Tensor:
        """Returns all that each row was given, before the model has worked on it, with shape (len(dataset), k)."""

    def operations(self, inputs: Sequence[Text]) -> float:
        """Returns roughly how many operations a pass over the `inputs` takes."""


def visit_of_rows(
    visit: VisitApart, rows: Sequence[int] | None, first: int = 0
) -> Callable[[SiteName, Tensor], Tensor]:
    """Adapts `visit` to a pass that runs only these `rows` of a batch, or with None all, from the step `first` on."""
    return lambda site, states: visit(site, states, first, rows)


def rows_by(keys: Sequence[Any]) -> list[list[int]]:
    """The numbers of the rows that have each key."""
    rows: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    return list(rows.values())


def reaches(masks: Mapping[SiteName, Tensor] | None, site: SiteName, row: int, stop: int | None = None) -> bool:
    """Whether a batch's `visited` or `changed` has any of this row's states at the site, before the step `stop`."""
    return masks is None or (site in masks and bool(masks[site][row, :stop].any()))


def greedy(next_logits: Callable[[Tensor], Tensor], tokens: Tensor, most: int, ends: Collection[int]) -> list[Tokens]:
    """Returns each row's greedy continuation of its `tokens` (rows, n): at `most` so many, up to one of the `ends`.

    `next_logits` is given the tokens that it has not yet seen, and returns the logits (rows, vocabulary) after them.
    """
    new: list[Tokens] = [()] * len(tokens)
    going = set(range(len(tokens)))
    for _ in range(most):
        chosen = next_logits(tokens).argmax(dim=1).cpu()
        going -= {row for row, token in enumerate(chosen.tolist()) if token in ends}
        if not going:
            break
        for row in going:
            new[row] += (int(chosen[row]),)
        tokens = chosen[:, None]
    return new
