"""A target of the whole example is judged at the step that validation examples choose."""

import pytest
import torch
from torch import nn

import worldprobe as wp
from worldprobe.core.steps import step_columns

COUNT, STEPS, UNITS = 600, 10, 4


class Memory(nn.Module):
    """Each unit takes its own input. The first `keeps` that share of its state, until the last input clears it."""

    def __init__(self, keeps=1.0):
        super().__init__()
        self.rnn = nn.RNN(UNITS + 1, UNITS, nonlinearity="relu", bias=False, batch_first=True)
        self.requires_grad_(False)
        self.rnn.weight_ih_l0.copy_(torch.eye(UNITS, UNITS + 1))[0, -1] = -100
        self.rnn.weight_hh_l0.zero_()[0, 0] = keeps

    def forward(self, inputs):
        return self.rnn(inputs)[0][..., :1]


def trials(shown=(0,), cleared=(8, 9), steps=STEPS):
    stimulus, inputs = 1 + torch.rand(COUNT), torch.rand(COUNT, steps, UNITS + 1)
    inputs[..., 0] = inputs[..., -1] = 0
    inputs[:, shown, 0] = stimulus[:, None]
    inputs[:, cleared, -1] = 1
    return inputs, stimulus


def examined(network, inputs, stimulus, out, experiments="decode", **options):
    return wp.examine(network, inputs, {"cue": stimulus}, twins=1, experiments=experiments, out=out, **options)


def found(results):
    verdict = results.verdicts["cue_decodable"]
    return verdict["verdict"], verdict["position"], verdict.get("steps")


def test_a_memory_that_ends_is_judged_in_its_delay_with_its_controls(tmp_path):
    inputs, stimulus = trials()
    truth = {"cue": stimulus, "latest": inputs[:, -1, 1]}
    results = wp.examine(Memory(), inputs, truth, twins=1, experiments=["decode", "locate"], out=tmp_path)
    assert found(results) == ("supported", 7, [0, 7])
    assert results.verdicts["cue_learned"]["position"] == 7
    assert results.verdicts["latest_decodable"]["position"] == "last"
    # The outputs show the cue at that step, and nothing at the last.
    outputs = results.measurements.query("condition == 'outputs' and item == 'cue' and metric == 'r2'")
    assert (outputs["steps"].item(), outputs["value"].item()) == (7, pytest.approx(1, abs=1e-3))
    assert results.verdicts["cue_beyond_output"]["verdict"] == "not supported"
    assert results.measurements.query("variant == 'dimensions' and item == 'cue'")["value"].max() > 0.99
    assert "at step 7. It is held from step 0 to step 7." in " ".join(results.summary.split())


def test_a_network_with_no_memory_holds_it_only_where_it_is_shown(tmp_path):
    results = examined(Memory(keeps=0), *trials(shown=(2,)), tmp_path)
    assert found(results) == ("supported", 2, [2, 2])
    assert "whose own input gives it away" in results.verdicts["cue_decodable"]["sentence"]
    assert results.verdicts["cue_beyond_inputs"]["verdict"] == "not supported"


def test_the_last_step_is_kept_where_it_does_as_well(tmp_path):
    assert found(examined(Memory(), *trials(shown=(3,), cleared=()), tmp_path)) == ("supported", "last", [3, 9])


def test_a_mere_trace_is_not_preferred_to_a_last_step_that_is_shown_the_target(tmp_path):
    inputs, stimulus = trials(shown=(0, 9), cleared=(6,))
    inputs[:, 0, 0] += 0.5 * torch.randn(COUNT)
    assert found(examined(Memory(), inputs, stimulus, tmp_path))[:2] == ("supported", "last")


def test_a_step_that_remembers_is_preferred_to_a_last_one_that_is_shown_the_target(tmp_path):
    assert found(examined(Memory(), *trials(shown=(0, 9), cleared=(6,)), tmp_path)) == ("supported", 5, [0, 5])


def test_noise_is_found_at_no_step(tmp_path):
    verdict, position, steps = found(examined(Memory(), trials()[0], torch.randn(COUNT), tmp_path))
    assert verdict != "supported" and (position, steps) == ("last", None)


def test_test_examples_have_no_say_in_the_step(tmp_path):
    inputs, stimulus = trials()
    inputs[400:, 4, -1] = 1
    split = ["train"] * 300 + ["validation"] * 100 + ["test"] * 200
    verdict, position, _ = found(examined(Memory(), inputs, stimulus, tmp_path, split=split))
    assert verdict != "supported" and position == 7


@pytest.mark.thorough
def test_classes_are_found_in_a_short_delay_of_a_long_sequence(tmp_path):
    inputs, stimulus = trials(shown=(20,), cleared=(24,), steps=60)
    assert found(examined(Memory(), inputs, stimulus > 1.5, tmp_path)) == ("supported", 23, [20, 23])


def test_in_trials_of_unequal_length_a_step_may_count_from_the_end(tmp_path):
    inputs, stimulus = trials(shown=(), cleared=(), steps=16)
    lengths, every = torch.randint(6, 17, (COUNT,)), torch.arange(COUNT)
    inputs[every, lengths - 5, 0] = stimulus
    inputs[every, lengths - 2, -1] = 1
    results = examined(Memory(), inputs, stimulus, tmp_path, mask=torch.arange(16) < lengths[:, None])
    assert found(results) == ("supported", -3, [-5, -3])


@pytest.mark.parametrize(("step", "columns"), [(0, [0, 2, 0]), (2, [2, 3, 3]), (-1, [2, 3, 3]), (-3, [0, 2, 0])])
def test_a_step_counts_each_examples_own_and_stops_at_its_ends(step, columns):
    mask = torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1], [1, 0, 1, 1]]).bool()
    assert step_columns(mask, step).tolist() == columns
