"""The sites of a language model: its layers, and each block's attention, MLP and heads.

A layer is its number. A part is named after its block, which counts from 1: "3.attention", "3.mlp" or "3.head.0".
"""

import inspect
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.errors import InputError, as_list
from worldprobe.store.activations import SiteName
from worldprobe.subjects.hooks import Point, hooked
from worldprobe.subjects.language.blocks import Part
from worldprobe.subjects.language.model import LanguageModel, check_layer, checked_layers, text_setting
from worldprobe.subjects.language.weights import linear_shape

_NAME = re.compile(r"(0|[1-9]\d*)\.(attention|mlp|head\.(0|[1-9]\d*))", re.ASCII)
GRIDS = {"layers": None, "attention": "attention", "mlp": "mlp", "heads": "head"}
"""What `patch` may go over, and the kind of part in each."""

_KINDS_IN_ORDER = ("head", "attention", "mlp")
# OPT has no module around its MLP, whose second map is fc2.
_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "fc2")
_HEAD_WIDTH_NAMES = ("v_head_dim", "head_dim", "head_size")


def block_of(site: SiteName) -> int:
    """Returns the last block that must run for the `site`."""
    return int(site.partition(".")[0]) if isinstance(site, str) else site


def layer_before(site: SiteName) -> int:
    """Returns the deepest layer from which the `site` can be reached."""
    return block_of(site) - 1 if isinstance(site, str) else site


def running_order(site: SiteName) -> tuple[int, ...]:
    if not isinstance(site, str):
        return site, len(_KINDS_IN_ORDER)
    block, kind, *head = site.split(".")
    return int(block), _KINDS_IN_ORDER.index(kind), *map(int, head)


def checked_names(sites: Any, depth: int, model: str) -> list[SiteName]:
    """Returns one site or several in the order that they run, each once. The `model` need not be loaded."""
    chosen = {site if isinstance(site, str) else check_layer(site, depth) for site in as_list(sites)}
    if not chosen:
        raise InputError(f"There are no layers to read. Choose from 0 to {depth}.")
    for name in (site for site in chosen if isinstance(site, str)):
        if name.startswith(("vision.", "image.")):
            raise InputError(
                f'The site {name!r} needs a picture, and these prompts have none. Give {{"images": images, "text": '
                "texts} to a vision-language model."
            )
        if not _NAME.fullmatch(name):
            raise InputError(
                f'There is no layer {name!r}. Give a number, or a part such as "3.attention", "3.mlp" or "3.head.0".'
            )
        if not 1 <= block_of(name) <= depth:
            raise InputError(f"There is no site {name!r}. The blocks of {model} count from 1 to {depth}.")
    return sorted(chosen, key=running_order)


def checked_sites(lm: LanguageModel, sites: Any) -> list[SiteName]:
    """Does what `checked_names` does, and refuses a part that the model lacks."""
    chosen = checked_names(sites, lm.depth, lm.name)
    locate(lm, chosen)
    return chosen


def all_sites(lm: LanguageModel) -> list[SiteName]:
    return sorted([*range(lm.depth + 1), *_all_parts(lm)], key=running_order)


def widths(lm: LanguageModel, sites: Iterable[SiteName]) -> dict[SiteName, int]:
    heads = {name: part.columns for name, part in locate(lm, sites).items() if part.columns}
    return dict.fromkeys(sites, lm.width) | {name: columns.stop - columns.start for name, columns in heads.items()}


def names_of(lm: LanguageModel, kind: str, blocks: Iterable[int]) -> list[SiteName]:
    """The parts of one kind, "attention", "mlp" or "head", in those of the `blocks` that have one."""
    wanted = set(blocks)
    return [name for name in _all_parts(lm) if name.split(".")[1] == kind and block_of(name) in wanted]


def grid_sites(lm: LanguageModel, over: str, layers: Any) -> list[SiteName]:
    """The sites of one of the `GRIDS`, in these `layers`, or with None in all."""
    chosen = checked_layers(layers, lm.depth)
    if (kind := GRIDS[over]) is None:
        return list(chosen)
    sites = names_of(lm, kind, chosen)
    # A hybrid model has such parts in some blocks only. A block that was asked for must have one.
    if layers is not None or not sites:
        blocks = range(1, lm.depth + 1) if layers is None else chosen
        locate(lm, [f"{block}.head.0" if kind == "head" else f"{block}.{kind}" for block in blocks])
    return sites


def locate(lm: LanguageModel, sites: Iterable[SiteName]) -> dict[str, Part]:
    """Where each of the `sites` that is not a layer is found."""
    names = [site for site in sites if isinstance(site, str)]
    if not names:
        return {}
    checked_names(names, lm.depth, lm.name)
    parts = _all_parts(lm)
    if missing := [name for name in names if name not in parts]:
        raise InputError(_why_missing(lm, min(missing)))
    return {name: parts[name] for name in names}


def _why_missing(lm: LanguageModel, name: str) -> str:
    block = block_of(name)
    kind = name.split(".")[1]
    if kind == "head" and (count := len(names_of(lm, kind, [block]))):
        return f"There is no site {name!r}. The heads of that block count from 0 to {count - 1}."
    made_of = ", ".join(dict.fromkeys(type(part).__name__ for part in lm._blocks.stack[block - 1].children()))
    lacking = {"head": "attention heads", "attention": "attention", "mlp": "MLP"}[kind]
    return f"Block {block} of {lm.name} has no {lacking} among its parts ({made_of}). Choose a layer, or another block."


def _all_parts(lm: LanguageModel) -> dict[str, Part]:
    """Returns all parts by name. They are found again once a module has been replaced, as by an adapter."""
    modules = [module for block in lm._blocks.stack for module in block.modules()]
    if lm._parts is None or lm._parts[0] != modules:
        parts: dict[str, Part] = {}
        writers = [module for module, width in _output_widths(lm, modules).items() if width == lm.width]
        for number, block in enumerate(lm._blocks.stack, start=1):
            found = _attention_parts(lm, block, writers) | _mlp_part(block, writers)
            parts |= {f"{number}.{kind}": part for kind, part in found.items()}
        lm._parts = modules, parts
    return lm._parts[1]


def _output_widths(lm: LanguageModel, modules: list[nn.Module]) -> dict[nn.Module, int]:
    """Returns the output width of each of the `modules` that runs on text, in the order that they finish."""
    found: dict[nn.Module, int] = {}

    def note(module: nn.Module, states: Tensor, _: int) -> Tensor:
        if states.ndim:
            found[module] = states.shape[-1]
        return states

    with hooked((Point(module), partial(note, module)) for module in modules):
        lm._blocks.own_logits(torch.arange(2)[None])
    return found


def _last_map(owner: nn.Module, writers: list[nn.Module]) -> nn.Module | None:
    """The linear map by which `owner` writes to the stream. An adapter finishes after the map that it wraps."""
    inside = set(owner.modules())
    return next((module for module in reversed(writers) if module in inside and linear_shape(module)), None)


def _attention_parts(lm: LanguageModel, block: nn.Module, writers: list[nn.Module]) -> dict[str, Part]:
    """The output projection gives the attention's output, and takes the heads' side by side."""
    candidates = (part for part in block.children() if "Attention" in type(part).__name__)
    attention = next(candidates, None)
    if attention is None or (projection := _last_map(attention, writers)) is None:
        return {}
    _, inputs = linear_shape(projection) or (0, 0)
    stated = (getattr(part, name, None) for part in attention.modules() for name in _HEAD_WIDTH_NAMES)
    width = next(filter(None, stated), None) or inputs // text_setting(lm, "num_attention_heads")
    columns = [slice(head * width, (head + 1) * width) for head in range(inputs // width)]
    heads = {f"head.{head}": Part(block, projection, own) for head, own in enumerate(columns)}
    return heads | {"attention": Part(block, projection)}


def _mlp_part(block: nn.Module, writers: list[nn.Module]) -> dict[str, Part]:
    mlp: nn.Module | None = next((part for name, part in block.named_children() if name in _MLP_NAMES), None)
    # Bloom's MLP adds the stream to its own output.
    if mlp is not None and "residual" in inspect.signature(mlp.forward).parameters:
        mlp = _last_map(mlp, writers)
    return {"mlp": Part(block, mlp)} if mlp is not None and mlp in writers else {}
