"""Every way of writing a sequence gets the same verdicts, and a study that the tests do not suit says why."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import worldprobe as wp
from tests.marks import thorough_except
from tests.zoo.moving import STEPS, Summing
from tests.zoo.recurrent import KEEPING, UNITS, Fused, Loop, per_step, squared_error, walk
from worldprobe.core.standard.study import examine_study

COUNT = 400
LOSS = squared_error("position")


def summed():
    inputs = torch.randn(COUNT, STEPS, UNITS)
    return inputs, per_step(position=inputs[..., 0].cumsum(dim=1))


def queued():
    inputs = torch.randn(COUNT, STEPS, UNITS)
    return inputs, per_step(position=walk(inputs[..., 0], torch.relu))


def queue_rule(truth, inputs):
    return (truth["position"] + inputs[:, 0]).relu()


class Wrapped(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, inputs):
        return self.function(self.inner, inputs)


def steps_first():
    inputs, truth = queued()
    return (
        Fused(torch.eye(UNITS), KEEPING),
        inputs,
        truth,
        {
            "loss": lambda outputs, truth: LOSS(outputs.transpose(0, 1), truth),
            "transition": queue_rule,
        },
    )


def dict_with_a_start():
    class Started(Loop):
        def forward(self, start, moves, drift):
            first = nn.functional.pad(start[:, None, None], (0, UNITS - 1, 0, moves.shape[1] - 1))
            return {"position": super().forward(moves + drift + first)}

    inputs = {"start": torch.randn(COUNT), "moves": summed()[0], "drift": summed()[0] / 2}
    truth = per_step(position=inputs["start"][:, None] + (inputs["moves"] + inputs["drift"])[..., 0].cumsum(dim=1))
    return (
        Started(nn.Identity()),
        inputs,
        truth,
        {
            "loss": lambda outputs, truth: LOSS(outputs["position"], truth),
            "transition": lambda truth, given: truth["position"] + (given["moves"] + given["drift"])[:, 0],
        },
    )


def packed_by_lengths():
    class Packing(Fused):
        def forward(self, inputs, lengths):
            packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
            return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])

    (inputs, truth), lengths = queued(), torch.randint(STEPS - 3, STEPS + 1, (COUNT,))
    options = {"mask": torch.arange(STEPS) < lengths[:, None], "loss": LOSS}
    options["transition"] = lambda truth, given: queue_rule(truth, given[0])
    return Packing(torch.eye(UNITS), KEEPING), (inputs, lengths), truth, options


def padded_on_the_left():
    mask = torch.arange(STEPS) >= torch.randint(4, (COUNT, 1))
    inputs = queued()[0] * mask[:, :, None]
    truth = per_step(position=walk(inputs[..., 0], torch.relu).masked_fill(~mask, torch.nan))
    return Loop(torch.relu), inputs, truth, {"mask": mask, "loss": LOSS, "transition": queue_rule}


def noisy():
    return Loop(torch.relu, noise=0.05), *queued(), {"loss": LOSS, "transition": queue_rule}


def one_loss_for_all_steps():
    return Loop(torch.relu), *queued(), {"loss": lambda *given: LOSS(*given).mean(dim=1), "transition": queue_rule}


def a_goal_for_each_example():
    """Its outputs are relative to a goal, so histories are alike only if they share that too."""

    class Aiming(Loop):
        def forward(self, moves, goal):
            return super().forward(moves) - goal[:, None, None]

    (moves, truth), goal = queued(), 5.0 * torch.randint(2, (COUNT,))
    return (
        Aiming(torch.relu),
        (moves, goal),
        truth | {"goal": goal},
        {
            "loss": lambda outputs, truth: LOSS(outputs + truth["goal"][:, None, None], truth),
            "transition": lambda truth, given: queue_rule(truth, given[0]),
        },
    )


STYLES = [
    steps_first,
    dict_with_a_start,
    packed_by_lengths,
    padded_on_the_left,
    noisy,
    one_loss_for_all_steps,
    a_goal_for_each_example,
]


def examined(build, out):
    network, inputs, truth, options = build()
    experiments = ["match", *["splice"] * ("loss" in options), *["drive"] * ("transition" in options)]
    found = wp.examine(network, inputs, truth, twins=1, experiments=experiments, out=out, **options).verdicts
    return [found[f"position_{kind}"] for kind in ("persistent", "coherent", "lawful")]


@pytest.mark.parametrize("build", thorough_except(STYLES, packed_by_lengths))
def test_a_carried_state_earns_all_three_however_it_is_written(build, tmp_path):
    found = examined(build, tmp_path)
    assert [one["verdict"] for one in found] == ["supported"] * 3, [one["sentence"] for one in found]


def two_way():
    network = Wrapped(Summing(STEPS), lambda inner, inputs: inner(inputs) + 0.1 * inner(inputs.flip(1)).flip(1))
    return network, *summed(), {"loss": LOSS}


def hidden_velocity():
    """The inputs are pushes of -1 or 1, and the truth leaves out the velocity."""
    inputs = nn.functional.pad(torch.randint(2, (COUNT, STEPS, 1)) * 2.0 - 1, (0, UNITS - 1))
    network = Wrapped(Loop(nn.Identity()), lambda inner, inputs: inner(inputs).cumsum(dim=1))
    return network, inputs, per_step(position=inputs[..., 0].cumsum(dim=1).cumsum(dim=1)), {"loss": LOSS}


def hidden_continuous_velocity():
    inputs = torch.randn(COUNT, STEPS, 1)
    network = Wrapped(Loop(nn.Identity()), lambda inner, inputs: inner(inputs.expand(-1, -1, UNITS)).cumsum(dim=1))
    return network, inputs, per_step(position=inputs[..., 0].cumsum(dim=1).cumsum(dim=1)), {"loss": LOSS}


def many_dimensions():
    inputs = torch.randn(COUNT, STEPS, 12)
    return (
        nn.GRU(12, 12, batch_first=True),
        inputs,
        per_step(position=inputs.cumsum(dim=1)),
        {"loss": lambda outputs, truth: (outputs[0] - truth["position"]).square().mean(dim=2)},
    )


def given_away():
    """Each input is the position itself."""
    inputs = summed()[0].cumsum(dim=1)
    return Summing(1), inputs, per_step(position=inputs[..., 0]), {"loss": LOSS}


def three_steps():
    inputs = summed()[0][:, :3]
    return Loop(nn.Identity()), inputs, per_step(position=inputs[..., 0].cumsum(dim=1)), {"loss": LOSS}


def every_other_step():
    return (
        Loop(torch.relu),
        *queued(),
        {
            "loss": LOSS,
            "transition": queue_rule,
            "mask": (torch.arange(STEPS) % 2 == 1).expand(COUNT, -1),
        },
    )


def only_a_last_output():
    network = Wrapped(Loop(nn.Identity()), lambda inner, inputs: inner(inputs)[:, -1, 0])
    return network, *summed(), {"loss": lambda outputs, truth: (outputs - truth["position"][:, -1]).square()}


def constant_outputs():
    return Wrapped(Loop(nn.Identity()), lambda inner, inputs: 0 * inner(inputs)), *summed(), {"loss": LOSS}


def few_examples():
    inputs = summed()[0][:16]
    return Loop(nn.Identity()), inputs, per_step(position=inputs[..., 0].cumsum(dim=1)), {"loss": LOSS}


REASONS = {
    two_way: "does not look ahead",
    hidden_velocity: "the same truth and the same input led to another position",
    hidden_continuous_velocity: "the same truth and the same input led to another position",
    many_dimensions: "different histories that end with the same position",
    given_away: "do not give position away",
    three_steps: "4 or more steps in a row",
    every_other_step: "4 or more steps in a row",
    only_a_last_output: "an output at each step",
    constant_outputs: "differs from one example to another",
    few_examples: "different histories that end with the same position",
}


@pytest.mark.parametrize("build", thorough_except(list(REASONS), hidden_velocity))
def test_a_study_that_does_not_suit_is_not_run_and_says_why(build, tmp_path):
    persistent, coherent, lawful = examined(build, tmp_path)
    for verdict in (persistent, coherent):
        assert verdict["verdict"] == "not run" and REASONS[build] in verdict["sentence"]
    assert lawful["verdict"] == "not run"


@pytest.mark.thorough
def test_texts_are_not_spliced(tiny_folder, tmp_path):
    texts = [" ".join(["left", "right"][bit] for bit in bits) for bits in torch.randint(2, (40, 5)).tolist()]
    model = wp.load_model(tiny_folder)
    truth = per_step(position=[torch.randn(len(model.tokenizer(text)["input_ids"])) for text in texts])
    verdict = wp.examine(model, texts, truth, experiments="match", out=tmp_path).verdicts["position_coherent"]
    assert verdict["verdict"] == "not run" and "token ids" in verdict["sentence"]


def test_truth_about_whole_examples_gets_no_such_claim_and_takes_no_transition(tmp_path):
    inputs, _ = summed()
    arguments = (Loop(nn.Identity()), inputs, {"end": inputs[..., 0].sum(dim=1)})
    with pytest.raises(wp.InputError, match="no experiment 'match'"):
        wp.examine(*arguments, experiments="match", out=tmp_path)
    with pytest.raises(wp.InputError, match="needs truth for each step"):
        wp.examine(*arguments, transition=queue_rule, out=tmp_path)


@pytest.mark.thorough
def test_an_experiment_of_ones_own_may_have_the_name_of_a_standard_one(tmp_path):
    further = {"match": lambda context, log: log.add_value("mine", 1.0, rows=1)}
    results = wp.examine(Loop(nn.Identity()), *summed(), further=further, twins=1, experiments="match", out=tmp_path)
    assert results.measurements["metric"].tolist() == ["mine"]
    assert "one of your own has taken" in results.verdicts["position_coherent"]["sentence"]


@pytest.mark.parametrize(
    ("experiment", "needed"), [("splice", "a loss"), ("erase", "a loss"), ("drive", "a `transition`")]
)
def test_an_experiment_that_lacks_an_argument_says_which(experiment, needed):
    study = examine_study("sums", wp.Dataset(*summed()), controls={}, tests_dynamics=True)
    with pytest.raises(wp.InputError, match=f"The experiment {experiment} needs {needed}, given to wp.examine"):
        study.choose(experiment)
