"""The adapter for a DreamerV3 agent. Its examples are recorded episodes, and its steps are their frames."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import Dataset
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.episodes import PER_SHARD, SingleFrames
from worldprobe.dreamer.inference import observe_frames, site_widths
from worldprobe.dreamer.networks.agent import Agent, new_agent
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import draw_noise
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, Visit
from worldprobe.subjects.pooling import Pooling

Load = Callable[[Path | int], Agent]
"""From a checkpoint's path, or the seed of an untrained agent."""


class AgentOutputs(NamedTuple):
    policy: Tensor  # Logits (frames, actions).
    frames: Tensor  # What the decoder makes of each state: (frames, 64, 64, 3), in [0, 1].


def agent_loader(shape: Architecture, device: torch.device) -> Load:
    """Returns a function that loads agents, and holds one at a time in memory."""

    @lru_cache(1)
    def load(source: Path | int) -> Agent:
        agent = new_agent(shape, source) if isinstance(source, int) else load_checkpoint(source).agent
        return agent.to(device).requires_grad_(False)

    return load


@dataclass(frozen=True)
class AgentNetwork:
    """An example is the first frame of an episode, and its mask says how many frames follow.

    The `seed` fixes the draws of the latents for each frame, whichever other frames run with it.
    """

    name: str
    load: Load
    source: Path | int
    weights: str  # A key for them.
    shape: Architecture
    seed: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    batch_size: int = PER_SHARD

    @property
    def agent(self) -> Agent:
        return self.load(self.source)

    @property
    def key(self) -> Any:
        return [self.weights, self.seed, self.device.type]

    def sites(self) -> dict[SiteName, SiteInfo]:
        widths = site_widths(self.shape)
        in_running_order = ("encoder", "deter", "logits", "stoch", "policy", "decoder")
        return {
            site: SiteInfo(Pooling((widths[site],)), STEPS, carried=site in State._fields) for site in in_running_order
        }

    def encode(self, examples: Dataset) -> Batch:
        """The batch's inputs are the episodes' frames end to end, as a recording, and the noise for each frame."""
        source = examples.inputs.source
        real = examples.mask
        assert real is not None
        frames = (examples.inputs.chosen[:, None] + torch.arange(real.shape[1]))[real]
        purpose = "paper" if isinstance(source, SingleFrames) else examples.at
        noise = torch.empty(len(frames), self.shape.latents, self.shape.classes)
        for shard, numbers in enumerate(source.numbers):
            if (inside := torch.isin(frames, numbers)).any():
                drawn = draw_noise(generator_for(self.seed, f"{purpose} sites", shard), len(numbers), *noise.shape[1:])
                noise[inside] = drawn[frames[inside] - numbers[0]]
        return Batch((source.take(frames), noise), len(examples), {STEPS: real})

    def forward(
        self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False
    ) -> AgentOutputs | None:
        """The outputs are for the episodes' frames end to end."""
        agent = self.agent
        recording, noise = batch.inputs
        episode, step = batch.masks[STEPS].to(self.device).nonzero().T

        def see(site: str, states: Tensor, frames: Tensor) -> Tensor:
            if site not in sites:
                return states
            first = int(step[frames].min())
            last = int(step[frames].max())
            places = (episode[frames], step[frames] - first)
            padded = states.new_zeros(batch.count, last - first + 1, states.shape[1]).index_put_(places, states)
            return states if (changed := visit(site, padded, first)) is padded else changed[places]

        parts = []
        for frames, policy, decoder in observe_frames(agent, recording, noise, step == 0, see, reads_only):
            if not reads_only:
                parts.append((frames, agent.pol.head(policy), agent.dec.paint(decoder)))
        if reads_only:
            return None
        frames, *outputs = map(torch.cat, zip(*parts, strict=True))
        return AgentOutputs(*(part[frames.argsort()] for part in outputs))

    def redrawn(self, seed: int) -> Self:
        return replace(self, name=f"{self.name} (untrained)", source=seed, weights=digest(asdict(self.shape), seed))
