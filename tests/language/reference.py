"""What transformers gives for one text at a time, with no batch, mask or cache, and none of our code."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tests.space import SPACE, state

SENTENCES = [
    state((first, second), relation.phrase)
    for relation in SPACE.relations
    for first, second in [("cup", "book"), ("cup", "lamp"), ("pen", "pencil")]
]
_STACKS = {
    "gpt2": "transformer.h",
    "gptj": "transformer.h",
    "gpt_neo": "transformer.h",
    "falcon": "transformer.h",
    "bloom": "transformer.h",
    "gpt_neox": "gpt_neox.layers",
    "opt": "model.decoder.layers",
    "mamba": "backbone.layers",
    "gemma3": "model.language_model.layers",
    "qwen2_5_vl": "model.language_model.layers",
    "mistral3": "model.language_model.layers",
    "smolvlm": "model.text_model.layers",
}

Push = tuple[int, slice, Tensor]
"""A layer, positions, and the vector to add there."""


def blocks(lm) -> torch.nn.ModuleList:
    base = next(module for module in lm.model.modules() if isinstance(module, PreTrainedModel))
    return attrgetter(_STACKS.get(base.config.model_type, "model.layers"))(base)


def ids(lm, text: str) -> list[int]:
    return lm.tokenizer(text)["input_ids"]


def vector(seed: int = 0, scale: float = 1.0) -> Tensor:
    return scale * torch.randn(32, generator=torch.Generator().manual_seed(seed))


def forward(lm, tokens: Sequence[int], pushes: Sequence[Push] = ()) -> tuple[Tensor, Tensor]:
    """States (layers, tokens, d) and logits (tokens, vocabulary), in float32."""
    seen = []

    def note(layer: int, states: Tensor) -> None:
        states = states[:, -len(tokens) :]  # Prompt tuning puts states of its own first.
        for where, positions, push in pushes:
            if where == layer:
                states[0, positions] += push.to(states)
        seen.append(states[0].float().cpu().clone())

    def after(layer: int, _, __, output) -> None:
        note(layer, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        hooks.enter_context(blocks(lm)[0].register_forward_pre_hook(lambda _, args: note(0, args[0])))
        for layer, block in enumerate(blocks(lm), start=1):
            hooks.enter_context(block.register_forward_hook(partial(after, layer)))
        batch = torch.tensor([tokens], device=lm.device)
        logits = lm.model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False).logits
    return torch.stack(seen), logits[0, -len(tokens) :].float().cpu()


def last_states(lm, texts: Sequence[str], pushes: Sequence[Push] = ()) -> Tensor:
    """(layers, texts, d)"""
    return torch.stack([forward(lm, ids(lm, text), pushes)[0][:, -1] for text in texts], dim=1)


def greedy(lm, tokens: Sequence[int], count: int, pushes: Sequence[Push] = ()) -> str:
    new: list[int] = []
    while len(new) < count and lm.tokenizer.eos_token_id not in new:
        new.append(int(forward(lm, [*tokens, *new], pushes)[1][-1].argmax()))
    return lm.tokenizer.decode(new, skip_special_tokens=True)


def log_probability(lm, prompt: str, continuation: str, pushes: Sequence[Push] = ()) -> float:
    tokens = ids(lm, prompt + continuation)
    scored = range(len(ids(lm, prompt)), len(tokens))
    return sum(float(forward(lm, tokens[:at], pushes)[1][-1].log_softmax(0)[tokens[at]]) for at in scored)


def stacked(activations) -> Tensor:
    return torch.stack([activations[layer] for layer in activations])


def assert_same(got: Tensor, wanted: Tensor, tolerance: float = 1e-4) -> None:
    """Each row is within `tolerance` of its norm."""
    assert got.shape == wanted.shape
    assert ((got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all()


@contextmanager
def counting_work(lm) -> Iterator[Counter]:
    """The tokens that each layer's block, and the "head", really compute. For models like Llama."""
    work: Counter = Counter()
    parts = {layer: block.mlp for layer, block in enumerate(blocks(lm), start=1)} | {"head": lm.model.lm_head}

    def count(name, _, args) -> None:
        work[name] += args[0].shape[:-1].numel()

    with ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_pre_hook(partial(count, name)))
        yield work


def distinct_prefixes(sequences: Sequence[Sequence[int]]) -> int:
    return len({tuple(tokens[:stop]) for tokens in sequences for stop in range(1, len(tokens) + 1)})
