"""Loops as people write them. Each takes inputs (n, steps, 3) and gives outputs (n, steps, 2)."""

import torch
from torch import nn

WIDTH = 8


class Loop(nn.Module):
    """`carried` are the sites that its loop carries."""

    carried = ("h",)

    def __init__(self):
        super().__init__()
        self.drive, self.recur, self.head = nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def zeros(self, inputs):
        return torch.zeros(len(inputs), WIDTH)


class CurrentsAndRates(Loop):
    carried = ("x", "r")

    def forward(self, inputs):
        x, outputs = self.zeros(inputs), []
        r = x.tanh()
        for given in inputs.unbind(1):
            x = x + 0.5 * (-x + self.recur(r) + self.drive(given))
            r = torch.tanh(x)
            outputs.append(self.head(r))
        return torch.stack(outputs, dim=1)


class InPlace(Loop):
    def forward(self, inputs):
        h, outputs = self.zeros(inputs), torch.zeros(*inputs.shape[:2], 2)
        for t in range(inputs.shape[1]):
            h += 0.5 * (-h + self.recur(h.tanh()) + self.drive(inputs[:, t]))
            outputs[:, t] = self.head(h)
        return outputs


class UnitsFirst(Loop):
    def forward(self, inputs):
        h, outputs = self.zeros(inputs).T, []
        for t in range(inputs.shape[1]):
            h = 0.5 * h + torch.tanh(self.recur.weight @ h + self.drive.weight @ inputs[:, t].T)
            outputs.append((self.head.weight @ h).T)
        return torch.stack(outputs, dim=1)


class Substeps(Loop):
    carried = ("h#1", "h#2")

    def forward(self, inputs):
        h, states = self.zeros(inputs), []
        for given in inputs.unbind(1):
            for _ in range(2):
                h = h + 0.1 * (-h + self.recur(h.tanh()) + self.drive(given))
            states.append(h)
        return self.head(torch.stack(states, dim=1))


class GatedByHand(Loop):
    carried = ("c", "h")

    def forward(self, inputs):
        h, c, states = self.zeros(inputs), self.zeros(inputs), []
        for given in inputs.unbind(1):
            gate = (self.recur(h) + self.drive(given)).sigmoid()
            c = gate * c + (1 - gate) * self.drive(given)
            h = c.tanh()
            states.append(h[:, None])
        return self.head(torch.cat(states, dim=1))


class LastOfAList(Loop):
    carried = ("states",)

    def forward(self, inputs):
        states = [self.zeros(inputs)]
        for given in inputs.unbind(1):
            states.append(0.5 * states[-1] + torch.tanh(self.recur(states[-1]) + self.drive(given)))
        return self.head(torch.stack(states[1:], dim=1))


class FromTheSecondStep(Loop):
    def forward(self, inputs):
        h = torch.zeros(*inputs.shape[:2], WIDTH)
        h[:, 0] = self.drive(inputs[:, 0])
        for t in range(1, inputs.shape[1]):
            h[:, t] = 0.5 * h[:, t - 1] + torch.tanh(self.recur(h[:, t - 1]) + self.drive(inputs[:, t]))
        return self.head(h)


class ReadBeforeItIsUpdated(Loop):
    def forward(self, inputs):
        h, outputs = self.zeros(inputs), []
        for given in inputs.unbind(1):
            outputs.append(self.head(h))
            h = 0.5 * h + torch.tanh(self.recur(h) + self.drive(given))
        return torch.stack(outputs, dim=1)


class GrowingOutput(Loop):
    def forward(self, inputs):
        h = self.zeros(inputs)[:, None]
        states = h[:, :0]
        for given in inputs.split(1, dim=1):
            h = 0.5 * h + torch.tanh(self.recur(h) + self.drive(given))
            states = torch.cat([states, h], dim=1)
        return self.head(states)


class SampledInADict(Loop):
    carried = ("state.memory", "state.sample")

    def forward(self, inputs):
        state, outputs = {"memory": self.zeros(inputs), "sample": self.zeros(inputs)}, []
        for given in inputs.unbind(1):
            state = {"memory": 0.5 * state["memory"] + torch.tanh(self.recur(state["sample"]) + self.drive(given))}
            state["sample"] = torch.distributions.Normal(state["memory"], 0.1).rsample()
            outputs.append(self.head(state["memory"] + state["sample"]))
        return torch.stack(outputs, dim=1)


class Complex(Loop):
    def forward(self, inputs):
        h, states = self.zeros(inputs).to(torch.cfloat), []
        for given in self.drive(inputs).unbind(1):
            h = torch.exp(-0.1 + 1j * self.recur.bias) * h + given
            states.append(h)
        return self.head(torch.stack(states, dim=1).real)


class ModulesMadeOnTheSpot(Loop):
    def forward(self, inputs):
        h, states = self.zeros(inputs), []
        for given in inputs.unbind(1):
            h = nn.Tanh()(0.5 * h + self.recur(h) + self.drive(given))
            states.append(h)
        return self.head(torch.stack(states, dim=1))


class _Cell(Loop):
    def forward(self, given, state):
        self.latest = 0.5 * state[0] + torch.tanh(self.recur(state[0]) + self.drive(given))
        return self.latest, (self.latest,)


class CellThatReturnsItsStateTwice(Loop):
    carried = ("cell",)

    def __init__(self):
        super().__init__()
        self.cell = _Cell()

    def forward(self, inputs):
        state, outputs = (self.zeros(inputs),), []
        for given in inputs.unbind(1):
            output, state = self.cell(given, state)
            outputs.append(self.head(output + self.cell.latest))
        return torch.stack(outputs, dim=1)


class ByRecursion(Loop):
    """No operation of it runs twice from one place."""

    def states(self, h, inputs):
        h = torch.tanh(self.recur(h) + inputs[0])
        return [h, *(self.states(h, inputs[1:]) if inputs[1:] else [])]

    def forward(self, inputs):
        return self.head(torch.stack(self.states(self.zeros(inputs), self.drive(inputs).unbind(1)), dim=1))


class _Joined(nn.Module):
    def __init__(self, recur):
        super().__init__()
        self.recur = recur

    def forward(self, driven):
        h, states = torch.zeros(len(driven), WIDTH), []
        for given in driven.unbind(1):
            h = torch.cat([h[:, :4] + given[:, :4], self.recur(h)[:, 4:].tanh()], dim=1)
            states.append(h)
        return torch.stack(states, dim=1)


class InASubmodule(Loop):
    """The submodule gives out its states after its loop has ended."""

    carried = ("rnn",)

    def __init__(self):
        super().__init__()
        self.rnn = _Joined(self.recur)

    def forward(self, inputs):
        states = self.rnn(self.drive(inputs))
        return self.head(states), states


class InChunks(Loop):
    """Each round takes several steps."""

    def forward(self, inputs):
        h, outputs = self.zeros(inputs)[:, None], []
        for chunk in inputs.split(3, dim=1):
            z = h + self.drive(chunk).cumsum(dim=1)
            h = z[:, -1:]
            outputs.append(self.head(z))
        return torch.cat(outputs, dim=1)


LOOPS = [
    CurrentsAndRates,
    InPlace,
    UnitsFirst,
    Substeps,
    GatedByHand,
    LastOfAList,
    FromTheSecondStep,
    ReadBeforeItIsUpdated,
    GrowingOutput,
    SampledInADict,
    Complex,
    ModulesMadeOnTheSpot,
    CellThatReturnsItsStateTwice,
    InASubmodule,
]


class InNumPy(Loop):
    """It adds up its inputs where no trace can follow. Only the last two sums come back."""

    def forward(self, inputs):
        sums = inputs.numpy().cumsum(axis=1) * [0, 1, 1]
        return self.head(self.drive(torch.from_numpy(sums).float()))
