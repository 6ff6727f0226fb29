"""Deciding whether the prefix tree is right for a loaded model. A doubt means plain batches."""

import inspect
import logging
from collections.abc import Iterable, Sequence

import torch

from worldprobe.errors import InputError
from worldprobe.language.model import LanguageModel, context_length, text_setting
from worldprobe.language.plain import PlainBatches, rescaling_length
from worldprobe.language.requests import ONWARD, Add, Edit, Request, Runner
from worldprobe.language.stage import pack_tokens
from worldprobe.language.tree import PrefixTree

log = logging.getLogger("worldprobe")

_SHORTEST_TRIAL = 128


def make_runner(lm: LanguageModel, layers: Sequence[int], edit_layers: Iterable[int], tree: bool) -> Runner:
    return PrefixTree(lm, layers, edit_layers) if tree else PlainBatches(lm, layers)


def tree_fault(lm: LanguageModel, longest: int) -> str | None:
    """Why the tree cannot serve prompts of up to `longest` tokens on this model, or None if it can."""
    windows = [text_setting(lm, "sliding_window"), text_setting(lm, "attention_chunk_size"), rescaling_length(lm)]
    window = min((size for size in windows if isinstance(size, int) and size > 0), default=ONWARD)
    # Trials come in powers of two, so that a model is tried a few times at most.
    length = min(max(_SHORTEST_TRIAL, 1 << (longest - 1).bit_length()), window, context_length(lm) or ONWARD)
    key = (length, longest > window, lm.dtype, lm.device, text_setting(lm, "_attn_implementation"))
    if key not in lm._tree_faults:
        fault: str | None = f"its attention or positions change past {window} tokens"
        if longest <= window:
            fault = _structural_fault(lm) or _trial_fault(lm, length)
        if fault:
            log.warning("%s runs in plain batches, not as a prefix tree: %s.", lm.name, fault)
        lm._tree_faults[key] = fault
    return lm._tree_faults[key]


def _structural_fault(lm: LanguageModel) -> str | None:
    """Faults that the rounding of half precision could hide from the trial."""
    if text_setting(lm, "alibi") or "position_ids" not in inspect.signature(lm.model.forward).parameters:
        return "it does not take positions from position ids"
    if "local" in (text_setting(lm, "attention_layers") or ()):
        return "its attention window counts places in the input, not positions"
    kinds = set(text_setting(lm, "layer_types") or ()) - {"full_attention", "sliding_attention", "chunked_attention"}
    return f"it has layers of type {min(kinds)}" if kinds else None


def _trial_fault(lm: LanguageModel, length: int) -> str | None:
    """Run both paths on random prompts that use all of the tree: a full pack, a carried prefix, an edit, the head."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(len(lm.tokenizer), len(lm.model.get_input_embeddings().weight))

    def draw(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(vocabulary, (count,), generator=generator).tolist())

    trunk = draw(length // 4)
    branch = max(1, min(16, length // 4))
    short = [trunk + draw(branch) for _ in range(pack_tokens(lm) // branch)]
    middle = (lm.depth + 1) // 2
    edit = Edit(middle, range(len(trunk), ONWARD), Add(torch.randn(lm.width, generator=generator) / lm.width**0.5))
    checked = [
        Request(tokens, tuple(range(at, at + 1) for at in range(len(trunk), len(tokens))), edits)
        for tokens, edits in [(short[-1], ()), (trunk + draw(length - len(trunk)), (edit,))]
    ]
    layers = sorted({1, middle, lm.depth})
    plain, tree = PlainBatches(lm, layers), PrefixTree(lm, layers, [middle])
    wanted = plain.read(checked)
    wanted[-1] = plain.logits(wanted[lm.depth][-2:]).float()
    try:
        tree.read([Request(tokens, (range(1),)) for tokens in short])
        got = tree.read(checked)
        got[-1] = tree.logits(wanted[lm.depth][-2:]).float()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except InputError:
        return "a trial gave states that were not finite"
    except Exception as error:  # An architecture can reject the mask or the cache in any way that it likes.
        return f"it does not accept a tree mask with a shared cache ({type(error).__name__})"
    errors = torch.cat([((got[at] - rows).norm(dim=1) / rows.norm(dim=1)).cpu() for at, rows in wanted.items()])
    # In half precision, rounding alone can reroute a token to another expert, so single rows may stray.
    error_size, allowed = (errors.max(), 2e-4) if lm.dtype.itemsize >= 4 else (errors.quantile(0.9), 5e-2)
    return None if error_size <= allowed else f"in a trial its states were off by {error_size:.1e} of their norm"
