"""The heads of `examples/indirect_object.py`, against TransformerLens's own patching function.

The argument is the Python of its environment.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import worldprobe as wp
from benchmarks.timing import peer_process

_LARGEST = 15


def main() -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "indirect_object.py"))
    sides = example["pairs"](example["NAMES"])
    table = wp.patch(wp.load_model(example["MODEL"], device="cpu"), *sides, over="heads").table
    settings = {"name": example["MODEL"], "task": "heads"}
    with peer_process(sys.argv[1], "patching_peer.py", settings) as ask, tempfile.TemporaryDirectory() as scratch:
        ask(pairs=list(zip(*sides, strict=True)), out=f"{scratch}/heads")
        theirs = load_file(f"{scratch}/heads")["effects"].flatten().double()
    ours = torch.tensor(table["effect"].tolist())
    error = (ours - theirs).abs().max()
    same_order = torch.equal(*(effects.abs().topk(_LARGEST).indices for effects in (ours, theirs)))
    print(f"{len(ours)} heads, {len(sides[0])} pairs; effects from {ours.min():.2f} to {ours.max():.2f}")
    print(f"  largest difference from TransformerLens {error:.0e}; the {_LARGEST} largest in one order: {same_order}")
    if not error < 1e-3:
        raise SystemExit("Our effects are not those of TransformerLens.")


if __name__ == "__main__":
    main()
