"""One walker, with the same weights, written in the ways that people write recurrent networks.

Each style gives the walker's logits, and says how it takes the moves (n, steps) and where its outputs have the logits.
"""

from collections import namedtuple

import torch
from torch import nn
from torch.distributions import Bernoulli, Independent
from torch.nn.functional import linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Style(nn.Module):
    site = "gru"

    def __init__(self, walker):
        super().__init__()
        self.embedding, self.head = walker.embedding, walker.head
        self.build(walker.gru)

    def build(self, gru):
        self.gru = gru

    def inputs(self, moves):
        return moves

    def called_on(self, moves):
        given = self.inputs(moves)
        return self(**given) if isinstance(given, dict) else self(*given) if isinstance(given, tuple) else self(given)

    def logits(self, outputs):
        return outputs


class Fused(Style):
    def forward(self, moves):
        return self.head(self.gru(self.embedding(moves))[0])


class CellInALoop(Style):
    site = "cell"

    def build(self, gru):
        self.cell = nn.GRUCell(gru.input_size, gru.hidden_size)
        self.cell.load_state_dict({name.removesuffix("_l0"): one for name, one in gru.state_dict().items()})

    def forward(self, moves):
        h, logits = None, []
        for t in range(moves.shape[1]):
            h = self.cell(self.embedding(moves[:, t]), h)
            logits.append(self.head(h))
        return torch.stack(logits, dim=1)


def gru_step(x, h, w_in, w_rec, b_in, b_rec):
    (xr, xz, xn), (hr, hz, hn) = linear(x, w_in, b_in).chunk(3, dim=-1), (h @ w_rec.T + b_rec).chunk(3, dim=-1)
    z = torch.sigmoid(xz + hz)
    return (1 - z) * torch.tanh(xn + torch.sigmoid(xr + hr) * hn) + z * h


class BareParameters(Style):
    """It also returns its states, as the networks of neuroscience do."""

    site = "h"

    def build(self, gru):
        self.w_in, self.w_rec, self.b_in, self.b_rec = (nn.Parameter(one.detach().clone()) for one in gru.parameters())

    def step(self, x, h):
        return gru_step(x, h, self.w_in, self.w_rec, self.b_in, self.b_rec)

    def forward(self, moves):
        h, states = torch.zeros(len(moves), 64), []
        for x in self.embedding(moves).unbind(1):
            h = self.step(x, h)
            states.append(h)
        states = torch.stack(states, dim=1)
        return self.head(states), states

    def logits(self, outputs):
        return outputs[0]


State = namedtuple("State", "hidden time")


class StateInATuple(BareParameters):
    site = "h"

    def forward(self, moves):
        state, logits = State(torch.zeros(len(moves), 64), 0), []
        while state.time < moves.shape[1]:
            state = State(self.step(self.embedding(moves[:, state.time]), state.hidden), state.time + 1)
            logits.append(self.head(state.hidden))
        return torch.stack(logits, dim=1), state


class StateOnSelf(BareParameters):
    site = "memory"

    def advance(self, x):
        self.memory = self.step(x, self.memory)

    def forward(self, moves):
        self.memory, logits = torch.zeros(len(moves), 64), []
        for x in self.embedding(moves).transpose(0, 1):
            self.advance(x)
            logits.append(self.head(self.memory))
        return (torch.stack(logits, dim=1),)


class WrittenInPlace(BareParameters):
    """Each state goes into a table, from which the next step reads it."""

    site = "states"

    def forward(self, moves):
        embedded, states = self.embedding(moves), torch.zeros(len(moves), moves.shape[1] + 1, 64)
        for t in range(moves.shape[1]):
            states[:, t + 1] = self.step(embedded[:, t], states[:, t].clone())
        return (self.head(states[:, 1:]),)


class StepsFirst(Style):
    def build(self, gru):
        self.gru = nn.GRU(gru.input_size, gru.hidden_size)
        self.gru.load_state_dict(gru.state_dict())

    def forward(self, moves):
        states, last = self.gru(self.embedding(moves))
        return self.head(states), last

    def called_on(self, moves):
        return self(moves.T)

    def logits(self, outputs):
        return outputs[0].transpose(0, 1)


class OneStepAtATime(StepsFirst):
    """As reinforcement learning has it: the steps are merged into the batch, and an episode's end resets the state."""

    def forward(self, moves, done):
        embedded = self.embedding(moves.T.flatten()).reshape(-1, len(moves), 16)
        state, states = torch.zeros(1, len(moves), 64), []
        for x, ended in zip(embedded, done.T, strict=True):
            hidden, state = self.gru(x.unsqueeze(0), (1.0 - ended).view(1, -1, 1) * state)
            states.append(hidden)
        return self.head(torch.cat(states).flatten(0, 1)), state

    def inputs(self, moves):
        return moves, torch.zeros(moves.shape)

    called_on = Style.called_on

    def logits(self, outputs):
        return outputs[0].unflatten(0, (-1, outputs[1].shape[1])).transpose(0, 1)


class Packed(Style):
    def forward(self, moves, lengths):
        packed = pack_padded_sequence(self.embedding(moves), lengths, batch_first=True)
        return {"logits": self.head(pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0])}

    def inputs(self, moves):
        return {"moves": moves, "lengths": torch.full((len(moves),), moves.shape[1])}

    def logits(self, outputs):
        return outputs["logits"]


class Distribution(Style):
    """It takes one dict and a constant, and samples from what it returns."""

    def forward(self, batch, temperature):
        states = self.gru(self.embedding(batch["moves"]))[0]
        policy = Independent(Bernoulli(logits=self.head(states) / temperature), 1)
        return policy, policy.sample()

    def inputs(self, moves):
        return {"batch": {"moves": moves}, "temperature": 1.0}

    def logits(self, outputs):
        return outputs[0].base_dist.logits


STYLES = [
    Fused,
    CellInALoop,
    BareParameters,
    StateInATuple,
    StateOnSelf,
    WrittenInPlace,
    StepsFirst,
    OneStepAtATime,
    Packed,
    Distribution,
]
