"""The claims of use: an edit must change this target alone, and reach all of it that the outputs read."""

from functools import partial

import pytest
import torch
from torch import nn

import worldprobe as wp
from worldprobe.core.causal.pushes import Push
from worldprobe.core.loop import run_experiment
from worldprobe.core.sites import changed_rows
from worldprobe.core.steps import Steps

ROWS, WIDTH, STEPS = 1_000, 32, 4
NOISE = torch.randn(ROWS, STEPS, WIDTH, generator=torch.Generator().manual_seed(3))
X = NOISE[:, 0]
BOTH = pytest.mark.parametrize("claim", ["needed", "steerable"])
SHARES = {"needed": "share_lost", "steerable": "share_followed"}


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


def findings(subject, data, loss, claim, tmp_path):
    claims = {"it": wp.standard_claims(data.truth, use=True)[f"x_{claim}"]}
    study = wp.Study("use", data, controls={}, experiments=wp.standard_experiments(loss), claims=claims)
    return run_experiment(study, wp.Context(study, subject, tmp_path, 0), claims["it"].experiment)


def judged(*arguments):
    return findings(*arguments).verdicts["it"]


def measured(found, **labels):
    (row,) = [row for row in found.measurements if (labels | {"item": "x"}).items() <= row.items()]
    return row["value"]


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
    # Two copies outvote the third.
    sites = ["a, b and c"] if answer is strongest else ["a and b", "a and c", "b and c"]
    assert found["verdict"] == "supported" and found["site"] in sites


def mixed(x, weight):
    """Its first unit is the target times the `weight`, plus another input. No other unit holds the target."""
    return torch.cat([weight * x[:, :1] + x[:, 1:2], x[:, 2:]], dim=1)


@BOTH
def test_a_faint_code_that_the_outputs_read_leaves_it_open(claim, tmp_path):
    subject = Branches(lambda aside, used: used[:, 0] * 0.43, aside=torch.clone, used=partial(mixed, weight=0.75))
    found = judged(subject, with_x(), error, claim, tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "an edit at used, which holds it only faintly, may move" in found["obstacle"]


@BOTH
def test_a_code_that_shares_a_unit_with_another_target_is_edited_alone(claim, tmp_path):
    def loss(outputs, truth):
        return (outputs - truth["x"] / 2 - truth["y"]).square()

    subject = Branches(lambda aside, used: used[:, 0], aside=torch.clone, used=partial(mixed, weight=0.5))
    found = judged(subject, with_x(y=X[:, 1]), loss, claim, tmp_path)
    assert (found["verdict"], found["site"]) == ("supported", "used")
    assert found["effect"] == pytest.approx(1, abs=0.25)


def cue_of(x):
    return 0.8 * x[:, 0] + 0.6 * x[:, 1]


def shortcut():
    """Its one site holds the target and a cue that goes with it. It reads only the cue."""
    return Branches(
        lambda site: 0.8 * site[:, 1], site=lambda x: torch.cat([x[:, :1], cue_of(x)[:, None], x[:, 2:]], 1)
    )


@BOTH
def test_a_target_that_only_goes_with_what_is_read_is_not_used(claim, tmp_path):
    found = findings(shortcut(), with_x(cue=cue_of(X)), error, claim, tmp_path)
    assert found.verdicts["it"]["verdict"] == "not supported"
    assert "with cue held fixed" in found.verdicts["it"]["sentence"]
    assert measured(found, condition="nothing held", metric=SHARES[claim]) > 0.5


@BOTH
def test_a_target_is_not_used_where_the_outputs_read_a_curve_of_its_rival(claim, tmp_path):
    """The site holds the target, and the size of a cue. The target goes with that size, and only the size is read."""
    data = wp.Dataset(X, {"x": X[:, 1].abs() + X[:, 0] / 3, "cue": X[:, 1]})

    def site(x):
        return torch.cat([x[:, 1:2].abs() + x[:, :1] / 3, x[:, 1:2].abs(), x[:, 1:]], dim=1)

    assert (
        judged(Branches(lambda states: states[:, 1], site=site), data, error, claim, tmp_path)["verdict"]
        == "not supported"
    )


@BOTH
def test_with_no_other_target_the_claim_is_also_about_what_goes_with_it(claim, tmp_path):
    found = judged(shortcut(), with_x(), error, claim, tmp_path)
    assert found["verdict"] == "supported"
    assert all("together with what goes with it" in found[words] for words in ("claim", "sentence"))


def test_a_shortcut_is_needed_although_its_own_part_misleads(tmp_path):
    data = wp.Dataset(X, {"x": cue_of(X), "cause": X[:, 0]})
    found = judged(shortcut(), data, lambda outputs, truth: (outputs - truth["cause"]) ** 2, "needed", tmp_path)
    assert found["verdict"] == "supported" and "misleads" in found["sentence"]


@BOTH
def test_a_small_own_part_is_judged_against_what_it_could_cost(claim, tmp_path):
    data = with_x(near=X[:, 0] + 0.3 * X[:, 1])
    found = judged(Branches(strongest, a=torch.clone), data, error, claim, tmp_path)
    assert found["verdict"] == "supported" and found["effect"] == pytest.approx(1, abs=0.3)


@BOTH
def test_a_target_that_another_settles_is_left_open_and_the_rival_is_named(claim, tmp_path):
    data = with_x(unrelated=X[:, 5], copy=2 * X[:, 0] + 0.1 * X[:, 1])
    found = judged(Branches(strongest, a=torch.clone), data, error, claim, tmp_path)
    assert found["verdict"] == "inconclusive" and "its own beside copy," in found["obstacle"]


def test_one_of_many_targets_is_needed(tmp_path):
    data = with_x(**{f"other {column}": X[:, column] for column in range(1, 14)})
    subject = Branches(lambda site: site[:, :14], site=torch.clone)

    def loss(outputs, truth):
        return (outputs - torch.stack(list(truth.values()), dim=1)).square().sum(dim=1)

    claim = wp.standard_claims("x", use=True)["x_needed"]
    study = wp.Study("use", data, controls={}, experiments=wp.standard_experiments(loss), claims={"it": claim})
    study._targets = {"x": "data"}  # The others are only held fixed, which saves their time.
    assert (
        run_experiment(study, wp.Context(study, subject, tmp_path, 0), "erase").verdicts["it"]["verdict"] == "supported"
    )


@BOTH
def test_a_control_moves_the_states_as_far_as_the_edit(claim, tmp_path):
    found = findings(Branches(strongest, a=torch.clone), with_x(), error, claim, tmp_path)
    own, at_random = (measured(found, metric="state_distance", condition=one) for one in ("model", "random"))
    # One unit of them all is moved to its mean, or to another example's value.
    assert own == pytest.approx((1 / WIDTH / (2 if claim == "needed" else 1)) ** 0.5, rel=0.3)
    assert at_random == pytest.approx(own, rel=1e-3)


def with_a_dormant_path():
    """`aside` has the target in a unit that nothing reads, and the outputs read a unit of it that is always 0."""

    def aside(x):
        return torch.cat([x[:, :1], 0 * x[:, :1], x[:, 2:]], dim=1)

    return Branches(lambda aside, main: main[:, 0] + 2 * aside[:, 1], aside=aside, main=partial(mixed, weight=2))


def test_a_dormant_path_is_not_the_place_of_use(tmp_path):
    def loss(outputs, truth):
        return (outputs - 2 * truth["x"]).square()

    found = judged(with_a_dormant_path(), with_x(), loss, "steerable", tmp_path)
    assert (found["verdict"], found["site"]) == ("supported", "main")
    alone = judged(with_a_dormant_path(), with_x().replace(sites=["aside"]), loss, "steerable", tmp_path)
    assert alone["verdict"] == "not supported"


class Dormant(nn.Module):
    """The second unit of `aside` is always 0, and is the only one of it that is read."""

    def __init__(self):
        super().__init__()
        self.aside = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.aside.weight.copy_(torch.eye(WIDTH))[1] = 0

    def forward(self, x):
        return x[:, 0] + 2 * self.aside(x)[:, 1]


def test_a_learned_subspace_that_steers_by_a_dormant_path_is_no_evidence():
    subspace = wp.fit_subspace(Dormant(), X, {"x": X[:, 0]}, error, sites="aside", ranks=1)
    assert subspace.scores["model"]["share_followed"].value > 0.8
    assert "a path that the network never uses" in subspace.evidence().obstacle


def bent(x):
    """The target is in the first unit, and its size in the second."""
    return torch.cat([x[:, :1], x[:, :1].abs(), x[:, 2:]], dim=1)


def error_in_size(outputs, truth):
    return (outputs - truth["x"].abs()).square()


def test_a_subspace_is_learned_where_the_outputs_read_a_bent_code(tmp_path):
    subject = Branches(lambda site: site[:, 1], site=bent)
    assert judged(subject, with_x(), error_in_size, "steerable", tmp_path)["verdict"] == "supported"
    erased = judged(subject, with_x(), error_in_size, "needed", tmp_path)
    assert erased["verdict"] == "inconclusive" and "has left some of it there" in erased["obstacle"]


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda values: (100 * values).round() / 100])
def test_a_search_that_no_gradient_reaches_decides_nothing(cut, tmp_path):
    found = judged(Branches(lambda site: cut(site[:, 1]), site=bent), with_x(), error_in_size, "steerable", tmp_path)
    assert found["verdict"] == "inconclusive" and "gradient" in found["obstacle"]


def shortfall(outputs, truth):
    """It always prefers the smaller of two truths."""
    return nn.functional.softplus(4 * (truth["x"] - outputs))


def test_a_one_sided_loss_can_be_steered(tmp_path):
    assert (
        judged(Branches(strongest, a=torch.clone), with_x(), shortfall, "steerable", tmp_path)["verdict"] == "supported"
    )
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1), nn.Flatten(0)).requires_grad_(False)
    for layer in network[:2]:
        layer.weight.copy_(torch.eye(*layer.weight.shape)), layer.bias.zero_()
    evidence = wp.fit_subspace(network, X, {"x": X[:, 0]}, shortfall, sites="0", ranks=1, steps=5).evidence()
    assert {one.verdict for one in evidence.contrasts} == {"supported"} and not evidence.obstacle


@BOTH
@pytest.mark.parametrize("when", ["with no edit", "after the edit"])
def test_a_loss_that_is_not_finite_is_named_as_the_reason(claim, when, tmp_path):
    def loss(outputs, truth):
        is_rare = (truth["x"] - 1).abs() < 0.05 if when == "with no edit" else ~torch.isin(outputs, X[:, 0])
        return error(outputs, truth).masked_fill(is_rare & (truth["x"] > 0.5), torch.nan)

    found = judged(Branches(strongest, a=torch.clone), with_x(), loss, claim, tmp_path)
    assert found["verdict"] == "inconclusive" and f"the loss is inf or NaN {when}" in found["obstacle"]
    assert "nan" not in found["sentence"]


@BOTH
def test_a_site_that_holds_only_what_another_target_explains_is_no_obstacle(claim, tmp_path):
    subject = Branches(lambda aside, used: used[:, 0] / 2, aside=torch.clone, used=partial(mixed, weight=0.85))
    data = with_x(cue=mixed(X, 0.85)[:, 0])
    assert judged(subject, data, error, claim, tmp_path)["verdict"] == "not supported"


@BOTH
def test_a_site_that_holds_nothing_else_needs_no_other_direction(claim, tmp_path):
    assert judged(Branches(strongest, a=lambda x: x[:, :1]), with_x(), error, claim, tmp_path)["verdict"] == "supported"


def test_an_erasure_that_random_edits_match_decides_nothing(tmp_path):
    subject, wanted = (
        Branches(lambda site: site[:, 0] + 1.2 * site[:, 1], site=lambda x: x[:, :2]),
        X[:, 0] + 1.2 * X[:, 1],
    )
    found = judged(subject, with_x(), lambda outputs, _: (outputs - wanted).square(), "needed", tmp_path)
    assert found["verdict"] == "inconclusive" and "do about as much" in found["obstacle"]


def test_a_spectator_is_not_needed(tmp_path):
    subject = Branches(lambda *copies: sum(states[:, 1] for states in copies) / 2, a=torch.clone, b=torch.clone)
    found = judged(subject, with_x(y=X[:, 1]), lambda out, truth: (out - truth["y"]) ** 2, "needed", tmp_path)
    assert found["verdict"] == "not supported"


def test_an_erasure_that_leaves_the_code_in_place_decides_nothing(tmp_path):
    class Leaking(Branches):
        """Every change reaches its states but a push."""

        def run(self, dataset, interventions=()):
            return super().run(dataset, [one for one in interventions if not isinstance(one.change, Push)])

    found = judged(Leaking(strongest, a=torch.clone), with_x(), error, "needed", tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "does not make its edits at a" in found["obstacle"]


@BOTH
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


class Delayed(nn.Module):
    """It passes its first input from unit to unit through a delay, gives it out, and has lost it by the last step."""

    def forward(self, x):
        h, answers = torch.zeros_like(x[:, 0]), []
        for given in x.unbind(1):
            h = torch.cat([given[:, :1], h[:, :5], given[:, 6:]], dim=1)
            answers.append(h[:, 5])
        return torch.stack(answers, dim=1)


def test_a_memory_that_moves_and_ends_is_edited_while_it_lasts(tmp_path):
    x = torch.randn(500, 8, 12, generator=torch.Generator().manual_seed(3))
    options = {"sites": "h", "experiments": ["erase", "swap"], "twins": 1, "out": tmp_path}
    results = wp.examine(Delayed(), x, {"x": x[:, 0, 0]}, loss=lambda out, truth: error(out[:, 5], truth), **options)
    chosen = results.measurements.query("variant == 'chosen' and condition == 'model'").set_index("metric")
    assert chosen.loc[["share_lost", "share_followed"], "value"].tolist() == pytest.approx([1, 1], abs=0.25)
    assert chosen.at["share_followed", "steps"] in range(6)


def test_two_codings_that_differ_by_the_step_are_rivals(tmp_path):
    held = X[:, :1].expand(-1, STEPS)
    has_passed = torch.arange(ROWS)[:, None] % 25 == 0  # In a few examples the turns are the other way round.
    codings = {"x": held, "by_turn": held * (-1) ** (torch.arange(STEPS) + has_passed)}
    data = wp.Dataset(NOISE, {name: wp.Target(values, per_step=True) for name, values in codings.items()})
    wanted = X[:, 0] * NOISE[:, -1, 1].sign()
    found = judged(Memory("state"), data, lambda outputs, _: (outputs - wanted).square(), "needed", tmp_path)
    assert found["verdict"] == "inconclusive" and "beside by_turn" in found["obstacle"]
