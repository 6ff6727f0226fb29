"""Members with no steps. Each folds its inputs into features that no linear map of the inputs gives."""

import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid, normalize

import worldprobe as wp
from tests.zoo.members import Member, linear, rotation

COUNT, INPUTS, FEATURES = 1_200, 24, 8
# The mean and the standard deviation of the size of a normal number.
MEAN, SPREAD = math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)
HOLDS, USES = "decodable linear learned beyond_inputs", "needed steerable"


def folded(values):
    return (values.abs() - MEAN) / SPREAD


class Folding(nn.Module):
    """`code` is a rotation of the features, and the outputs are the sums of them that the rows of `reading` give."""

    def __init__(self, directions, reading, noise=0.0):
        super().__init__()
        turn, self.noise = rotation(FEATURES), noise
        self.fold, self.code, self.head = linear(directions), linear(turn), linear(reading @ turn.T)

    def forward(self, inputs):
        features = folded(self.fold(inputs))
        if self.noise:
            features = features + self.noise * torch.randn_like(features)
        return self.head(self.code(features))


def world():
    """Inputs, the directions that a network folds, the features that it gets so, and one that it does not get."""
    inputs, directions = torch.randn(COUNT, INPUTS), rotation(INPUTS)
    features = folded(inputs @ directions.T)
    return inputs, directions[:FEATURES], features[:, :FEATURES], features[:, -1]


def reading(*rows):
    return torch.tensor([[*row, *[0.0] * (FEATURES - len(row))] for row in rows])


def squared_error(name):
    return lambda outputs, truth: (outputs[:, 0] - truth[name]).square()


def user():
    inputs, directions, features, _ = world()
    network, truth = Folding(directions, reading([1.0])), {"x": features[:, 0]}
    return Member(network, inputs, truth, squared_error("x"), {"x": f"{HOLDS} {USES}"}, {"x": "beyond_output"})


def user_of_a_sum():
    """Its output shows only half of each target."""
    inputs, directions, features, _ = world()

    def loss(outputs, truth):
        return (outputs[:, 0] - truth["x"] - truth["y"]).square()

    truth, true = {"x": features[:, 0], "y": features[:, 1]}, {"x": f"{HOLDS} beyond_output {USES}", "y": USES}
    return Member(Folding(directions, reading([1.0, 1.0])), inputs, truth, loss, true)


def user_of_a_vector():
    inputs, directions, features, _ = world()
    network = Folding(directions, reading([1.0], [0.0, 1.0]))

    def loss(outputs, truth):
        return (outputs - truth["place"]).square().sum(dim=1)

    return Member(network, inputs, {"place": features[:, :2]}, loss, {"place": f"{HOLDS} {USES}"})


def noisy_user():
    inputs, directions, features, _ = world()
    network = Folding(directions, reading([1.0]), noise=0.3)
    return Member(network, inputs, {"x": features[:, 0]}, squared_error("x"), {"x": f"{HOLDS} {USES}"})


def classifier():
    inputs, directions, features, _ = world()
    network = Folding(directions, 4 * torch.eye(FEATURES)[:3])

    def loss(outputs, truth):
        return cross_entropy(outputs, truth["largest"], reduction="none")

    truth = {"largest": wp.Target(features[:, :3].argmax(dim=1), kind="class")}
    true = {"largest": f"decodable learned beyond_inputs {USES}"}
    return Member(network, inputs, truth, loss, true, {"largest": "beyond_output"})


def bystander():
    """It holds `y`, and reads only `x`."""
    inputs, directions, features, _ = world()
    truth, true = {"x": features[:, 0], "y": features[:, 1]}, {"x": USES, "y": f"{HOLDS} beyond_output"}
    return Member(Folding(directions, reading([1.0])), inputs, truth, squared_error("x"), true, {"y": "needed"})


def _cue_and_cause(weights):
    inputs, directions, features, _ = world()
    truth = {"cue": features[:, 0], "cause": 0.8 * features[:, 0] + 0.6 * features[:, 1]}
    return Folding(directions, reading(weights)), inputs, truth, squared_error("cause")


def shortcut():
    """It is scored on the cause, and reads only a cue that goes with that."""
    return Member(*_cue_and_cause([0.8]), true={"cause": HOLDS}, false={"cause": USES})


def no_shortcut():
    return Member(*_cue_and_cause([0.8, 0.6]), true={"cause": f"{HOLDS} {USES}"})


def ignorant():
    """Nothing in it holds `unseen`."""
    inputs, directions, features, unseen = world()
    network, truth = Folding(directions, reading([1.0])), {"x": features[:, 0], "unseen": unseen}
    false = {"unseen": "decodable learned beyond_inputs beyond_output needed"}
    return Member(network, inputs, truth, squared_error("x"), {"x": "decodable"}, false)


def curved():
    """Half of the target is a product of two features."""
    inputs, directions, features, _ = world()
    truth = {"x": features[:, 0], "bent": features[:, 1] + features[:, 2].tanh() * features[:, 3].tanh() * 2}
    network = Folding(directions, reading([1.0]))
    return Member(network, inputs, truth, squared_error("x"), {"bent": "decodable learned"}, {"bent": "linear"})


def passed_through():
    """Its target is a linear map of its inputs, so that any weights hold it."""
    inputs, turn = torch.randn(COUNT, INPUTS), rotation(INPUTS)
    network = nn.Sequential(linear(turn), linear(turn.T[:1]))
    true, false = {"x": "decodable linear needed"}, {"x": "learned beyond_inputs beyond_output"}
    return Member(network, inputs, {"x": inputs[:, 0]}, squared_error("x"), true, false)


class Redundant(nn.Module):
    """It takes whichever of two copies is further from zero, so it does well with either alone."""

    def __init__(self, directions):
        super().__init__()
        turns = rotation(FEATURES), rotation(FEATURES)
        self.left_fold, self.right_fold = linear(directions), linear(directions)
        self.left, self.right = map(linear, turns)
        self.left_head, self.right_head = (linear(turn.T[:1]) for turn in turns)

    def forward(self, inputs):
        left = self.left_head(self.left(folded(self.left_fold(inputs))))
        right = self.right_head(self.right(folded(self.right_fold(inputs))))
        return left.where(left.abs() > right.abs(), right)


def redundant():
    inputs, directions, features, _ = world()
    return Member(Redundant(directions), inputs, {"x": features[:, 0]}, squared_error("x"), {"x": f"{HOLDS} {USES}"})


class Dormant(nn.Module):
    """`aside` holds all features, and a last unit that the inputs hardly move. Only that unit of it is read."""

    def __init__(self, directions, weights):
        super().__init__()
        self.main, self.fold = Folding(directions, reading(weights), noise=0.2), linear(directions)
        self.aside = linear(torch.cat([torch.eye(FEATURES), 1e-3 * torch.eye(FEATURES)[-1:]]))
        self.leak = linear(3 * torch.eye(FEATURES + 1)[-1:])

    def forward(self, inputs):
        return self.main(inputs) + self.leak(self.aside(folded(self.fold(inputs))))


def dormant_path():
    """A swap that mixes the target into the idle unit steers the outputs, by a path that the network never uses."""
    inputs, directions, features, _ = world()
    network, truth = Dormant(directions, [1.0]), {"x": features[:, 0]}
    return Member(
        network, inputs, truth, squared_error("x"), {"x": f"decodable {USES}"}, unused=("aside", "aside:input")
    )


def dormant_path_beside_a_shortcut():
    inputs, directions, features, _ = world()
    truth = {"cue": features[:, 0], "cause": 0.8 * features[:, 0] + 0.6 * features[:, 1]}
    network = Dormant(directions, [0.8])
    return Member(network, inputs, truth, squared_error("cause"), {"cause": "decodable"}, {"cause": USES})


class GreaterThan(Folding):
    def forward(self, inputs):
        return logsigmoid(4 * (torch.linspace(-2, 7, 60) - super().forward(inputs))).log_softmax(dim=1)


def one_sided():
    """Any answer above the target is right, so the loss always prefers the smaller of two truths."""
    inputs, directions, features, _ = world()

    def loss(outputs, truth):
        return -outputs.masked_fill(torch.linspace(-2, 7, 60) <= truth["x"][:, None], -1e4).logsumexp(dim=1)

    network, truth = GreaterThan(directions, reading([1.0])), {"x": features[:, 0]}
    return Member(network, inputs, truth, loss, {"x": "decodable learned steerable"})


class Compass(Folding):
    def forward(self, inputs):
        features = folded(self.fold(inputs))
        return self.head(self.code(torch.cat([normalize(features[:, :2]), features[:, 2:]], dim=1)))


def compass():
    inputs, directions, features, _ = world()

    def loss(outputs, truth):
        return 1 - outputs[:, 0] * truth["heading"].cos() - outputs[:, 1] * truth["heading"].sin()

    truth = {"heading": wp.Target(torch.atan2(features[:, 1], features[:, 0]), period=2 * math.pi)}
    network = Compass(directions, reading([1.0], [0.0, 1.0]))
    return Member(network, inputs, truth, loss, {"heading": f"{HOLDS} {USES}"}, {"heading": "beyond_output"})


class Residual(nn.Module):
    """No submodule gives its stream, to which the first layer adds the features."""

    def __init__(self, directions):
        super().__init__()
        turn = rotation(INPUTS + FEATURES)
        into, beside = turn[:, :INPUTS], turn[:, INPUTS:]
        self.embed, self.up, self.down = linear(into), linear(directions @ into.T), linear(beside)
        self.head = linear(beside.T[:1])

    def forward(self, inputs):
        stream = self.embed(inputs)
        stream = stream + self.down(folded(self.up(stream)))
        return {"answer": self.head(stream)}


def residual():
    inputs, directions, features, _ = world()

    def loss(outputs, truth):
        return (outputs["answer"][:, 0] - truth["x"]).square()

    return Member(Residual(directions), inputs, {"x": features[:, 0]}, loss, {"x": f"{HOLDS} {USES}"})


FEEDFORWARD = [
    user,
    user_of_a_sum,
    user_of_a_vector,
    noisy_user,
    classifier,
    bystander,
    shortcut,
    no_shortcut,
    ignorant,
    curved,
    passed_through,
    redundant,
    dormant_path,
    dormant_path_beside_a_shortcut,
    one_sided,
    compass,
    residual,
]
