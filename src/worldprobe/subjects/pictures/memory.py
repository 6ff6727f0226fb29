"""Work that is kept for each picture, within a budget of memory."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from worldprobe.machine.memory import free_memory

Value = TypeVar("Value")

# A model and its twin each keep several kinds of work, and the passes need room too.
_SHARE_OF_FREE = 1 / 16


class Recent(Generic[Value]):
    """A cache that forgets the values that have gone unused the longest, and always keeps the latest."""

    def __init__(self, device: torch.device) -> None:
        self._room = _SHARE_OF_FREE * free_memory(device).size
        self._held: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key not in self._held:
            return None
        self._held.move_to_end(key)
        return self._held[key][0]

    def keep(self, key: Hashable, value: Value, tensors: Iterable[Tensor]) -> None:
        """`tensors` are those that the value holds."""
        size = sum(tensor.nbytes for tensor in tensors)
        self._room += self._held.pop(key, (None, 0))[1] - size
        self._held[key] = value, size
        while self._room < 0 and len(self._held) > 1:
            self._room += self._held.popitem(last=False)[1][1]
