"""A transformer predicts the turns of routes through a town. Has it learned the map, even the lanes that few take?

python -m examples.streets
"""

import torch
from torch.nn.functional import pad

import worldprobe as wp
from examples.transformer import Transformer, surprise, train

SIDE, STEPS, NO_STREET = 5, 16, -1
CORNERS = [f"{avenue}{street + 1}" for street in range(SIDE) for avenue in "ABCDE"]
EAST, SOUTH, WEST, NORTH = range(4)
# Each lane takes the place of a street, and bends to another corner. Drivers seldom turn into one.
LANES = [("A2", EAST, "B3"), ("C1", SOUTH, "D2"), ("D4", WEST, "C5"), ("B5", NORTH, "A4"), ("E3", WEST, "D2")]
CLOSED = [("B2", SOUTH), ("B3", NORTH), ("C3", EAST), ("D3", WEST), ("D4", SOUTH), ("B4", EAST), ("D1", EAST)]


def town():
    """For each corner and turn (25, 4): the corner that it leads to, and the chance that a driver takes it."""
    numbers = pad(torch.arange(SIDE * SIDE).view(SIDE, SIDE), [1] * 4, value=NO_STREET)
    ends = torch.stack([numbers[1:-1, 2:], numbers[2:, 1:-1], numbers[1:-1, :-2], numbers[:-2, 1:-1]], dim=2).view(
        -1, 4
    )
    for corner, turn in CLOSED:
        ends[CORNERS.index(corner), turn] = NO_STREET
    chances = (ends != NO_STREET).float()
    for corner, turn, end in LANES:
        ends[CORNERS.index(corner), turn] = CORNERS.index(end)
        chances[CORNERS.index(corner), turn] = 0.003
    return ends, chances / chances.sum(dim=1, keepdim=True)


ENDS, CHANCES = town()
NEXT_TOKEN = pad(CHANCES, (0, len(CORNERS)))


def routes(count):
    """Tokens (count, STEPS), of which the first names the start and the others turns, and the corner after each."""
    corners = [torch.randint(len(CORNERS), (count,))]
    tokens = [4 + corners[0]]
    for _ in range(STEPS - 1):
        tokens.append(CHANCES[corners[-1]].multinomial(1)[:, 0])
        corners.append(ENDS[corners[-1], tokens[-1]])
    return torch.stack(tokens, dim=1), torch.stack(corners, dim=1)


def loss(logits, truth):
    return surprise(logits, NEXT_TOKEN[truth["corner"]])


def transition(truth, turns):
    """A turn that cannot be made gives NO_STREET, which is no corner."""
    return ENDS[truth["corner"], turns]


def untrained():
    return Transformer(4 + len(CORNERS), STEPS, width=64, heads=4, head_width=16, depth=3)


def examine(network, count, **options):
    tokens, corners = routes(count)
    names = [[CORNERS[corner] for corner in route] for route in corners]
    truth = {"corner": wp.Target(names, per_step=True, classes=CORNERS)}
    return wp.examine(network, tokens, truth, loss=loss, transition=transition, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = ((tokens, NEXT_TOKEN[corners]) for tokens, corners in iter(lambda: routes(64), None))
    network = train(untrained(), batches, updates=4_000, learning_rate=3e-3)
    tokens, corners = routes(2_000)
    is_legal = NEXT_TOKEN[corners, network(tokens).argmax(dim=2)] > 0
    print(f"Its likeliest turn is legal {is_legal.float().mean():.2%} of the time.")
    print(examine(network, 2_000, sites="blocks.?", twins=1, out="runs/streets"))
