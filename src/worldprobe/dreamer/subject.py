"""An agent, and the pixels that it sees, as subjects. A dataset's inputs are `Frames`, with a row for each frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject
from worldprobe.dreamer.history import TrainingHistory
from worldprobe.dreamer.inference import SITES, site_widths
from worldprobe.dreamer.network import AgentNetwork, AgentOutputs, agent_loader
from worldprobe.dreamer.networks.agent import count_weights
from worldprobe.dreamer.networks.distributions import draw_noise, latent_probabilities, straight_through
from worldprobe.dreamer.networks.dynamics import State, VisitStep
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.abilities import ImaginesFrames
from worldprobe.subjects.contract import Batch
from worldprobe.subjects.network import NetworkSubject

POOLED = 16


def _pooled(frames: Tensor) -> Tensor:
    """Averages `frames` (n, 64, 64, 3) to a coarser grid, as rows (n, d)."""
    return F.adaptive_avg_pool2d(frames.permute(0, 3, 1, 2), POOLED).flatten(1)


class _FrameSubject(Subject):
    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        return dataset.inputs.numbers

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """No sample is needed.

        The subject comes from a file, so its key and worldprobe's own code decide its states.
        """
        return {}


class Pixels(_FrameSubject):
    """The frame itself, pooled."""

    key = POOLED
    sites = ("pixels",)

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        images = dataset.inputs.source.take(dataset.inputs.chosen).images
        return {"pixels": _pooled(images / 255)}


class _PolicyAndFrame(_FrameSubject):
    """What an `agent` gives out at each frame: its policy's logits, and the frame that it draws, pooled."""

    sites = ("outputs",)

    def __init__(self, agent: "AgentSubject") -> None:
        self._agent = agent
        self.key = ["outputs", agent.key]

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        with torch.no_grad():
            outputs = self._agent.run(dataset)
        return {"outputs": torch.cat([outputs.policy, _pooled(outputs.frames)], dim=1).cpu()}


class AgentSubject(_FrameSubject, NetworkSubject[AgentNetwork], ImaginesFrames):
    """An agent, which carries its state from frame to frame in a dataset that is read `at` "history".

    A row is then a step of its episode, which runs whole even if the dataset has only some of its frames.
    """

    def __init__(self, network: AgentNetwork) -> None:
        super().__init__(network, SITES)

    def encode(self, dataset: Dataset) -> Batch:
        return super().encode(_as_steps(dataset))

    def read_edited(
        self, dataset: Dataset, sites: Sequence[SiteName], interventions: Sequence[Intervention]
    ) -> dict[SiteName, Tensor]:
        found = super().read_edited(_as_steps(dataset), sites, interventions)
        if broken := [site for site, values in found.items() if not values.isfinite().all()]:
            raise InputError(f"The agent's {broken[0]} is not finite. Give a checkpoint that has not diverged.")
        return found

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> AgentOutputs:
        """The outputs at each of the dataset's frames."""
        steps = _as_steps(dataset)
        lengths = steps.inputs.examples.mask.sum(dim=1)
        first_frames = lengths.cumsum(0) - lengths
        frames = first_frames[steps.inputs.example] + steps.inputs.step
        return AgentOutputs(*(part[frames] for part in super().run(steps, interventions)))

    def imagine(self, start: Mapping[str, Tensor], actions: Tensor, steps: Sequence[int], visit: VisitStep) -> Tensor:
        agent = self.network.agent
        state = self._state(start)
        frames = {}
        generator = generator_for(self.network.seed, "dreaming")
        for step, action in enumerate(actions.to(self.device), start=1):
            noise = draw_noise(generator, len(action), agent.shape.latents, agent.shape.classes).to(self.device)
            deter = visit("deter", agent.dyn.advance(state, action), step)
            stoch = straight_through(latent_probabilities(agent.dyn.prior(deter)), noise).flatten(1)
            state = State(deter, visit("stoch", stoch, step))
            if step in steps:
                frames[step] = agent.dec(*state).cpu()
        return torch.stack([frames[step] for step in steps])

    @torch.no_grad()
    def policy(self, state: Mapping[str, Tensor]) -> Tensor:
        return self.network.agent.pol(self._state(state).features()).cpu()

    def _state(self, sites: Mapping[str, Tensor]) -> State:
        return State(*(sites[name].to(self.device) for name in State._fields))


def _as_steps(dataset: Dataset) -> Dataset:
    """The same rows, as steps of the episodes that they lie in. With no history, each frame is an episode."""
    if isinstance(dataset.inputs, Steps):
        return dataset
    source = dataset.inputs.source
    frames = dataset.inputs.chosen
    begins = torch.tensor(source.rows["is_first"].to_numpy(), dtype=torch.bool) | (dataset.at != "history")
    numbers, episode = (begins.cumsum(0) - 1)[frames].unique(return_inverse=True)
    bounds = torch.cat([begins.nonzero()[:, 0], torch.tensor([len(source)])])
    starts = bounds[numbers]
    lengths = bounds.diff()[numbers]
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    episodes = Dataset(source[starts], groups=numbers, split=["unused"] * len(starts), mask=real, at=dataset.at)
    return Dataset(Steps(episodes, episode, frames - starts[episode]))


class TrainedAgent(AgentSubject):
    """The newest checkpoint of a training run, with the `earlier` ones."""

    def __init__(self, history: TrainingHistory, seed: int, device: torch.device) -> None:
        load = agent_loader(history.shape, device)
        name = history.given or "the agent in the package"
        *earlier, newest = (
            AgentNetwork(name, load, one.path, one.weights, history.shape, seed, device) for one in history.snapshots
        )
        super().__init__(newest)
        self.earlier = [AgentSubject(network) for network in earlier]
        for subject, snapshot in zip([*self.earlier, self], history.snapshots, strict=True):
            subject.checkpoint = snapshot.step
        self._history = history
        self._pixels = Pixels()
        self._outputs = _PolicyAndFrame(self)

    def _of(self, network: AgentNetwork) -> Any:
        """A twin has no history of training."""
        return AgentSubject(network)

    def embeddings(self) -> Subject:
        return self._pixels

    def outputs(self) -> Subject:
        return self._outputs

    @property
    def identity(self) -> dict[str, Any]:
        return self._history.identity

    @property
    def record(self) -> dict[str, Any]:
        history = self._history
        sizes = {"widths": site_widths(history.shape), "parameters": count_weights(history.shape)}
        return {"name": history.given, "updates": history.snapshots[-1].updates} | sizes | self.identity
