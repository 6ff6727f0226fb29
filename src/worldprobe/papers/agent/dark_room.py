"""The agent study in the dark room, where an agent needs a map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.study import Study
from worldprobe.dreamer.environments import dark_room
from worldprobe.dreamer.episodes import Episodes, SingleFrames
from worldprobe.papers.agent.any_environment import environment_study
from worldprobe.papers.agent.presets import AgentSettings
from worldprobe.papers.agent.targets import columns


def _transition(truth: dict[str, Tensor], actions: Tensor) -> Tensor:
    return torch.from_numpy(dark_room.moved(truth["position"].long().numpy(), actions.numpy()))


def room_study(
    episodes: Callable[[], Episodes], single_frames: Callable[[], SingleFrames], settings: AgentSettings
) -> Study:
    """Each function records its frames when it is first called."""

    def with_truth() -> tuple[Episodes, dict[str, Any]]:
        recorded = episodes()
        return recorded, {"position": columns(recorded.rows, "x", "y")}

    return environment_study(
        with_truth,
        ("position",),
        settings,
        {"name": dark_room.NAME},
        single_frames=single_frames,
        transition=_transition,
    )
