"""Deciding whether the prefix tree is right for a loaded model. A doubt means plain batches."""

from collections.abc import Iterable, Sequence

import torch

from worldprobe.analysis.changes import Add
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.model import LanguageModel, context_length, text_setting, vocabulary_size, warn_once
from worldprobe.subjects.language.plain import PlainBatches, rescaling_length
from worldprobe.subjects.language.precision import arithmetic, is_coarse
from worldprobe.subjects.language.requests import Edit, NotFinite, Request, Runner
from worldprobe.subjects.language.sizes import pack_tokens
from worldprobe.subjects.language.tree import PrefixTree
from worldprobe.subjects.language.wrappers import virtual_tokens
from worldprobe.subjects.positions import ONWARD

_SHORTEST_CHECK = 32
_NOT_FINITE = "a self-check gave states that were not finite"


def make_runner(lm: LanguageModel, layers: Sequence[SiteName], edit_layers: Iterable[SiteName], tree: bool) -> Runner:
    return PrefixTree(lm, layers, edit_layers) if tree else PlainBatches(lm, layers)


def tree_fault(lm: LanguageModel, longest: int) -> str | None:
    """Why the tree cannot serve prompts of up to `longest` tokens on this model, or None if it can."""
    windows = [text_setting(lm, "sliding_window"), text_setting(lm, "attention_chunk_size"), rescaling_length(lm)]
    window = min((size for size in windows if isinstance(size, int) and size > 0), default=ONWARD)
    if longest > window:
        fault: str | None = f"its attention or positions change past {window} tokens"
    else:
        fault = _structural_fault(lm) or _self_checked(lm, longest, min(window, context_length(lm) or ONWARD))
    if fault:
        warn_once(lm, f"{lm.name} runs in plain batches, not as a prefix tree: {fault}.")
    return fault


def _self_checked(lm: LanguageModel, longest: int, limit: int) -> str | None:
    """Passing covers all shorter prompts, and lengths grow by half, so there are few self-checks."""
    checks = lm._self_checks.setdefault(arithmetic(lm), {})
    if any(length >= longest and fault is None for length, fault in checks.items()):
        return None
    length = _SHORTEST_CHECK
    while length < longest:
        length += length // 2
    length = min(length, limit)
    if length not in checks:
        checks[length] = _self_check_fault(lm, length)
    return checks[length]


def _structural_fault(lm: LanguageModel) -> str | None:
    """Faults that the rounding of half precision could hide from the self-check."""
    if virtual_tokens(lm.model):
        return "its adapter puts virtual tokens before each text"
    if len(set(lm._blocks.cache_slots)) < lm.depth:
        return "two of its blocks have one layer_idx, and so one place in the cache"
    if text_setting(lm, "alibi") or "position_ids" not in lm._blocks.arguments:
        return "it does not take positions from position ids"
    if text_setting(lm, "attention_layers"):  # GPT-Neo, whose own mask is a table of fixed size.
        return "its attention counts places in the input, not positions"
    kinds = set(text_setting(lm, "layer_types") or ()) - {"full_attention", "sliding_attention", "chunked_attention"}
    return f"it has layers of type {min(kinds)}" if kinds else None


def _self_check_fault(lm: LanguageModel, length: int) -> str | None:
    """Run both paths on random prompts that use all of the tree: branches, a carried prefix, an edit, the head."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(len(lm.tokenizer), vocabulary_size(lm))

    def draw(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(vocabulary, (count,), generator=generator).tolist())

    shared_prefix = draw(length // 4)
    short = [shared_prefix + draw(max(1, min(8, length // 4))) for _ in range(4)]
    middle = (lm.depth + 1) // 2
    edit = Edit(
        middle, range(len(shared_prefix), ONWARD), Add(torch.randn(lm.width, generator=generator) / lm.width**0.5)
    )
    checked = [
        Request(tokens, tuple(range(at, at + 1) for at in range(len(shared_prefix), len(tokens))), edits)
        for tokens, edits in [(short[-1], ()), (shared_prefix + draw(length - len(shared_prefix)), (edit,))]
    ]
    layers = sorted({1, middle, lm.depth})
    plain = PlainBatches(lm, layers)
    # The gap sets a prefix as far from its branches as the largest pack does, without computing one.
    tree = PrefixTree(lm, layers, [middle], gap=3 * pack_tokens(lm) // 2)
    try:
        wanted = plain.read(checked)
    except NotFinite:  # The layer at fault may be deeper than any that the caller reads.
        return _NOT_FINITE
    wanted["logits"] = plain.logits(wanted[lm.depth][-2:]).float()
    try:
        tree.read([Request(tokens, (range(1),)) for tokens in short])
        got = tree.read(checked)
        got["logits"] = tree.logits(wanted[lm.depth][-2:]).float()
    except NotFinite:
        return _NOT_FINITE
    except Exception as error:  # An architecture can reject the mask or the cache in any way that it likes.
        if is_out_of_memory(error):
            raise
        return f"it does not accept a tree mask with a shared cache ({type(error).__name__})"
    errors = torch.cat([((got[at] - rows).norm(dim=1) / rows.norm(dim=1)).cpu() for at, rows in wanted.items()])
    # In coarse arithmetic, rounding alone can reroute a token to another expert, so single rows may stray.
    error_size, allowed = (errors.quantile(0.9), 5e-2) if is_coarse(lm) else (errors.max(), 2e-4)
    return None if error_size <= allowed else f"in a self-check its states were off by {error_size:.1e} of their norm"
