"""Capture against nnsight and TransformerLens.

The first argument is the Python of their environment. A second, "relations" or "unshared", runs only those texts.
"""

import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import worldprobe as wp
from benchmarks.timing import print_machine, seconds, take_turns
from tests.space import PAPER_OBJECTS, SPACE
from worldprobe.subjects.language.checking import tree_fault

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [9, 17, 26]
TOOLS = ("nnsight", "transformer_lens")


def relation_sentences() -> list[str]:
    """The paper's sentences for its first 8 subjects. The period is never read, so no tool is made to compute it."""
    pairs = [(first, second) for first in PAPER_OBJECTS[:8] for second in PAPER_OBJECTS if first != second]
    return [f"The {a} is {relation.phrase} the {b}" for a, b in pairs for relation in SPACE.relations]


def unrelated_texts(lm: wp.LanguageModel) -> list[str]:
    """Random words, 8 to 40 to a text, with no first word used twice."""
    vocabulary = (lm.tokenizer.decode([token]) for token in range(1000, 9000))
    words = [word for word in vocabulary if word.startswith(" ") and word[1:].isalpha()]
    draw = random.Random(0)
    return [first + "".join(draw.choices(words, k=draw.randint(7, 39))) for first in draw.sample(words, 400)]


def compare(title: str, lm: wp.LanguageModel, texts: list[str], peer: subprocess.Popen, scratch: Path) -> None:
    def ask(tool: str, texts: list[str], batch_tokens: int) -> float:
        job = {"tool": tool, "texts": texts, "batch_tokens": batch_tokens, "out": str(scratch / tool)}
        print(json.dumps(job), file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    # This warms each peer up, and gives it its best batch size.
    sample = texts[: len(texts) // 5]
    sizes = {tool: min((512, 1024, 2048), key=partial(ask, tool, sample)) for tool in TOOLS}
    ours = wp.capture(lm, texts, LAYERS)
    contenders = {tool: partial(ask, tool, texts, sizes[tool]) for tool in TOOLS}
    times = take_turns(contenders | {"ours": lambda: seconds(lambda: wp.capture(lm, texts, LAYERS))}, rounds=3)

    states = torch.stack([ours[layer] for layer in LAYERS])
    print(f"{title}: {len(texts)} texts")
    print(f"  worldprobe ({ours.method}) {times['ours']:.1f} s", end="")
    if ours.method == "tree":
        unchecked, longest = wp.load_model(lm.model, lm.tokenizer), max(map(len, lm.tokenizer(texts)["input_ids"]))
        print(f"; its one-time check of the tree, {seconds(lambda: tree_fault(unchecked, longest)):.1f} s more", end="")
    print()
    for tool in TOOLS:
        error = ((load_file(scratch / tool)["states"] - states).norm(dim=-1) / states.norm(dim=-1)).max()
        print(f"  {tool} {times[tool]:.1f} s in batches of {sizes[tool]} tokens; largest difference {error:.0e}")
        if not error < 1e-4:
            raise SystemExit(f"Our states differ from those of {tool}.")
    print(f"  speed against the faster peer: {min(times[tool] for tool in TOOLS) / times['ours']:.2f}x", flush=True)


def main() -> None:
    print_machine()
    lm = wp.load_model(MODEL, device="cpu")
    command = [sys.argv[1], str(Path(__file__).with_name("peer.py"))]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        tempfile.TemporaryDirectory() as scratch,
    ):
        print(json.dumps({"name": MODEL, "layers": LAYERS}), file=peer.stdin, flush=True)
        parts = {
            "relations": ("Six-relation sentences", relation_sentences()),
            "unshared": ("Texts that share nothing", unrelated_texts(lm)),
        }
        for part in sys.argv[2:] or parts:
            title, texts = parts[part]
            compare(title, lm, texts, peer, Path(scratch))


if __name__ == "__main__":
    main()
