"""Reading an agent's sites along recorded frames, and letting it dream."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.dreamer.agent import Agent
from worldprobe.dreamer.distributions import draw_luck
from worldprobe.dreamer.dynamics import State
from worldprobe.dreamer.recording import Recording

SITES = ("encoder", "deter", "stoch", "logits", "policy", "decoder")
_STRETCH = 256


@torch.no_grad()
def read_sites(
    agent: Agent, recording: Recording, generator: torch.Generator, history: bool = True
) -> Iterator[dict[str, Tensor]]:
    """For each stretch of n consecutive rows, every site (n, width), on the agent's device.

    With `history` the rows must be whole episodes in order. Without it each frame is seen as the first of its own.
    """
    shape, device = agent.shape, agent.device
    is_first = recording.column("is_first") if history else torch.ones(len(recording.rows), dtype=torch.bool)
    inputs = (recording.images, recording.column("action").roll(1), is_first)
    state = agent.dyn.blank(1)
    for stretch in zip(*(part.split(_STRETCH) for part in inputs), strict=True):
        # Lone frames are independent, so they lie along the batch axis, not along time.
        images, previous, first = (part.to(device).unsqueeze(int(history)) for part in stretch)
        luck = draw_luck(generator, *first.shape, shape.latents, shape.classes).to(device)
        tokens = agent.enc(images)
        before = state if history else agent.dyn.blank(first.shape[1])
        states, logits = agent.dyn.observe(before, tokens, previous, first, luck)
        state = State(states.deter[-1], states.stoch[-1])
        flat = State(states.deter.flatten(0, 1), states.stoch.flatten(0, 1))
        yield {
            "encoder": tokens.flatten(0, 1),
            "deter": flat.deter,
            "stoch": flat.stoch,
            "logits": logits.flatten(0, 1).flatten(1),
            "policy": agent.pol.mlp(flat.features()),
            "decoder": agent.dec.feature_map(*flat).flatten(1),
        }


def follow(agent: Agent, recording: Recording, generator: torch.Generator) -> State:
    """The states (n, ...) along whole episodes."""
    stretches = [(sites["deter"], sites["stoch"]) for sites in read_sites(agent, recording, generator)]
    return State(*(torch.cat(part) for part in zip(*stretches, strict=True)))


@torch.no_grad()
def dream(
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
        luck = draw_luck(generator, len(state.deter), shape.stoch + shape.actions).to(device)
        action = (
            agent.choose(agent.pol(state.features()), luck[:, shape.stoch :]) if given is None else given.to(device)
        )
        state = agent.dyn.imagine(state, action, luck[:, : shape.stoch].unflatten(1, (shape.latents, -1)))
        state = edit(state) if edit else state
        states.append(state)
    return State(*(torch.stack(part) for part in zip(*states, strict=True)))
