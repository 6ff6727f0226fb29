"""The code that trains, against numbers from the official implementation. See reference/README.md."""

import pytest
import torch
import torch.nn.functional as F

from worldprobe.dreamer.networks import vision
from worldprobe.dreamer.networks.distributions import bins, divergence, latent_probabilities, two_hot_loss, two_hot_mean
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.official import read_pickle
from worldprobe.dreamer.training.learner import Learner
from worldprobe.dreamer.training.losses import (
    ReplayBatch,
    Rollout,
    SamplingNoise,
    all_losses,
    behaviour_losses,
    imagine,
    replay_returns,
    replay_value_loss,
)
from worldprobe.dreamer.training.optimiser import Optimiser

# Three times what the reference's README gives for an independent float32 computation.
OUTPUT, IMAGE_LOSS, LOSS, GRADIENT = 9e-6, 9e-4, 2.1e-5, 2.1e-4


def close(ours, theirs, tolerance):
    torch.testing.assert_close(ours.reshape(theirs.shape), theirs, atol=tolerance, rtol=0)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(vision, "_CHUNK_BYTES", 1)


@pytest.fixture
def batch(agent, sequence):
    names = ("image", "prev_action", "reward", "is_first", "is_last", "is_terminal")
    # The first step is a reset, so whatever state comes before it must not matter.
    before = [torch.ones_like(part) for part in agent.dyn.blank(1)]
    return ReplayBatch(*(sequence[name].unsqueeze(1) for name in names), *before)


@pytest.fixture
def noise(sequence, update):
    """Forces the official draws."""
    return SamplingNoise(
        sequence["stoch"].round().unsqueeze(1),
        F.one_hot(update["imag_action"].T[:-1], 17).float(),
        F.one_hot(update["imag_stoch_index"].transpose(0, 1), 5).float(),
    )


@pytest.fixture
def stored(official_weights):
    return {name: torch.tensor(array) for name, array in read_pickle(official_weights)["params"].items()}


@pytest.fixture
def percentiles(stored):
    return torch.stack([stored["retnorm/lo/value"], stored["retnorm/hi/value"]])


@pytest.mark.parametrize("gradients", [True, False])
def test_network_outputs(agent, sequence, batch, noise, gradients):
    with torch.set_grad_enabled(gradients):
        tokens = agent.enc(batch.image)
        states, logits = agent.dyn.observe(agent.dyn.blank(1), tokens, batch.previous, batch.is_first, noise.posterior)
        features, prior, shown = states.features(), agent.dyn.prior(states.deter), sequence["recon_steps"]
        ours = {
            "tokens": tokens,
            "deter": states.deter,
            "stoch": states.stoch,
            "post_logits": logits,
            "post_probs": latent_probabilities(logits),
            "prior_logits": prior,
            "kl": divergence(latent_probabilities(logits), latent_probabilities(prior)),
            "recon": agent.dec(states.deter[shown, 0], states.stoch[shown, 0]),
            "reward_logits": agent.rew(features),
            "value_logits": agent.val(features),
            "reward_pred": two_hot_mean(agent.rew(features)),
            "value": two_hot_mean(agent.val(features)),
            "slow_value": two_hot_mean(agent.slowval(features)),
            "cont_logit": agent.con(features),
            "policy_logits": agent.pol(features),
        }
    for name, value in ours.items():
        assert (value.reshape(sequence[name].shape) - sequence[name]).abs().max() < OUTPUT, name
    close(bins(torch.device("cpu")), sequence["bins"], 1e-6 * sequence["bins"].max().item())


def test_imagination(agent, sequence, update, noise):
    rollout = imagine(agent, State(sequence["deter"], sequence["stoch"].flatten(1)), noise)
    assert torch.equal(rollout.action.T, update["imag_action"][:, :-1])
    close(rollout.reward.T, update["imag_reward"], OUTPUT)
    close(rollout.cont.T, update["imag_cont"], OUTPUT)
    close(rollout.value.T, update["imag_value"], OUTPUT)
    close(rollout.slow_value.T, update["imag_slow_value"][:, :-1], OUTPUT)

    state = State(sequence["deter"], sequence["stoch"].flatten(1))
    for action, prior in zip(rollout.action, noise.prior, strict=True):
        state = agent.dyn.imagine(state, action, prior)
    close(state.deter, update["imag_last_deter"], OUTPUT)


def test_each_loss_and_all_90_gradients(agent, sequence, update, batch, noise, percentiles):
    losses = all_losses(agent, batch, noise, percentiles)
    close(losses.terms["image"], sequence["loss_image"], IMAGE_LOSS)
    for name in ("rew", "con", "dyn", "rep"):
        close(losses.terms[name], sequence[f"loss_{name}"], LOSS)
    for name in ("policy", "value"):
        close(losses.terms[name].mean(0), update[f"loss_{name}"], LOSS)
    close(losses.terms["repval"], update["loss_repval"], LOSS)
    close(losses.behaviour.returns.T, update["imag_return"], LOSS)
    close(losses.behaviour.percentiles, torch.stack([update["retnorm_lo_after"], update["retnorm_hi_after"]]), OUTPUT)
    close(losses.total, update["loss_total"], IMAGE_LOSS)

    losses.total.backward()
    assert len(agent.trained()) == 90
    for name, weight in agent.trained().items():
        official = update[f"grad/{name}"]
        assert (weight.grad - official).norm() < GRADIENT * official.norm(), name


def test_bfloat16_gradients_point_the_same_way(agent, update, batch, noise, percentiles):
    losses = all_losses(agent, batch, noise, percentiles, dtype=torch.bfloat16)
    assert losses.states.deter.dtype == torch.bfloat16
    assert losses.terms["image"].dtype == torch.float32
    losses.total.backward()
    for network in ("enc", "dyn", "dec", "rew", "con"):
        names = [name for name in agent.trained() if name.startswith(network)]
        ours = torch.cat([agent.trained()[name].grad.flatten() for name in names])
        official = torch.cat([update[f"grad/{name}"].flatten() for name in names])
        assert F.cosine_similarity(ours, official, dim=0) > 0.99, network


def test_an_update_applies_the_official_gradients_and_moves_the_slow_critic(
    agent, update, batch, noise, stored, percentiles
):
    learner = Learner(agent, learning_rate=3e-3, warmup=20)
    state = {"count": stored["opt/step/value"], "percentiles": percentiles}
    for kind, prefix in (("weights", ""), ("squares", "opt/state/1/1/"), ("momenta", "opt/state/2/1/")):
        state |= {f"{kind}/{name}": stored[prefix + name] for name in agent.weights() if prefix + name in stored}
    learner.restore(state)
    expected = Optimiser([stored[name].clone() for name in agent.trained()], 3e-3, 20)
    expected.count += stored["opt/step/value"]
    expected.squares = [state[f"squares/{name}"].clone() for name in agent.trained()]
    expected.momenta = [state[f"momenta/{name}"].clone() for name in agent.trained()]
    expected.step([update[f"grad/{name}"] for name in agent.trained()])

    learner.update(batch, noise)
    for (name, weight), wanted in zip(agent.trained().items(), expected.weights, strict=True):
        assert (weight - wanted).norm() < 0.01 * (wanted - stored[name]).norm(), name
        if name.startswith("val/"):
            close(agent.weights()[f"slow{name}"], 0.98 * stored[f"slow{name}"] + 0.02 * weight, 1e-6)
    close(learner.percentiles[1], update["retnorm_hi_after"], OUTPUT)


def time_first(functions, prefix):
    found = {name.removeprefix(prefix): value for name, value in functions.items() if name.startswith(prefix)}
    return {name: value.transpose(0, 1) if value.ndim > 1 else value for name, value in found.items()}


def test_actor_and_critic_losses_where_the_return_scale_takes_effect(functions):
    f = time_first(functions, "imag/")
    value, slow = two_hot_mean(f["value_logits"]), two_hot_mean(f["slow_logits"])
    rollout = Rollout(
        f["action"][:-1], f["policy_logits"][:-1], f["value_logits"][:-1], slow[:-1], value, f["rew"], f["cont"]
    )
    behaviour = behaviour_losses(rollout, torch.stack([f["lo_before"], f["hi_before"]]), 3e-4)
    close(value, f["value"], OUTPUT)
    close(behaviour.returns, f["return"], LOSS)
    close(behaviour.policy, f["loss_policy"], LOSS)
    close(behaviour.value, f["loss_value"], LOSS)
    close(behaviour.percentiles, torch.stack([f["lo_after"], f["hi_after"]]), OUTPUT)


def test_replay_value_across_episode_ends(functions):
    f = time_first(functions, "replay/")
    returns = replay_returns(f["rew"], f["last"], f["term"], f["boot"])
    close(returns, f["return"], LOSS)
    loss = replay_value_loss(f["value_logits"][:-1], two_hot_mean(f["slow_logits"])[:-1], returns, f["last"][:-1])
    close(loss, f["loss"], LOSS)


def test_two_hot_on_bins_and_beyond_the_ends(functions):
    close(two_hot_loss(functions["twohot/logits"], functions["twohot/target"]), functions["twohot/loss"], LOSS)


def test_optimiser_steps(functions):
    weights = [functions["opt/w"][0].clone(), functions["opt/b"][0].clone()]
    optimiser = Optimiser(weights, learning_rate=1e-2, warmup=3)
    for n in range(8):
        optimiser.step([functions["opt/w_grad"][n], functions["opt/b_grad"][n]])
        close(weights[0], functions["opt/w"][n + 1], 1e-6)
        close(weights[1], functions["opt/b"][n + 1], 1e-6)
