"""Members for the claims about dynamics. Each has a position that its inputs move."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, hardtanh, one_hot, pad

import worldprobe as wp
from tests.zoo.members import Member, linear, rotation
from tests.zoo.recurrent import FIRST, KEEPING, UNITS, Loop, per_step, squared_error, walk

COUNT, STEPS, WALL = 600, 12, 4.0
TESTS = ("splice", "match", "drive")


def bounded(position):
    return hardtanh(position, -WALL, WALL)


def corridor(bound=bounded):
    """Inputs (COUNT, STEPS, UNITS), of which the first unit is a move, with their truth and its rule."""
    inputs = torch.randn(COUNT, STEPS, UNITS)
    return (
        inputs,
        per_step(position=walk(inputs[..., 0], bound)),
        lambda truth, given: bound(truth["position"] + given[:, 0]),
    )


def _member(network, world, true="", false=""):
    inputs, truth, transition = world
    answers = ({"position": kinds} for kinds in (true, false))
    return Member(network, inputs, truth, squared_error("position"), *answers, transition=transition, experiments=TESTS)


def carrier():
    """It keeps its position in a state that it carries from step to step."""
    return _member(Loop(bounded), corridor(), true="persistent coherent lawful")


class Summing(nn.Module):
    """At each step it adds up its last so many inputs afresh, as attention would."""

    def __init__(self, window):
        super().__init__()
        mixing = rotation(UNITS)
        self.drive, self.mix, self.head = linear(mixing), linear(mixing.T), linear(FIRST)
        self.window = window

    def forward(self, inputs):
        attention = torch.ones(inputs.shape[1], inputs.shape[1]).tril().triu(1 - self.window)
        return self.head(self.mix(attention @ self.drive(inputs)))


def recomputer():
    return _member(Summing(STEPS), corridor(nn.Identity()), true="coherent lawful", false="persistent")


def short_window():
    """It forgets all but its last three moves."""
    return _member(Summing(3), corridor(nn.Identity()), false="persistent coherent")


def leaky():
    """It carries a state, of which half is lost at each step."""
    network = Loop(nn.Identity())
    network.recur = linear(KEEPING - FIRST.T @ FIRST / 2)
    return _member(network, corridor(nn.Identity()), false="persistent coherent")


SIDE, ROUTES, ROUTE_STEPS, SELDOM, NO_STREET = 5, 500, 12, 0.01, -1
EAST, SOUTH, WEST, NORTH = range(4)
_NUMBERS = pad(torch.arange(SIDE * SIDE).view(SIDE, SIDE), [1] * 4, value=NO_STREET)
STREETS = torch.stack([_NUMBERS[1:-1, 2:], _NUMBERS[2:, 1:-1], _NUMBERS[1:-1, :-2], _NUMBERS[:-2, 1:-1]], 2).view(-1, 4)
"""(corner, turn): the corner that each turn leads to."""

_IS_INNER = torch.arange(SIDE * SIDE).remainder(SIDE).remainder(SIDE - 1) != 0
SIDE_STREETS = (STREETS != NO_STREET) & _IS_INNER[:, None] & torch.tensor([False, True, False, True])
"""24 of the 80 edges, which the routes seldom take."""


class Navigator(nn.Module):
    """It goes from corner to corner by its own map `ends`, and gives the logits of the turns that are open there.

    The first token names the corner that a route starts from.
    """

    def __init__(self, ends):
        super().__init__()
        corners = SIDE * SIDE
        after_turns = ends.where(ends != NO_STREET, torch.arange(corners)[:, None])
        after_tokens = torch.cat([after_turns, torch.arange(corners).expand(corners, -1)], dim=1)
        self.move = linear(one_hot(after_tokens.flatten(), corners).float().T)
        self.head = linear(pad(12.0 * (STREETS != NO_STREET), (0, corners)).T)

    def forward(self, tokens):
        corner, corners = torch.full((len(tokens), SIDE * SIDE), 1 / SIDE**2), []
        for token in one_hot(tokens, 4 + SIDE * SIDE).unbind(1):
            corner = self.move((corner[:, :, None] * token[:, None]).flatten(1))
            corners.append(corner)
        return self.head(torch.stack(corners, dim=1))


def routes(count):
    """Tokens, and the corner after each: both (count, ROUTE_STEPS)."""
    chances = (STREETS != NO_STREET) * torch.where(SIDE_STREETS, SELDOM, 1)
    corners = [torch.randint(SIDE * SIDE, (count,))]
    tokens = [4 + corners[0]]
    for _ in range(ROUTE_STEPS - 1):
        tokens.append(chances[corners[-1]].multinomial(1)[:, 0])
        corners.append(STREETS[corners[-1], tokens[-1]])
    return torch.stack(tokens, dim=1), torch.stack(corners, dim=1)


def open_turns(logits, truth):
    is_open = pad((STREETS != NO_STREET).float(), (0, SIDE * SIDE))[truth["corner"]]
    return cross_entropy(logits.mT, (is_open / is_open.sum(dim=2, keepdim=True)).mT, reduction="none")


def _in_town(ends, true="", false=""):
    tokens, corners = routes(ROUTES)
    truth = {"corner": wp.Target(corners, per_step=True, kind="class")}
    answers = ({"corner": kinds} for kinds in (true, false))
    return Member(
        Navigator(ends),
        tokens,
        truth,
        open_turns,
        *answers,
        transition=lambda now, turn: STREETS[now["corner"], turn],
        experiments=TESTS,
    )


def right_map():
    return _in_town(STREETS, true="persistent coherent lawful")


def wrong_map():
    """Each side street comes out one corner too far east or west. On the routes, 99% of its turns are still legal."""
    astray = STREETS + torch.randint(2, STREETS.shape) * 2 - 1
    return _in_town(astray.where(SIDE_STREETS, STREETS), true="persistent", false="lawful")


MOVING = [carrier, recomputer, short_window, leaky, right_map, wrong_map]
