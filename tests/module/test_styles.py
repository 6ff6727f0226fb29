"""Verdicts depend on what a network computes, and not on how it is written."""

from functools import cache

import pytest
import torch

import worldprobe as wp
from examples.walker import loss, walks
from tests.marks import thorough_except
from tests.module.styles import STYLES, BareParameters, CellInALoop, Fused, Packed, StepsFirst, WrittenInPlace
from tests.walkers import recall_loss, stored_walker
from worldprobe.subjects.borrowing import own_random_state

with own_random_state(0):
    MOVES, POSITIONS = (one[:, :12] for one in walks(200))
TRUTH = {"position": wp.Target(POSITIONS, per_step=True)}
# A twin of bare parameters is drawn in another way, so its scores differ.
SAME_SCORES = ["decodable", "linear", "beyond_output", "needed"]


def arguments(style, kind):
    network = style(stored_walker(kind))

    def its_loss(outputs, truth):
        logits = network.logits(outputs)
        return loss(logits, truth) if kind == "walls" else recall_loss(logits, truth["moves"].long())

    truth = TRUTH if kind == "walls" else TRUTH | {"moves": wp.Target(MOVES, per_step=True, kind="class")}
    return network, network.inputs(MOVES), truth, its_loss


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    @cache
    def verdicts(style, kind="walls", experiments=("decode", "erase")):
        *given, its_loss = arguments(style, kind)
        out = tmp_path_factory.mktemp(style.__name__)
        found = wp.examine(*given, loss=its_loss, twins=1, experiments=experiments, out=out).verdicts
        return {name.removeprefix("position_"): one for name, one in found.items() if name.startswith("position_")}

    return verdicts


def assert_alike(ours, fused, style):
    assert {name: one["verdict"] for name, one in ours.items()} == {name: one["verdict"] for name, one in fused.items()}
    for name in SAME_SCORES:
        assert ours[name]["effect"] == pytest.approx(fused[name]["effect"], abs=2e-3, rel=2e-3)
        assert ours[name]["site"] == style.site


@pytest.mark.xdist_group("styles")
@pytest.mark.parametrize("style", thorough_except(STYLES, Fused, CellInALoop, BareParameters, StepsFirst, Packed))
def test_each_style_gets_the_verdicts_and_scores_of_the_fused_gru(style, examined):
    assert examined(style)["decodable"]["verdict"] == examined(style)["needed"]["verdict"] == "supported"
    assert_alike(examined(style), examined(Fused), style)


@cache
def swapped(style):
    subspace = wp.fit_subspace(*arguments(style, "walls"), sites=style.site, ranks=2, steps=3, controls=False)
    return subspace.scores["model"]["share_followed"].value


@pytest.mark.xdist_group("styles")
@pytest.mark.parametrize("style", thorough_except(STYLES[1:], WrittenInPlace))
def test_a_swap_is_trained_alike_in_each_style(style):
    assert swapped(Fused) > 0.3
    assert swapped(style) == pytest.approx(swapped(Fused), abs=5e-3)


@pytest.mark.thorough
@pytest.mark.xdist_group("styles")
@pytest.mark.parametrize("style", STYLES[1:])
def test_each_style_gets_the_same_verdicts_from_the_whole_study(style, examined):
    assert examined(style, experiments="all")["steerable"]["verdict"] == "supported"
    assert_alike(examined(style, experiments="all"), examined(Fused, experiments="all"), style)


@pytest.mark.parametrize("style", thorough_except(STYLES, BareParameters))
def test_a_spectator_is_not_needed_in_any_style(style, examined):
    verdicts = examined(style, "side")
    assert verdicts["decodable"]["verdict"] == "supported"
    assert verdicts["needed"]["verdict"] != "supported"


@pytest.mark.parametrize("style", STYLES)
def test_an_edit_in_the_users_own_call_is_alike_in_each_style(style):
    walker, moves, vectors = stored_walker("walls"), MOVES[:5], torch.randn(5, 64)
    with torch.no_grad():
        before, last = walker.gru(walker.embedding(moves[:, :4]))
        after = walker.gru(walker.embedding(moves[:, 4:]), last + vectors)[0]
        wanted = walker.head(torch.cat([before[:, :3], (last + vectors).transpose(0, 1), after], dim=1))
    network = style(walker)
    with wp.intervene(network, style.site, add=vectors, at=3):
        torch.testing.assert_close(network.logits(network.called_on(moves)), wanted, atol=1e-4, rtol=1e-4)
