"""What PyTorch's tensor functions do, as far as a traced run needs to know it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.subjects.recurrent import FUSED


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their result has the numbers of their first operand, if it has as many.
SAME_NUMBERS = _names(
    "H T __getitem__ bfloat16 clone contiguous cpu cuda data detach double expand expand_as flatten float half mT "
    "moveaxis movedim permute reshape reshape_as squeeze swapaxes t to transpose type type_as unflatten unsqueeze view "
    "view_as"
)
JOINS = _names("cat concat concatenate hstack stack vstack")
WRITES = _names("__setitem__ copy_")
PICKS = _names("__getitem__ flip gather index_select narrow select take_along_dim")
# They pick, join or repeat numbers, and compute none.
MOVES = (
    SAME_NUMBERS
    | JOINS
    | WRITES
    | _names(
        "_pack_padded_sequence _pad_packed_sequence chunk flip gather index_select narrow pad repeat repeat_interleave "
        "select split take_along_dim tensor_split unbind"
    )
)
READS_SHAPE_ONLY = _names(
    "empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like rand_like randn_like zeros_like"
)
CONVERTS = _names("as_tensor asarray new_tensor tensor")
DRAWS = _names(
    "_sample_dirichlet _standard_gamma bernoulli bernoulli_ exponential_ gumbel_softmax multinomial normal normal_ "
    "poisson rand rand_like randn randn_like uniform_"
)
SUMS = _names("__iadd__ __radd__ add add_")
# A layer's output gives way to these, as its finished form.
FINISHES = _names(
    "batch_norm celu elu elu_ gelu hardswish hardtanh hardtanh_ leaky_relu leaky_relu_ mish prelu relu relu6 relu_ "
    "selu sigmoid sigmoid_ silu softplus tanh tanh_"
)

_PRODUCTS = _names("__matmul__ __rmatmul__ addmm baddbmm bmm matmul mm")
_CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
# With a module's weights, each of these gives what that module would.
LAYERS = _CONVOLUTIONS | _names("embedding layer_norm linear multi_head_attention_forward")
_RECURRENT = frozenset(FUSED) | {f"{name}_cell" for name in FUSED}
# With weights as an operand, they mix the units of their other operands.
MIXES = (LAYERS - {"layer_norm"}) | _PRODUCTS | _RECURRENT | _names("addmv bilinear embedding_bag einsum mv tensordot")

_UNITS_LAST = _RECURRENT | (LAYERS - _CONVOLUTIONS) | _names("one_hot rms_norm scaled_dot_product_attention")
_UNITS_SECOND = _CONVOLUTIONS | _names("batch_norm group_norm instance_norm")


def units_axis(
    function: str, result: Tensor, live: Sequence[tuple[Tensor, int | None]], operands: Sequence[Tensor]
) -> int | None:
    """Returns the `result`'s axis of units. `live` are the `operands` that follow the inputs, each with its own."""
    if result.ndim < 2 or result.layout != torch.strided or result.is_nested:
        return None
    if function in _UNITS_LAST:
        return result.ndim - 1
    if function in _UNITS_SECOND:
        return 1
    if function in _PRODUCTS and len(live) == 1 and min(one.ndim for one in operands[-2:]) > 1:
        return result.ndim - (2 if live[0][0] is operands[-1] else 1)
    for operand, axis in live:
        if axis is not None and operand.layout == torch.strided:
            return _inherited(function, result, operand, axis)
    return None


def _inherited(function: str, result: Tensor, operand: Tensor, axis: int) -> int | None:
    axes = [one for one in range(result.ndim) if result.shape[one] == operand.shape[axis]]
    if result._base is not None and function in MOVES:
        # A view shows by its strides where an axis has gone.
        axes = [one for one in range(result.ndim) if result.stride(one) == operand.stride(axis)]
        axes = [one for one in axes if result.shape[one] > 1] or axes
    elif function in JOINS and result.ndim == operand.ndim:
        return axis
    as_far_from_the_end = axis + result.ndim - operand.ndim
    return as_far_from_the_end if as_far_from_the_end in axes else axes[0] if len(axes) == 1 else None


def units_read(function: str, operand: Tensor) -> int | None:
    """The axis that a layer takes for the units of its first operand."""
    if not operand.is_floating_point() or function not in _UNITS_LAST | _UNITS_SECOND:
        return None
    return operand.ndim - 1 if function in _UNITS_LAST else 1
