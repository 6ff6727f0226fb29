"""An agent's imagined rollouts as a subject, so that the general causal test can edit them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis import collect, derive_seed, only
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.context import Condition, Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.layouts import Layout, Place, tensors_in
from worldprobe.core.sites import Intervention, changed_rows
from worldprobe.core.steps import Steps, even_parts
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.papers.agent.experiments.conditions import RIDGE, blocks_of
from worldprobe.store.activations import Activations, SiteName, in_memory
from worldprobe.subjects.abilities import ImaginesFrames

# In each episode. The training moments only fit the edits, and need no frame to be imagined.
_TRAINING_MOMENTS = 16
_SCORED_MOMENTS = 8
_BATCH_SIZE = 128


class Dream(NamedTuple):
    frames: Tensor  # (n, shown steps, rows, columns, 3), in [0, 1].
    policy: Tensor  # Logits (n, actions), at the start.


class Dreams(Subject):
    """An example starts at one of the `moments` (N,), which are rows of the recorded episodes in rising order.

    From the `model`'s state there, the agent imagines what follows under the actions that were really taken, and gives
    the frames at the `shown` steps. Step 0 is the start, and a whole example is read and edited there.
    Each imagined `stoch` is drawn from `deter`, so that one site, at all steps, holds all that the frames come from.
    """

    name = "The imagined rollouts"
    sites = ("deter",)

    def __init__(self, model: Condition, moments: Tensor, shown: Sequence[int]) -> None:
        self.moments = moments
        self.recorded = model.dataset()
        self._shown = shown
        self._agent: ImaginesFrames = model.subject
        chosen = torch.zeros_like(self.recorded.train).index_fill_(0, moments, True)
        self._start = {site: collect(only(blocks_of(model, site), chosen)) for site in ("deter", "stoch")}
        actions = torch.tensor(self.recorded.rows["action"].to_numpy())
        self._actions = actions[moments + torch.arange(max(shown))[:, None]]

    def context(self, truth: Mapping[str, Tensor]) -> Context:
        """Returns a context for the causal test, with this `truth` (N, k) about each moment."""
        rows = self.moments.numpy()
        count = len(self.moments)
        data = Dataset(
            torch.arange(count),
            truth,
            groups=self.recorded.clusters[rows],
            split=self.recorded.split[rows],
            mask=torch.ones(count, 1 + len(self._actions), dtype=torch.bool),
            blocks=None,
        )
        study = Study("dreams", data, controls={}, experiments={}, claims={}, probes={"ridge": RIDGE})
        return Context(study, self, Path(), self.recorded.seed)

    def carried_sites(self) -> Sequence[SiteName]:
        return self.sites

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        return in_memory(dataset.rows, {site: self._start[site][dataset.inputs] for site in self.sites}, "derived")

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        """Examples are batched alike with and without their steps, so that both get the same random draws."""
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(_BATCH_SIZE)
        return even_parts(torch.arange(len(dataset)), _BATCH_SIZE)

    def output_layouts(self, examples: Dataset) -> dict[Place, Layout]:
        return dict.fromkeys(tensors_in(self.run(examples.take([0]))), Layout(examples=0))

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Dream:
        if isinstance(dataset.inputs, Steps):
            numbers, rollout = dataset.inputs.examples.inputs[dataset.inputs.example].unique(return_inverse=True)
            steps = dataset.inputs.step
        else:
            numbers = dataset.inputs
            rollout = torch.arange(len(dataset))
            steps = torch.zeros_like(rollout)

        def visit(site: str, states: Tensor, step: int) -> Tensor:
            rows = (steps == step).nonzero()[:, 0]
            edited = rollout[rows].to(states.device)
            for place, change in interventions:
                if place.layer == site and len(rows):
                    states = states.index_copy(0, edited, changed_rows(change, states[edited], rows))
            return states

        start = {site: visit(site, states[numbers], 0) for site, states in self._start.items()}
        frames = self._agent.imagine(start, self._actions[:, numbers], self._shown, visit)
        return Dream(frames.transpose(0, 1), self._agent.policy(start))


class DreamCases:
    """The part of an `EditKind` that says which examples are edited: those of `data` that `chosen` (N,) marks."""

    may_lower_the_loss = False
    is_made_at_one_step = False

    def __init__(self, data: Dataset, chosen: Tensor) -> None:
        self._data = data
        self._chosen = chosen
        self.jackknife = data.jackknife_over(chosen & data.test)

    def examples(self, split: str) -> Tensor:
        return (self._chosen & getattr(self._data, split)).nonzero()[:, 0]

    def rows(self, part: OwnPart, split: str) -> Tensor:
        return torch.isin(part.example, self.examples(split)).nonzero()[:, 0]


def draw_moments(recorded: Dataset, allowed: Tensor, horizon: int, per_episode: int | None = None) -> Tensor:
    """Draws some of the `allowed` (n,) rows of each episode, and returns their numbers in rising order.

    The episode goes on for at least `horizon` steps after each of them.
    """
    table = recorded.rows
    remaining = table.groupby("episode")["episode_step"].transform("max") - table["episode_step"]
    usable = table[allowed.numpy() & (remaining >= horizon)]
    drawn = usable.sample(frac=1, random_state=derive_seed(recorded.seed, "starts"))
    rows = torch.tensor(drawn.index.to_numpy())
    turn = torch.tensor(drawn.groupby("episode").cumcount().to_numpy())
    most = per_episode or torch.where(recorded.train[rows], _TRAINING_MOMENTS, _SCORED_MOMENTS)
    return rows[turn < most].sort().values
