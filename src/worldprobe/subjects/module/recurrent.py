"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, one step at a time.

PyTorch runs all their steps in one call, so a hook sees neither lower layers nor cell states, and what it changes
never reaches the next step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from worldprobe.core.layouts import packed_like

VisitStep = Callable[[str, Tensor], Tensor]
"""Sees a state's name and its values at the next step (examples, d), and returns the states to go on with."""

OUTPUT = ""
_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")


def can_unroll(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own may compute anything, and two directions have no next step."""
    return type(module).forward in (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward) and not module.bidirectional


def state_names(rnn: Any) -> list[str]:
    """In the order that they are computed."""
    kinds = "ch" if isinstance(rnn, nn.LSTM) else "h"
    return [_state_name(rnn, kind, layer) for layer in range(rnn.num_layers) for kind in kinds]


def _state_name(rnn: Any, kind: str, layer: int) -> str:
    return f"{kind}{layer}" if layer < rnn.num_layers - 1 else "c" if kind == "c" else OUTPUT


def unrolled(rnn: Any, visit: VisitStep, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
    """What `rnn(input, hx)` gives, with each state visited before anything uses it."""
    if isinstance(input, PackedSequence):
        states, lengths = pad_packed_sequence(input)
    else:
        states, lengths = input.transpose(0, 1) if rnn.batch_first else input, None
    is_lstm, count = isinstance(rnn, nn.LSTM), states.shape[1]
    last_hidden, last_cell = [], []
    for layer in range(rnn.num_layers):
        own: dict[str, Any] = {name: getattr(rnn, f"{name}_l{layer}", None) for name in _WEIGHTS}
        hidden = states.new_zeros(count, rnn.proj_size or rnn.hidden_size)
        cell = states.new_zeros(count, rnn.hidden_size)
        if hx is not None:
            hidden, cell = (hx[0][layer], hx[1][layer]) if is_lstm else (hx[layer], cell)
        outputs = []
        for step, driven in enumerate(linear(states, own["weight_ih"], own["bias_ih"])):
            carried, new_cell = linear(hidden, own["weight_hh"], own["bias_hh"]), cell
            if is_lstm:
                admit, keep, candidate, show = (driven + carried).chunk(4, dim=1)
                new_cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
                new_cell = visit(_state_name(rnn, "c", layer), new_cell)
                new = show.sigmoid() * new_cell.tanh()
                new = linear(new, own["weight_hr"]) if rnn.proj_size else new
            elif isinstance(rnn, nn.GRU):
                gates = 2 * rnn.hidden_size
                reset, update = (driven[:, :gates] + carried[:, :gates]).sigmoid().chunk(2, dim=1)
                new = torch.lerp((driven[:, gates:] + reset * carried[:, gates:]).tanh(), hidden, update)
            else:
                new = (driven + carried).tanh() if rnn.nonlinearity == "tanh" else (driven + carried).relu()
            new = visit(_state_name(rnn, "h", layer), new)
            outputs.append(new)
            if lengths is not None:
                going = (step < lengths)[:, None].to(new.device)
                new, new_cell = new.where(going, hidden), new_cell.where(going, cell)
            hidden, cell = new, new_cell
        states = torch.stack(outputs)
        last_hidden.append(hidden)
        last_cell.append(cell)
    final = (torch.stack(last_hidden), torch.stack(last_cell)) if is_lstm else torch.stack(last_hidden)
    if isinstance(input, PackedSequence):
        return packed_like(input, states.transpose(0, 1)), final
    return states.transpose(0, 1) if rnn.batch_first else states, final
