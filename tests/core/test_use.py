"""An edit that has no effect counts against a claim of use only if it has reached all that the outputs read."""

from functools import partial

import pytest
import torch
from torch import nn

import worldprobe as wp
from worldprobe.analysis.erasure import Eraser
from worldprobe.core.loop import run_experiment
from worldprobe.core.sites import changed_rows
from worldprobe.core.steps import Steps

ROWS, WIDTH, STEPS = 1_000, 32, 4
NOISE = torch.randn(ROWS, STEPS, WIDTH, generator=torch.Generator().manual_seed(3))
X = NOISE[:, 0]


def edited(site, states, interventions, rows=None):
    """The `states` (m, d) of the dataset's `rows` (m,), which are by default all of them."""
    for place, change in interventions:
        if place.layer == site:
            states = changed_rows(change, states, torch.arange(len(states)) if rows is None else rows)
    return states


class Branches(wp.Subject):
    """Each site is a function of the inputs, and `answer` is one of all the sites."""

    def __init__(self, answer, **branches):
        self.key, self.sites, self.answer, self.branches = "branches", list(branches), answer, branches

    def read(self, dataset):
        return {site: branch(dataset.inputs) for site, branch in self.branches.items()}

    def run(self, dataset, interventions=()):
        return self.answer(*(edited(site, states, interventions) for site, states in self.read(dataset).items()))


def judged(subject, data, loss, claim, tmp_path):
    claims = {"it": wp.standard_claims("x", use=True)[f"x_{claim}"]}
    study = wp.Study("use", data, controls={}, experiments=wp.standard_experiments(loss), claims=claims)
    return run_experiment(study, wp.Context(study, subject, tmp_path, 0), claims["it"].experiment).verdicts["it"]


def error(outputs, truth):
    return (outputs - truth["x"]).square()


def with_x(**others):
    return wp.Dataset(X, {"x": X[:, 0], **others})


def strongest(*copies):
    readings = torch.stack([states[:, 0] for states in copies], dim=1)
    return readings.gather(1, readings.abs().argmax(dim=1, keepdim=True))[:, 0]


def median(*copies):
    return torch.stack([states[:, 0] for states in copies]).median(dim=0).values


@pytest.mark.parametrize(("claim", "answer"), [("needed", strongest), ("steerable", median)])
def test_copies_are_edited_together(claim, answer, tmp_path):
    subject = Branches(answer, a=torch.clone, b=torch.clone, c=torch.clone, unread=torch.clone)
    subject.answer = lambda *copies: answer(*copies[:3])
    found = judged(subject, with_x(), error, claim, tmp_path)
    assert (found["verdict"], found["site"]) == ("supported", "a, b and c")


def mixed(x, weight):
    """Its first unit is the target times the `weight`, plus another input. No other unit holds the target."""
    return torch.cat([weight * x[:, :1] + x[:, 1:2], x[:, 2:]], dim=1)


@pytest.mark.parametrize("claim", ["needed", "steerable"])
def test_a_faint_code_that_the_outputs_read_leaves_it_open(claim, tmp_path):
    def loss(outputs, truth):
        return (outputs - truth["x"] / 2 - truth["y"]).square()

    subject = Branches(lambda aside, used: used[:, 0], aside=torch.clone, used=partial(mixed, weight=0.5))
    found = judged(subject, with_x(y=X[:, 1]), loss, claim, tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "An edit at used may move them" in found["obstacle"]


@pytest.mark.parametrize("claim", ["needed", "steerable"])
def test_a_site_that_holds_only_what_another_target_explains_is_no_obstacle(claim, tmp_path):
    subject = Branches(lambda aside, used: used[:, 0] / 2, aside=torch.clone, used=partial(mixed, weight=0.85))
    data = with_x(cue=mixed(X, 0.85)[:, 0])
    assert judged(subject, data, error, claim, tmp_path)["verdict"] == "not supported"


def test_a_swap_that_any_subspace_would_match_decides_nothing(tmp_path):
    found = judged(Branches(strongest, a=lambda x: x[:, :1]), with_x(), error, "steerable", tmp_path)
    assert found["verdict"] == "inconclusive" and "follow random swaps" in found["obstacle"]


def test_a_spectator_is_not_needed(tmp_path):
    subject = Branches(lambda *copies: sum(states[:, 1] for states in copies) / 2, a=torch.clone, b=torch.clone)
    found = judged(subject, with_x(y=X[:, 1]), lambda out, truth: (out - truth["y"]) ** 2, "needed", tmp_path)
    assert found["verdict"] == "not supported"


def test_an_erasure_that_leaves_the_code_in_place_decides_nothing(tmp_path):
    class Leaking(Branches):
        """Every change reaches its states but an erasure."""

        def run(self, dataset, interventions=()):
            return super().run(dataset, [one for one in interventions if not isinstance(one.change, Eraser)])

    found = judged(Leaking(strongest, a=torch.clone), with_x(), error, "needed", tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "cannot be erased from a" in found["obstacle"]


@pytest.mark.parametrize("claim", ["needed", "steerable"])
def test_an_edit_that_never_runs_decides_nothing(claim, tmp_path):
    class Deaf(Branches):
        def run(self, dataset, interventions=()):
            return super().run(dataset)

    found = judged(Deaf(strongest, a=torch.clone), with_x(), error, claim, tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "does not make its edits" in found["obstacle"]


class Memory(wp.Subject):
    """Its `state` keeps the first input, and then multiplies that by the last. The outputs read a `copy` of it."""

    key = "memory"

    def __init__(self, site, edits_the_loop=True):
        self.sites, self.edits_the_loop = [site], edits_the_loop

    def carried_sites(self):
        return ["state"]

    def states(self, dataset, interventions):
        assert isinstance(dataset.inputs, Steps) or not interventions
        if not isinstance(dataset.inputs, Steps):
            dataset = dataset.by_step(targets=[])
        steps = dataset.inputs
        examples, place = steps.example.unique(return_inverse=True)
        x, copies = steps.examples.inputs[examples], []
        state = x[:, 0]
        for step in range(STEPS):
            rows = (steps.step == step).nonzero()[:, 0]
            state = torch.cat([state[:, :1], state[:, :1] * x[:, step, 1:2].sign(), x[:, step, 2:]], dim=1)
            seen = state.index_put((place[rows],), edited("state", state[place[rows]], interventions, rows))
            state = seen if self.edits_the_loop else state
            copies.append(seen.index_put((place[rows],), edited("copy", seen[place[rows]], interventions, rows)))
        return torch.stack(copies, dim=1), place

    def read(self, dataset):
        if not isinstance(dataset.inputs, Steps):
            return {self.sites[0]: self.states(dataset, ())[0][:, -1]}
        states, place = self.states(dataset, ())
        return {self.sites[0]: states[place, dataset.inputs.step]}

    def run(self, dataset, interventions=()):
        return self.states(dataset, interventions)[0][:, -1, 1]


@pytest.mark.parametrize(
    ("subject", "verdict", "words"),
    [
        (Memory("copy"), "supported", "Erasing it at state"),
        (Memory("state", edits_the_loop=False), "inconclusive", "does not carry on to later steps"),
    ],
)
def test_an_erasure_must_reach_the_state_that_is_carried(subject, verdict, words, tmp_path):
    def loss(outputs, truth):
        return (outputs - truth["x"][:, -1] * truth["sign"][:, -1]).square()

    held = wp.Target(X[:, :1].expand(-1, STEPS), per_step=True)
    data = wp.Dataset(NOISE, {"x": held, "sign": wp.Target(NOISE[..., 1].sign(), per_step=True)})
    found = judged(subject, data, loss, "needed", tmp_path)
    assert found["verdict"] == verdict and words in found["sentence"]


class Holding(nn.Module):
    """It gives out its first input at every step."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(WIDTH, WIDTH, nonlinearity="relu", bias=False, batch_first=True).requires_grad_(False)
        self.rnn.weight_ih_l0.copy_(torch.eye(WIDTH))
        self.rnn.weight_hh_l0.zero_()[0, 0] = 1

    def forward(self, x):
        return self.rnn(x)[0][..., 0]


def test_truth_for_a_whole_example_is_erased_at_all_steps_where_the_last_is_not_enough(tmp_path):
    def loss(outputs, truth):
        return (outputs - truth["x"][:, None]).square()

    x = torch.rand(500, 20, WIDTH, generator=torch.Generator().manual_seed(3))
    x[:, 0, 0] += 1
    x[:, 1:, 0] = 0
    options = {"sites": "rnn", "experiments": "erase", "twins": 1, "out": tmp_path}
    results = wp.examine(Holding(), x, {"x": x[:, 0, 0]}, loss=loss, **options)
    found = results.verdicts["x_needed"]
    assert (found["verdict"], found["site"]) == ("supported", "all steps of rnn")
    assert "all steps of rnn" in results.summary
