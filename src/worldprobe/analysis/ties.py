"""Choosing a class where a probe's outputs may tie."""

import torch
from torch import Tensor

_TIE = 1e-9


def best_class(output: Tensor) -> Tensor:
    """Returns the class (n,) with the greatest `output` (n, k) in each row. Ties go by a fixed draw.

    States that say nothing tie exactly. Rounding would then favour one class, and a different one on each machine.

    Examples:
        >>> analysis.best_class(torch.tensor([[0.1, 0.9], [0.8, 0.2]]))
        tensor([1, 0])
    """
    draw = torch.rand(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (output + _TIE * draw.to(output.device)).argmax(dim=1)
