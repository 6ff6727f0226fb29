"""The estimate for an agent run."""

from collections.abc import Sequence

from worldprobe.dreamer.agent import count_weights
from worldprobe.dreamer.inference import site_widths
from worldprobe.studies.agent.presets import PRESETS, Settings
from worldprobe.studies.agent.source import Source
from worldprobe.studies.agent.subjects import POOLED
from worldprobe.studies.costs import Costs, ridge_memory

_USUAL_STEPS = 200
# What a step costs, in matmul operations that would take as long.
_PLAYING_COST, _PASS_COST, _RIDGE_COST, _MLP_COST = 1e8, 10, 8, 40_000


def agent_costs(source: Source, settings: Settings, experiments: Sequence[str]) -> Costs:
    widths, agents = site_widths(source.shape).values(), len(source.snapshots)
    weights, steps = 4 * count_weights(source.shape), settings.episodes * _USUAL_STEPS
    captures = (agents + 1) * (list(experiments) != ["paper"]) + agents * ("protocols" in experiments)
    step_bytes = 3 * 64 * 64 + 4 * (3 * POOLED**2 + captures * sum(widths))
    lone_bytes = PRESETS[settings.preset].lone_frames * 4 * (agents + 1) * sum(widths)
    probing = sum(_RIDGE_COST * width**2 + _MLP_COST * width for width in widths)
    return Costs(
        model_operations=steps * captures * _PASS_COST * weights,
        cpu_operations=steps * (_PLAYING_COST + captures * probing),
        memory=2 * weights + ridge_memory(max(widths)) + 2**30,
        disk=steps * step_bytes + lone_bytes,
    )
