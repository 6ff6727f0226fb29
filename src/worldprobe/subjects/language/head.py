"""Computing a few logits in place of the whole vocabulary's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from worldprobe.subjects.language.blocks import standing_in
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.precision import is_coarse
from worldprobe.subjects.language.requests import Runner

_CHECKED_STATES = 4


def narrowed_head(
    lm: LanguageModel, runner: Runner, tokens: Sequence[int]
) -> Callable[[], AbstractContextManager[None]]:
    """Within the context that it returns, differences among the logits of `tokens` are right, and no others.

    The model still applies its own norm, scale and cap. A head that is adapted, quantised or offloaded stays whole,
    and so does one whose other logits turn out to matter.
    """
    head = lm._blocks.base.get_output_embeddings()
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or "forward" in vars(head):
        return nullcontext
    index = torch.tensor(sorted(set(tokens)), device=head.weight.device)

    def forward(states: Tensor) -> Tensor:
        few = nn.functional.linear(states, head.weight[index], None if head.bias is None else head.bias[index])
        return few.new_zeros(*few.shape[:-1], len(head.weight)).index_copy_(-1, index, few)

    def differences() -> Tensor:
        logits = runner.logits(states)[:, index.cpu()].float()
        return logits - logits[:, :1]

    states = torch.randn(_CHECKED_STATES, lm.width, generator=torch.Generator().manual_seed(0))
    narrowed, wanted = partial(standing_in, {head: forward}), differences()
    with narrowed():
        error = (differences() - wanted).norm()
    return narrowed if error <= (5e-2 if is_coarse(lm) else 1e-4) * wanted.norm() else nullcontext
