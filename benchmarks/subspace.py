"""Training a subspace by distributed alignment search, against pyvene. The argument is the Python of its environment.

Both take the same steps of the same size, and both subspaces are then scored here, on the same new pairs.
"""

import sys
import tempfile
from itertools import permutations, product
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import worldprobe as wp
from benchmarks.timing import peer_process, print_machine, seconds, take_turns

MODEL, LAYER, RANK, STEPS, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 26, 8, 80, 48
NAMES = ["Mary", "John", "Tom", "Anna", "Paul", "Sarah", "Alice", "David"]
TARGET_RATIO, ALLOWED_SHORTFALL = 3, 0.03


def accuracy(lm: wp.LanguageModel, basis: torch.Tensor, texts: list[str], answers: torch.Tensor) -> float:
    """The share of swaps after which, of all the names, the donor's answer is the likeliest."""
    donors = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))
    states = wp.capture(lm, texts, LAYER)[LAYER][donors].repeat_interleave(len(NAMES), dim=0)
    with wp.intervene(lm, LAYER, replace=states, within=basis, at=-1):
        scores = wp.score(lm, *zip(*((text, f" {name}") for text, name in product(texts, NAMES)), strict=True))
    differs = answers[donors] != answers
    return float((scores.view(len(texts), -1).argmax(dim=1) == answers[donors])[differs].float().mean())


def main() -> None:
    print_machine()
    lm = wp.load_model(MODEL, device="cpu")
    cases = list(product(permutations(range(len(NAMES)), 2), ["store", "park", "school"], ["drink", "book"]))
    texts = [
        f"When {NAMES[a]} and {NAMES[b]} went to the {place}, {NAMES[b]} gave a {gift} to"
        for (a, b), place, gift in cases
    ]
    answers, split = torch.tensor([a for (a, _), *_ in cases]), wp.split_clusters(range(len(cases)), seed=0)
    tokens = [lm.tokenizer(f" {name}")["input_ids"][0] for name in NAMES]
    train, test = ((split == name).nonzero()[0].tolist() for name in ("train", "test"))
    bases = {}

    def loss(logits: torch.Tensor, truth: dict[str, torch.Tensor]) -> torch.Tensor:
        return cross_entropy(logits[:, tokens], truth["answer"], reduction="none")

    def ours() -> None:
        """It also fits the probe that it starts from, and scores the validation and test pairs."""
        search = {"sites": LAYER, "ranks": RANK, "steps": STEPS, "batch_size": BATCH_SIZE, "controls": False}
        truth = {"answer": wp.Target(answers, kind="class")}
        bases["worldprobe"] = wp.fit_subspace(lm, texts, truth, loss, split=split, **search).basis

    job = {"texts": [texts[row] for row in train], "answers": answers[train].tolist(), "tokens": tokens}
    job |= {"layer": LAYER, "rank": RANK, "steps": STEPS, "batch_size": BATCH_SIZE}
    with (
        peer_process(sys.argv[1], "subspace_peer.py", {"name": MODEL}) as peer,
        tempfile.TemporaryDirectory() as scratch,
    ):
        out = Path(scratch, "basis")
        times = take_turns({"worldprobe": lambda: seconds(ours), "pyvene": lambda: peer(**job, out=str(out))}, rounds=2)
        bases["pyvene"] = load_file(out)["basis"].clone()

    scores = {name: accuracy(lm, basis, [texts[row] for row in test], answers[test]) for name, basis in bases.items()}
    print(f"Rank {RANK} at layer {LAYER}, in {STEPS} steps of {BATCH_SIZE} pairs from {len(train)} prompts")
    for name, taken in times.items():
        print(f"  {name:10} {taken:5.1f} s; interchange accuracy {scores[name]:.1%} on {len(test)} new prompts")
    ratio = times["pyvene"] / times["worldprobe"]
    print(f"  worldprobe is {ratio:.1f} times as fast")
    sys.exit(int(ratio < TARGET_RATIO or scores["worldprobe"] < scores["pyvene"] - ALLOWED_SHORTFALL))


if __name__ == "__main__":
    main()
