"""A tree's attention mask, which skips the large part of itself that is empty."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_TILE_SIZES = (32, 128)
# Copying a key to a tile costs about as much as this many queries attending to it.
_COPY_COST = 16


class _Tiles(NamedTuple):
    """Runs of queries, each with the keys that any of them sees. All are padded to one shape, for one kernel call."""

    queries: Tensor  # (tiles, size)
    keys: Tensor  # (tiles, seen)
    mask: Tensor  # (tiles, 1, size, seen)


class TreeMask(Tensor):
    """An ordinary additive mask (1, 1, queries, keys), with one shortcut.

    Neighbouring nodes attend to few keys, mostly the same ones. When a model hands this mask unchanged to PyTorch's
    attention, each tile of queries is given only its own keys. Any other use sees a plain dense mask.
    """

    tiles: _Tiles

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            mask = kwargs.get("attn_mask")
            if func is not scaled_dot_product_attention or not isinstance(mask, TreeMask):
                return func(*args, **kwargs)
            if len(args) != 3 or kwargs.get("is_causal") or not _fits(mask, args):
                return func(*args, **kwargs)
            query, key, value = args
            queries, keys, part = mask.tiles
            tiled_query = query[0].transpose(0, 1).index_select(0, queries.flatten()).unflatten(0, queries.shape)
            kwargs = {**kwargs, "attn_mask": part}
            attended = func(tiled_query.transpose(1, 2), _gather(key, keys), _gather(value, keys), **kwargs)
            return attended.transpose(1, 2).flatten(0, 1)[None, : query.shape[2]].transpose(1, 2)


def _fits(mask: Tensor, args: tuple) -> bool:
    """Whether these are the queries, keys and values (1, heads, tokens, d) that the mask was made for."""
    _, _, queries, keys = mask.shape
    return [(len(x), *x.shape[2:-1]) for x in args] == [(1, queries), (1, keys), (1, keys)]


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """Gathers `states` (1, heads, tokens, d) at `index` (tiles, seen) as (tiles, heads, seen, d).

    Whole rows copy fastest.
    """
    _, heads, tokens, width = states.shape
    rows = index[:, None] + tokens * torch.arange(heads)[:, None]
    return states.reshape(-1, width).index_select(0, rows.flatten()).view(*rows.shape, width)


def _additive(sees: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype).masked_fill_(torch.from_numpy(sees), 0)


def _tiled(sees: np.ndarray, most: int, dtype: torch.dtype) -> _Tiles:
    count = -(-len(sees) // most)
    queries = np.arange(count * -(-len(sees) // count)).clip(max=len(sees) - 1).reshape(count, -1)
    seen = sees[queries].any(axis=1)
    # The keys that a tile sees come first. It is padded with others, which its mask hides.
    keys = np.argsort(~seen, axis=1, kind="stable")[:, : seen.sum(axis=1).max()]
    part = np.take_along_axis(sees[queries], keys[:, None], axis=2)
    return _Tiles(torch.from_numpy(queries), torch.from_numpy(keys), _additive(part, dtype)[:, None])


def _cost(tiles: _Tiles) -> int:
    return tiles.keys.numel() * (tiles.queries.shape[1] + _COPY_COST)


def tree_mask(sees: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`sees` is boolean (queries, keys)."""
    dense = _additive(sees, dtype)[None, None]
    if device.type != "cpu":  # There, the copies cost more than the empty part does.
        return dense.to(device)
    tiles = min((_tiled(sees, size, dtype) for size in _TILE_SIZES), key=_cost)
    if _cost(tiles) >= sees.size:
        return dense
    mask = dense.as_subclass(TreeMask)
    mask.tiles = tiles
    return mask
