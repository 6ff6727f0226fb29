"""One run of `benchmarks.studies`, in a process of its own. It uses public calls of the checkout that it is told.

It prints the processor seconds of the call and of each experiment, the printed estimate, and the verdicts.
"""

import json
import logging
import re
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOUR = ["decode", "locate", "erase", "swap"]
EVENTS = ["war", "reign", "voyage", "famine"]
Call = Callable[[str], Any]


def walker(wp: Any, experiments: Any = FOUR) -> Call:
    """The README's first job, on stored weights."""
    example = import_module("examples.walker")
    network = import_module("tests.weights").load_weights(example.Walker(), "walker-walls")
    moves, positions = example.walks(2_000)
    truth = {"position": wp.Target(positions, per_step=True)}
    return lambda out: wp.examine(network, moves, truth, loss=example.loss, experiments=experiments, out=out)


def whole_walker(wp: Any) -> Call:
    return walker(wp, "all")


def language(wp: Any) -> Call:
    """distilgpt2 should end a span of years after its start. There are 300 prompts, read at three layers."""
    lm = wp.load_model("distilbert/distilgpt2", device="cpu")
    events, years = zip(*product(EVENTS, range(12, 87)), strict=True)
    texts = [f"The {event} lasted from 17{year} to 17" for event, year in zip(events, years, strict=True)]
    tokens = [lm.tokenizer(f"{year:02}")["input_ids"][0] for year in range(100)]

    def loss(logits: Tensor, truth: dict[str, Tensor]) -> Tensor:
        is_later = torch.arange(100) > truth["year"].view(-1, 1)
        return -logits[:, tokens].log_softmax(dim=1).masked_fill(~is_later, -torch.inf).logsumexp(dim=1)

    truth = {"year": torch.tensor(years).float()}
    return lambda out: wp.examine(lm, texts, truth, loss=loss, sites=[2, 4, 6], experiments=FOUR, out=out)


def table(wp: Any) -> Call:
    """It has no counterpart in the other commit, and is held only to its estimate."""
    lm = wp.load_model("distilbert/distilgpt2", device="cpu")
    return lambda out: wp.probe("cities", model=lm, rows=1_000, out=out)


JOBS = {job.__name__: job for job in (walker, whole_walker, language, table)}


class Clock(logging.Handler):
    """It hears the run's estimate, and when each experiment ends."""

    def __init__(self) -> None:
        super().__init__()
        self.estimate = ""
        self.parts: dict[str, float] = {}
        self._latest = time.process_time()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if estimate := re.match(r"Estimate, from the start: (.*?),", message):
            self.estimate = estimate[1]
            self.note("start")
        elif finished := re.match(r"\[\d+/\d+\] (\w+):", message):
            self.note(finished[1])

    def note(self, part: str) -> None:
        now = time.process_time()
        self.parts[part] = now - self._latest
        self._latest = now


def main() -> None:
    source, job = sys.argv[1:]
    sys.path[:0] = [source, str(Path(__file__).parents[1])]
    wp = import_module("worldprobe")
    if not Path(wp.__file__).is_relative_to(source):
        raise SystemExit(f"worldprobe came from {wp.__file__}, and not from {source}.")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    wp.examine  # noqa: B018  (Importing is not timed.)
    call = JOBS[job](wp)
    logger, clock = logging.getLogger("worldprobe"), Clock()
    logger.setLevel(logging.INFO)
    logger.addHandler(clock)
    with tempfile.TemporaryDirectory() as out:
        verdicts = call(out).verdicts
        clock.note("report")
    told = {name: verdict["verdict"] for name, verdict in verdicts.items()}
    print(json.dumps({"parts": clock.parts, "estimate": clock.estimate, "verdicts": told}))


if __name__ == "__main__":
    main()
