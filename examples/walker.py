"""Does a GRU that walks through a room know where it is, and does it use that?

python examples/walker.py
"""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import worldprobe as wp

SIZE, STEPS = 5, 24
MOVES = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])


def walks(count):
    """Moves (count, STEPS) from the middle of the room, and the positions (count, STEPS, 2) that they lead to."""
    moves, position, path = torch.randint(4, (count, STEPS)), torch.full((count, 2), SIZE // 2), []
    for move in moves.T:
        position = (position + MOVES[move]).clamp(0, SIZE - 1)
        path.append(position)
    return moves, torch.stack(path, dim=1).float()


class Walker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 16)
        self.gru = nn.GRU(16, 64, batch_first=True)
        self.head = nn.Linear(64, 4)

    def forward(self, moves):
        return self.head(self.gru(self.embedding(moves))[0])


def loss(outputs, truth):
    """(n, STEPS): how wrong it is about which of the four walls it touches, if it stands where `truth` says."""
    walls = torch.cat([truth["position"] == 0, truth["position"] == SIZE - 1], dim=2).float()
    return binary_cross_entropy_with_logits(outputs, walls, reduction="none").mean(dim=2)


def train(walker, updates=600):
    optimiser = torch.optim.Adam([weight for weight in walker.parameters() if weight.requires_grad], lr=1e-2)
    for _ in range(updates):
        moves, positions = walks(64)
        optimiser.zero_grad()
        loss(walker(moves), {"position": positions}).mean().backward()
        optimiser.step()
    return walker


if __name__ == "__main__":
    torch.manual_seed(0)
    walker = train(Walker())
    moves, positions = walks(2_000)
    results = wp.examine(
        walker, moves, {"position": wp.Target(positions, per_step=True)}, loss=loss, out="runs/demo-examine"
    )
    print(results)
