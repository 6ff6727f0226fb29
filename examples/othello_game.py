"""Othello on 6 x 6 squares, and a transformer that learns it from random legal games.

python -m examples.othello_game

A board holds 1 for a piece of the player who moves next, -1 for the other's, and 0 for an empty square.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import one_hot, pad

from examples.transformer import Transformer, train

SIDE, STEPS = 6, 31
MINE, YOURS, EMPTY = 1, -1, 0
WEIGHTS = Path("runs/othello.safetensors")
DIRECTIONS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


class Games(NamedTuple):
    """After each move, but for the one that fills the board. A game that ends early is padded."""

    moves: torch.Tensor  # (n, STEPS), the numbers of squares
    boards: torch.Tensor  # (n, STEPS, SIDE, SIDE)
    next_player: torch.Tensor  # (n, STEPS), 1 for black and -1 for white
    legal: torch.Tensor  # (n, STEPS, SIDE * SIDE), nowhere once the game is over


def run_from(squares, boards, direction):
    """The unbroken runs of the other's pieces that start beside the marked `squares`, and the squares just beyond."""
    down, right = direction
    yours, run, beyond = boards == YOURS, torch.zeros_like(squares), torch.zeros_like(squares)
    for distance in range(SIDE - 1):
        squares = pad(squares, (right, -right, down, -down))
        if distance:
            beyond |= squares & ~yours
        squares &= yours
        run |= squares
    return run, beyond


def legal_moves(boards):
    """(..., SIDE * SIDE) for `boards` (..., SIDE, SIDE)."""
    ends = torch.stack([run_from(boards == MINE, boards, direction)[1] for direction in DIRECTIONS])
    return (ends.any(dim=0) & (boards == EMPTY)).flatten(-2)


def played(boards, moves):
    """The `boards` (n, SIDE, SIDE) after these `moves` (n,), still as the mover sees them."""
    taken = square = one_hot(moves, SIDE * SIDE).bool().view_as(boards)
    for direction in DIRECTIONS:
        run, beyond = run_from(square, boards, direction)
        taken = taken | (run & (beyond & (boards == MINE)).any(dim=(1, 2), keepdim=True))
    return boards.masked_fill(taken, MINE)


def random_games(count):
    boards = pad(torch.tensor([[YOURS, MINE], [MINE, YOURS]], dtype=torch.int8), [SIDE // 2 - 1] * 4).repeat(
        count, 1, 1
    )
    player, legal, record = torch.ones(count, dtype=torch.int8), legal_moves(boards), []
    for _ in range(STEPS):
        moves = (legal * (1 + torch.rand(legal.shape))).argmax(dim=1)
        boards = played(boards, moves).where(legal.any(dim=1)[:, None, None], boards)
        # A player who cannot move passes, and no token says so.
        turn = torch.where(legal_moves(-boards).any(dim=1), -1, 1).to(torch.int8)
        boards, player = boards * turn[:, None, None], player * turn
        legal = legal_moves(boards)
        record.append((moves, boards, player, legal))
    return Games(*(torch.stack(part, dim=1) for part in zip(*record, strict=True)))


def evenly_among(legal):
    return legal / legal.sum(dim=-1, keepdim=True).clamp_min(1)


def batches(size=32):
    while True:
        games = random_games(64 * size)
        yield from zip(games.moves.split(size), evenly_among(games.legal).split(size), strict=True)


def othello_transformer():
    return Transformer(SIDE * SIDE, STEPS, width=128, heads=8, head_width=16)


if __name__ == "__main__":
    torch.manual_seed(0)
    network = train(othello_transformer(), batches(), updates=10_000, learning_rate=2e-3)
    WEIGHTS.parent.mkdir(exist_ok=True)
    save_file(network.state_dict(), WEIGHTS)
