"""Members whose code has a known shape, or is known to hold or not to hold in other conditions."""

import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import worldprobe as wp
from tests.zoo.members import Member, linear, rotation

COUNT, WIDTH, NUISANCES = 1_000, 32, 12


class Table(nn.Module):
    """`code` is a row of the `table` (values, k), beside nuisances of size `loudness`, turned at random."""

    def __init__(self, table, loudness=1.0, reading=None):
        super().__init__()
        turn = rotation(WIDTH)
        self.table = nn.Embedding.from_pretrained(table @ turn[: table.shape[1]])
        self.nuisance = linear(torch.cat([loudness * turn[-NUISANCES:], 0.1 * torch.eye(WIDTH)]).T)
        self.code = nn.Identity()
        self.head = linear(turn[:2] if reading is None else reading @ turn[: table.shape[1]])

    def forward(self, value, noise):
        return self.head(self.code(self.table(value) + self.nuisance(noise)))


def circle(count, harmonic=1):
    radians = 2 * math.pi * harmonic * torch.arange(count) / count
    return torch.stack([radians.cos(), radians.sin()], dim=1)


def quirks(count, size):
    """What each value has of its own."""
    return size * torch.randn(count, 16) / 4


def of_table(table, period, true="", false="", loudness=1.0, reading=None, loss=None, count=COUNT):
    value = torch.randint(len(table), (count,))
    inputs = {"value": value, "noise": torch.randn(count, NUISANCES + WIDTH)}
    experiments = ("decode", "shape", *(["erase", "swap"] if loss else []))
    truth = {"x": wp.Target(value, period=period)}
    network = Table(table, loudness, reading)
    return Member(network, inputs, truth, loss, {"x": true}, {"x": false}, experiments=experiments, sites=["code"])


def a_line():
    return of_table(torch.cat([torch.linspace(-2, 2, 12)[:, None], quirks(12, 1)], 1), None, "decodable ordered")


def a_bent_line():
    """Forty values, on a horseshoe."""
    along = torch.linspace(-1, 1, 40)[:, None]
    return of_table(torch.cat([2 * along, 3 * along**2, quirks(40, 1)], 1), None, "decodable ordered")


def a_circle():
    return of_table(torch.cat([circle(12), quirks(12, 0.7)], 1), 12, "decodable ordered")


def a_faint_circle():
    """The nuisances are thirty times as large."""
    return of_table(circle(12), 12, "decodable ordered", loudness=30)


def a_table_of_angles():
    return of_table(quirks(12, 2), 12, false="ordered")


def a_table_of_numbers():
    return of_table(quirks(12, 2), None, false="ordered")


def a_scrambled_circle():
    return of_table(torch.cat([circle(12)[torch.randperm(12)], quirks(12, 1)], 1), 12, false="ordered")


def clusters_of_neighbours():
    """Each of twelve clusters holds five values in a row, as a code for the month holds the days."""
    return of_table(quirks(12, 2).repeat_interleave(5, dim=0), None, false="ordered")


def low_or_high():
    return of_table(torch.eye(2).repeat_interleave(10, dim=0), None, "decodable", "ordered")


def a_coarse_circle():
    """The clusters of neighbours lie in order."""
    return of_table(circle(12).repeat_interleave(5, dim=0), 60, "decodable ordered")


def a_blurred_line():
    """Noise hides the step from each value to the next."""
    return of_table(torch.linspace(-0.25, 0.25, 40)[:, None].expand(-1, 2) * 0.7, None, "decodable ordered")


def no_code():
    return of_table(torch.zeros(23, 2), 23, false="decodable ordered")


def parity_alone():
    return of_table(circle(12, 6), 12, false="decodable ordered")


def two_fast_circles():
    """Neither identifies the value alone. The outputs are its logits."""
    table = torch.cat([circle(20, 4), circle(20, 5)], dim=1)

    def loss(outputs, truth):
        return cross_entropy(outputs, truth["x"], reduction="none")

    return of_table(table, 20, "decodable needed steerable", "ordered", reading=4 * table, loss=loss)


class Rooms(nn.Module):
    """In each room, `code` is the room's own one of the `offsets` (rooms, d), plus x along its own of the `axes`."""

    def __init__(self, axes, offsets):
        super().__init__()
        self.axes, self.offsets = (nn.Embedding.from_pretrained(one) for one in (axes, offsets))
        self.code, self.head = nn.Identity(), linear(axes[:1])

    def forward(self, x, room, noise):
        return self.head(self.code(x * self.axes(room) + self.offsets(room) + 0.3 * noise))


def of_rooms(axes, offsets, is_general, as_classes=False, count=COUNT):
    x, room = torch.randn(count, 1), torch.randint(len(axes), (count,))
    truth = {"x": wp.Target(x[:, 0] > 0, kind="class") if as_classes else x[:, 0]}
    claims = [{"x": "general"}, {}][:: 1 if is_general else -1]
    inputs = {"x": x, "room": room, "noise": torch.randn(count, WIDTH)}
    options = {"experiments": ("decode", "transfer"), "sites": ["code"], "across": {"room": room}}
    return Member(Rooms(axes, offsets), inputs, truth, None, *claims, **options)


def a_shared_axis():
    """The rooms differ, but in other directions."""
    turn = rotation(WIDTH)
    return of_rooms(turn[:1].expand(2, -1), turn[1:3], True)


def a_shared_axis_of_classes():
    turn = rotation(WIDTH)
    return of_rooms(turn[:1].expand(4, -1), turn[1:5], True, as_classes=True)


def an_axis_for_each_room():
    return of_rooms(rotation(WIDTH)[:2], torch.zeros(2, WIDTH), False)


def one_room_apart():
    """Two rooms share an axis, and the third has its own."""
    return of_rooms(rotation(WIDTH)[[0, 0, 1]], torch.zeros(3, WIDTH), False, as_classes=True)


def one_of_many_rooms_apart():
    """The mean over the rooms that are held out together hides it."""
    return of_rooms(rotation(WIDTH)[[1] + [0] * 31], torch.zeros(32, WIDTH), False, count=6_000)


def many_rooms_alike():
    return of_rooms(rotation(WIDTH)[[0] * 32], torch.zeros(32, WIDTH), True, count=3_000)


def quiet_rooms_apart():
    """With so little noise, a probe's stray weights sort the other room's classes, rightly or wrongly."""
    member = of_rooms(rotation(WIDTH)[:2], torch.zeros(2, WIDTH), False, as_classes=True)
    member.inputs["noise"] *= 0.02
    return member


def a_shifted_axis():
    turn = rotation(WIDTH)
    return of_rooms(turn[:1].expand(2, -1), torch.stack([0 * turn[0], 2 * turn[0] + 2 * turn[1]]), False)


GEOMETRY = [
    a_line,
    a_bent_line,
    a_circle,
    a_faint_circle,
    a_table_of_angles,
    a_table_of_numbers,
    a_scrambled_circle,
    clusters_of_neighbours,
    low_or_high,
    a_coarse_circle,
    a_blurred_line,
    no_code,
    parity_alone,
    two_fast_circles,
    a_shared_axis,
    a_shared_axis_of_classes,
    an_axis_for_each_room,
    one_room_apart,
    one_of_many_rooms_apart,
    many_rooms_alike,
    quiet_rooms_apart,
    a_shifted_axis,
]
