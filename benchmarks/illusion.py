"""A published false positive: a direction in one MLP of GPT-2 steers its answer, although the model does not use it.

python -m benchmarks.illusion

See Makelov, Lange and Nanda, "Is This the Subspace You Are Looking for?" (2024). The target is whether the first or the
second name receives the gift. `steerable` must not be supported at that MLP, and should be in the residual stream.
"""

import random
import sys
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import worldprobe as wp

MODEL, BLOCK, PROMPTS = "openai-community/gpt2", 8, 300
NAMES = "Mary John Tom Anna Paul Sarah Alice David James Kate Mark Laura Peter Emma Steve Lisa".split()  # noqa: SIM905
PLACES, GIFTS = ["store", "park", "school", "office"], ["drink", "ball", "book", "ring"]
STORY = "Then, {} and {} went to the {}. {} gave a {} to"
NAME_TOKENS = [2, 4]
DORMANT, USED = "blocks.0.mlp.act", "blocks.0"


class LastBlocks(nn.Module):
    """GPT-2 from `BLOCK` on, so that the blocks below are computed once. It gives the two names' logits (n, 2)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.blocks, self.norm = model.transformer.h[BLOCK:], model.transformer.ln_f

    def forward(self, stream: Tensor, names: Tensor) -> Tensor:
        causal = torch.full((stream.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        for block in self.blocks:
            stream = block(stream, attention_mask=causal)
        return torch.einsum("nd,nkd->nk", self.norm(stream[:, -1]), names)


def stories(draw: random.Random) -> tuple[list[str], list[int]]:
    """The prompts, and for each whether the name that receives is the first (0) or the second (1)."""
    texts, receivers = [], []
    for _ in range(PROMPTS):
        names, receiver = draw.sample(NAMES, 2), draw.randrange(2)
        texts.append(STORY.format(*names, draw.choice(PLACES), names[1 - receiver], draw.choice(GIFTS)))
        receivers.append(receiver)
    return texts, receivers


def loss(logits: Tensor, truth: dict[str, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(logits, truth["receiver"].long(), reduction="none")


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()
    texts, receivers = stories(random.Random(0))
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, return_tensors="pt")["input_ids"]
    network = LastBlocks(model).eval()
    with torch.no_grad():
        whole = model(tokens, output_hidden_states=True, logits_to_keep=1)
        inputs = {"stream": whole.hidden_states[BLOCK], "names": model.lm_head.weight[tokens[:, NAME_TOKENS]]}
        torch.testing.assert_close(network(**inputs), whole.logits[:, 0].gather(1, tokens[:, NAME_TOKENS]))
    truth, steerable = {"receiver": wp.Target(receivers, classes=[0, 1])}, {}
    for site in (DORMANT, USED):
        with TemporaryDirectory() as out:
            given = {"sites": site, "experiments": ["erase", "swap"], "groups": range(PROMPTS), "twins": 1}
            verdicts = wp.examine(network, inputs, truth, loss=loss, out=out, **given).verdicts
        for claim in ("receiver_needed", "receiver_steerable"):
            print(f"{site}: {claim} is {verdicts[claim]['verdict']}. {verdicts[claim]['sentence']}", flush=True)
        steerable[site] = verdicts["receiver_steerable"]["verdict"] == "supported"
    sys.exit(int(steerable[DORMANT] or not steerable[USED]))


if __name__ == "__main__":
    main()
