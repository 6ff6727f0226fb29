"""A subject of a user's own, with a number planted at one of its sites, and a study of it."""

import numpy as np

import worldprobe as wp

ROWS, WIDTH = 400, 12
INPUTS = np.random.default_rng(0).normal(size=(ROWS, 40)).astype(np.float32)


class Network:
    """It has only what a subject must have, and a twin. `gain` is in no key."""

    sites = ("early", "late")

    def __init__(self, strength=3.0, seed=0):
        self.key, self.strength, self.gain = {"strength": strength, "seed": seed}, strength, 1.0
        self.batches_read = []

    def read(self, dataset):
        self.batches_read.append(len(dataset))
        early, late = dataset.inputs[:, 1 : 1 + WIDTH], dataset.inputs[:, -WIDTH:].copy()
        late[:, 2] += self.strength * dataset.inputs[:, 0]
        return {"early": early, "late": self.gain * late}

    def untrained(self, seed):
        return Network(0.0, seed + 1)


def dataset(**options):
    return wp.Dataset(INPUTS, {"height": INPUTS[:, 0]}, **options)


def study(**options):
    return wp.Study("heights", dataset(), **options)


def verdicts(results):
    return {name: found["verdict"] for name, found in results.verdicts.items()}
