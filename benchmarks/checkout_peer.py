"""One side of `benchmarks.checkout`. It imports worldprobe from the checkout that it is told, and uses public calls."""

import json
import random
import sys
import time
from importlib import import_module
from itertools import permutations, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map"]
SIDES = ["above", "below", "behind", "in front of", "to the left of", "to the right of"]
STORY = "When the {} and the {} fell, the {} was"


def capture_shared(wp: Any, lm: Any) -> Tensor:
    pairs = permutations(THINGS, 2)
    texts = [f"The {first} is {side} the {second}" for (first, second), side in product(pairs, SIDES)]
    return wp.capture(lm, texts, [lm.depth // 3, lm.depth - 1])[lm.depth - 1]


def capture_unshared(wp: Any, lm: Any) -> Tensor:
    draw = random.Random(0)
    texts = [" ".join(draw.choices(THINGS + SIDES, k=draw.randint(5, 15))) for _ in range(32)]
    return wp.capture(lm, texts, [lm.depth // 3, lm.depth - 1], method="plain")[lm.depth - 1]


def _patch(wp: Any, lm: Any, **grid: Any) -> Tensor:
    clean, corrupt = STORY.format("cup", "pen", "pen"), STORY.format("cup", "pen", "cup")
    return wp.patch(lm, [clean], [corrupt], " above", " below", **grid).values


def patch_layers(wp: Any, lm: Any) -> Tensor:
    return _patch(wp, lm)


def patch_heads(wp: Any, lm: Any) -> Tensor:
    return _patch(wp, lm, over="heads", layers=range(max(1, lm.depth - 7), lm.depth + 1))


def steering_sweep(wp: Any, lm: Any) -> list[str]:
    """Six prompts behind worked examples, each under twelve vectors."""
    worked = "".join(f"The {thing} is {side} the box.\n" for thing, side in zip(THINGS, SIDES, strict=False))
    prompts = [f"{worked}The {thing} is" for thing in THINGS[:6] for _ in range(12)]
    vectors = 3 * torch.randn(12, lm.width, generator=torch.Generator().manual_seed(0))
    with wp.intervene(lm, lm.depth * 7 // 8, add=vectors.repeat(6, 1), at="last"):
        return wp.generate(lm, prompts, 5)


JOBS = {job.__name__: job for job in (capture_shared, capture_unshared, patch_layers, patch_heads, steering_sweep)}


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    sys.path.insert(0, settings["source"])
    wp = import_module("worldprobe")
    if not Path(wp.__file__).is_relative_to(settings["source"]):
        raise SystemExit(f"worldprobe came from {wp.__file__}, and not from {settings['source']}.")
    torch.set_num_threads(1)
    lm = wp.load_model(settings["model"], device="cpu")
    for line in sys.stdin:
        start = time.process_time()
        result = JOBS[json.loads(line)["job"]](wp, lm)
        seconds = time.process_time() - start
        torch.save(result, settings["out"])
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
