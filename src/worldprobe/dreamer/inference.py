"""Reading an agent's sites along recorded frames, and imagining rollouts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import draw_noise, latent_probabilities, straight_through
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.recording import Recording

SITES = ("encoder", "deter", "stoch", "logits", "policy", "decoder")
_STEPS, _FRAMES = 16, 256


@torch.no_grad()
def read_sites(
    agent: Agent, recording: Recording, generator: torch.Generator, history: bool = True
) -> dict[str, Tensor]:
    """Every site (n, width), on the agent's device.

    With `history` the rows must be whole episodes in order. Without it each frame is seen as the first of its own.
    """
    shape, device, count = agent.shape, agent.device, len(recording.rows)
    tokens = torch.cat([agent.enc(images.to(device)) for images in recording.images.split(_FRAMES)])
    noise = draw_noise(generator, count, shape.latents, shape.classes).to(device)
    is_first = (recording.column("is_first") if history else torch.ones(count, dtype=torch.bool)).to(device)
    previous = recording.column("action").roll(1).to(device)
    deter, stoch, logits = (tokens.new_empty(count, width) for width in (shape.deter, shape.stoch, shape.stoch))

    # Episodes run side by side, so that each step reads the weights once for all of them.
    starts = is_first.nonzero()[:, 0]
    ends = torch.cat([starts[1:], starts.new_tensor([count])])
    for at, end in zip(starts.split(_FRAMES), ends.split(_FRAMES), strict=True):
        state = agent.dyn.blank(len(at))
        while len(at):
            rows = at + torch.arange(min(_STEPS, int((end - at).max())), device=device)[:, None]
            real, rows = rows < end, rows.minimum(end - 1)
            states, seen = agent.dyn.observe(state, tokens[rows], previous[rows], is_first[rows], noise[rows])
            for whole, part in ((deter, states.deter), (stoch, states.stoch), (logits, seen.flatten(2))):
                whole[rows[real]] = part[real]
            going = at + _STEPS < end
            at, end, state = at[going] + _STEPS, end[going], State(states.deter[-1, going], states.stoch[-1, going])
    return {
        "encoder": tokens,
        "deter": deter,
        "stoch": stoch,
        "logits": logits,
        "policy": agent.pol.mlp(State(deter, stoch).features()),
        "decoder": agent.dec.feature_map(deter, stoch).flatten(1),
    }


def site_widths(shape: Architecture) -> dict[str, int]:
    return dict(
        zip(SITES, (shape.tokens, shape.deter, shape.stoch, shape.stoch, shape.units, shape.tokens), strict=True)
    )


def follow(agent: Agent, recording: Recording, generator: torch.Generator) -> State:
    """The states (n, ...) along whole episodes."""
    sites = read_sites(agent, recording, generator)
    return State(sites["deter"], sites["stoch"])


@torch.no_grad()
def imagine_rollout(
    agent: Agent,
    start: State,
    actions: Sequence[Tensor | None],
    generator: torch.Generator,
    edit: Callable[[State], State] | None = None,
) -> State:
    """The states (H, N, ...) that follow `start` (N, ...) with no image, under H `actions`.

    Each is (N,), or None for the policy's own draw. `edit` is applied to each new state before it is kept.
    """
    shape, device, state, states = agent.shape, agent.device, start, []
    for given in actions:
        noise = draw_noise(generator, len(state.deter), shape.stoch + shape.actions).to(device)
        action = (
            agent.choose(agent.pol(state.features()), noise[:, shape.stoch :]) if given is None else given.to(device)
        )
        state = agent.dyn.imagine(state, action, noise[:, : shape.stoch].unflatten(1, (shape.latents, -1)))
        state = edit(state) if edit else state
        states.append(state)
    return State(*(torch.stack(part) for part in zip(*states, strict=True)))


class NextFrame(nn.Module):
    """From numbers (m,) of the N states `start`, to the frames (m, 64, 64, 3) that are imagined after `actions` (N,).

    The recurrent state passes through the submodule `deter`, where it can be swapped, and the frames have a gradient.
    """

    def __init__(self, agent: Agent, start: State, actions: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        self.deter, self.dynamics, self.decoder = nn.Identity(), agent.dyn, agent.dec
        self.start, self.actions = start, actions.to(agent.device)
        self.noise = draw_noise(generator, len(actions), agent.shape.latents, agent.shape.classes).to(agent.device)

    def forward(self, rows: Tensor) -> Tensor:
        state = State(self.deter(self.start.deter[rows]), self.start.stoch[rows])
        deter = self.dynamics.advance(state, self.actions[rows])
        stoch = straight_through(latent_probabilities(self.dynamics.prior(deter)), self.noise[rows])
        return self.decoder(deter, stoch.flatten(1))
