"""Three walkers whose answers are known. Tests load their stored weights, and a benchmark trains them afresh."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import worldprobe as wp
from examples.walker import Walker, loss, train, walks
from tests.weights import load_weights

EXPECTED = {
    "walls": {"decodable": "supported", "learned": "supported", "needed": "supported", "steerable": "supported"},
    "head": {"decodable": "supported", "learned": "not supported", "needed": "supported"},
    "side": {"decodable": "supported", "learned": "supported", "needed": "not supported", "steerable": "not run"},
}


def recall_loss(outputs, moves):
    """Its task is to name the move before the latest."""
    return cross_entropy(outputs.mT, torch.cat([moves[:, :1], moves[:, :-1]], dim=1), reduction="none")


def train_on_walls():
    return train(Walker())


def train_head():
    """Only its head is trained."""
    walker = Walker().requires_grad_(False)
    walker.head.requires_grad_(True)
    return train(walker)


def train_on_the_side():
    """It learns its position as a side objective, for a task that does not need it."""
    walker, reader = Walker(), nn.Linear(64, 2)
    optimiser = torch.optim.Adam([*walker.parameters(), *reader.parameters()], lr=1e-2)
    for _ in range(600):
        moves, positions = walks(64)
        states = walker.gru(walker.embedding(moves))[0]
        optimiser.zero_grad()
        (recall_loss(walker.head(states), moves).mean() + mse_loss(reader(states), positions)).backward()
        optimiser.step()
    return walker


TRAINING = {"walls": train_on_walls, "head": train_head, "side": train_on_the_side}


def stored_walker(kind):
    return load_weights(Walker(), f"walker-{kind}")


def examination(kind, walker, count):
    """The arguments of `examine` for a walker of that kind, on `count` new walks."""
    moves, positions = walks(count)
    return {
        "network": walker,
        "inputs": moves,
        "truth": {"position": wp.Target(positions, per_step=True)},
        "loss": (lambda outputs, _: recall_loss(outputs, moves)) if kind == "side" else loss,
    }
