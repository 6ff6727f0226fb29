"""A tree's attention mask, which skips the large part of itself that is empty."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_TILE = 64


class TreeMask(Tensor):
    """An ordinary additive mask (1, 1, queries, keys), with one shortcut.

    Neighbouring nodes attend to few keys, mostly the same ones. When a model hands this mask unchanged to PyTorch's
    attention, each tile of queries is given only its own keys. Any other use sees a plain dense mask.
    """

    tiles: list[tuple[slice, Tensor, Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            mask = kwargs.get("attn_mask")
            if func is not scaled_dot_product_attention or len(args) != 3 or not isinstance(mask, TreeMask):
                return func(*args, **kwargs)
            query, key, value = args
            parts = [
                func(query[:, :, rows], key[:, :, seen], value[:, :, seen], **(kwargs | {"attn_mask": part}))
                for rows, seen, part in mask.tiles
            ]
            return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)


def tree_mask(sees: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`sees` is boolean (queries, keys)."""
    dense = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype).masked_fill_(sees, 0)[None, None]
    if device.type != "cpu":  # There, many small kernels cost more than the empty part does.
        return dense.to(device)
    mask = dense.as_subclass(TreeMask)
    mask.tiles = []
    for first in range(0, len(sees), _TILE):
        rows = slice(first, first + _TILE)
        seen = sees[rows].any(dim=0).nonzero()[:, 0]
        mask.tiles.append((rows, seen, dense[:, :, rows, seen]))
    return mask
