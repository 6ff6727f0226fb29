"""Counting the operations of matrix products and decompositions, by the device that makes them."""

import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}
# As multiples of rows times columns times the lesser of the two. They are the usual textbook counts.
_DECOMPOSITIONS = {
    "_linalg_eigh": 9,
    "_linalg_svd": 20,
    "linalg_qr": 4,
    "geqrf": 2,
    "linalg_cholesky_ex": 1 / 3,
    "_linalg_solve_ex": 2 / 3,
    "linalg_inv_ex": 2,
    "linalg_lstsq": 4,
    "linalg_pinv": 20,
}


def _operations(name, arguments, result):
    if name in _PRODUCTS:
        left = arguments[0 if "add" not in name else 1]
        return 2 * result.numel() * left.shape[-1]
    if name in _DECOMPOSITIONS:
        return _DECOMPOSITIONS[name] * arguments[0].numel() * min(arguments[0].shape[-2:])
    if name in ("linalg_solve_triangular", "cholesky_solve", "_cdist_forward", "_euclidean_dist"):
        return 2 * result.numel() * (result.shape[-2] if "solve" in name else arguments[0].shape[-1])
    return 0


class Arithmetic(TorchDispatchMode):
    """`operations` are by the kind of device, and `on_cpu` has those of the CPU by the line of ours behind them."""

    def __init__(self):
        super().__init__()
        self.operations, self.on_cpu = Counter(), Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        # In inference mode, `linear` and `matmul` come here whole.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        result = operation(*arguments, **options)
        if count := _operations(operation.overloadpacket.__name__.removesuffix("_"), arguments, result):
            self.operations[arguments[0].device.type] += count
            if arguments[0].is_cpu:
                self.on_cpu[_our_line()] += count
        return result


def _our_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("worldprobe."):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"
