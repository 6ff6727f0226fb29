"""One update of the agent, and everything that carries over from one update to the next."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.training.losses import (
    ENTROPY_BONUS,
    WEIGHTS,
    ReplayBatch,
    SamplingNoise,
    all_losses,
    outer_percentiles,
)
from worldprobe.dreamer.training.optimiser import Optimiser

FIGURES = (*(f"loss_{name}" for name in WEIGHTS), "entropy")
_SLOW_RATE = 0.02
_EAGER_UPDATES = 3


class Outcome(NamedTuple):
    figures: Tensor  # one for each of FIGURES
    deter: Tensor  # (T, B, D) and (T, B, S C): the new context for the replay
    stoch: Tensor


class Learner:
    """On CUDA the update runs in bfloat16 as one captured graph, and its outcome lasts until the next update."""

    def __init__(
        self,
        agent: Agent,
        learning_rate: float = 4e-5,
        warmup: int = 1000,
        entropy_bonus: float = ENTROPY_BONUS,
        reward_weight: float = WEIGHTS["rew"],
        dtype: torch.dtype | None = None,
    ) -> None:
        self.agent = agent
        self.entropy_bonus = entropy_bonus
        self.reward_weight = reward_weight
        self.dtype = dtype or _best_dtype(agent.device)
        self.optimiser = Optimiser(list(agent.trained().values()), learning_rate, warmup)
        self.percentiles = torch.zeros(2, device=agent.device)
        self._graph = _Graphed(self.update_eagerly, agent.device) if agent.device.type == "cuda" else None

    def update(self, batch: ReplayBatch, noise: SamplingNoise) -> Outcome:
        return self._graph(batch, noise) if self._graph else self.update_eagerly(batch, noise)

    def update_eagerly(self, batch: ReplayBatch, noise: SamplingNoise) -> Outcome:
        """Reads no tensor's value on the host and changes its state only in place, as graph capture requires."""
        with torch.enable_grad():
            losses = all_losses(
                self.agent, batch, noise, self.percentiles, self.entropy_bonus, self.reward_weight, self.dtype
            )
            self.optimiser.step(torch.autograd.grad(losses.total, self.optimiser.weights))
        with torch.no_grad():
            self.percentiles.copy_(losses.behaviour.percentiles)
            torch._foreach_lerp_(list(self.agent.slowval.parameters()), list(self.agent.val.parameters()), _SLOW_RATE)
            figures = [*(losses.terms[name].mean() for name in WEIGHTS), losses.behaviour.entropy.mean()]
            return Outcome(torch.stack(figures), losses.states.deter.detach(), losses.states.stoch.detach())

    @torch.no_grad()
    def measure_return_scale(self, samples: Iterable[tuple[ReplayBatch, SamplingNoise]]) -> None:
        """Sets the running percentiles for a trained agent. From zero, they would long inflate its advantages."""
        returns = [
            all_losses(self.agent, batch, noise, self.percentiles, dtype=self.dtype).behaviour.returns
            for batch, noise in samples
        ]
        self.percentiles.copy_(torch.stack([outer_percentiles(part) for part in returns]).mean(0))

    def tensors(self) -> dict[str, Tensor]:
        """Returns all of the learner's state, not copied."""
        tensors = {f"weights/{name}": weight for name, weight in self.agent.weights().items()}
        for name, square, momentum in zip(
            self.agent.trained(), self.optimiser.squares, self.optimiser.momenta, strict=True
        ):
            tensors |= {f"squares/{name}": square, f"momenta/{name}": momentum}
        return tensors | {"count": self.optimiser.count, "percentiles": self.percentiles}

    @torch.no_grad()
    def restore(self, stored: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(stored[name])


def _best_dtype(device: torch.device) -> torch.dtype:
    # Cards before Ampere only emulate bfloat16, which is slower than their float32.
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32


class _Graphed:
    """An update launches thousands of small kernels. Replayed as a CUDA graph, it costs one launch."""

    def __init__(self, update: Callable[[ReplayBatch, SamplingNoise], Outcome], device: torch.device) -> None:
        self.update = update
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()
        self.calls = 0

    def __call__(self, batch: ReplayBatch, noise: SamplingNoise) -> Outcome:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= _EAGER_UPDATES:
                # Real updates, on the stream of the capture, in which cuDNN and cuBLAS set themselves up.
                torch.cuda.synchronize()
                with torch.cuda.stream(self.stream):
                    outcome = self.update(batch, noise)
                torch.cuda.synchronize()
                return outcome
            if self.calls == _EAGER_UPDATES + 1:
                self.batch = ReplayBatch(*map(torch.clone, batch))
                self.noise = SamplingNoise(*map(torch.clone, noise))
                # Capturing records the work without doing it, so this batch too is replayed below.
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outcome = self.update(self.batch, self.noise)
            for fixed, new in zip((*self.batch, *self.noise), (*batch, *noise), strict=True):
                fixed.copy_(new)
            self.graph.replay()
            return self.outcome
