"""Computing a few logits in place of the whole vocabulary's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.language.exactness import logit_error
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Runner
from worldprobe.subjects.passes import standing_in

# The check needs enough logits for their norm to be well above rounding, however few are asked for.
_CHECKED_STATES = 4
_CHECKED_TOKENS = 16


def head_for(lm: LanguageModel, runner: Runner, tokens: Tensor) -> Callable[[Tensor], Tensor]:
    """Maps last-layer states (n, d) to the logits (n, k) of `tokens` (k,), up to a shift of each row.

    The model still applies its own norm, scale and cap. A head that is adapted, quantised or offloaded runs whole, and
    so does one whose other logits turn out to matter.
    """
    head = lm._blocks.base.get_output_embeddings()
    columns = torch.cat([tokens, torch.arange(_CHECKED_TOKENS)])

    def whole(states: Tensor) -> Tensor:
        return runner.logits(states)[:, columns]

    def narrow(states: Tensor) -> Tensor:
        weight = head.weight[columns]
        bias = None if head.bias is None else head.bias[columns]
        with standing_in({head: lambda normed: nn.functional.linear(normed, weight, bias)}):
            return runner.logits(states)

    is_plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter and "forward" not in vars(head)
    chosen = narrow if is_plain and _agree(lm, narrow, whole) else whole
    return lambda states: chosen(states)[:, : len(tokens)]


def _agree(lm: LanguageModel, narrow: Callable[[Tensor], Tensor], whole: Callable[[Tensor], Tensor]) -> bool:
    states = torch.randn(_CHECKED_STATES, lm.width, generator=torch.Generator().manual_seed(0))
    wanted = whole(states)
    try:
        # A forbidden token is left out of the error, and yet its logit must be the model's own.
        return bool((wanted > -1e4).all()) and logit_error(lm, narrow(states), wanted) is None
    except Exception as error:  # A wrapper that picks among the logits can fail in any way.
        if is_out_of_memory(error):
            raise
        return False
