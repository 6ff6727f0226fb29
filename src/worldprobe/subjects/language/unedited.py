"""What a language model computes with no edit, kept so that each edited pass starts at its edit."""

from collections.abc import Iterable

from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Runner
from worldprobe.subjects.language.stage import Stage
from worldprobe.subjects.language.tree import PrefixTree

HELD_BYTES = 2**30


class UneditedPasses:
    """The states, keys and values of every layer, for the first prompts that fit in `HELD_BYTES`.

    Trials go round the same prompts again and again, so to drop the oldest would be to drop the next that is needed.
    """

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self._forget()

    def _forget(self) -> None:
        self._stage = Stage(self._lm, 0, self._lm.depth, set(range(self._lm.depth + 1)), {}, None)

    def lend(self, runner: Runner, prompts: Iterable[tuple[int, ...]]) -> None:
        """A tree that holds no edited token yet gets all that it would compute of these `prompts` with no edit."""
        if self._lm._halvings:  # Memory has run out before.
            self._forget()
        elif isinstance(runner, PrefixTree):
            wanted = set(prompts)
            if self._stage.held_bytes >= HELD_BYTES:
                wanted = set(map(self._stage.held_start, wanted))
            runner.take_unedited(self._stage, sorted(wanted))
