"""Collecting what the named parts of any PyTorch module give out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.errors import InputError, as_list, require_known

_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "flatten": lambda output: output,
    "mean": lambda output: output.mean(dim=1) if output.ndim > 2 else output,
    "last": lambda output: output[:, -1] if output.ndim > 2 else output,
    "channels": lambda output: output.flatten(2).mean(dim=2) if output.ndim > 2 else output,
}


class Recorder(Mapping[str, Tensor]):
    """Inside `with`, each call of `module` adds rows. `recorder[name]` is then float32 (rows, d), on the CPU.

    `names` are as in `module.named_modules()`. An output's first axis is its rows, and `pool` reduces the others:
    "flatten"; "mean" or "last" over the second, as for tokens; "channels", the mean over all but the second, as for
    images; or a function of the output. Without a function, an output of several parts gives its first.
    """

    def __init__(
        self, module: nn.Module, names: Iterable[str] | str, pool: str | Callable[[Any], Tensor] = "flatten"
    ) -> None:
        parts = dict(module.named_modules(remove_duplicate=False))
        self._rows: dict[str, list[Tensor]] = {name: [] for name in as_list(names)}
        for name in self._rows:
            require_known("submodule", name, parts)
        if isinstance(pool, str):
            require_known("pool", pool, _POOLS)
        self._module, self._parts, self._pool = module, parts, pool
        self._hooks, self._calls, self._inside = ExitStack(), Counter[str](), False

    def __enter__(self) -> Self:
        self._hooks.enter_context(self._module.register_forward_pre_hook(lambda *_: self._mark(inside=True)))
        for name in self._rows:
            self._hooks.enter_context(self._parts[name].register_forward_hook(partial(self._keep, name)))
        leave = self._module.register_forward_hook(lambda *_: self._mark(inside=False), always_call=True)
        self._hooks.enter_context(leave)
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _mark(self, inside: bool) -> None:
        self._inside = inside
        self._calls.clear()

    def _keep(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        self._calls[name] += self._inside
        if self._calls[name] > 1:
            raise InputError(f"{name} runs twice in one pass, so its rows would not match the inputs. Name another.")
        if isinstance(self._pool, str):
            output = next(iter(output.values())) if isinstance(output, Mapping) else output
            output = output[0] if isinstance(output, tuple | list) else output
            output = _POOLS[self._pool](output.float()) if isinstance(output, Tensor) else output
        else:
            output = self._pool(output)
        if not isinstance(output, Tensor) or not output.ndim:
            raise InputError(f"{name} gives no tensor of rows. Give pool a function that makes one of its output.")
        # A copy, since a later step may work in place, and a view would keep its whole batch alive.
        rows = output.detach().reshape(len(output), -1).to("cpu", torch.float32, copy=True)
        if (earlier := self._rows[name]) and earlier[0].shape[1] != rows.shape[1]:
            raise InputError(
                f"{name} gave {earlier[0].shape[1]} features and now gives {rows.shape[1]}. "
                "Choose a pool that removes the axis that varies."
            )
        earlier.append(rows)

    def __getitem__(self, name: str) -> Tensor:
        if not self._rows[name]:
            raise InputError(
                f"{name} has not run. Call the module inside the `with` block, or name a part that it calls."
            )
        if len(self._rows[name]) > 1:
            self._rows[name] = [torch.cat(self._rows[name])]
        return self._rows[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)
