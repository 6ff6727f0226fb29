"""A scan of 8 sites of 512 units with its controls, against hooks and `RidgeCV`, and then at ten times the steps."""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from torch import nn

import worldprobe as wp
from benchmarks.timing import print_machine, seconds, take_turns
from examples.walker import MOVES

EXAMPLES, STEPS, WIDTH, DEPTH = 2_000, 25, 512, 8
TARGET_RATIO, ALLOWED_GIB = 4, 4


class Block(nn.Module):
    """It mixes in an earlier step, so that the eight together see the whole walk."""

    def __init__(self, lag: int) -> None:
        super().__init__()
        self.lag, self.mlp = lag, nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return states + self.mlp(nn.functional.pad(states, (0, 0, self.lag, -self.lag)))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, WIDTH), nn.Linear(WIDTH, 4)
        self.blocks = nn.Sequential(*(Block(lag) for lag in range(1, DEPTH + 1)))

    def forward(self, moves: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(moves)))


def problem(count: int) -> tuple[Network, torch.Tensor, torch.Tensor, np.ndarray]:
    torch.manual_seed(0)
    moves = torch.randint(4, (count, STEPS))
    return Network().eval(), moves, MOVES[moves].cumsum(dim=1).float(), wp.split_clusters(range(count), seed=0)


def with_worldprobe(count: int) -> dict[str, float]:
    """It also stores the activations, fits a non-linear rival, gives intervals and verdicts, and writes a report."""
    network, moves, positions, split = problem(count)
    truth = {"position": wp.Target(positions, per_step=True)}
    with TemporaryDirectory() as out:
        table = wp.examine(
            network, moves, truth, sites="blocks.*", split=split, twins=1, experiments="decode", out=out
        ).measurements
    scores = table.query("experiment == 'decode' and condition == 'model' and probe == 'ridge' and metric == 'r2'")
    return dict(zip(scores["site"], scores["value"], strict=True))


def with_hooks(count: int) -> dict[str, float]:
    """The same sites, controls and penalties. Shuffled labels are further columns of one fit, at almost no cost."""
    network, moves, positions, split = problem(count)
    tested, truth = np.repeat(split == "test", STEPS), positions.flatten(0, 1).numpy()
    both = np.hstack([truth[~tested], np.random.default_rng(0).permutation(truth[~tested])])

    def score(rows: torch.Tensor) -> float:
        states = rows.flatten(0, 1).numpy()
        alphas = np.logspace(-8, 3, 23) * (~tested).sum() * states[::10].var(axis=0).mean()
        probe = RidgeCV(alphas=alphas, alpha_per_target=True).fit(states[~tested], both)
        return r2_score(truth[tested], probe.predict(states[tested])[:, :2])

    def scan(studied: Network) -> tuple[dict[str, float], torch.Tensor]:
        kept: dict[nn.Module, list[torch.Tensor]] = {block: [] for block in studied.blocks}
        for block in kept:
            block.register_forward_hook(lambda module, _, output: kept[module].append(output))
        with torch.no_grad():
            outputs = torch.cat([studied(batch) for batch in moves.split(128)])
        return {f"blocks.{at}": score(torch.cat(parts)) for at, parts in enumerate(kept.values())}, outputs

    scores, outputs = scan(network)
    scan(Network().eval())
    score(torch.cat([outputs, outputs.softmax(dim=2)], dim=2))
    one_hot = nn.functional.one_hot(moves).float()
    score(torch.cat([nn.functional.pad(one_hot, (0, 0, lag, -lag)) for lag in range(STEPS)], dim=2))
    return scores


def time_and_peak(count: int) -> tuple[float, float]:
    wp.examine  # noqa: B018  (Importing is not timed.)
    taken = seconds(lambda: with_worldprobe(count))
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-growth", action="store_true", help="Leave out ten times the steps, and its 17 GB of disk."
    )
    options = parser.parse_args()
    print_machine()
    found = {}
    contenders = {"examine": with_worldprobe, "hooks and RidgeCV": with_hooks}
    timed = {name: lambda n=name: seconds(lambda: found.update({n: contenders[n](EXAMPLES)})) for name in contenders}
    times = take_turns(timed, options.rounds)
    ratio = times["hooks and RidgeCV"] / times["examine"]
    print(f"{EXAMPLES * STEPS:,} steps, {DEPTH} sites of {WIDTH} units; median of {options.rounds}")
    for name, taken in times.items():
        print(f"{name:18} {taken:6.1f} s")
    gap = max(abs(value - found["hooks and RidgeCV"][site]) for site, value in found["examine"].items())
    print(f"examine is {ratio:.1f} times as fast, and the sites' R² differ by at most {gap:.4f}")

    peak = 0.0
    for count in () if options.no_growth else (EXAMPLES, 10 * EXAMPLES):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            taken, peak = fresh.submit(time_and_peak, count).result()
        print(f"{count * STEPS:9,} steps in a process of its own: {taken:6.1f} s, {peak:.2f} GiB at most")
    sys.exit(int(ratio < TARGET_RATIO or peak > ALLOWED_GIB))


if __name__ == "__main__":
    main()
