"""A steering sweep, against forward hooks around batched `generate`. Both must give the same texts."""

from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import worldprobe as wp
from benchmarks.timing import print_machine, seconds, take_turns
from tests.space import OBJECTS, SPACE
from worldprobe.papers.spatial.inputs.objects import draw_pairs
from worldprobe.papers.spatial.inputs.questions import questions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 26
STRENGTHS = (0.5, 1.0, 2.0, 4.0)
NEW_TOKENS = 5


class Case(NamedTuple):
    text: str
    vector: Tensor


def sweep(lm: wp.LanguageModel) -> list[Case]:
    """Twelve questions, each steered along the three axes at each strength. An axis is a difference of class means."""
    rows = questions(SPACE, {"train": draw_pairs(OBJECTS, subjects=2, partners=1)})
    states = wp.capture(lm, rows["text"].tolist(), LAYER)[LAYER]
    means = torch.stack([states[torch.tensor((rows["side"] == name).tolist())].mean(dim=0) for name in SPACE.names])
    vectors = [strength * axis for axis, strength in product(means[::2] - means[1::2], STRENGTHS)]
    return [Case(text, vector) for text, vector in product(rows["text"][rows["asked"] == "second"], vectors)]


def with_worldprobe(lm: wp.LanguageModel, cases: list[Case]) -> list[str]:
    with wp.intervene(lm, LAYER, add=torch.stack([case.vector for case in cases]), at="last"):
        return wp.generate(lm, [case.text for case in cases], NEW_TOKENS)


def with_hooks(lm: wp.LanguageModel, cases: list[Case], batch_size: int) -> list[str]:
    """Batches of equal length with no padding, a vector for each row, and the key-value cache."""

    def add(vectors: Tensor, _: Any, __: Any, states: Tensor) -> None:
        states[:, -1] += vectors

    tokens = lm.tokenizer([case.text for case in cases])["input_ids"]
    by_length, texts = defaultdict(list), {}
    for row, ids in enumerate(tokens):
        by_length[len(ids)].append(row)
    for length, rows in by_length.items():
        for part in torch.tensor(rows).tensor_split(-(-len(rows) // batch_size)):
            batch = part.tolist()
            ids = torch.tensor([tokens[row] for row in batch])
            vectors = torch.stack([cases[row].vector for row in batch])
            with lm.model.model.layers[LAYER - 1].register_forward_hook(partial(add, vectors)):
                whole = lm.model.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
                )
            texts |= zip(batch, lm.tokenizer.batch_decode(whole[:, length:], skip_special_tokens=True), strict=True)
    return [texts[row] for row in range(len(cases))]


def main() -> None:
    print_machine()
    lm = wp.load_model(MODEL, device="cpu")
    cases = sweep(lm)
    longest = max(map(len, lm.tokenizer([case.text for case in cases])["input_ids"]))
    unchecked = wp.load_model(lm.model, lm.tokenizer)
    first = seconds(lambda: with_worldprobe(unchecked, cases))
    with_worldprobe(lm, cases[:1])
    # This warms the hooks up, and gives them their best batch size.
    size = min((6, 12, 24), key=lambda size: seconds(lambda: with_hooks(lm, cases[:24], size)))
    ours: list[str] = []
    theirs: list[str] = []
    contenders = {
        "hooks": lambda: seconds(lambda: theirs.extend(with_hooks(lm, cases, size))),
        "ours": lambda: seconds(lambda: ours.extend(with_worldprobe(lm, cases))),
    }
    times = take_turns(contenders, rounds=2)
    if differing := [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]:
        raise SystemExit(f"{len(differing)} texts differ, such as {differing[0]}")

    prompts = len({case.text for case in cases})
    print(f"Steering layer {LAYER} of {lm.depth}: {prompts} prompts of up to {longest} tokens", end=" ")
    print(f"x {len(cases) // prompts} vectors, {NEW_TOKENS} new tokens each")
    print(f"  worldprobe {times['ours']:.1f} s; as a model's first call, which checks the tree, {first:.1f} s")
    print(f"  hooks around generate {times['hooks']:.1f} s in batches of {size} prompts")
    print(f"  all {len(cases)} texts are the same; {len(set(ours))} are distinct")
    print(f"  speed against hooks: {times['hooks'] / times['ours']:.1f}x")


if __name__ == "__main__":
    main()
