"""The agent: its networks under their official names, and one step of acting."""

import math

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import generator_for
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import BINS
from worldprobe.dreamer.networks.dynamics import Dynamics, State
from worldprobe.dreamer.networks.layers import Dense, NormSiLU, Weights
from worldprobe.dreamer.networks.vision import Decoder, FrameEncoder


class Head(nn.Module):
    """An MLP on a state's features. `name` is where the official checkpoints keep its output layer."""

    def __init__(self, shape: Architecture, layers: int, name: str, outputs: int, gain: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential()
        for index in range(layers):
            self.mlp.add_module(
                f"linear{index}", Dense(shape.units if index else shape.deter + shape.stoch, shape.units)
            )
            self.mlp.add_module(f"norm{index}", NormSiLU(shape.units))
        output: nn.Module = Dense(shape.units, outputs, gain)
        for part in reversed(name.split("/")):
            inner = output
            output = nn.Sequential()
            output.add_module(part, inner)
        self.head = output

    def forward(self, features: Tensor) -> Tensor:
        """(..., D + S C) to float32 logits."""
        return self.head(self.mlp(features)).float()


class Agent(nn.Module):
    """Get one from `new_agent` or `agent_from`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.enc = FrameEncoder(shape)
        self.dyn = Dynamics(shape)
        self.dec = Decoder(shape)
        self.rew = Head(shape, 1, "logits", BINS, gain=0.0)
        self.con = Head(shape, 1, "logit", 1, gain=1.0)
        self.pol = Head(shape, 3, "action/logits", shape.actions, gain=0.01)
        self.val = Head(shape, 3, "logits", BINS, gain=0.0)
        self.slowval = Head(shape, 3, "logits", BINS, gain=0.0).requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.dyn.obs0.bias.device

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights by their names in an official checkpoint."""
        return {name.replace(".", "/"): tensor for name, tensor in self.named_parameters()}

    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.weights().items() if not name.startswith("slowval/")}

    @torch.inference_mode()
    def act(
        self, state: State, images: Tensor, previous: Tensor, is_first: Tensor, noise: Tensor
    ) -> tuple[State, Tensor]:
        """See uint8 `images` (B, 64, 64, 3), reached from `state` by `previous` (B,), and draw actions (B,).

        `noise` is (B, S C + A).
        """
        for_latents, for_action = noise.split([self.shape.stoch, self.shape.actions], 1)
        for_latents = for_latents.unflatten(1, (self.shape.latents, -1))
        states, _ = self.dyn.observe(state, self.enc(images)[None], previous[None], is_first[None], for_latents[None])
        state = State(states.deter[0], states.stoch[0])
        return state, self.choose(self.pol(state.features()), for_action)

    @staticmethod
    def choose(logits: Tensor, noise: Tensor) -> Tensor:
        """Draw actions (...) from the policy's `logits` (..., A). Unlike the latents, they get no uniform share."""
        return (logits.detach().softmax(-1) * noise).argmax(-1)


def new_agent(shape: Architecture, seed: int) -> Agent:
    """An untrained agent. It is drawn on the CPU, so that a seed gives the same one on every device."""
    agent = Agent(shape)
    generator = generator_for(seed, "weights")
    for module in agent.modules():
        if isinstance(module, Weights):
            module.initialise(generator)
    agent.slowval.load_state_dict(agent.val.state_dict())
    return agent


def weight_shapes(shape: Architecture) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in Agent(shape).weights().items()}


def count_weights(shape: Architecture) -> int:
    return sum(map(math.prod, weight_shapes(shape).values()))


def agent_from(shape: Architecture, weights: dict[str, Tensor]) -> Agent:
    with torch.device("meta"):
        agent = Agent(shape)
    agent.load_state_dict({name.replace("/", "."): tensor.float() for name, tensor in weights.items()}, assign=True)
    return agent
