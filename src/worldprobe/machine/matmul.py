"""The faster of the two libraries in which PyTorch can multiply float32 matrices on a CPU.

Its default, MKL, leaves the AVX-512 units of AMD's processors idle, and oneDNN is then twice as fast. The choice goes
by the processor and not by timing, so that one machine always rounds the same way.
"""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn

# oneDNN compiles a kernel for each new shape, which a small product would not repay.
_FEWEST_ROWS = 8
_FEWEST_WEIGHTS = 2**16


@cache
def _has_idle_units() -> bool:
    """Older releases of PyTorch cannot tell."""
    processor: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(processor.get("avx512_f")) and "AMD" in str(processor.get("cpu_name"))


def prefers_onednn() -> bool:
    """`torch.backends.mkldnn.enabled = False` turns it off."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled) and _has_idle_units()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`: `inputs` (..., d) and `weight` (k, d) give (..., k)."""
    is_large = weight.numel() >= _FEWEST_WEIGHTS and inputs.numel() >= _FEWEST_ROWS * weight.shape[-1]
    # A quantised weight is a subclass, with arithmetic of its own.
    are_plain = all(
        type(one) in (Tensor, nn.Parameter) and one.is_cpu and one.dtype == torch.float32 for one in (inputs, weight)
    )
    if not (is_large and are_plain and prefers_onednn()) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    # oneDNN misreads a bias that is not contiguous, such as bias[::2].
    bias = None if bias is None else bias.contiguous()
    if torch.is_grad_enabled():
        return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    # The compiler's own operator gives the same numbers without those two copies, but it has no gradient.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
