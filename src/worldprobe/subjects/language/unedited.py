"""What a language model computes with no edit, kept so that a later pass starts at its edit or at its answer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Request, Runner
from worldprobe.subjects.language.stage import Stage
from worldprobe.subjects.language.tokens import Tokens
from worldprobe.subjects.language.tree import PrefixTree

HELD_BYTES = 2**30


class UneditedPasses:
    """The states, keys and values of every layer, for the first prompts that fit in `HELD_BYTES`.

    Trials go round the same prompts again and again, so to drop the oldest would be to drop the next that is needed.
    """

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self._expected: set[Tokens] = set()
        self._forget()

    def _forget(self) -> None:
        self._stage = Stage(self._lm, 0, self._lm.depth, set(range(self._lm.depth + 1)), {}, None)
        self._may_make_room = False

    @property
    def _has_room(self) -> bool:
        """There is none once memory has run out."""
        return not self._lm._halvings and self._stage.held_bytes < HELD_BYTES

    def lend(self, runner: Runner, prompts: Sequence[Tokens], worth_keeping: Iterable[Tokens] | None = None) -> None:
        """A tree that holds no edited token yet gets all that is kept of these `prompts`.

        While there is room, those that are `worth_keeping`, by default all, are first computed and kept.
        """
        if self._lm._halvings or (self._may_make_room and not self._has_room):
            self._forget()
        if isinstance(runner, PrefixTree) and not self._lm._halvings:
            wanted = set(map(self._stage.held_start, prompts))
            if self._has_room:
                wanted.update(prompts if worth_keeping is None else worth_keeping)
            runner.take_unedited(self._stage, sorted(wanted))

    @contextmanager
    def expecting(self, prompts: Iterable[Tokens]) -> Iterator[None]:
        """Inside the block, `keep` takes these `prompts`. After it they stay only until their room is needed."""
        self._expected = set(prompts)
        try:
            yield
        finally:
            self._expected = set()
            self._may_make_room = True

    def keep(self, runner: Runner, requests: Sequence[Request]) -> None:
        """Copies those that are expected among the `requests`, which the `runner` has just read."""
        expected = [tokens for tokens, _, edits in requests if tokens in self._expected and not edits]
        if expected and self._has_room and isinstance(runner, PrefixTree):
            runner.give_unedited(self._stage, expected)
