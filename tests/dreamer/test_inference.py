import pytest
import torch
import torch.nn.functional as F

from worldprobe.analysis.seeds import generator_for
from worldprobe.dreamer import inference
from worldprobe.dreamer.inference import imagine_rollout, read_sites, site_widths
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.recording import Recording


def sites_of(agent, recording):
    return read_sites(agent, recording, generator_for(0, "test"))


def force(monkeypatch, lucks):
    remaining = iter(lucks)
    monkeypatch.setattr(inference, "draw_noise", lambda generator, *shape: next(remaining).reshape(shape))


def test_sites_with_history_are_the_official_ones(agent, sequence, reference_episodes, monkeypatch):
    monkeypatch.setattr(inference, "_STEPS", 5)
    force(monkeypatch, [sequence["stoch"].round()])
    sites = sites_of(agent, reference_episodes)
    for site, name in {"encoder": "tokens", "deter": "deter", "stoch": "stoch", "logits": "post_logits"}.items():
        torch.testing.assert_close(sites[site], sequence[name].flatten(1), atol=1e-5, rtol=0)
    torch.testing.assert_close(agent.pol.head(sites["policy"]), sequence["policy_logits"], atol=1e-5, rtol=0)
    assert sites["decoder"].shape == (24, 4 * 4 * 16)
    assert {site: values.shape[1] for site, values in sites.items()} == site_widths(agent.shape)


def test_a_lone_frame_leaves_deter_constant(agent, sequence, reference_episodes):
    sites = sites_of(agent, Recording(reference_episodes.images, reference_episodes.rows.assign(is_first=True)))
    torch.testing.assert_close(sites["deter"], sequence["deter"][:1].expand(24, -1))
    assert sites["logits"].std(0).min() > 0


def test_acting_carries_the_official_state(agent, sequence):
    state = agent.dyn.blank(1)
    for step in range(24):
        image, previous, is_first = (sequence[name][step : step + 1] for name in ("image", "prev_action", "is_first"))
        noise = torch.cat([sequence["stoch"][step].round().flatten(), torch.ones(17)])
        state, action = agent.act(state, image, previous, is_first, noise[None])
        torch.testing.assert_close(state.deter[0], sequence["deter"][step], atol=1e-5, rtol=0)
        assert action == sequence["policy_logits"][step].argmax()


@pytest.mark.parametrize("given", [True, False])
def test_a_dream_is_the_official_rollout(agent, sequence, update, monkeypatch, given):
    actions, latents = update["imag_action"].T[:-1], F.one_hot(update["imag_stoch_index"].transpose(0, 1), 5)
    for_actions = F.one_hot(torch.zeros_like(actions) if given else actions, 17)
    force(monkeypatch, torch.cat([latents.flatten(2), for_actions], 2).float())
    start = State(sequence["deter"], sequence["stoch"].flatten(1))
    imagined = imagine_rollout(agent, start, list(actions) if given else [None] * 15, generator_for(0, "test"))
    torch.testing.assert_close(imagined.deter[-1], update["imag_last_deter"], atol=1e-5, rtol=0)
