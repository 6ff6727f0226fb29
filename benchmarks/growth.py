"""The processor time and the peak memory of a whole study, at ten times the size along each of five axes.

    python -m benchmarks.growth                 runs the base and every axis
    python -m benchmarks.growth width classes   runs the base and those axes

The network is a GRU with drawn weights. The truth is what its own heads give, so it holds and uses every target. Half
of the targets are numbers at each step, and half are classes of a whole example. It fails if the time or the memory
grows more than tenfold.
"""

import argparse
import logging
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import worldprobe as wp
from benchmarks.studies_peer import Clock

FEATURES, GROWTH = 32, 10


class Size(NamedTuple):
    examples: int = 600
    steps: int = 6
    width: int = 32
    targets: int = 2
    classes: int = 3


class Network(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.classes = size.classes
        self.gru = nn.GRU(FEATURES, size.width, batch_first=True)
        self.numbers = nn.Linear(size.width, size.targets // 2, bias=False)
        self.logits = nn.Linear(size.width, size.targets // 2 * size.classes, bias=False)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Numbers (n, steps, targets / 2), and logits (n, classes, targets / 2)."""
        states = self.gru(inputs)[0]
        return self.numbers(states), self.logits(states[:, -1]).unflatten(1, (self.classes, -1))


@torch.no_grad()
def problem(size: Size) -> tuple[Network, Tensor, dict[str, wp.Target]]:
    torch.manual_seed(0)
    network, inputs = Network(size), torch.randn(size.examples, size.steps, FEATURES)
    numbers, logits = network(inputs)
    # The numbers get a spread of 1, and the classes are named with confidence.
    network.numbers.weight /= numbers.std()
    network.logits.weight *= 5 / logits.std()
    numbers, logits = network(inputs)
    truth = {f"number{at}": wp.Target(values, per_step=True) for at, values in enumerate(numbers.unbind(2))}
    classes = logits.argmax(dim=1).unbind(1)
    return network, inputs, truth | {f"class{at}": wp.Target(codes, kind="class") for at, codes in enumerate(classes)}


def loss(outputs: tuple[Tensor, Tensor], truth: dict[str, Tensor]) -> Tensor:
    numbers, logits = outputs
    true_numbers, codes = (
        torch.stack([truth[f"{kind}{at}"] for at in range(numbers.shape[2])], dim=-1) for kind in ("number", "class")
    )
    wrong_class = cross_entropy(logits, codes, reduction="none").sum(dim=1, keepdim=True)
    return (numbers - true_numbers).square().sum(dim=2) + wrong_class


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measured(size: Size) -> tuple[dict[str, float], float, str]:
    """The seconds of each experiment, the MiB that the call adds to the peak, and its printed estimate."""
    torch.set_num_threads(1)
    wp.examine  # noqa: B018  (Importing is not counted.)
    network, inputs, truth = problem(size)
    before, logger, clock = peak_mib(), logging.getLogger("worldprobe"), Clock()
    logger.setLevel(logging.INFO)
    logger.addHandler(clock)
    with TemporaryDirectory() as out:
        wp.examine(network, inputs, truth, loss=loss, out=out)
        clock.note("report")
    return clock.parts, peak_mib() - before, clock.estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("axes", nargs="*", help=f"of {', '.join(Size._fields)}")
    axes, base = parser.parse_args().axes or Size._fields, Size()
    if unknown := set(axes) - set(Size._fields):
        parser.error(f"There is no axis {min(unknown)}. Choose among {', '.join(Size._fields)}.")
    sizes = {"base": base} | {axis: base._replace(**{axis: GROWTH * getattr(base, axis)}) for axis in axes}
    print(base)
    figures = {}
    for axis, size in sizes.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            parts, memory, estimate = fresh.submit(measured, size).result()
        figures[axis] = torch.tensor([sum(parts.values()), memory])
        time_factor, memory_factor = figures[axis] / figures["base"]
        print(
            f"{axis:9}{figures[axis][0]:7.1f} s ({time_factor:4.1f} x) {memory:6.0f} MiB ({memory_factor:4.1f} x), "
            f"estimated at {estimate}\n{'':9}{', '.join(f'{name} {taken:.1f}' for name, taken in parts.items())}",
            flush=True,
        )
    sys.exit(int(any((one / figures["base"]).max() > GROWTH for one in figures.values())))


if __name__ == "__main__":
    main()
