"""Three walkers whose answers are known. Each function returns the arguments of `examine`."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import worldprobe as wp
from examples.walker import Walker, loss, train, walks

EXPECTED = {
    "walls": {"decodable": "supported", "learned": "supported", "needed": "supported", "steerable": "supported"},
    "head": {"decodable": "supported", "learned": "not supported", "needed": "supported"},
    "side": {"decodable": "supported", "learned": "supported", "needed": "not supported", "steerable": "not run"},
}


def on_walls(walker, count):
    moves, positions = walks(count)
    return {
        "network": walker,
        "inputs": moves,
        "truth": {"position": wp.Target(positions, per_step=True)},
        "loss": loss,
    }


def walls(count=2_000, updates=600):
    return on_walls(train(Walker(), updates), count)


def head(count=2_000, updates=600):
    """Only its head is trained."""
    walker = Walker().requires_grad_(False)
    walker.head.requires_grad_(True)
    return on_walls(train(walker, updates), count)


def recall_loss(outputs, moves):
    """Its task is to name the move before the latest."""
    return cross_entropy(outputs.mT, torch.cat([moves[:, :1], moves[:, :-1]], dim=1), reduction="none")


def side(count=2_000, updates=600):
    """It learns its position as a side objective, for a task that does not need it."""
    walker, reader = Walker(), nn.Linear(64, 2)
    optimiser = torch.optim.Adam([*walker.parameters(), *reader.parameters()], lr=1e-2)
    for _ in range(updates):
        moves, positions = walks(64)
        states = walker.gru(walker.embedding(moves))[0]
        optimiser.zero_grad()
        (recall_loss(walker.head(states), moves).mean() + mse_loss(reader(states), positions)).backward()
        optimiser.step()
    given = on_walls(walker, count)
    return given | {"loss": lambda outputs, _: recall_loss(outputs, given["inputs"])}


WALKERS = {"walls": walls, "head": head, "side": side}
