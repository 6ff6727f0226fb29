"""One DreamerV3 update at batch 16 x 64, in float32 on the CPU. Give SheepRL's Python to time it as well.

An update is all that training does for one: sampling, the losses, their gradients, the optimiser, and the new context.
"""

import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.timing import print_machine, seconds
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.training.settings import TrainingSettings
from worldprobe.dreamer.training.trainer import Trainer, rows_before_learning

ROUNDS = {"1m": 9, "12m": 3}


def measure(size: str) -> tuple[list[float], float, int]:
    """Each update's seconds, the peak memory in GiB, and the number of trained weights."""
    settings = TrainingSettings(size=size, lanes=8, steps=2_000)
    trainer = Trainer(settings, [make_environment("crafter") for _ in range(settings.lanes)], torch.device("cpu"))
    while trainer.step < rows_before_learning(settings):
        trainer.advance()  # the last of these makes the first update, which warms up
    times = [seconds(trainer.update) for _ in range(ROUNDS[size])]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return times, peak, sum(weight.numel() for weight in trainer.agent.trained().values())


def main() -> None:
    print_machine()
    medians = {}
    for size in ROUNDS:
        # A process for each, so that the peak of memory is its own.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            times, peak, weights = pool.submit(measure, size).result()
        medians[size] = statistics.median(times)
        spread = f"median of {len(times)}, {min(times):.2f} to {max(times):.2f}"
        print(f"size {size}: {medians[size]:.2f} s an update ({spread}), peak {peak:.2f} GiB, {weights:,} weights")
    for python in sys.argv[1:]:
        script = Path(__file__).with_name("dreamer_peer.py")
        answer = subprocess.run([python, script], check=True, stdout=subprocess.PIPE, text=True).stdout
        peer = float(answer.splitlines()[-1])
        print(f"SheepRL at size 1m: {peer:.2f} s an update, {peer / medians['1m']:.1f} x ours")


if __name__ == "__main__":
    main()
