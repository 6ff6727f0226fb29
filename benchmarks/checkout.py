"""Capture, patching and a steering sweep in this checkout, against another checkout of worldprobe.

Each checkout runs in a process of its own, on one thread. They take turns, and must give the same results.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.checkout_peer import JOBS
from benchmarks.timing import peer_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _are_same(ours: torch.Tensor | list[str], theirs: torch.Tensor | list[str]) -> bool:
    return ours == theirs if isinstance(ours, list) else torch.allclose(ours, theirs, atol=1e-3, rtol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder; a tiny model shows our own overhead")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (options.other / "src" / "worldprobe").is_dir():
        parser.error(f"{options.other} has no src/worldprobe. Give the root of a checkout.")

    roots = {"ours": Path(__file__).parents[1], "theirs": options.other}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = {}
        for side, root in roots.items():
            settings = {"source": str(root.resolve() / "src"), "model": options.model, "out": str(scratch / side)}
            peers[side] = stack.enter_context(peer_process(sys.executable, "checkout_peer.py", settings))
        print(f"Processor seconds of {options.model}, as medians of {options.rounds} rounds")
        print(f"{'':26}{'this':>8}{'other':>8}{'ratio':>8}  range of ratios")
        for job in JOBS:
            # The first call warms each side up, and runs the prefix tree's self-check.
            for ask in peers.values():
                ask(job=job)
            if not _are_same(*(torch.load(scratch / side) for side in roots)):
                raise SystemExit(f"The two checkouts give different results for {job}.")
            times = {side: [] for side in roots}
            for turn in range(options.rounds):
                for side in sorted(roots, reverse=turn % 2 == 1):
                    times[side].append(peers[side](job=job))
            ratios = [ours / theirs for ours, theirs in zip(times["ours"], times["theirs"], strict=True)]
            medians = "".join(f"{statistics.median(values):8.3f}" for values in (*times.values(), ratios))
            print(f"{job:26}{medians}  {min(ratios):.2f} to {max(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()
