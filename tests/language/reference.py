"""What transformers gives for one text at a time, with no batch, mask or cache, and none of our code."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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

# For each model type: the attention's output projection, and the module whose output is the MLP's.
_PARTS = {
    "gpt2": ("attn.c_proj", "mlp"),
    "gptj": ("attn.out_proj", "mlp"),
    "gpt_neo": ("attn.attention.out_proj", "mlp"),
    "gpt_neox": ("attention.dense", "mlp"),
    "phi": ("self_attn.dense", "mlp"),
    "opt": ("self_attn.out_proj", "fc2"),
    "falcon": ("self_attention.dense", "mlp"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "lfm2": ("self_attn.out_proj", "feed_forward"),
}
_HEAD_WIDTH = 8

Push = tuple[int | str, slice, Tensor | Callable[[Tensor], Tensor]]
"""A site, positions, and the vector to add there or a function of the states."""


def _base(lm) -> PreTrainedModel:
    return next(module for module in lm.model.modules() if isinstance(module, PreTrainedModel))


def blocks(lm) -> torch.nn.ModuleList:
    return attrgetter(_STACKS.get(_base(lm).config.model_type, "model.layers"))(_base(lm))


def hook(lm, site: int | str, see: Callable[[Tensor], None]):
    """`see` gets the states (tokens, d) of one text at a site, and may change them in place."""

    def after(_, __, output) -> None:
        see((output if isinstance(output, Tensor) else output[0]).flatten(0, -2))

    if site == 0:
        return blocks(lm)[0].register_forward_pre_hook(lambda _, args: see(args[0][0]))
    if isinstance(site, int):
        return blocks(lm)[site - 1].register_forward_hook(after)
    number, kind, *head = site.split(".")
    projection, mlp = _PARTS.get(_base(lm).config.model_type, ("self_attn.o_proj", "mlp"))
    module = attrgetter(mlp if kind == "mlp" else projection)(blocks(lm)[int(number) - 1])
    if head:
        return module.register_forward_pre_hook(lambda _, args: see(args[0][0].split(_HEAD_WIDTH, 1)[int(head[0])]))
    return module.register_forward_hook(after)


def ids(lm, text: str) -> list[int]:
    return lm.tokenizer(text)["input_ids"]


def vector(seed: int = 0, scale: float = 1.0) -> Tensor:
    return scale * torch.randn(32, generator=torch.Generator().manual_seed(seed))


def run(lm, tokens: Sequence[int], pushes: Sequence[Push], sites: Sequence[int | str]) -> tuple[dict, Tensor]:
    """States (tokens, d) for each site that ran, in that order, and logits (tokens, vocabulary), in float32."""
    seen = {}

    def note(site: int | str, states: Tensor) -> None:
        states = states[-len(tokens) :]  # Prompt tuning puts states of its own first.
        for where, positions, push in pushes:
            if where == site and callable(push):
                states[positions] = push(states[positions].float()).to(states)
            elif where == site:
                states[positions] += push.to(states)
        seen[site] = states.float().cpu().clone()

    with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for site in {*sites, *(push[0] for push in pushes)}:
            hooks.enter_context(hook(lm, site, partial(note, site)))
        batch = torch.tensor([tokens], device=lm.device)
        logits = lm.model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False).logits
    return seen, logits[0, -len(tokens) :].float().cpu()


def forward(lm, tokens: Sequence[int], pushes: Sequence[Push] = ()) -> tuple[Tensor, Tensor]:
    """States (layers, tokens, d) and logits (tokens, vocabulary), in float32."""
    seen, logits = run(lm, tokens, pushes, range(len(blocks(lm)) + 1))
    return torch.stack([states for site, states in seen.items() if isinstance(site, int)]), logits


def patched(lm, base: Sequence[int], source: Sequence[int], site: int | str, at: list, donors: list) -> Tensor:
    """The logits (tokens, vocabulary) of `base`, whose positions `at` get the states of the `donors` in `source`."""
    states = run(lm, source, [], [site])[0][site]
    return run(lm, base, [(site, at, lambda _: states[donors])], [])[1]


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
