"""Activations of known answer, tidy and awkward, for the six standard claims. They go through the real study.

A case draws its data from a seed, and says which claims are true of it. One that is in neither list is not judged.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

import worldprobe as wp
from worldprobe.core.claims import judge
from worldprobe.core.fingerprints import content_key
from worldprobe.core.sites import changed_rows
from worldprobe.store.activations import in_memory
from worldprobe.store.findings import Findings


class Arrays(wp.Subject):
    """One site. `twin` draws an untrained network's states from a generator, and `head` turns states into outputs.

    `shown` stands for both its inputs and its outputs, as controls.
    """

    sites = ("states",)

    def __init__(self, states, twin=None, shown=None, head=None):
        self.states, self.twin, self.shown, self.head = torch.as_tensor(states).float(), twin, shown, head

    @property
    def key(self):
        return content_key(self.states)

    def read(self, dataset):
        return {"states": self.states[dataset.numbers]}

    def capture(self, dataset, prefix):
        return in_memory(dataset.rows, self.read(dataset), "given")

    def untrained(self, seed):
        return self.twin and self.twin(np.random.default_rng(seed))

    def embeddings(self):
        return self.outputs()

    def outputs(self):
        return None if self.shown is None else Arrays(self.shown)

    def run(self, dataset, interventions=()):
        states = self.states[dataset.numbers]
        for one in interventions:
            states = changed_rows(one.change, states, torch.arange(len(states)))
        return self.head(states, dataset.numbers) if self.head else states


class Layer(Arrays):
    """A random layer of 64 units, whose `inputs` (n, d) are known."""

    def __init__(self, draw, inputs):
        width = inputs.shape[1]
        super().__init__(np.tanh(inputs @ normal(draw, width, 64) / (3 * width) ** 0.5 + 0.1 * normal(draw, 64)))
        self.inputs = Arrays(inputs)

    def history(self):
        return self.inputs


def normal(draw, *shape):
    return draw.standard_normal(shape, dtype=np.float32)


def embedded(draw, code, width):
    """A `code` (n, k) along random orthogonal directions, with unit noise in all others."""
    code = code.reshape(len(code), -1).astype(np.float32)
    basis, noise = np.linalg.qr(normal(draw, width, code.shape[1]))[0], normal(draw, len(code), width)
    return noise + (code - noise @ basis) @ basis.T


def noisy(draw, values, r2):
    """Of variance 1, as the `values` are, and explaining the share `r2` of them."""
    return r2**0.5 * values + (1 - r2) ** 0.5 * normal(draw, *values.shape)


def linear(draw, rows=2_000, width=32, r2=0.9):
    y = normal(draw, rows)
    return Arrays(embedded(draw, noisy(draw, y, r2), width)), y, {}


def with_controls(draw, rows=2_000, width=32, r2=0.9, twin_r2=0.4, spread=0.0, shown_r2=0.4):
    """Each twin's R² is drawn about `twin_r2`. If `r2` is None, so is the model's."""
    y = normal(draw, rows)

    def network(own, r2=None):
        r2 = np.clip(twin_r2 + spread * own.normal(), 0, 1) if r2 is None else r2
        return Arrays(embedded(own, noisy(own, y, r2), width))

    return Arrays(network(draw, r2).states, network, noisy(draw, y, shown_r2)[:, None]), y, {}


def heavy_tails(draw, r2):
    """Each row has a size of its own, as in Student's distribution with 3 degrees of freedom."""
    subject, y, _ = linear(draw, r2=r2)
    sizes = (3 / draw.chisquare(3, (2, len(y)))) ** 0.5
    return Arrays(subject.states * torch.from_numpy(sizes[0, :, None])), y * sizes[0 if r2 else 1], {}


def unequal_groups(draw, r2):
    """150 groups whose sizes span two orders of magnitude. Most of the variance lies between them."""
    groups = np.repeat(np.arange(150), draw.lognormal(2, 1, 150).astype(int) + 1)
    subject, y, _ = linear(draw, 150, r2=r2)
    within, offsets, _ = linear(draw, len(groups), r2=0)
    return Arrays(subject.states[groups] + 0.3 * within.states), y[groups] + 0.3 * offsets, {"groups": groups}


def series(draw, rows, width, memory):
    """Of unit steps. With a `memory` of 1 they are random walks."""
    values = normal(draw, rows, width)
    for row in range(1, rows):
        values[row] += memory * values[row - 1]
    return values


def drifting(draw, memory=1.0, noise=0.0, by_time=False, is_held=False, rows=400):
    y, states = series(draw, rows, 1, memory)[:, 0], series(draw, rows, 32, memory)
    states[:, 0] = y if is_held else states[:, 0]
    return Arrays(states + noise * normal(draw, rows, 32)), y, {"time": np.arange(rows)} if by_time else {}


def clock(draw):
    subject, _, _ = drifting(draw)
    return subject, np.arange(400.0), {}


def shuffled_walks(draw, noise=0.0, as_classes=False, is_held=False, width=16):
    """A recording of 1,000 frames, in a random order."""
    inputs, y = series(draw, 1_000, width, 1) / 15, series(draw, 1_000, 1, 1)[:, 0]
    y, order = inputs[:, 0] if is_held else y, draw.permutation(1_000)
    y = (y > np.median(y)).astype(str) if as_classes else y
    return Layer(draw, inputs[order] + noise * normal(draw, 1_000, width)), y[order], {}


def squares(draw):
    """Independent pictures of a square, whose pixels give its place only to the nearest one."""
    places, pixels = draw.uniform(0, 11, (1_000, 1, 2)), np.indices((12, 12)).reshape(2, -1).T
    is_inside = np.abs(places - pixels).max(axis=2) < 2
    images = is_inside * draw.uniform(1, 3, (1_000, 1)) + draw.uniform(0, 1, (1_000, 1))
    return Layer(draw, images), places[:, 0, 0], {}


def shown_things(draw, noise, classes=0, is_held=False):
    """40 things, each shown 25 times with noise."""
    things, thing = normal(draw, 40, 8 if is_held else 32), draw.permutation(1_000) % 40
    labels = things[:, 0] if is_held else (np.arange(40) % classes).astype(str) if classes else normal(draw, 40)
    return Layer(draw, things[thing] + noise * normal(draw, 1_000, things.shape[1])), labels[thing], {}


def few_causes(draw, causes, input_noise=0.0, noise=0.0):
    """Independent inputs of 20 numbers, which lie on a curved line or surface."""
    places = draw.uniform(-2, 2, (1_000, causes))
    inputs = np.sin(places @ normal(draw, causes, 20) + normal(draw, 20)) + input_noise * normal(draw, 1_000, 20)
    return Layer(draw, inputs), places[:, 0] + noise * normal(draw, 1_000), {}


def few_states(draw):
    """Independent inputs, of which the network keeps four signs."""
    subject = Layer(draw, normal(draw, 1_000, 12))
    codes = (subject.inputs.states[:, :4] > 0).numpy() @ [1, 2, 4, 8]
    subject.states = torch.from_numpy(normal(draw, 16, 32)[codes])
    return subject, codes.astype(float), {}


def directions(draw, count):
    """A few stimuli, each shown often with noise. The target is their cosine and sine."""
    angle = 2 * np.pi * (draw.permutation(1_000) % count) / count
    circle = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return Layer(draw, circle @ normal(draw, 2, 16) + 0.1 * normal(draw, 1_000, 16)), circle, {}


def sorted_rows(draw):
    subject, y, _ = linear(draw, 400)
    return Arrays(subject.states[y.argsort()]), np.sort(y), {}


def copies(draw, things=100, jitter=1e-4, classes=0, cut=False):
    """Things with random labels, each several times."""
    thing = draw.permutation(np.arange(400) % things)
    labels = draw.integers(classes, size=things).astype(str) if classes else draw.permutation(things) / things
    split = {"groups": thing, "split": wp.split_clusters(range(400), int(draw.integers(1e6)))} if cut else {}
    return Arrays(normal(draw, things, 128)[thing] + jitter * normal(draw, 400, 128)), labels[thing], split


def surface(draw):
    """Place cells with no noise. Neighbours are alike, and are no copies."""
    places, centres = draw.random((600, 1, 2)), draw.random((64, 2))
    return Arrays(np.exp(-40 * np.square(places - centres).sum(axis=2))), places[:, 0], {}


def bent_surface(draw):
    """A dot on a grid of pixels, seen through a random layer. Its edges lie apart from the rest."""
    places, pixels = draw.uniform(0, 7, (600, 1, 2)), np.indices((8, 8)).reshape(2, -1).T
    images = np.exp(-np.square(places - pixels).sum(axis=2))
    return Arrays(np.maximum(images @ normal(draw, 64, 128) + normal(draw, 128), 0)), places[:, 0, 0], {}


def ring(draw, width):
    angle = draw.uniform(0, 2 * np.pi, 2_000)
    return Arrays(embedded(draw, 2**0.5 * np.stack([np.cos(angle), np.sin(angle)], axis=1), width)), angle, {}


def product(draw, rows=2_000, width=32, share=0.2, noise=0.1):
    """The `share` of the target is a product of two directions."""
    code = normal(draw, rows, 4)
    y = (1 - share - noise) ** 0.5 * code[:, 0] + share**0.5 * code[:, 1] * code[:, 2] + noise**0.5 * code[:, 3]
    return Arrays(embedded(draw, code[:, :3], width)), y, {}


def strong_code(draw, share):
    """As in a language model, the states' variance falls off over 256 directions, and the code is in the strongest.

    The `share` of the target is a product of two of them.
    """
    components = normal(draw, 2_000, 256)
    linear_part, product_part = components[:, :8].sum(axis=1) / 8**0.5, components[:, 2] * components[:, 5]
    y = (0.7 - share) ** 0.5 * linear_part + share**0.5 * product_part + 0.3**0.5 * normal(draw, 2_000)
    return Arrays(components / np.arange(1, 257) ** 0.5 @ np.linalg.qr(normal(draw, 256, 256))[0]), y, {}


def rare_class(draw, apart):
    is_rare = draw.random(2_000) < 0.02
    return Arrays(embedded(draw, normal(draw, 2_000) + apart * is_rare, 32)), is_rare.astype(str), {}


def ordered_classes(draw):
    codes = draw.integers(8, size=1_000)
    return Arrays(embedded(draw, normal(draw, 1_000) + 8 * codes, 32)), codes.astype(str), {}


def tight_classes(draw):
    codes = draw.integers(5, size=400)
    return Arrays(normal(draw, 5, 32)[codes] + 0.05 * normal(draw, 400, 32)), codes.astype(str), {}


def spoiled(draw, part, factor=1_000):
    subject, y, _ = linear(draw, 400)
    rows = draw.choice(400, 4, replace=False)
    if part == "rows":
        subject.states[rows] *= factor
    elif part == "cells":
        subject.states[rows, draw.integers(32, size=4)] = factor
    elif part == "the code":
        subject.states[:, 0] = torch.from_numpy(noisy(draw, y, 0.9))
        subject.states[:, 1:] = torch.from_numpy(normal(draw, 400, 31))
        subject.states[draw.choice(400, 12, replace=False), 0] = -999
    elif part == "unit":
        subject.states = torch.cat([subject.states, 1e6 * torch.from_numpy(normal(draw, 400, 1))], dim=1)
    else:
        y[rows[:2]] = -999
    return subject, y, {}


def sparse_code(draw, corrupt=0):
    """One unit fires in 8% of the rows, and holds the target there. So many other rows are `corrupt`."""
    states, y, fires = normal(draw, 3_000, 8), 0.7 * normal(draw, 3_000), draw.random(3_000) < 0.08
    y[fires] = draw.choice([-2, 2], fires.sum())
    states[fires, 0] += 10 * y[fires]
    states[draw.choice(3_000, corrupt, replace=False)] *= 1e4
    return Arrays(states), y, {}


def rare_jump(draw, at_both_ends=False):
    """The target jumps by 30 in 3% of the rows, where one unit is large."""
    states = normal(draw, 2_000, 8)
    jumps = np.abs(states[:, 1]) > 2.2 if at_both_ends else states[:, 1] > 1.9
    return Arrays(states), states[:, 0] + 30 * jumps, {}


def spoiled_twins(draw):
    """They hold as much as the model, and 3% of their rows are huge."""
    subject, y, _ = with_controls(draw, 1_000, twin_r2=0.9)
    sizes, draw_twin = torch.from_numpy(np.where(draw.random((1_000, 1)) < 0.03, 50, 1)), subject.twin
    subject.twin = lambda own: Arrays(draw_twin(own).states * sizes)
    return subject, y, {}


def reader(draw, share, rows=1_000, width=16):
    """The site holds the target. The output takes that `share` of it from there, and the rest by another way."""
    y = normal(draw, rows)
    basis = torch.from_numpy(np.linalg.qr(normal(draw, width, width))[0])
    held = torch.from_numpy(np.column_stack([noisy(draw, y, 0.98), normal(draw, rows, width - 1)])).float()
    elsewhere = torch.from_numpy(noisy(draw, y, 0.98)).float()

    def head(states, numbers):
        return share * (states @ basis.T)[:, :1] + (1 - share) * elsewhere[numbers, None]

    def twin(own):
        weights = torch.from_numpy(normal(own, width, 1)) / width**0.5
        return Arrays(embedded(own, noisy(own, y, 0.2), width), head=lambda states, _: states @ weights)

    return Arrays(held @ basis, twin, head=head), y, {}


def squared_error(outputs, truth):
    return (outputs[:, 0] - truth["y"]).square()


@dataclass(frozen=True)
class Case:
    """Its `true` claims must be supported in nine seeds of ten if it is `realistic`."""

    make: object
    true: str = ""
    false: str = ""
    realistic: bool = False
    claims: dict = field(init=False)

    def __post_init__(self):
        claims = dict.fromkeys(self.true.split(), True) | dict.fromkeys(self.false.split(), False)
        object.__setattr__(self, "claims", claims)


CASES = {
    "a linear code": Case(with_controls, "decodable linear learned beyond_inputs beyond_output", realistic=True),
    "1,200 rows of 24, R² 0.8": Case(partial(linear, rows=1_200, width=24, r2=0.8), "decodable linear"),
    "100 rows of 16": Case(partial(linear, rows=100, width=16), "decodable linear"),
    "100 rows of 4,096": Case(partial(linear, rows=100, width=4_096), "decodable"),
    "500 rows of 4,096": Case(partial(linear, rows=500, width=4_096), "decodable"),
    "10,000 rows of 128": Case(partial(linear, rows=10_000, width=128, r2=0.1), "decodable"),
    "noise, 100 rows of 16": Case(partial(linear, rows=100, width=16, r2=0), false="decodable"),
    "noise, 2,000 rows of 32": Case(partial(linear, r2=0), false="decodable linear"),
    "noise, 500 rows of 4,096": Case(partial(linear, rows=500, width=4_096, r2=0), false="decodable"),
    "R² 0.045, 2,000 rows": Case(partial(linear, width=16, r2=0.045), false="decodable"),
    "R² 0.045, 10,000 rows": Case(partial(linear, rows=10_000, width=16, r2=0.045), false="decodable"),
    "R² 0.07, 2,000 rows": Case(partial(linear, width=16, r2=0.07), "decodable"),
    "heavy tails": Case(partial(heavy_tails, r2=0.9), "decodable linear"),
    "heavy tails, noise": Case(partial(heavy_tails, r2=0), false="decodable"),
    "unequal groups": Case(partial(unequal_groups, r2=0.9), "decodable"),
    "unequal groups, noise": Case(partial(unequal_groups, r2=0), false="decodable"),
    "unrelated walks": Case(drifting, false="decodable"),
    "unrelated walks, noisy": Case(partial(drifting, noise=15), false="decodable"),
    "unrelated slow series": Case(partial(drifting, memory=0.9), false="decodable"),
    "unrelated walks and a clock": Case(clock, false="decodable"),
    "unrelated walks, split by time": Case(partial(drifting, by_time=True), false="decodable"),
    "a slow code, split by time": Case(
        partial(drifting, memory=0.9, noise=0.5, by_time=True, is_held=True, rows=1_000), "decodable", realistic=True
    ),
    "rows sorted by the target": Case(sorted_rows, "decodable", realistic=True),
    "a smooth surface": Case(surface, "decodable", realistic=True),
    "a bent surface": Case(bent_surface, "decodable", realistic=True),
    "shuffled walks": Case(shuffled_walks, false="decodable"),
    "shuffled walks, noisy": Case(partial(shuffled_walks, noise=0.2), false="decodable"),
    "shuffled walks, two classes": Case(partial(shuffled_walks, as_classes=True), false="decodable"),
    "shuffled walks in four dimensions": Case(partial(shuffled_walks, width=4), false="decodable"),
    "pictures of a square": Case(squares, "decodable", realistic=True),
    "a code in shuffled walks": Case(partial(shuffled_walks, is_held=True), "decodable"),
    "inputs on a line": Case(partial(few_causes, causes=1, noise=1), "decodable", realistic=True),
    "inputs near a surface": Case(partial(few_causes, causes=2, input_noise=0.1), "decodable", realistic=True),
    "sixteen states": Case(few_states, "decodable", realistic=True),
    "four directions": Case(partial(directions, count=4), "decodable", realistic=True),
    "twelve directions": Case(partial(directions, count=12), "decodable", realistic=True),
    "a code in copied inputs": Case(partial(shown_things, noise=0.1, is_held=True), "decodable", realistic=True),
    "copied inputs": Case(partial(shown_things, noise=0.1), false="decodable"),
    "copied inputs, mostly noise": Case(partial(shown_things, noise=1.5), false="decodable"),
    "copied inputs, mostly noise, classes": Case(partial(shown_things, noise=1.2, classes=2), false="decodable"),
    "near copies": Case(copies, false="decodable"),
    "loose copies, two classes": Case(partial(copies, jitter=0.5, classes=2), false="decodable"),
    "looser copies, three classes": Case(partial(copies, jitter=0.8, classes=3), false="decodable"),
    "twelve repeated names": Case(partial(copies, things=12, jitter=0.1), false="decodable"),
    "twelve noisy names": Case(partial(copies, things=12, jitter=2), false="decodable"),
    "a split through groups": Case(partial(copies, jitter=1.5, cut=True), false="decodable"),
    "a ring among 16": Case(partial(ring, width=16), "decodable", "linear"),
    "a ring among 256": Case(partial(ring, width=256), "decodable", "linear"),
    "a product of 0.2 among 128": Case(partial(product, width=128, noise=0.3), false="linear"),
    "a product of 0.06": Case(partial(product, share=0.06), false="linear"),
    "a product of 0.06, noisy": Case(partial(product, width=16, share=0.06, noise=0.4), false="linear"),
    "a code in strong directions": Case(partial(strong_code, share=0), "linear", realistic=True),
    "a product of 0.07 in strong directions": Case(partial(strong_code, share=0.07), false="linear"),
    "a class of 2%": Case(partial(rare_class, apart=8), "decodable", realistic=True),
    "a class of 2%, noise": Case(partial(rare_class, apart=0), false="decodable"),
    "eight classes on a line": Case(ordered_classes, "decodable linear"),
    "five tight classes": Case(tight_classes, "decodable", realistic=True),
    "four huge rows": Case(partial(spoiled, part="rows"), "decodable", realistic=True),
    "four large rows": Case(partial(spoiled, part="rows", factor=5), "decodable", realistic=True),
    "four huge cells": Case(partial(spoiled, part="cells"), "decodable", realistic=True),
    "a huge unit": Case(partial(spoiled, part="unit"), "decodable", realistic=True),
    "two targets of -999": Case(partial(spoiled, part="targets"), "decodable", realistic=True),
    "-999 in the unit of the code": Case(partial(spoiled, part="the code"), "decodable", realistic=True),
    "a sparse code": Case(sparse_code, "decodable", realistic=True),
    "a sparse code and huge rows": Case(partial(sparse_code, corrupt=9), "decodable", realistic=True),
    "a rare jump": Case(rare_jump, false="linear"),
    "a rare jump at both ends": Case(partial(rare_jump, at_both_ends=True), false="linear"),
    "twins with huge rows": Case(spoiled_twins, false="learned"),
    "one more untrained draw": Case(partial(with_controls, r2=None, twin_r2=0.6, spread=0.05), false="learned"),
    "one more of widely spread draws": Case(partial(with_controls, r2=None, twin_r2=0.6, spread=0.15), false="learned"),
    "leads of 0.018": Case(
        partial(with_controls, twin_r2=0.882, shown_r2=0.882), false="learned beyond_inputs beyond_output"
    ),
    "leads of 0.04": Case(partial(with_controls, twin_r2=0.86, shown_r2=0.86), "learned beyond_inputs beyond_output"),
    "a learned code that the inputs show": Case(partial(with_controls, shown_r2=0.9), "learned", "beyond_inputs"),
    "a code beyond the inputs that twins have": Case(partial(with_controls, twin_r2=0.9), "beyond_inputs", "learned"),
    "a code that is used": Case(partial(reader, share=1), "needed steerable", realistic=True),
    "a code that is hardly used": Case(partial(reader, share=0.09), false="needed steerable"),
}


def verdicts_of(name, seed, **given):
    """For each claim that the case has an answer to. The dataset is also `given` these arguments."""
    subject, values, layout = CASES[name].make(np.random.default_rng([seed, *name.encode()]))
    layout |= given
    dataset, claims = wp.Dataset(None, {"y": values}, **layout), wp.standard_claims("y", use=True)
    study = wp.Study("awkward", dataset, experiments=wp.standard_experiments(squared_error), claims=claims)
    context, verdicts = wp.Context(study, subject, Path(), seed), {}
    for kind in CASES[name].claims:
        claim = claims[f"y_{kind}"]
        log = wp.MeasurementLog(Findings(), {"experiment": claim.experiment})
        if claim.experiment != "decode":
            context.outcome = study.experiments[claim.experiment].run(context, log)
        verdicts[kind] = judge(kind, claim, claim.evidence(context), log, "rows")
    return verdicts
