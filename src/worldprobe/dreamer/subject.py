"""An agent, and the pixels that it sees, as subjects. A dataset's inputs are `Episodes` or `SingleFrames`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention
from worldprobe.core.subject import Subject
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.episodes import SingleFrames
from worldprobe.dreamer.history import TrainingHistory
from worldprobe.dreamer.inference import SITES, NextFrame, imagine_rollout, read_sites, site_widths
from worldprobe.dreamer.networks.agent import Agent, count_weights, new_agent
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName

POOLED = 16


class _FrameSubject(Subject):
    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        return dataset.inputs.numbers

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """It comes from a file, so nothing but its key and worldprobe's own code decides what it computes."""
        return {}


class Pixels(_FrameSubject):
    """The frame itself, pooled."""

    key, sites = POOLED, ("pixels",)

    def read_batch(self, dataset: Dataset, number: int, rows: Tensor) -> dict[SiteName, Tensor]:
        pooled = F.adaptive_avg_pool2d(dataset.inputs.shard(number).images.permute(0, 3, 1, 2) / 255, POOLED)
        return {"pixels": pooled.flatten(1).contiguous()}


class AgentSubject(_FrameSubject):
    """It carries its state from frame to frame in a dataset that is read `at` "history"."""

    sites = SITES

    def __init__(self, load: Callable[[], Agent], weights: str, seed: int, device: torch.device) -> None:
        self.load, self.seed, self.device = load, seed, device
        self.key = [weights, seed, device.type]

    def read_batch(self, dataset: Dataset, number: int, rows: Tensor) -> dict[SiteName, Tensor]:
        purpose = "paper" if isinstance(dataset.inputs, SingleFrames) else dataset.at
        generator = generator_for(self.seed, f"{purpose} sites", number)
        found = read_sites(self.load(), dataset.inputs.shard(number), generator, dataset.at == "history")
        if broken := [site for site, values in found.items() if not values.isfinite().all()]:
            raise InputError(f"The agent's {broken[0]} is not finite. Give a checkpoint that has not diverged.")
        return {site: values.cpu() for site, values in found.items()}

    @torch.no_grad()
    def imagine(
        self, start: Mapping[str, Tensor], actions: Tensor, steps: Sequence[int], held: Sequence[Intervention] = ()
    ) -> Tensor:
        """The imagined rollout from the states `start` (N, ...) under `actions` (H, N), as frames at some `steps`.

        They are (steps, N, rows, columns, 3), in [0, 1]. Every call makes the same draws, and the interventions that
        are `held` apply after every step.
        """

        def change(state: State) -> State:
            for one in held:
                state = state._replace(**{str(one.site.layer): one.change_for(0)(getattr(state, str(one.site.layer)))})
            return state

        agent, generator = self.load(), generator_for(self.seed, "dreaming")
        states = imagine_rollout(agent, self._state(start), list(actions), generator, change)
        return torch.stack([agent.dec(states.deter[step - 1], states.stoch[step - 1]).cpu() for step in steps])

    def next_frame(self, start: Mapping[str, Tensor], actions: Tensor) -> NextFrame:
        """A module for `fit_subspace`, over the states `start` (N, ...) and the `actions` (N,) that were taken."""
        return NextFrame(self.load(), self._state(start), actions, generator_for(self.seed, "dreaming"))

    @torch.no_grad()
    def policy(self, state: Mapping[str, Tensor]) -> Tensor:
        """Logits (N, A)."""
        return self.load().pol(self._state(state).features()).cpu()

    def _state(self, sites: Mapping[str, Tensor]) -> State:
        return State(*(sites[name].to(self.device) for name in State._fields))


class TrainedAgent(AgentSubject):
    """The newest checkpoint of a training run, with the `earlier` ones."""

    def __init__(self, history: TrainingHistory, seed: int, device: torch.device) -> None:
        @lru_cache(1)
        def load(source: Path | int) -> Agent:
            """One agent at a time is in memory. A number is the seed of an untrained one."""
            agent = new_agent(history.shape, source) if isinstance(source, int) else load_checkpoint(source).agent
            return agent.to(device)

        @cache
        def twin(own_seed: int) -> Subject:
            return AgentSubject(partial(load, own_seed), digest(asdict(history.shape), own_seed), seed, device)

        *earlier, newest = history.snapshots
        super().__init__(partial(load, newest.path), newest.weights, seed, device)
        self.name, self.checkpoint, self._history = history.given or "the agent in the package", newest.step, history
        self.earlier = [AgentSubject(partial(load, one.path), one.weights, seed, device) for one in earlier]
        for subject, snapshot in zip(self.earlier, earlier, strict=True):
            subject.checkpoint = snapshot.step
        self._twin, self._pixels = twin, Pixels()

    def untrained(self, seed: int) -> Subject:
        return self._twin(derive_seed(seed, "untrained"))

    def embeddings(self) -> Subject:
        return self._pixels

    @property
    def identity(self) -> dict[str, Any]:
        return self._history.identity

    @property
    def record(self) -> dict[str, Any]:
        history = self._history
        sizes = {"widths": site_widths(history.shape), "parameters": count_weights(history.shape)}
        return {"name": history.given, "updates": history.snapshots[-1].updates} | sizes | self.identity
