"""Categorical draws, the latents' divergence, and the two-hot code for rewards and values. All in float32."""

from functools import cache

import torch
from torch import Tensor

BINS = 255
UNIFORM_SHARE = 0.01


def draw_noise(generator: torch.Generator, *shape: int) -> Tensor:
    """Reciprocals of exponential draws: the class with the greatest probability times noise is an exact sample.

    Drawing these ahead keeps the networks pure functions. One-hot noise forces a class; equal noise gives the mode.
    """
    uniform = torch.rand(shape, generator=generator, device=generator.device)
    return uniform.clamp_min_(1e-30).log_().reciprocal_().neg_()


def sample(probabilities: Tensor, noise: Tensor) -> Tensor:
    """A one-hot draw along the last axis, with no gradient."""
    winner = (probabilities.detach() * noise).max(-1, keepdim=True).indices
    return torch.zeros_like(probabilities).scatter_(-1, winner, 1.0)


def straight_through(probabilities: Tensor, noise: Tensor) -> Tensor:
    """The value of a draw, with the gradient of the probabilities."""
    return sample(probabilities, noise) + (probabilities - probabilities.detach())


def latent_probabilities(logits: Tensor) -> Tensor:
    """Returns the softmax of `logits` (..., S, C), mixed with a little of the uniform distribution."""
    classes = logits.shape[-1]
    # PyTorch vectorises along the last axis, and a few classes do not fill a vector: this is 8 times as fast for 4.
    softmax = logits.float().mT.softmax(-2).mT if classes < 16 else logits.float().softmax(-1)
    return softmax * (1 - UNIFORM_SHARE) + UNIFORM_SHARE / classes


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) of probabilities (..., S, C), summed over the latents."""
    return (p * (p.log() - q.log())).sum((-2, -1))


@cache
def bins(device: torch.device) -> Tensor:
    half = torch.linspace(0, 20, BINS // 2 + 1, dtype=torch.float64).expm1().float()
    return torch.cat([-half[1:].flip(0), half]).to(device)


def two_hot_mean(logits: Tensor) -> Tensor:
    """Returns the mean (...) of the bins under the softmax of `logits` (..., 255), with no gradient."""
    p = logits.detach().float().softmax(-1)
    middle = BINS // 2
    # The end bins are +-4.85e8, so mirrored bins must cancel before anything is summed.
    return (p[..., middle + 1 :] - p[..., :middle].flip(-1)).mul_(bins(p.device)[middle + 1 :]).sum(-1)


def two_hot_loss(logits: Tensor, *targets: Tensor) -> Tensor:
    """The cross-entropy of `logits` (..., 255), summed over `targets`, each (...) and split between two bins."""
    edges = bins(logits.device)
    wanted = torch.stack(targets, -1).detach()
    above = torch.bucketize(wanted, edges).clamp(1, BINS - 1)
    share = ((wanted - edges[above - 1]) / (edges[above] - edges[above - 1])).clamp(0, 1)
    picked = logits.float().log_softmax(-1).gather(-1, torch.cat([above - 1, above], -1))
    return -(picked * torch.cat([1 - share, share], -1)).sum(-1)
