"""The eight terms of the training loss. Time is the first axis throughout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import (
    divergence,
    draw_noise,
    latent_probabilities,
    two_hot_loss,
    two_hot_mean,
)
from worldprobe.dreamer.networks.dynamics import State

DISCOUNT = 1 - 1 / 333
LAMBDA = 0.95
HORIZON = 15
ENTROPY_BONUS = 3e-4
WEIGHTS = {"image": 1.0, "rew": 1.0, "con": 1.0, "dyn": 1.0, "rep": 0.1, "policy": 1.0, "value": 1.0, "repval": 0.3}


class ReplayBatch(NamedTuple):
    image: Tensor  # uint8 (T, B, 64, 64, 3)
    previous: Tensor  # int64 (T, B), the action that led to the image
    reward: Tensor  # (T, B), which came with the image
    is_first: Tensor  # bool (T, B), as are the next two
    is_last: Tensor
    is_terminal: Tensor
    deter: Tensor  # (B, D) and (B, S C): the state before the first step
    stoch: Tensor


class SamplingNoise(NamedTuple):
    """All the randomness of one update. Rollout t B + b starts at step t of sequence b."""

    posterior: Tensor  # (T, B, S, C)
    action: Tensor  # (HORIZON, T B, A)
    prior: Tensor  # (HORIZON, T B, S, C)

    @classmethod
    def draw(cls, generator: torch.Generator, shape: Architecture, length: int, batch: int) -> "SamplingNoise":
        return cls(
            draw_noise(generator, length, batch, shape.latents, shape.classes),
            draw_noise(generator, HORIZON, length * batch, shape.actions),
            draw_noise(generator, HORIZON, length * batch, shape.latents, shape.classes),
        )


class Rollout(NamedTuple):
    """Imagined from N starts: H actions, and the H + 1 states around them."""

    action: Tensor  # (H, N)
    policy_logits: Tensor  # (H, N, A)
    value_logits: Tensor  # (H, N, 255)
    slow_value: Tensor  # (H, N)
    value: Tensor  # (H + 1, N), as are the next two
    reward: Tensor
    cont: Tensor  # the probability of going on, which includes the discount


class Behaviour(NamedTuple):
    policy: Tensor  # (H, N), as are the next three
    value: Tensor
    returns: Tensor
    entropy: Tensor
    percentiles: Tensor  # (2,), moved by this batch


class Losses(NamedTuple):
    total: Tensor
    terms: dict[str, Tensor]  # unweighted, before averaging
    states: State  # (T, B, ...)
    behaviour: Behaviour


def all_losses(
    agent: Agent,
    batch: ReplayBatch,
    noise: SamplingNoise,
    percentiles: Tensor,
    entropy_bonus: float = ENTROPY_BONUS,
    reward_weight: float = WEIGHTS["rew"],
    dtype: torch.dtype = torch.float32,
) -> Losses:
    steps = batch.reward.shape
    states, logits = agent.dyn.observe(
        State(batch.deter, batch.stoch), agent.enc(batch.image, dtype), batch.previous, batch.is_first, noise.posterior
    )
    features = states.features()
    starts = State(states.deter.flatten(0, 1), states.stoch.flatten(0, 1))
    posterior = latent_probabilities(logits)
    prior = latent_probabilities(agent.dyn.prior(states.deter))
    alive = DISCOUNT * ~batch.is_terminal
    rollout = imagine(agent, starts, noise)
    behaviour = behaviour_losses(rollout, percentiles, entropy_bonus)
    terms = {
        "image": agent.dec.squared_error(*starts, batch.image.flatten(0, 1)).view(steps),
        "rew": two_hot_loss(agent.rew(features), batch.reward),
        "con": F.binary_cross_entropy_with_logits(agent.con(features).squeeze(-1), alive, reduction="none"),
        "dyn": divergence(posterior.detach(), prior).clamp_min(1),
        "rep": divergence(posterior, prior.detach()).clamp_min(1),
        "policy": behaviour.policy,
        "value": behaviour.value,
        "repval": replay_value_loss(
            agent.val(features[:-1]),
            rollout.slow_value[0].view(steps)[:-1],
            replay_returns(batch.reward, batch.is_last, batch.is_terminal, behaviour.returns[0].view(steps)),
            batch.is_last[:-1],
        ),
    }
    weights = WEIGHTS | {"rew": reward_weight}
    total = torch.stack([weights[name] * term.mean() for name, term in terms.items()]).sum()
    return Losses(total, terms, states, behaviour)


def imagine(agent: Agent, start: State, noise: SamplingNoise) -> Rollout:
    """Only the policy's and the critic's logits carry gradients, and only to their own weights."""
    state = State(start.deter.detach(), start.stoch.detach())
    states = []
    actions = []
    with torch.inference_mode():
        for action_noise, prior_noise in zip(noise.action, noise.prior, strict=True):
            states.append(state.features())
            actions.append(agent.choose(agent.pol(states[-1]), action_noise))
            state = agent.dyn.imagine(state, actions[-1], prior_noise)
    features = torch.stack([*states, state.features()])
    del states
    acted_in = features[:-1]
    value_logits = agent.val(acted_in)
    with torch.no_grad():
        value = torch.cat([two_hot_mean(value_logits), two_hot_mean(agent.val(features[-1:]))])
        slow_value = two_hot_mean(agent.slowval(acted_in))
        reward = two_hot_mean(agent.rew(features))
        cont = agent.con(features).squeeze(-1).sigmoid()
    return Rollout(torch.stack(actions), agent.pol(acted_in), value_logits, slow_value, value, reward, cont)


def behaviour_losses(rollout: Rollout, percentiles: Tensor, entropy_bonus: float) -> Behaviour:
    returns = _lambda_returns(rollout.reward, rollout.cont, torch.full_like(rollout.cont, LAMBDA), rollout.value)
    percentiles = percentiles.lerp(outer_percentiles(returns), 0.01)
    advantage = (returns - rollout.value[:-1]) / (percentiles[1] - percentiles[0]).clamp_min(1)
    weight = rollout.cont[:-1].cumprod(0)
    log_policy = rollout.policy_logits.log_softmax(-1)
    entropy = -(log_policy.exp() * log_policy).sum(-1)
    chosen = log_policy.gather(-1, rollout.action.unsqueeze(-1)).squeeze(-1)
    policy = -weight * (chosen * advantage + entropy_bonus * entropy)
    value = weight * two_hot_loss(rollout.value_logits, returns, rollout.slow_value)
    return Behaviour(policy, value, returns, entropy.detach(), percentiles)


def replay_returns(reward: Tensor, is_last: Tensor, is_terminal: Tensor, imagined: Tensor) -> Tensor:
    """Returns the lambda returns (T - 1, B) along real steps (T, B), bootstrapped from those `imagined` at each."""
    return _lambda_returns(reward, DISCOUNT * ~is_terminal, LAMBDA * ~is_last, imagined)


def replay_value_loss(value_logits: Tensor, slow_value: Tensor, returns: Tensor, is_last: Tensor) -> Tensor:
    return ~is_last * two_hot_loss(value_logits, returns, slow_value)


def _lambda_returns(reward: Tensor, discount: Tensor, trust: Tensor, value: Tensor) -> Tensor:
    """Returns R (T - 1, N) from arguments (T, N). The recursion starts from R[T - 1] = value[T - 1]:

    R[t] = reward[t + 1] + discount[t + 1] * ((1 - trust[t + 1]) * value[t + 1] + trust[t + 1] * R[t + 1])
    """
    near = reward + discount * (1 - trust) * value
    far = discount * trust
    returns = [value[-1]]
    for step in range(len(value) - 1, 0, -1):
        returns.append(torch.addcmul(near[step], far[step], returns[-1]))
    return torch.stack(returns[:0:-1])


def outer_percentiles(values: Tensor) -> Tensor:
    """Returns the 5th and 95th percentiles. Their positions are known ahead, so a CUDA graph can hold this."""
    ordered = values.flatten().sort().values
    places = [divmod(share * (len(ordered) - 1), 1) for share in (0.05, 0.95)]
    return torch.stack([ordered[int(below)].lerp(ordered[int(below) + 1], part) for below, part in places])
