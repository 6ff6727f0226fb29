"""Moments of the recorded episodes from which the agent dreams on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.analysis.streaming import collect, only
from worldprobe.dreamer.distributions import stream_seed
from worldprobe.dreamer.dynamics import State
from worldprobe.studies.agent.study import Condition, Edit, Imagination, Study


@dataclass(frozen=True, eq=False)
class Dreams:
    """Each goes on under the actions that were really taken."""

    rows: Tensor  # (N,)
    start: State
    actions: Tensor  # (H, N)
    jackknife: Jackknife
    imagination: Imagination

    @classmethod
    def of(cls, study: Study, model: Condition, allowed: Tensor, horizon: int, per_episode: int) -> "Dreams":
        table = study.rows
        remaining = table.groupby("episode")["episode_step"].transform("max") - table["episode_step"]
        usable = table[allowed.numpy() & (remaining >= horizon)]
        drawn = (
            usable.sample(frac=1, random_state=stream_seed(study.seed, "starts")).groupby("episode").head(per_episode)
        )
        rows = torch.tensor(sorted(drawn.index))
        chosen = torch.zeros_like(allowed).index_fill_(0, rows, True)
        start = State(*(collect(only(model.states(site), chosen)) for site in State._fields))
        actions = torch.tensor(table["action"].to_numpy())[rows + torch.arange(horizon)[:, None]]
        assert model.imagination is not None
        return cls(rows, start, actions, Jackknife.over(study.split.episodes[rows].tolist()), model.imagination)

    def edited(self, edit: Edit) -> State:
        return self.start._replace(deter=edit(self.start.deter))

    def frames(self, steps: Sequence[int], edit: Edit | None = None, held: bool = True) -> Tensor:
        """(steps, N, rows, columns, 3). `edit` changes the start and, if it is `held`, every later state."""
        start = self.edited(edit) if edit else self.start
        return self.imagination.frames(start, self.actions, steps, edit if held else None)
