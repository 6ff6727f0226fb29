"""A patching grid of every layer and position, against nnsight and TransformerLens. All must give the same numbers.

The first argument is the Python of their environment. Further ones, such as "short", run only those prompts.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

import worldprobe as wp
from benchmarks.timing import peer_process, print_machine, seconds, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = ("nnsight", "transformer_lens")
STORY = "When {} and {} went to the store, {} gave a drink to"
NAMES = [("Mary", "John"), ("Tom", "Anna"), ("Paul", "Sarah"), ("Alice", "David")]
WORKED = [("Kate", "Mark"), ("James", "Laura"), ("Emma", "Peter"), ("Jack", "Lucy"), ("Rose", "Adam"), ("Ben", "Amy")]


class Pair(NamedTuple):
    clean: str
    corrupt: str
    answer: str
    wrong: str


def giver_swapped(one: str, other: str, opening: str = "") -> Pair:
    """The indirect-object task. The prompts differ in who gives, five tokens from the end."""
    return Pair(
        opening + STORY.format(one, other, other), opening + STORY.format(one, other, one), f" {one}", f" {other}"
    )


def first_name_changed(one: str, other: str) -> Pair:
    """The prompts differ in their second token, which leaves the least work to share."""
    return Pair(STORY.format(one, other, other), STORY.format("Robert", other, other), f" {one}", " Robert")


def compare(title: str, lm: wp.LanguageModel, pairs: Sequence[Pair], peer: Callable, scratch: Path) -> None:
    def ask(tool: str, layers: Sequence[int], batch_tokens: int) -> float:
        return peer(tool=tool, pairs=pairs, layers=list(layers), batch_tokens=batch_tokens, out=str(scratch / tool))

    def ours(model: wp.LanguageModel = lm) -> wp.Patching:
        return wp.patch(model, *zip(*pairs, strict=True))

    # This warms each peer up, and gives it its best batch size.
    sizes = {tool: min((256, 512, 1024), key=partial(ask, tool, [lm.depth // 2])) for tool in TOOLS}
    values = ours().values.view(len(pairs), lm.depth + 1, -1)
    first = seconds(partial(ours, wp.load_model(lm.model, lm.tokenizer)))
    contenders = {tool: partial(ask, tool, range(lm.depth + 1), sizes[tool]) for tool in TOOLS}
    times = take_turns(contenders | {"ours": partial(seconds, ours)}, rounds=2)

    print(f"{title}: {len(pairs)} x {values.shape[1]} layers x {values.shape[2]} positions")
    print(f"  worldprobe {times['ours']:.2f} s; as a model's first call, which checks the tree, {first:.2f} s")
    for tool in TOOLS:
        theirs = load_file(scratch / tool)["values"]
        error = (theirs - values)[~theirs.isnan()].abs().max()
        print(f"  {tool} {times[tool]:.1f} s in batches of {sizes[tool]} tokens; largest difference {error:.0e}")
        if not error < 1e-3:
            raise SystemExit(f"Our logit differences are not those of {tool}.")
    print(f"  speed against the faster peer: {min(times[tool] for tool in TOOLS) / times['ours']:.1f}x", flush=True)


def main() -> None:
    print_machine()
    lm = wp.load_model(MODEL, device="cpu")
    examples = "".join(f"{STORY.format(one, other, other)} {one}.\n" for one, other in WORKED)
    parts = {
        "short": ("Short prompts", [giver_swapped(*names) for names in NAMES]),
        "worked": ("Behind six worked examples", [giver_swapped(*NAMES[0], examples)]),
        "early": ("Short prompts that differ early", [first_name_changed(*NAMES[0])]),
    }
    settings = {"name": MODEL, "task": "grid"}
    with peer_process(sys.argv[1], "patching_peer.py", settings) as peer, tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[2:] or parts:
            title, pairs = parts[part]
            compare(title, lm, pairs, peer, Path(scratch))


if __name__ == "__main__":
    main()
