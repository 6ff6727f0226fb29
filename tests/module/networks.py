"""Small networks of many styles. Each takes integer moves (n, STEPS), unless it is for images."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

STEPS, WIDTH = 6, 8


class Recurrent(nn.Module):
    def __init__(self, kind=nn.GRU, **options):
        super().__init__()
        self.embedding = nn.Embedding(4, 5)
        self.rnn = kind(5, WIDTH, **{"batch_first": True} | options)
        self.head = nn.Linear((options.get("proj_size") or WIDTH) * (1 + options.get("bidirectional", 0)), 4)

    def forward(self, moves):
        return self.head(self.rnn(self.embedding(moves))[0])


class TurnsInside(Recurrent):
    def __init__(self):
        super().__init__(batch_first=False)

    def forward(self, moves):
        states, last = self.rnn(self.embedding(moves.T))
        return self.head(states).transpose(0, 1), last


class Packed(Recurrent):
    def __init__(self):
        super().__init__(nn.LSTM, num_layers=2)

    def forward(self, moves, lengths):
        packed = pack_padded_sequence(self.embedding(moves), lengths, batch_first=True, enforce_sorted=False)
        states, (hidden, _) = self.rnn(packed)
        states = pad_packed_sequence(states, batch_first=True, total_length=STEPS)[0]
        return {"logits": self.head(states), "last": hidden[-1]}


class Looped(nn.Module):
    def __init__(self, kind=nn.GRUCell):
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(4, 5), kind(5, WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, moves):
        state, outputs = None, []
        for move in moves.T:
            state = self.cell(self.embedding(move), state)
            outputs.append(self.head(state[0] if isinstance(state, tuple) else state))
        return torch.stack(outputs, dim=1)


class StepByStep(Recurrent):
    def forward(self, moves):
        state, outputs = None, []
        for move in moves.split(1, dim=1):
            output, state = self.rnn(self.embedding(move), state)
            outputs.append(output)
        return self.head(torch.cat(outputs, dim=1))


@dataclass
class Prediction:
    logits: torch.Tensor


class Transformer(nn.Module):
    def __init__(self, causal=True, width=WIDTH):
        super().__init__()
        self.embedding, self.places = nn.Embedding(4, width), nn.Parameter(torch.randn(STEPS, width))
        layer = nn.TransformerEncoderLayer(width, 2, 16, batch_first=True)
        self.encoder, self.head, self.causal = nn.TransformerEncoder(layer, 2), nn.Linear(width, 4), causal

    def forward(self, moves, attention_mask=None):
        hidden = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1) if self.causal else None
        padding = None if attention_mask is None else ~attention_mask
        return Prediction(self.head(self.encoder(self.embedding(moves) + self.places, hidden, padding)))


class StepsAsRows(nn.Module):
    """Its encoder sees all steps as one batch, and its convolution has the steps last."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(4, STEPS), nn.ReLU(inplace=True))
        self.convolution, self.head = nn.Conv1d(STEPS, STEPS, 2), nn.Linear(STEPS, 4)

    def forward(self, moves):
        encoded = self.encoder(moves.T.flatten()).view(STEPS, len(moves), -1).permute(1, 2, 0)
        return self.head(self.convolution(nn.functional.pad(encoded, (1, 0))).mT.tanh_())


def convolutional(channels=4):
    def block(inputs):
        return [nn.Conv2d(inputs, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]

    return nn.Sequential(*block(1), *block(channels), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 2))


def hooked(network, name, *inputs, change=None, **keywords):
    """By a plain hook: what a submodule gives at each call, and the network's outputs."""
    calls = []

    def hook(_, __, output):
        first = output[0] if type(output) is tuple else output
        calls.append(first.clone() if isinstance(first, torch.Tensor) else first)
        if change:
            return (change(first), *output[1:]) if type(output) is tuple else change(first)

    # With the gradient on, attention does not take the fast path that skips padding.
    with network.get_submodule(name).register_forward_hook(hook):
        return calls, network(*inputs, **keywords)
