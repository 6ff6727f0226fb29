"""The estimate for a study of an agent, whose episodes are not recorded until it is known to fit."""

from worldprobe.core.costs import Costs, ridge_memory
from worldprobe.dreamer.history import TrainingHistory
from worldprobe.dreamer.inference import site_widths
from worldprobe.dreamer.networks.agent import count_weights
from worldprobe.dreamer.subject import POOLED

_USUAL_STEPS = 200
# What a step costs, in matmul operations that would take as long.
_PLAYING_COST = 1e8
_PASS_COST = 10
_RIDGE_COST = 8
_MLP_COST = 40_000


def agent_costs(history: TrainingHistory, episodes: int, single_frames: int, captures: int) -> Costs:
    """`captures` is how often an agent goes through all the episodes."""
    widths = site_widths(history.shape).values()
    agents = len(history.snapshots)
    weights = 4 * count_weights(history.shape)
    steps = episodes * _USUAL_STEPS
    step_bytes = 3 * 64 * 64 + 4 * (3 * POOLED**2 + captures * sum(widths))
    single_frame_bytes = single_frames * 4 * (agents + 1) * sum(widths)
    probing = sum(_RIDGE_COST * width**2 + _MLP_COST * width for width in widths)
    return Costs(
        model_operations=steps * captures * _PASS_COST * weights,
        cpu_operations=steps * (_PLAYING_COST + captures * probing),
        memory=2 * weights + ridge_memory(max(widths)) + 2**30,
        disk=steps * step_bytes + single_frame_bytes,
    )
