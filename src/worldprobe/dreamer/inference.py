"""Reading an agent's sites along recorded frames, and imagining rollouts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import draw_noise
from worldprobe.dreamer.networks.dynamics import State, unchanged
from worldprobe.dreamer.recording import Recording

SITES = ("encoder", "deter", "stoch", "logits", "policy", "decoder")
_STEPS = 16
_FRAMES = 256


See = Callable[[str, Tensor, Tensor], Tensor]
"""Sees a site, its states (m, width) and their frames' numbers (m,). Returns the states to go on with."""


def observe_frames(
    agent: Agent, recording: Recording, noise: Tensor, is_first: Tensor, see: See, reads_only: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Follows whole episodes, which begin where `is_first` (n,) says. `noise` (n, S, C) fixes the latents' draws.

    It yields a few steps at a time: their frames' numbers (m,), and the sites "policy" and "decoder" (m, width).
    With `reads_only`, `see` changes nothing, and so is shown those steps together, which is faster.
    """
    device = agent.device
    tokens = torch.cat([agent.enc(images.to(device)) for images in recording.images.split(_FRAMES)])
    noise, is_first, previous = (part.to(device) for part in (noise, is_first, recording.column("action").roll(1)))

    def see_real(rows: Tensor, real: Tensor, site: str, states: Tensor, step: int | slice) -> Tensor:
        """An episode that has ended repeats its last frame until the others have taken these steps."""
        changed = see(site, states[real[step]], rows[step][real[step]])
        return states if reads_only else states.index_put((real[step],), changed)

    # Episodes run side by side, so that each step reads the weights once for all of them.
    at = is_first.nonzero()[:, 0]
    end = torch.cat([at[1:], at.new_tensor([len(tokens)])])
    state = agent.dyn.blank(len(at))
    while len(at):
        rows = at + torch.arange(min(_STEPS, int((end - at).max())), device=device)[:, None]
        real = rows < end
        rows = rows.minimum(end - 1)
        visit = partial(see_real, rows, real)
        seen = visit("encoder", tokens[rows], slice(None))
        each_step = unchanged if reads_only else visit
        states, logits = agent.dyn.observe(state, seen, previous[rows], is_first[rows], noise[rows], each_step)
        if reads_only:
            for site, steps in {"deter": states.deter, "logits": logits.flatten(2), "stoch": states.stoch}.items():
                visit(site, steps, slice(None))
        frames = rows[real]
        kept = State(states.deter[real], states.stoch[real])
        policy = see("policy", agent.pol.mlp(kept.features()), frames)
        yield frames, policy, see("decoder", agent.dec.feature_map(*kept).flatten(1), frames)
        going = at + _STEPS < end
        at = at[going] + _STEPS
        end = end[going]
        state = State(states.deter[-1, going], states.stoch[-1, going])


@torch.no_grad()
def read_sites(agent: Agent, recording: Recording, generator: torch.Generator) -> dict[str, Tensor]:
    """Returns the states (n, width) of every site, on the agent's device.

    The rows must be whole episodes in order.
    """
    shape = agent.shape
    count = len(recording.rows)
    found = {site: torch.empty(count, width, device=agent.device) for site, width in site_widths(shape).items()}

    def keep(site: str, states: Tensor, frames: Tensor) -> Tensor:
        found[site][frames] = states
        return states

    noise = draw_noise(generator, count, shape.latents, shape.classes)
    for _ in observe_frames(agent, recording, noise, recording.column("is_first"), keep, reads_only=True):
        pass
    return found


def site_widths(shape: Architecture) -> dict[str, int]:
    return {
        "encoder": shape.tokens,
        "deter": shape.deter,
        "stoch": shape.stoch,
        "logits": shape.stoch,
        "policy": shape.units,
        "decoder": shape.tokens,
    }


def follow(agent: Agent, recording: Recording, generator: torch.Generator) -> State:
    """The states (n, ...) along whole episodes."""
    sites = read_sites(agent, recording, generator)
    return State(sites["deter"], sites["stoch"])


@torch.no_grad()
def imagine_rollout(agent: Agent, start: State, actions: Sequence[Tensor | None], generator: torch.Generator) -> State:
    """The states (H, N, ...) that follow `start` (N, ...) with no image, under H `actions`.

    Each is (N,), or None for the policy's own draw.
    """
    shape = agent.shape
    device = agent.device
    state = start
    states = []
    for given in actions:
        noise = draw_noise(generator, len(state.deter), shape.stoch + shape.actions).to(device)
        action = (
            agent.choose(agent.pol(state.features()), noise[:, shape.stoch :]) if given is None else given.to(device)
        )
        state = agent.dyn.imagine(state, action, noise[:, : shape.stoch].unflatten(1, (shape.latents, -1)))
        states.append(state)
    return State(*(torch.stack(part) for part in zip(*states, strict=True)))
