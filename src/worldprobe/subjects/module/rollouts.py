"""Telling whether a call of one step goes on from the call before it, or begins a sequence of its own."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.core.layouts import tensors_in
from worldprobe.subjects.borrowing import kept_tensors
from worldprobe.subjects.module.graph import is_dense
from worldprobe.subjects.module.own_calls import Call
from worldprobe.subjects.operations import calling_frames, owner_of


class CallChain:
    """A call goes on if it is given a state that the one before returned, or finds one that it left on the network.

    So does each call that one of the network's methods makes after its first, as in a loop over a cell.
    """

    def __init__(self, network: nn.Module) -> None:
        self._parts = set(map(id, network.modules()))
        self._begin(None)

    def _begin(self, method: FrameType | None) -> None:
        self._method = method
        self._has_looped = False  # Then that method has taken a whole sequence.
        self._returned: list[Tensor] = []
        self._objects: list[Any] = []
        self._kept: list[Tensor] | None = None

    def goes_on(self, call: Call) -> bool:
        """Whether this call goes on from the last. Ask it once for each call in which the site runs."""
        method = self._running_method(call)
        if method is not None and method is self._method:
            self._has_looped = True
            return True
        given = [*call.tensors.values(), *(tensors_in(dict(method.f_locals)).values() if method else ())]
        goes_on = not self._has_looped and (
            any(_share_a_state(one, other) for one in self._returned for other in given)
            or any(one is other for one in self._objects for other in (*call.args, *call.kwargs.values()))
            or (self._kept is not None and _are_equal(self._kept, kept_tensors(call.module)))
        )
        self._begin(method)
        return goes_on

    def note(self, call: Call, output: Any, *, has_site: bool, keeps_state: bool = False) -> None:
        """Notes what a call that has ended has returned, or has left on the network."""
        if has_site or (self._method is not None and self._running_method(call) is self._method):
            self._returned += [tensor.detach() for tensor in tensors_in(output).values()]
            members = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
            self._objects += [one for one in members if hasattr(one, "__dict__") and not isinstance(one, Tensor)]
        if keeps_state:
            self._kept = [tensor.detach().clone() for tensor in kept_tensors(call.module)]

    def _running_method(self, call: Call) -> FrameType | None:
        """The outermost method of the network that is under way, unless the call is of the whole network."""
        frames = () if call.module is call.network else calling_frames()
        own = [
            one for one in frames if id(owner := owner_of(one)) in self._parts and hasattr(owner, one.f_code.co_name)
        ]
        return own[-1] if own else None


def _share_a_state(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors hold the same state. One example's is enough, since other episodes may have ended."""
    are_plain = all(part.is_floating_point() and is_dense(part) for part in (one, other))
    if not are_plain or not one.ndim or one.numel() != other.numel() or not one.numel():
        return False
    rows = one.reshape(-1, one.shape[-1])
    others = other.to(one).reshape(-1, one.shape[-1])
    # Zeros are how an episode begins, unless an edit has left nothing else.
    return bool(((rows == others).all(dim=1) & (rows.any(dim=1) | ~rows.any())).any())


def _are_equal(ones: list[Tensor], others: list[Tensor]) -> bool:
    return len(ones) == len(others) and all(map(torch.equal, ones, others))
