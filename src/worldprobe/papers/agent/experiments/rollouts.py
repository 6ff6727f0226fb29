"""Moments of the recorded episodes from which the agent imagines what follows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from worldprobe.analysis import collect, derive_seed, only
from worldprobe.core.context import Condition
from worldprobe.core.sites import Intervention, Site
from worldprobe.papers.agent.experiments.conditions import blocks_of
from worldprobe.subjects.abilities import ImaginesFrames

Change = Callable[[Tensor], Tensor]
"""Of `deter` (N, D)."""


class Rollouts:
    """They start at N `rows` among those `allowed`, and go on under the actions that were really taken."""

    def __init__(self, model: Condition, allowed: Tensor, horizon: int, per_episode: int) -> None:
        data = model.read()
        table = data.rows
        remaining = table.groupby("episode")["episode_step"].transform("max") - table["episode_step"]
        usable = table[allowed.numpy() & (remaining >= horizon)]
        drawn = (
            usable.sample(frac=1, random_state=derive_seed(data.seed, "starts")).groupby("episode").head(per_episode)
        )
        self.rows = torch.tensor(sorted(drawn.index))
        chosen = torch.zeros_like(allowed).index_fill_(0, self.rows, True)
        self.start = {site: collect(only(blocks_of(model, site), chosen)) for site in ("deter", "stoch")}
        self.jackknife = data.jackknife_over(chosen)
        self._actions = torch.tensor(table["action"].to_numpy())[self.rows + torch.arange(horizon)[:, None]]
        self._agent: ImaginesFrames = model.subject

    def _changed(self, change: Change | None) -> dict[str, Tensor]:
        return self.start | {"deter": change(self.start["deter"])} if change else self.start

    def frames(self, steps: Sequence[int], change: Change | None = None, held: bool = True) -> Tensor:
        """(steps, N, rows, columns, 3). `change` is made to the start and, if it is `held`, to every later state."""
        interventions = [Intervention(Site("deter"), change)] if change and held else []
        return self._agent.imagine(self._changed(change), self._actions, steps, interventions)

    def next_frame(self) -> nn.Module:
        """From numbers (m,) of the starts, to the frames that are imagined one step on. Its submodule is `deter`."""
        return self._agent.next_frame(self.start, self._actions[0])

    def log_policy(self, change: Change | None = None) -> Tensor:
        """(N, A), at the start."""
        return self._agent.policy(self._changed(change)).log_softmax(1)
