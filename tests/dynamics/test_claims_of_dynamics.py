"""The three claims on networks whose weights are set by hand, and what the report makes of them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import worldprobe as wp
from examples import streets
from tests.marks import thorough
from tests.zoo import moving
from tests.zoo.moving import NO_STREET, SIDE_STREETS, STREETS
from worldprobe.report.maps import laid_out, map_view

RECORDED = ["splice", "match"]


def verdicts(results, target):
    return [results.verdicts[f"{target}_{kind}"]["verdict"] for kind in ("persistent", "coherent", "lawful")]


def values(results, metric, **labels):
    rows = results.measurements.query("metric == @metric")
    for label, wanted in labels.items():
        rows = rows[rows[label] == wanted]
    return rows["value"].tolist()


def summary(results):
    return " ".join(str(results).split())


@pytest.fixture(scope="module")
def wrong_map(tmp_path_factory):
    torch.manual_seed(0)
    member, out = moving.wrong_map(), tmp_path_factory.mktemp("wrong-map")
    return member, member.examined(out, twins=1, experiments=["match", "drive"]), out


def test_a_wrong_map_with_legal_moves_is_not_lawful_and_exactly_its_wrong_edges_are_marked(wrong_map):
    member, results, out = wrong_map
    corners, turns = member.truth["corner"].values, member.network(member.inputs).softmax(dim=2)[..., :4]
    assert (turns * (STREETS[corners] != NO_STREET)).sum(dim=2).mean() > 0.99
    assert verdicts(results, "corner")[1:] == ["supported", "not supported"]

    (drawn,) = json.loads((out / "exhibits.json").read_text())["exhibits"]["maps"]
    corner = list(map(int, drawn["names"]))
    marked = {(corner[at], int(by)): corner[read] for at, by, _, read, *_, state in drawn["edges"] if state == "wrong"}
    tokens = 4 + moving.SIDE**2
    own_map = member.network.move.weight.argmax(dim=0).view(-1, tokens)
    assert marked == {(at, turn): int(own_map[at, turn]) for at, turn in SIDE_STREETS.nonzero().tolist()}
    assert {(corner[at], int(by), corner[end]) for at, by, end, *_ in drawn["edges"]} == {
        (at, turn, int(STREETS[at, turn])) for at, turn in (STREETS != NO_STREET).nonzero().tolist()
    }


def test_the_wrong_edges_are_drawn_in_the_page_and_for_a_paper(wrong_map):
    _, results, out = wrong_map
    assert "The wrong edges" in (out / "report.html").read_text()
    true_map, own_map = results.plot("map-corner").axes
    assert own_map.get_title(loc="left") == "The network's map"
    wrong = [line for line in own_map.lines if line.get_label() == "Where it goes instead"]
    # An arrow has seven points, with its gaps.
    assert [len(line.get_xdata()) for line in wrong] == [7 * 24]
    assert "Where it goes instead" not in [line.get_label() for line in true_map.lines]
    assert values(results, "compression")[0] < 1


def test_the_networks_map_has_only_what_was_read():
    # From place 0: a right edge, one that was never met, and a move into a wall that is read as going to place 2.
    edges = [[0, "a", 1, 1, 9, 0, "right"], [0, "b", 2, None, 0, 0, "unsettled"], [1, "c", 1, 2, 2, 2, "unsettled"]]
    view = map_view({"names": ["0", "1", "2"], "points": [[0, 0], [2, 0], [0, 2]], "edges": edges})
    true_tips, read_tips = (
        {one["name"]: np.sign([one["x"][:2], one["y"][:2]]).T.tolist() for one in plot["traces"][:-1] if one["x"]}
        for plot in view.figure["plots"]
    )
    assert true_tips == {"Mostly right": [[-1, -1], [1, -1]], "Not settled": [[-1, -1], [-1, 1]]}
    assert read_tips == {"Mostly right": [[-1, -1], [1, -1]], "Not settled": [[1, -1], [-1, 1]]}


@pytest.mark.thorough
def test_a_right_map_is_lawful_and_has_perfect_compression_and_distinction(tmp_path):
    results = moving.right_map().examined(tmp_path, twins=1, experiments=["match", "drive"])
    assert verdicts(results, "corner")[1:] == ["supported", "supported"]
    assert "Its map has 80 edges: 80 mostly read rightly." in results.verdicts["corner_lawful"]["sentence"]
    for metric in ("compression", "distinction_precision", "distinction_recall"):
        assert values(results, metric) == [1]


@pytest.mark.thorough
def test_without_a_transition_distinction_is_left_out_where_the_data_may_lack_edges(tmp_path):
    results = moving.right_map().examined(tmp_path, transition=None, twins=1, experiments="match")
    assert values(results, "compression") == [1]
    assert values(results, "distinction_recall") == []


@pytest.mark.thorough
def test_a_model_that_accepts_every_turn_compresses_and_distinguishes_nothing(tmp_path):
    member = moving.right_map()
    member.network.head.weight[:4] = 12 + 0.1 * member.network.head.weight[:4]
    results = member.examined(tmp_path, twins=1, experiments="match")
    assert values(results, "compression") == [1]
    assert values(results, "distinction_recall") == [0]


@pytest.mark.thorough
def test_moves_that_the_data_never_makes_are_not_driven_unless_the_rule_says_which_are_impossible(tmp_path):
    def stays_put(truth, turns):
        ends = STREETS[truth["corner"], turns]
        return ends.where(ends != NO_STREET, truth["corner"])

    # This network is lost after a turn that cannot be made, as a trained one would be.
    member = moving._in_town(STREETS.where(STREETS != NO_STREET, 12))
    results = member.examined(tmp_path, transition=stays_put, twins=1, experiments="drive")
    assert results.verdicts["corner_lawful"]["verdict"] == "supported"


@pytest.mark.parametrize(
    ("build", "expected", "headline"),
    [
        (moving.carrier, ["supported", "supported", "supported"], "Position: Yes. On routes"),
        (moving.recomputer, ["not supported", "supported", "supported"], "Yes, but it is not carried"),
        thorough(moving.short_window, ["not supported", "not supported", "inconclusive"], "No: the truth given"),
    ],
)
def test_carrying_is_told_from_working_out_afresh_and_from_forgetting(build, expected, headline, tmp_path):
    results = build().examined(tmp_path, twins=1, experiments=["decode", *RECORDED, "drive"])
    assert verdicts(results, "position") == expected
    assert headline in summary(results).partition("Does it move with the world?")[2]
    if "not supported" in expected:
        assert "may be incomplete" in results.verdicts["position_persistent"]["sentence"]


def test_coherence_of_a_window_is_what_its_covariances_give(tmp_path):
    """It sums its last 3 of t moves. So h steps on, two histories differ in a sum of k = 3 - h moves, whose variance
    is k, and k (1 - k / t) if the sums of all t are equal."""
    inputs = torch.randn(2_000, 12, moving.UNITS)
    truth = {"position": wp.Target(inputs[..., 0].cumsum(dim=1), per_step=True)}
    results = wp.examine(moving.Summing(3), inputs, truth, twins=1, experiments="match", out=tmp_path)
    # The histories are cut after 4, 5 and 7 moves.
    expected = sum((2**2 + 1**2) / moves for moves in (4, 5, 7)) / 3 / (2 + 1)
    assert values(results, "coherence") == [pytest.approx(expected, abs=0.1)]


@pytest.mark.thorough
def test_the_curve_of_a_leaky_state_falls_as_the_leak_does(tmp_path):
    results = moving.leaky().examined(tmp_path, twins=1, experiments="splice")
    edited, unedited = (values(results, "donor_fit", condition=one, variant="chosen") for one in ("model", "unedited"))
    assert edited == pytest.approx([1] * 6, abs=1e-3)
    assert 1 - unedited[0] > 0.7 and 1 - unedited[2] < 0.5 and 1 - unedited[5] < 0.15


class TwoMemories(torch.nn.Module):
    """It carries the sum of its first input, and adds up the second afresh."""

    def __init__(self):
        super().__init__()
        self.loop, self.summing = moving.Loop(torch.nn.Identity()), moving.Summing(moving.STEPS)

    def forward(self, inputs):
        return torch.cat([self.loop(inputs), self.summing(inputs.roll(-1, dims=2))], dim=2)


@pytest.mark.thorough
def test_one_target_that_is_carried_lends_nothing_to_another(tmp_path):
    inputs = torch.randn(1_200, moving.STEPS, moving.UNITS)
    truth = moving.per_step(x=inputs[..., 0].cumsum(dim=1), y=inputs[..., 1].cumsum(dim=1))

    def loss(outputs, truth):
        return (outputs - torch.stack([truth["x"], truth["y"]], dim=2)).square().sum(dim=2)

    results = wp.examine(TwoMemories(), inputs, truth, loss=loss, twins=1, experiments=RECORDED, out=tmp_path)
    assert verdicts(results, "x")[:2] == ["supported", "supported"]
    assert verdicts(results, "y")[:2] == ["not supported", "supported"]


class Keeping(torch.nn.Module):
    """It carries the sums of all its inputs, and gives out the first alone."""

    def __init__(self):
        super().__init__()
        self.sums = torch.nn.Identity()

    def forward(self, inputs):
        sums = 0
        return torch.stack([sums := self.sums(sums + one) for one in inputs.unbind(1)], dim=1)[..., :1]


def test_a_bystander_and_a_clock_get_no_verdict_from_outputs_that_are_about_another_target(tmp_path):
    inputs = torch.nn.functional.pad(torch.randint(-1, 2, (500, 10, 2)).float(), (0, 1), value=1)
    truth = moving.per_step(**dict(zip(["position", "lamp", "time"], inputs.cumsum(dim=1).unbind(2), strict=True)))
    found = wp.examine(
        Keeping(), inputs, truth, sites="sums", controls=False, experiments="match", out=tmp_path
    ).verdicts
    assert [found[f"{name}_coherent"]["verdict"] for name in truth] == ["supported", "not run", "not run"]
    assert "outputs that depend on lamp" in found["lamp_coherent"]["sentence"]
    assert "time is the same in all" in found["time_coherent"]["sentence"]


def test_a_right_map_whose_far_ends_the_probe_misreads_is_not_said_to_break_the_rule(tmp_path):
    class Saturating(Keeping):
        def forward(self, moves):
            position = moves.cumsum(dim=1)[..., None]
            return self.sums(position.clamp(-1, 1) + position / 100)

    # The walks seldom go beyond 1, where the code is nearly flat, and detours often do.
    moves = torch.zeros(500, 12)
    for step in range(12):
        distances = (moves.sum(dim=1, keepdim=True) + torch.tensor([-1, 0, 1])).abs().long()
        moves[:, step] = torch.tensor([1, 1, 0.05, 0])[distances].multinomial(1)[:, 0] - 1
    truth = moving.per_step(position=moves.cumsum(dim=1))

    def transition(truth, move):
        return truth["position"] + move

    options = {"sites": "sums", "controls": False, "experiments": "drive", "out": tmp_path}
    verdict = wp.examine(Saturating(), moves, truth, transition=transition, **options).verdicts["position_lawful"]
    assert verdict["verdict"] == "inconclusive" and "recorded steps to like places" in verdict["sentence"]


@pytest.mark.thorough
def test_outputs_that_soon_fit_nothing_are_not_persistent(tmp_path):
    """It knows the position for six steps, and then gives out next to nothing."""

    class Fading(Keeping):
        def forward(self, inputs):
            sums, outputs = 0, []
            for step, one in enumerate(inputs.unbind(1)):
                outputs.append(sums := self.sums((sums + one) * (1 if step < 6 else 1e-4)))
            return torch.stack(outputs, dim=1)

    inputs = torch.randn(600, 12, 1) * torch.tensor([1.0] * 6 + [0.1] * 6)[:, None]
    truth, loss = moving.per_step(position=inputs[..., 0].cumsum(dim=1)), moving.squared_error("position")
    results = wp.examine(Fading(), inputs, truth, loss=loss, controls=False, experiments="splice", out=tmp_path)
    assert results.verdicts["position_persistent"]["verdict"] == "not supported"


def test_persistence_is_not_run_for_a_target_that_the_loss_ignores(tmp_path):
    class Sums(Keeping):
        def forward(self, inputs):
            sums, outputs = torch.zeros_like(inputs[:, 0]), []
            for one in inputs.unbind(dim=1):
                sums = self.sums(sums + one)
                outputs.append(1.1 * sums[:, :1])
            return torch.stack(outputs, dim=1)

    inputs = torch.randn(300, 8, 2)
    truth = moving.per_step(position=inputs[..., 0].cumsum(dim=1), other=inputs[..., 1].cumsum(dim=1))
    options = {"loss": moving.squared_error("position"), "controls": False, "experiments": "splice", "out": tmp_path}
    verdict = wp.examine(Sums(), inputs, truth, **options).verdicts["other_persistent"]
    assert verdict["verdict"] == "not run"
    assert "a loss that depends on other" in verdict["sentence"]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_logits_that_mean_the_same_are_coherent(kind, tmp_path):
    """The network is sure of its side of the corridor, and how very sure depends on what else it was given."""

    class Sure(moving.Loop):
        def forward(self, inputs):
            side = super().forward(inputs).sign() * (10 + 50 * inputs[..., 1:2].cumsum(dim=1).square())
            return torch.cat([-side, side], dim=2)

    def loss(logits, truth):
        sides = torch.stack([truth["position"] < 0, truth["position"] > 0], dim=2).float()
        if kind == "softmax":
            return -(logits.log_softmax(dim=2) * sides).sum(dim=2)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, sides, reduction="none").sum(dim=2)

    member = replace(moving.carrier(), network=Sure(moving.bounded), loss=loss, transition=None)
    assert values(member.examined(tmp_path / "a", twins=1, experiments="match"), "coherence")[0] > 0.9
    assert values(member.examined(tmp_path / "b", loss=None, twins=1, experiments="match"), "coherence")[0] < 0.6


@pytest.mark.thorough
def test_a_stored_result_is_kept_until_the_transition_does_something_else(tmp_path):
    member, reach = moving.carrier(), [torch.inf]

    def transition(truth, inputs):
        return member.transition(truth, inputs).where(inputs[:, 0].abs() < reach[0], torch.nan)

    def stored():
        member.examined(tmp_path, transition=transition, twins=1, experiments="drive")
        return (tmp_path / "experiments" / "drive.safetensors").stat().st_mtime_ns

    first = stored()
    assert stored() == first
    reach[0] = 2.5
    assert stored() != first


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        ("step", "Give a function"),
        (lambda truth, inputs: truth["position"] - inputs[:, 0], "does not give the recorded position"),
        thorough(lambda truth, inputs: truth["place"], "fails .KeyError"),
        thorough(lambda truth, inputs: inputs, "Return the shape that it was given"),
        thorough(lambda truth, inputs: {"place": inputs}, "must return a dict"),
        thorough(lambda truth, inputs: None, "Return a tensor"),
    ],
)
def test_a_faulty_transition_is_refused_before_any_work(transition, message, tmp_path):
    with pytest.raises(wp.InputError, match=message):
        moving.carrier().examined(tmp_path, transition=transition, twins=1)
    assert not list(tmp_path.glob("experiments/*"))


@pytest.mark.thorough
def test_the_example_of_streets_gives_all_three_verdicts(tmp_path):
    results = streets.examine(
        streets.untrained().eval(), 400, sites="blocks.2", twins=1, experiments=[*RECORDED, "drive"], out=tmp_path
    )
    assert not {"supported", "not run"} & set(verdicts(results, "corner"))


def test_a_grid_of_streets_is_laid_out_as_one():
    links = [(at, int(STREETS[at, turn])) for at, turn in (STREETS != NO_STREET).nonzero().tolist()]
    points = torch.from_numpy(laid_out(25, links))
    grid = torch.tensor([[place % 5 - 2, 2 - place // 5] for place in range(25)])
    assert (points / points.abs().mean() - grid / grid.abs().double().mean()).abs().max() < 0.15
