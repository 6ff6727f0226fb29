import logging

import pytest
import torch

from worldprobe.core.costs import Costs, seconds, tell
from worldprobe.dreamer.costs import agent_costs
from worldprobe.dreamer.history import open_history


def test_a_fast_gpu_does_not_shorten_the_work_on_the_cpu():
    costs = Costs(model_operations=55e12, cpu_operations=11e12, memory=0, disk=0)
    assert seconds(costs, model_rate=1e11, cpu_rate=1e11) == pytest.approx(1000 + 200)
    assert seconds(costs, model_rate=1e14, cpu_rate=1e11) == pytest.approx(1 + 200)


def test_most_of_a_small_agents_study_is_on_the_cpu():
    costs = agent_costs(open_history(None, 1), episodes=80, single_frames=3_000, captures=2)
    assert costs.cpu_operations > costs.model_operations > 0


def test_the_device_is_logged(caplog):
    with caplog.at_level(logging.INFO, "worldprobe"):
        tell(Costs(), torch.device("cpu"))
    assert caplog.messages[0] == "The model runs on cpu in float32, and the probes on cpu"
