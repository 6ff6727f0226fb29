"""Where some test episodes go from their own state, from another's, and after the edit. The report draws them."""

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.log import MeasurementLog
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.policies.arena import Playthrough
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.restoring import Restoring
from worldprobe.policies.splices import Splices
from worldprobe.policies.subject import PolicySubject

_SHOWN_EPISODES = 6
_MOST_POINTS = 400


class _Filming(Restoring):
    """Makes the same edit in a few `episodes`, and keeps each of the `games` with its `watched` values."""

    def __init__(self, policy: PolicySubject, splices: Splices, episodes: Tensor, watched: Targets) -> None:
        super().__init__(policy, splices)
        self.editor = Editor(splices.subject(policy, watched), self)
        self.games: list[Playthrough] = []
        self._episodes = episodes

    def examples(self, split: str) -> Tensor:
        return self._episodes

    def losses(self, outputs: Playthrough, split: str, cases: Tensor) -> Tensor:
        self.games.append(outputs)
        return super().losses(outputs, split, cases)


def _moving_target(episodes: PolicyEpisodes) -> str | None:
    """The first target that changes within episodes and has two numbers, or else one."""
    moving = [name for name, values in episodes.truth.items() if (values.diff(dim=1).abs() > 0).any()]
    return next((name for size in (2, 1) for name in moving if episodes.truth[name].shape[2] == size), None)


def _points(game: Playthrough, lane: int, name: str | None) -> list[list[float]]:
    """Returns a [step, value] or [step, x, y] for each step: of the value of this `name`, or else of the action."""
    if name is None:
        values = [np.ravel(actions[lane])[:1].tolist() for actions in game.taken[: game.lengths[lane]]]
    else:
        values = [found.get(name, [])[:2] for found in game.trails[lane]]
    points = [[step, *np.round(one, 3).tolist()] for step, one in enumerate(values) if one and np.isfinite(one).all()]
    return points[:: 1 + len(points) // _MOST_POINTS]


def log_paths(
    policy: PolicySubject, kind: Restoring, edit: TargetEdit, path: Targets | None, log: MeasurementLog
) -> None:
    """Logs the first test episodes whose donor has another target. They are not chosen by how they end."""
    splices = kind.splices
    part = edit.part
    tested = kind.examples("test")
    differs = kind.changes(part, splices.rows(tested), "test", torch.arange(len(tested))).any(dim=1)
    shown = tested[(~differs).int().argsort(stable=True)[:_SHOWN_EPISODES]].sort().values
    watched = splices.episodes.arena.targets if path is None else path
    filming = _Filming(policy, splices, shown, watched)
    filming.editor.losses(edit, "test")
    own = splices.with_donors("own").subject(policy, watched).run(part.data.take(splices.rows(shown)))
    name = _moving_target(splices.episodes) if path is None else next(iter(own.trails[0][-1]), None)
    # A target that no action moves takes one course from every state, so the actions are followed instead.
    lanes = range(len(shown))
    if path is None and all(_points(one, at, name) == _points(own, at, name) for one in filming.games for at in lanes):
        name = None
    truth = splices.episodes.truth[part.name]
    for lane, episode in enumerate(shown.tolist()):
        step = int(splices.steps[episode])
        donor = int(splices.donors[episode])
        for condition, game in zip(("own state", "unedited", "model"), [own, *filming.games], strict=True):
            log.plot_data(
                "policy paths",
                target=part.name,
                episode=episode,
                condition=condition,
                step=step,
                truth=truth[episode, step],
                donor_truth=truth[donor, step],
                follows=name,
                points=_points(game, lane, name),
                earned=float(game.returns[lane]),
            )
