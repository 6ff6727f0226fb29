"""Running a language model on from an edit, with the gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_rows
from worldprobe.subjects.language.blocks import plain_inputs
from worldprobe.subjects.language.model import LanguageModel


class Resumption:
    def __init__(
        self,
        lm: LanguageModel,
        tokens: Sequence[tuple[int, ...]],
        edited: Sequence[range],
        layer: int,
        steps: int | None,
    ) -> None:
        self._lm, self._tokens, self._edited, self._layer, self._steps = lm, tokens, edited, layer, steps

    def __call__(self, rows: Tensor, change: Sequence[Change]) -> Tensor:
        lm = self._lm
        tokens = [torch.tensor(self._tokens[row]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True).to(lm.device)
        chosen = torch.tensor([[at in self._edited[row] for at in range(padded.shape[1])] for row in rows])

        def visit(_: int, states: Tensor) -> Tensor:
            return states.index_put(
                (chosen,), changed_rows(change, states[chosen].float(), chosen.nonzero()[:, 0]).to(states)
            )

        with (
            lm._blocks.inference(),
            torch.enable_grad(),
            lm._blocks.visiting(visit, range(self._layer, self._layer + 1)),
        ):
            logits = lm.model(**plain_inputs(padded)).logits.float()
        if self._steps is None:
            return logits[torch.arange(len(rows)), [len(own) - 1 for own in tokens]]
        return torch.nn.functional.pad(logits, (0, 0, 0, self._steps - logits.shape[1]))
