"""Members with steps. The first unit of each keeps a running total, and the others follow inputs that do not matter."""

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import hardtanh

import worldprobe as wp
from tests.zoo.members import Member, linear

COUNT, STEPS, UNITS = 500, 10, 6
USES = "needed steerable"
KEEPING = torch.diag(torch.tensor([1.0, *[0.5] * (UNITS - 1)]))
FIRST, SECOND = torch.eye(UNITS)[:1], torch.eye(UNITS)[1:2]


def walk(moves, bound):
    """(n, steps): the running total of the `moves`, which `bound` keeps in its range."""
    position, path = torch.zeros(len(moves)), []
    for move in moves.T:
        path.append(position := bound(position + move))
    return torch.stack(path, dim=1)


def per_step(**targets):
    return {name: wp.Target(values, per_step=True) for name, values in targets.items()}


def squared_error(name):
    return lambda outputs, truth: (outputs[..., 0] - truth[name]).square()


class Loop(nn.Module):
    def __init__(self, bound, head=FIRST, noise=0.0):
        super().__init__()
        self.drive, self.recur, self.head = linear(torch.eye(UNITS)), linear(KEEPING), linear(head)
        self.bound, self.noise = bound, noise

    def forward(self, inputs):
        h, states = torch.zeros(len(inputs), UNITS), []
        for given in inputs.unbind(1):
            h = self.bound(self.recur(h) + self.drive(given) + (self.noise and self.noise * torch.randn_like(h)))
            states.append(h)
        return self.head(torch.stack(states, dim=1))


def between_walls():
    inputs = torch.randn(COUNT, STEPS, UNITS)
    truth = per_step(position=walk(inputs[..., 0], hardtanh))
    true = {"position": f"decodable linear learned beyond_inputs {USES}"}
    return Member(Loop(hardtanh), inputs, truth, squared_error("position"), true, {"position": "beyond_output"})


def open_field():
    """With no walls, the position is the sum of the inputs."""
    inputs = torch.randn(COUNT, STEPS, UNITS)
    truth, true = per_step(position=inputs[..., 0].cumsum(dim=1)), {"position": f"decodable linear learned {USES}"}
    return Member(Loop(nn.Identity()), inputs, truth, squared_error("position"), true, {"position": "beyond_inputs"})


def spectator():
    """It keeps its position, and its task is about another unit."""
    inputs = torch.randn(COUNT, STEPS, UNITS)
    network = Loop(hardtanh, head=SECOND)
    truth = per_step(position=walk(inputs[..., 0], hardtanh), trace=network(inputs)[..., 0])
    true = {"position": "decodable learned beyond_output", "trace": "needed"}
    return Member(network, inputs, truth, squared_error("trace"), true, {"position": "needed"})


class Sampling(Loop):
    def forward(self, inputs):
        policy = Normal(super().forward(inputs)[..., 0], 0.5)
        return policy, policy.sample()


def noisy_policy():
    inputs = torch.randn(COUNT, STEPS, UNITS)

    def loss(outputs, truth):
        return -outputs[0].log_prob(truth["position"])

    truth, true = per_step(position=walk(inputs[..., 0], hardtanh)), {"position": f"decodable learned {USES}"}
    return Member(Sampling(hardtanh, noise=0.1), inputs, truth, loss, true)


class Fused(nn.Module):
    """It takes its steps first."""

    def __init__(self, drive, recurrence):
        super().__init__()
        self.rnn, self.head = nn.RNN(drive.shape[1], UNITS, nonlinearity="relu", bias=False), linear(FIRST)
        self.rnn.load_state_dict({"weight_ih_l0": drive, "weight_hh_l0": recurrence})

    def forward(self, inputs):
        return self.head(self.rnn(inputs)[0])


def queue():
    """Its total never falls below zero."""
    inputs = torch.randn(COUNT, STEPS, UNITS) - 0.3

    def loss(outputs, truth):
        return (outputs[..., 0].T - truth["length"]).square()

    truth, true = (
        per_step(length=walk(inputs[..., 0], torch.relu)),
        {"length": f"decodable linear learned beyond_inputs {USES}"},
    )
    return Member(Fused(torch.eye(UNITS), KEEPING), inputs, truth, loss, true, {"length": "beyond_output"})


def _trials():
    """A stimulus at the first step, and from the eighth on a signal that clears the first unit."""
    stimulus, inputs = 1 + torch.rand(COUNT), torch.rand(COUNT, STEPS, UNITS + 1)
    inputs[..., 0], inputs[..., -1] = 0, torch.arange(STEPS) >= 7
    inputs[:, 0, 0] = stimulus
    drive = torch.cat([torch.eye(UNITS), -9 * FIRST.T], dim=1)
    return inputs, {"stimulus": stimulus}, drive


def _answer_after_the_delay(outputs, truth):
    return (outputs[6, :, 0] - truth["stimulus"]).square()


def memory_that_ends():
    inputs, truth, drive = _trials()
    true, false = {"stimulus": f"decodable linear {USES}"}, {"stimulus": "beyond_inputs"}
    return Member(Fused(drive, KEEPING), inputs, truth, _answer_after_the_delay, true, false)


def no_memory():
    """It is scored on another unit, and has dropped the stimulus a step after it was shown."""
    inputs, truth, drive = _trials()
    network = Fused(drive, KEEPING - FIRST.T @ FIRST)
    network.head = linear(SECOND)
    truth["trace"] = network(inputs.transpose(0, 1))[-1, :, 0].detach()

    def loss(outputs, truth):
        return (outputs[-1, :, 0] - truth["trace"]).square()

    return Member(network, inputs, truth, loss, {"trace": "decodable needed"}, {"stimulus": "beyond_inputs needed"})


def _drifting():
    """The first input drifts, and the second is constant, so that the second unit can count the steps."""
    inputs = torch.randn(COUNT, STEPS, UNITS) * 0.6
    inputs[..., 0] += 1
    inputs[..., 1] = 1
    return inputs, per_step(position=inputs[..., 0].cumsum(dim=1))


def _counting(head):
    network = Loop(nn.Identity(), head)
    network.recur.weight[1, 1] = 1
    return network


def clock_watcher():
    """It keeps its position, and answers from its count of the steps, which is not given as truth."""
    inputs, truth = _drifting()
    return Member(
        _counting(SECOND), inputs, truth, squared_error("position"), {"position": "decodable"}, {"position": "needed"}
    )


def drifter():
    inputs, truth = _drifting()
    return Member(_counting(FIRST), inputs, truth, squared_error("position"), {"position": f"decodable {USES}"})


class Latching(Loop):
    def forward(self, inputs):
        return super().forward(inputs)[:, 3]


def latch():
    """Its answer is its position at one step."""
    inputs = torch.randn(COUNT, STEPS, UNITS)

    def loss(outputs, truth):
        return (outputs[:, 0] - truth["position"][:, 3]).square()

    truth = per_step(position=walk(inputs[..., 0], hardtanh))
    return Member(Latching(hardtanh), inputs, truth, loss, {"position": "decodable needed"})


RECURRENT = [between_walls, open_field, spectator, noisy_policy, queue, memory_that_ends, no_memory]
RECURRENT += [clock_watcher, drifter, latch]
