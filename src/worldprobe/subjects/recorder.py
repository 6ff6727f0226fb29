"""Collecting what the named parts of any PyTorch module give out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.errors import InputError, as_list, require_known
from worldprobe.subjects.passes import own_pass, uncompiled

_POOLS = ("flatten", "mean", "last", "channels")


def _pooled(output: Tensor, pool: str, mask: Tensor | None) -> Tensor:
    """`mask` (rows, tokens) is 0 at padding."""
    if pool == "flatten" or output.ndim <= 2:
        return output
    if pool == "channels":
        return output.flatten(2).mean(dim=2)
    if mask is None or mask.shape != output.shape[:2]:
        return output.mean(dim=1) if pool == "mean" else output[:, -1]
    kept = zip(output, mask.to(output.device, torch.bool), strict=True)
    return torch.stack([row[real].mean(dim=0) if pool == "mean" else row[real][-1] for row, real in kept])


class Recorder(Mapping[str, Tensor]):
    """Inside `with`, each call of `module` adds rows. `recorder[name]` is then float32 (rows, d), on the CPU.

    `names` are as in `module.named_modules()`. An output's first axis is its rows, and `pool` reduces the others:
    "flatten"; "mean" or "last" over the second, as for tokens; "channels", the mean over all but the second, as for
    images; or a function of the output. Without a function, an output of several parts gives its first, and "mean"
    and "last" leave out the padding that the keyword `attention_mask` marks.

    Examples:
        >>> with wp.Recorder(net, ["1"]) as recorder:
        ...     outputs = net(X)
        >>> recorder["1"].shape
        torch.Size([400, 32])
    """

    def __init__(
        self, module: nn.Module, names: Iterable[str] | str, pool: str | Callable[[Any], Tensor] | None = "flatten"
    ) -> None:
        parts = dict(module.named_modules(remove_duplicate=False))
        self._rows: dict[str, list[Tensor]] = {name: [] for name in as_list(names)}
        for name in self._rows:
            require_known("submodule", name, parts)
            if isinstance(parts[name], torch.jit.ScriptModule):
                raise InputError(f"{name} is TorchScript, which takes no hooks. Record the module that it was made of.")
        self._pool = "flatten" if pool is None else pool
        if not callable(self._pool):
            require_known("pool", self._pool, _POOLS)
        self._module = module
        self._parts = parts
        self._hooks = ExitStack()
        self._calls: Counter[str] | None = None  # In the pass that is under way.
        self._mask: Tensor | None = None
        self._skipped: set[str] = set()
        self._saw_own_pass = False

    def __enter__(self) -> Self:
        self._hooks.enter_context(uncompiled())
        self._hooks.enter_context(self._module.register_forward_pre_hook(self._begin_pass, with_kwargs=True))
        for name in self._rows:
            self._hooks.enter_context(self._parts[name].register_forward_hook(partial(self._keep, name)))
        self._hooks.enter_context(self._module.register_forward_hook(self._end_pass, always_call=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _begin_pass(self, _: nn.Module, __: tuple, keywords: dict[str, Any]) -> None:
        self._saw_own_pass |= own_pass.get()
        self._calls = Counter()
        self._mask = mask if isinstance(mask := keywords.get("attention_mask"), Tensor) else None

    def _end_pass(self, *_: object) -> None:
        self._skipped.update(name for name in self._rows if self._calls is not None and not self._calls[name])
        self._calls = self._mask = None

    def _keep(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if own_pass.get():
            self._saw_own_pass = True
            return
        if self._calls is not None:
            self._calls[name] += 1
            if self._calls[name] > 1:
                raise InputError(
                    f"{name} runs twice in one pass, so its rows would not match the inputs. Name another."
                )
        if isinstance(self._pool, str):
            output = next(iter(output.values())) if isinstance(output, Mapping) else output
            output = output[0] if isinstance(output, tuple | list) else output
            output = _pooled(output.float(), self._pool, self._mask) if isinstance(output, Tensor) else output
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
        if self._saw_own_pass:
            raise InputError(
                "worldprobe ran the model inside this Recorder's block, and it packs and reorders its texts, so the "
                "rows would not match them. Use what capture returns, or call the model yourself inside the block."
            )
        if self._rows[name] and name in self._skipped:
            raise InputError(f"{name} did not run in every pass, so its rows would not match the inputs. Name another.")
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
