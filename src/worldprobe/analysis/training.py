"""Adam with early stopping, for small ReLU networks.

Gradients are written out by hand. At these sizes autograd's bookkeeping costs as much as the arithmetic, and
without it training also works inside `torch.inference_mode`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from torch.optim.adam import adam

from worldprobe.errors import InputError, checked_amount, checked_count

_SMALL_STEP = 2_000_000  # rows times parameters


@dataclass(frozen=True)
class Examples:
    X: Tensor  # (n, d) float32
    codes: Tensor  # (n,) class numbers


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    learning_rate: float
    max_epochs: int
    patience: int
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_epochs", "patience"):
            checked_count(name, getattr(self, name))
        checked_amount("learning_rate", self.learning_rate)
        checked_amount("weight_decay", self.weight_decay, may_be_zero=True)


class DenseLayers:
    """Linear layers with ReLUs between, at first all zero. They are views of one vector, which Adam updates at once."""

    def __init__(self, widths: list[int], device: torch.device, bias: bool = True) -> None:
        self.widths = widths
        self.has_bias = bias
        size = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
        self.parameters = torch.zeros(size, dtype=torch.float32, device=device)
        self.gradient = torch.zeros_like(self.parameters)
        self._layers = self._views(self.parameters)
        self._gradients = self._views(self.gradient)

    def _views(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weights (outputs, inputs) and bias (outputs,)."""
        views = []
        for inputs, outputs in pairwise(self.widths):
            weights, bias, vector = vector.tensor_split([inputs * outputs, (inputs + 1) * outputs])
            views.append((weights.view(outputs, inputs), bias))
        return views

    def randomize(self, generator: torch.Generator) -> None:
        """Draws the weights as `torch.nn.Linear` does.

        They are drawn on the CPU, so that a seed means the same on every device.
        """
        for weights, bias in self._layers:
            bound = weights.shape[1] ** -0.5
            for part in (weights, bias):
                part.copy_(torch.empty_like(part, device="cpu").uniform_(-bound, bound, generator=generator))

    def export(self, layer: int) -> tuple[Tensor, Tensor]:
        """Copies of a layer's weights (inputs, outputs) and bias (outputs,)."""
        weights, bias = self._layers[layer]
        return weights.T.clone(memory_format=torch.contiguous_format), bias.clone()

    def forward(self, X: Tensor) -> list[Tensor]:
        """What goes into each layer, and then the logits."""
        states = [X]
        for weights, bias in self._layers:
            if len(states) > 1:
                states[-1].relu_()
            states.append(torch.addmm(bias, states[-1], weights.T))
        return states

    def backward(self, X: Tensor, targets: Tensor, regress: bool = False) -> None:
        """Set `gradient` to that of the mean cross-entropy for one-hot `targets` (m, k), or half the squared error."""
        *states, logits = self.forward(X)
        error = (logits if regress else logits.softmax(1)).sub_(targets).div_(len(X))
        for layer in reversed(range(len(states))):
            weights, bias = self._gradients[layer]
            torch.mm(error.T, states[layer], out=weights)
            if self.has_bias:
                torch.sum(error, 0, out=bias)
            if layer:
                error = (error @ self._layers[layer][0]).mul_(states[layer].sign())


class AdamW:
    def __init__(self, network: DenseLayers, learning_rate: float, weight_decay: float) -> None:
        self.network = network
        self.learning_rate = float(learning_rate)
        self.weight_decay = float(weight_decay)
        self.mean = torch.zeros_like(network.parameters)
        self.square = torch.zeros_like(network.parameters)
        self.steps = network.parameters.new_zeros(())

    def step(self) -> None:
        adam(
            params=[self.network.parameters],
            grads=[self.network.gradient],
            exp_avgs=[self.mean],
            exp_avg_sqs=[self.square],
            max_exp_avg_sqs=[],
            state_steps=[self.steps],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            lr=self.learning_rate,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=True,
        )


def train(
    network: DenseLayers, training: Examples, validation: Examples, schedule: Schedule, generator: torch.Generator
) -> int:
    """Leave `network` as it was after the epoch with the least validation loss, and return that epoch's number."""
    parameters = network.parameters
    targets = one_hot(training.codes, network.widths[-1]).float()
    optimiser = AdamW(network, schedule.learning_rate, schedule.weight_decay)
    best = parameters.clone()
    best_loss = math.inf
    best_epoch = 0
    small = parameters.is_cpu and min(schedule.batch_size, len(targets)) * len(parameters) < _SMALL_STEP
    with torch.autocast(parameters.device.type, enabled=False), _one_thread() if small else nullcontext():
        for epoch in range(1, schedule.max_epochs + 1):
            order = torch.randperm(len(targets), generator=generator).to(parameters.device)
            for rows in order.split(int(schedule.batch_size)):
                network.backward(training.X.index_select(0, rows), targets.index_select(0, rows))
                optimiser.step()
            loss = float(cross_entropy(network.forward(validation.X)[-1], validation.codes))
            if loss < best_loss:
                best = parameters.clone()
                best_loss = loss
                best_epoch = epoch
            elif epoch - best_epoch >= schedule.patience:
                break
    if not best_epoch or not optimiser.square.isfinite().all():
        raise InputError("Training overflowed float32. Scale X down, or lower learning_rate.")
    parameters.copy_(best)
    return best_epoch


@contextmanager
def _one_thread() -> Iterator[None]:
    """Steps of microseconds gain little from threads, and on a busy machine spend nearly all their time waiting."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
