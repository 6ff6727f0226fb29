"""Bystanders that go with what is read in ways that no sum of curves shows, and truth with corrupt values."""

import re

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

import worldprobe as wp
from tests.marks import thorough_except
from tests.zoo.members import linear, rotation
from worldprobe.subjects.borrowing import own_random_state

COUNT, STEPS, SPARE_UNITS = 800, 6, 16


class FirstUnit(nn.Module):
    """Its `code` is a rotation of the inputs, and its output is the first of them."""

    def __init__(self, width):
        super().__init__()
        turn = rotation(width)
        self.code, self.head = linear(turn), linear(turn.T[:1])

    def forward(self, inputs):
        return self.head(self.code(inputs))[..., 0]


def uses(tmp_path, units, truth, loss, experiments=("erase",)):
    """The verdicts on a network that holds all the `units`, and reads the first."""
    inputs = torch.cat([torch.stack(units, dim=-1).float(), torch.randn(*units[0].shape, SPARE_UNITS)], dim=-1)
    options = {"controls": False, "experiments": list(experiments), "out": tmp_path}
    return wp.examine(FirstUnit(inputs.shape[-1]), inputs, truth, loss=loss, **options).verdicts


@pytest.fixture(autouse=True)
def _seeded():
    with own_random_state(0):
        yield


def product():
    a, b = torch.randn(2, COUNT)
    return a * b, [a, b], {"a": a, "b": b}


def distance():
    points = torch.randn(COUNT, 2)
    return 2 * (points[:, 0] - points[:, 1]).abs(), [*points.T], {"points": points}


def harmonic():
    angle = 2 * torch.pi * torch.rand(COUNT)
    return (2 * angle).sin(), [angle.cos(), angle.sin()], {"angle": wp.Target(angle, period=2 * torch.pi)}


def maze():
    """A random number for each cell of a grid, beside a rival that has nothing to do with it."""
    x, y = torch.randint(7, (2, COUNT))
    return torch.randn(7, 7)[x, y], [x, y], {"x": x.float(), "y": y.float(), "other": torch.randn(COUNT, 2)}


@pytest.mark.parametrize("world", thorough_except([product, distance, harmonic, maze], distance))
def test_a_bystander_of_a_joint_function_of_the_rivals_is_not_needed(world, tmp_path):
    read, units, rivals = world()
    aside = read + 0.4 * torch.randn(COUNT)
    found = uses(tmp_path, [read, aside, *units], {"aside": aside, **rivals}, lambda out, _: (out - read).square())
    assert found["aside_needed"]["verdict"] == "not supported"


@pytest.mark.thorough
def test_a_target_that_goes_with_a_product_of_its_rivals_is_needed_where_it_is_read(tmp_path):
    joint, units, rivals = product()
    x = joint + 0.6 * torch.randn(COUNT)
    found = uses(tmp_path, [x, joint, *units], {"x": x, **rivals}, lambda out, truth: (out - truth["x"]).square())
    assert found["x_needed"]["verdict"] == "supported"


@pytest.mark.thorough
def test_a_class_that_goes_with_the_parity_of_two_others_is_not_needed(tmp_path):
    a, b = torch.rand(2, COUNT) < 0.5
    aside = a ^ b ^ (torch.rand(COUNT) < 0.1)

    def loss(outputs, truth):
        return binary_cross_entropy_with_logits(8 * outputs - 4, (truth["a"] != truth["b"]).float(), reduction="none")

    found = uses(tmp_path, [a ^ b, aside, a, b], {"aside": aside, "a": a, "b": b}, loss)
    assert found["aside_needed"]["verdict"] == "not supported"


@pytest.mark.thorough
def test_a_bent_code_is_not_credited_to_a_rival_that_goes_with_it(tmp_path):
    read, units, truth = distance()
    aside = read + 0.4 * torch.randn(COUNT)

    def loss(outputs, truth):
        return (outputs - 2 * truth["points"].diff()[:, 0].abs()).square()

    found = uses(tmp_path, [read, aside, *units], truth | {"aside": aside}, loss, ["erase", "swap"])
    assert "has left some of it there" in found["points_needed"]["obstacle"]
    assert found["points_steerable"]["verdict"] == "supported"
    # That share is the plain swap's, and the verdict is about a learned subspace.
    assert "with nothing held" not in found["points_steerable"]["sentence"]


def for_each_step(**truth):
    return {name: wp.Target(values, per_step=True) for name, values in truth.items()}


@pytest.mark.parametrize("lag", thorough_except([1, 3], 1))
def test_a_bystander_of_a_rivals_earlier_step_is_not_needed(lag, tmp_path):
    cue = torch.randn(COUNT, STEPS)
    previous = pad(cue, (lag, -lag))
    aside = previous + 0.4 * torch.randn(COUNT, STEPS)
    truth = for_each_step(aside=aside, cue=cue)
    found = uses(tmp_path, [previous, aside, cue], truth, lambda out, _: (out - previous).square())
    assert found["aside_needed"]["verdict"] == "not supported"


def test_truth_about_a_whole_example_is_not_needed_where_one_step_of_a_rival_is_read(tmp_path):
    cue = torch.randn(COUNT, STEPS)
    aside = cue[:, 1] + 0.4 * torch.randn(COUNT)
    units = [one[:, None].expand_as(cue) for one in (cue[:, 1], aside)]
    truth = {"aside": aside, **for_each_step(cue=cue)}
    found = uses(tmp_path, [*units, cue], truth, lambda out, truth: (out[:, -1] - truth["cue"][:, 1]).square())
    assert found["aside_needed"]["verdict"] == "not supported"


def test_a_velocity_is_needed_although_two_steps_of_the_position_settle_it(tmp_path):
    velocity = torch.randn(COUNT, STEPS)
    truth = for_each_step(velocity=velocity, position=velocity.cumsum(1))
    found = uses(tmp_path, [velocity, velocity.cumsum(1)], truth, lambda out, truth: (out - truth["velocity"]).square())
    assert found["velocity_needed"]["verdict"] == "supported"
    assert found["position_needed"]["verdict"] == "not supported"


def test_values_that_stand_for_missing_ones_do_not_hide_a_use(tmp_path):
    x = torch.randn(COUNT)
    aside, recorded = x + 0.5 * torch.randn(COUNT), x.masked_fill(torch.arange(COUNT) % 40 == 0, -999)

    def loss(outputs, truth):
        return (outputs - truth["x"]).square()

    found = uses(tmp_path, [x, aside], {"x": recorded, "aside": aside}, loss, ["erase", "swap"])
    verdicts = [found[claim]["verdict"] for claim in ("x_needed", "x_steerable", "aside_needed")]
    assert verdicts == ["supported", "supported", "not supported"]


def test_a_few_broken_states_do_not_decide_the_edit(tmp_path):
    x, aside = torch.randn(2, COUNT)
    broken = x.masked_fill(torch.arange(COUNT) % 50 == 0, 1_000)

    def loss(outputs, truth):
        return (outputs.clamp(-4, 4) - truth["x"]).square()

    found = uses(tmp_path, [broken, aside], {"x": x, "aside": aside}, loss)
    assert found["x_needed"]["effect"] == pytest.approx(1, abs=0.3)
    assert found["aside_needed"]["verdict"] == "not supported"


def test_a_target_with_little_weight_in_the_loss_is_needed(tmp_path):
    class Both(FirstUnit):
        def forward(self, inputs):
            return self.code(inputs) @ self.code.weight[:, :2]

    def loss(outputs, truth):
        return (outputs[:, 0] - truth["x"]).square() + 100 * (outputs[:, 1] - truth["y"]).square()

    inputs = torch.randn(COUNT, SPARE_UNITS)
    truth = {"x": inputs[:, 0], "y": inputs[:, 1]}
    results = wp.examine(Both(SPARE_UNITS), inputs, truth, loss=loss, controls=False, experiments="erase", out=tmp_path)
    assert results.verdicts["x_needed"]["verdict"] == "supported"


def test_losses_with_a_large_offset_are_told_apart(tmp_path):
    x = torch.randn(COUNT)
    found = uses(tmp_path, [x], {"x": x}, lambda out, truth: 10_000 + (out - truth["x"]).square())
    assert re.search(r"from 10000 to 1000[01]\.\d", found["x_needed"]["sentence"])


def test_no_share_is_given_where_nothing_is_at_stake(tmp_path):
    unrelated, x = torch.randn(2, COUNT)
    found = uses(tmp_path, [unrelated, x], {"x": x}, lambda out, truth: (out - truth["x"]).square(), ["erase", "swap"])
    for claim in ("x_needed", "x_steerable"):
        assert found[claim]["verdict"] == "inconclusive" and "%" not in found[claim]["sentence"]
