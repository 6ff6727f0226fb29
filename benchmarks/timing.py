"""Timing that the benchmarks share."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of the seconds that each reports. They alternate, so that a busy moment hits all alike."""
    times = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in contenders}


@contextmanager
def peer_process(python: str, script: str, settings: Mapping[str, object]) -> Iterator[Callable[..., float]]:
    """Runs one of our scripts in the peers' environment. The function gives it a job, and returns its seconds."""
    command = [python, str(Path(__file__).with_name(script))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask(**job: object) -> float:
            print(json.dumps(job), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        print(json.dumps(settings), file=peer.stdin, flush=True)
        yield ask


def matmul_rate() -> float:
    """In GFLOP/s, at the best of five."""
    square = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(5)) / 1e9


def print_machine() -> None:
    print(f"{torch.get_num_threads()} threads; a 2048 x 2048 float32 matmul runs at {matmul_rate():.0f} GFLOP/s")
