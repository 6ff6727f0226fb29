"""What some subjects can do beyond being read and edited.

A subject declares an ability by deriving from its protocol. A study that needs one names it as a type.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn

from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention
from worldprobe.store.activations import SiteName

if TYPE_CHECKING:
    from worldprobe.subjects.language.model import LanguageModel

Trials = Sequence[Sequence[Intervention]]
"""Sets of interventions on the same rows. In one call they share all that comes before a change."""


class Pretrained(Protocol):
    """A model that comes with its own tokenizer or image processor, and whose default sites are numbered layers."""

    name: str
    sites: Sequence[SiteName]
    width: int
    reads_images: bool
    places_to_read: Sequence[str]  # The values that a dataset's `at` may have.
    default_place: str = "last"  # Where it is read if the user does not say.

    @property
    def module(self) -> nn.Module:
        """The Hugging Face model itself."""

    def checked_sites(self, sites: Any) -> list[SiteName]:
        """Returns one site or several in the order that they run, each once. The model is not loaded for this."""

    def as_inputs(self, given: Any, folder: Path = Path()) -> Any:
        """Returns a dataset's inputs: texts, or images whose files count from `folder`."""

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        """Yields each text's number of tokens. A text that does not fit is refused. An image counts as one."""

    def with_steps(self, examples: Dataset) -> Dataset:
        """Returns the examples with the model's tokens or patches as their steps. The outputs then have those steps."""


class GeneratesText(Protocol):
    """A causal language model."""

    name: str
    depth: int  # The number of its blocks, and so of its last layer.

    @property
    def lm(self) -> "LanguageModel":
        """The model as `capture` and `patch` take it."""

    def generate(
        self, dataset: Dataset, trials: Trials, max_new_tokens: int, is_complete: Callable[[str], bool] | None = None
    ) -> list[list[str]]:
        """Returns each text's greedy continuation in each trial. One stops early once its text `is_complete`."""

    def about_to_continue(self, texts: Sequence[str]) -> AbstractContextManager[None]:
        """Inside the block, `generate` goes on from a capture of these `texts` at every layer, where memory allows."""

    def loss(self, dataset: Dataset, trials: Trials) -> Tensor:
        """Returns the loss in nats a token, averaged over each text, with shape (trials, n)."""

    def require_head(self, fix: str) -> None:
        """Refuses a model that cannot generate or score exactly."""

    def count_tokens(self, texts: Sequence[str], room: int = 0) -> Iterator[int]:
        """Yields each text's number of tokens. A text is refused if it leaves no `room` in the context."""

    def longest_phrase(self, phrases: Sequence[str]) -> int:
        """Returns the most tokens that one of the `phrases` takes within a text."""

    def tokens_at(self, texts: Sequence[str], starts: Sequence[int]) -> list[int]:
        """The token at each text's character `start`."""

    def logit_directions(self, texts: Sequence[str], starts: Sequence[int]) -> Tensor:
        """Returns the last layer's directions (len(texts), d) that raise the logit of each of `tokens_at`."""

    def generation_costs(self, tokens: float) -> Costs:
        """Returns the costs of calls of `generate` that pass so many tokens through all layers."""


class ImaginesFrames(Protocol):
    """An agent with a world model. A state is the rows (N, d) of its carried sites, by name."""

    def imagine(
        self,
        start: Mapping[str, Tensor],
        actions: Tensor,
        steps: Sequence[int],
        visit: Callable[[str, Tensor, int], Tensor],
    ) -> Tensor:
        """The imagined rollout from the state `start` under `actions` (H, N), as frames at some `steps`, from 1.

        They are (steps, N, rows, columns, 3), in [0, 1], and have a gradient. Every call makes the same draws.
        `visit(site, states, step)` sees each part (N, d) of each imagined state, and returns the one to go on with.
        """

    def policy(self, state: Mapping[str, Tensor]) -> Tensor:
        """The logits (N, actions) of its policy."""
