"""The adapter for causal language models. Its plain pass is what the prefix tree must equal."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, Visit
from worldprobe.subjects.language.blocks import plain_inputs
from worldprobe.subjects.language.description import Description
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import all_sites, block_of, locate, widths
from worldprobe.subjects.language.plain import padded_tokens
from worldprobe.subjects.language.tokens import encode
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.language.weights import fingerprint
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.positions import mask_of

_BATCH_TEXTS = 256
BATCH_LOGITS = 512


@dataclass(eq=False)
class LanguageNetwork:
    """The model is loaded when it is first needed, after all that its `shape` allows has been checked.

    Its outputs are the logits after each text, (n, vocabulary). With `steps` they are those after each token,
    (n, steps, vocabulary), with zeros at padding.
    """

    load: Callable[[], LanguageModel]
    name: str
    shape: Description
    device: torch.device
    dtype: torch.dtype
    steps: int | None = None

    @cached_property
    def lm(self) -> LanguageModel:
        return self.load()

    def release(self) -> None:
        """The model is loaded again when it is next needed."""
        vars(self).pop("lm", None)

    @cached_property
    def key(self) -> dict[str, str]:
        return {"weights": fingerprint(self.lm), "vocabulary": digest(sorted(self.lm.tokenizer.get_vocab().items()))}

    @property
    def batch_size(self) -> int:
        """A batch has few enough texts for their logits to fit in memory."""
        return max(2, min(_BATCH_TEXTS, BATCH_LOGITS // (self.steps or 1)))

    def sites(self) -> dict[SiteName, SiteInfo]:
        return {site: token_site(width) for site, width in widths(self.lm, all_sites(self.lm)).items()}

    def encode(self, examples: Dataset) -> Batch:
        texts = list(encode(self.lm, examples.inputs))
        tokens = padded_tokens([text.tokens for text in texts])
        real = mask_of([len(text.tokens) for text in texts])
        return Batch(tokens, len(texts), {STEPS: real}, texts)

    def forward(
        self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False
    ) -> Tensor | None:
        lm = self.lm
        real = batch.masks[STEPS]
        last = max(map(block_of, sites)) if reads_only else lm.depth

        def see(site: SiteName, states: Tensor) -> Tensor:
            return visit(site, states, 0) if site in sites else states

        with lm._blocks.with_gradient(torch.is_grad_enabled()):
            states = lm._blocks.run(plain_inputs(batch.inputs.to(lm.device)), see, 0, last, locate(lm, sites))
            if reads_only:
                return None
            if self.steps is None:
                at_the_end = states[torch.arange(batch.count), real.sum(dim=1) - 1]
                return lm._blocks.logits(at_the_end, skip_blocks=False).float()
            logits = lm._blocks.logits(states[real], skip_blocks=False).float()
        return by_step(logits, real.sum(dim=1).tolist(), self.steps)

    def redrawn(self, seed: int) -> Self:
        return replace(self, load=lambda: untrained_twin(self.lm, seed), name=f"{self.name} (untrained)")


def token_site(width: int) -> SiteInfo:
    return SiteInfo(Pooling((width,)), STEPS)


def by_step(logits: Tensor, lengths: list[int], steps: int) -> Tensor:
    """The `logits` (sum(lengths), vocabulary) of texts end to end, as (len(lengths), steps, vocabulary)."""
    real = mask_of(lengths, steps)
    return logits.new_zeros(*real.shape, logits.shape[1]).index_put_((real.to(logits.device),), logits)
