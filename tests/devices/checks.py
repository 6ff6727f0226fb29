"""What test_standin.py measures. It runs in a process of its own, since the stand-in cannot be uninstalled."""

import gc
import logging
import os
import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import worldprobe as wp
from tests.devices import calls, standin
from tests.devices.arithmetic import Arithmetic
from tests.devices.calls import ABOVE, BELOW, language_model, new_folder, noise, perceptron, squared_error
from tests.tiny import tiny_model
from tests.walkers import examination, stored_walker
from worldprobe.analysis import RidgeSearch
from worldprobe.analysis.ridge_path import RidgePath
from worldprobe.core import costs
from worldprobe.machine.fitting import fitting_on
from worldprobe.subjects.language import untrained
from worldprobe.subjects.twins import deferred

DEVICE = standin.NAME


def start():
    standin.install()
    logging.getLogger("worldprobe").setLevel(logging.ERROR)


@contextmanager
def like(kind):
    """`mps` has no float64, and `default` is a GPU that `torch.set_default_device` has been given."""
    standin.rules.float64 = "mps" not in kind
    standin.refusals.clear()
    torch.set_default_device(DEVICE if "default" in kind else None)
    try:
        yield
    finally:
        torch.set_default_device(None)
        standin.rules.float64 = True
    # Some measurements take any error for the network's refusal of an input, and would hide a fault of ours.
    assert not standin.refusals, standin.refusals[0]


def error_of(name, kind):
    calls.on_the_cpu(name)
    with like(kind):
        return calls.error_of(name, DEVICE)


def _study_of_a_perceptron():
    network = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 2)).to(DEVICE)
    X = noise(400, 4)
    return {"network": network, "inputs": X, "truth": {"place": X[:, :2]}, "loss": squared_error, "sites": "1"}


def _study_of_the_walker():
    return examination("walls", stored_walker("walls").to(DEVICE), 400)


def _study_of_a_language_model():
    network = tiny_model(hidden_size=128, intermediate_size=256, head_dim=32, num_hidden_layers=2)
    lm = wp.load_model(network.model, network.tokenizer, device=DEVICE)
    texts = [f"{first}. {second}" for first in ABOVE[:5] for second in ABOVE + BELOW]
    truth = {"side": wp.Target(calls.SIDE * 5, kind="class")}
    return {"network": lm, "inputs": texts, "truth": truth, "loss": calls.names_the_side}


STUDIES = {"perceptron": _study_of_a_perceptron, "walker": _study_of_the_walker, "language": _study_of_a_language_model}


def arithmetic_of(study, kind="cuda", **options):
    """Of `examine`. The products that time the device for the estimate are no part of the study."""
    torch.manual_seed(0)
    given = STUDIES[study]()
    with like(kind), patch.object(costs, "matmul_rate", lambda *_: 1e10), Arithmetic() as counted:
        wp.examine(**given, twins=1, out=new_folder(), **options)
    return counted


def share_on_the_device(study):
    operations = arithmetic_of(study).operations
    return operations[DEVICE] / operations.total()


def _reading_texts(rows):
    wp.capture(language_model(DEVICE), ABOVE[:rows], 1)


def _scoring_under_an_edit_of_each(rows):
    with wp.intervene(language_model(DEVICE), 1, at=-1, replace=noise(rows, 32)):
        wp.score(language_model(DEVICE), ABOVE[:rows], [" above"] * rows)


def _fitting_ridge(rows):
    X = noise(60 * rows, 40).to(DEVICE)
    wp.scan(X, wp.Dataset(X, {"place": X[:, :2]}))["place"].score()


def _training_a_subspace(rows):
    X = noise(20 * rows, 4)
    options = {"sites": "1", "ranks": 2, "steps": 3, "batch_size": rows, "controls": False}
    wp.fit_subspace(perceptron(DEVICE), X, {"place": X[:, :2]}, squared_error, **options)


def _training_a_subspace_of_a_language_model(rows):
    options = {"sites": 1, "ranks": 1, "steps": 3, "batch_size": rows, "controls": False}
    wp.fit_subspace(language_model(DEVICE), ABOVE + BELOW, {"side": calls.SIDE}, calls.names_the_side, **options)


BATCHED = {
    "capture": _reading_texts,
    "score": _scoring_under_an_edit_of_each,
    "ridge": _fitting_ridge,
    "subspace": _training_a_subspace,
    "language subspace": _training_a_subspace_of_a_language_model,
}


def waits(work, rows):
    """For each line of ours, how often it makes the host wait: for a value, or for a copy in either direction."""
    torch.manual_seed(0)
    standin.places.clear()
    BATCHED[work](rows)
    return Counter(standin.places)


def _state_of_the_process():
    backends = torch.backends
    return {
        "random": [torch.get_rng_state().tolist(), standin._random.get_state().tolist(), random.getstate()],
        "numpy": np.random.get_state()[1].tolist(),
        "environment": dict(os.environ),
        "cudnn": [backends.cudnn.enabled, backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision],
        "modes": [torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_device()],
    }


def changed_by_a_study():
    """The names of the parts of the process's state that differ after a search with a twin, through an RNN."""
    network, x = calls.Packing().to(DEVICE), noise(60, 3, 2)
    inputs = {"x": x, "lengths": torch.full((60,), 3)}
    before = _state_of_the_process()
    wp.fit_subspace(network, inputs, {"place": x[:, 0]}, squared_error, sites="rnn", ranks=2, steps=2)
    return [name for name, state in _state_of_the_process().items() if state != before[name]]


class _Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.state, self.head = nn.Linear(6, 16), nn.Identity(), nn.Linear(16, 2)
        self.gain = 0.0

    def forward(self, x):
        return self.head(self.state(self.embed(x[:, :6]) + self.gain * x[:, 6:]))


def scores_before_and_after_a_small_change():
    """The change moves the states by about 1%, and no weight shows it. Both runs go to one folder."""
    torch.manual_seed(0)
    network, out, scores = _Leaky().to(DEVICE), new_folder(), []
    x = torch.cat([noise(120, 6), noise(120, 1, seed=1) / 4], dim=1)
    for network.gain in (0.0, 0.02):
        results = wp.examine(network, x, {"z": x[:, 6]}, sites="state", controls=False, experiments="decode", out=out)
        scores.append(float(results.measurements.query("probe == 'ridge' and metric == 'r2'")["value"].iloc[0]))
    return scores


def ridge_on_the_device(case, kind):
    """The dtype in which the Gram matrix is summed, and how far the readings are from the CPU's."""
    X = noise(3_000, 24)
    Y = X[:, :2] + 0.1 * noise(3_000, 2, seed=1)
    if case == "collinear":  # The target lies in a difference that float32 sums would lose.
        X[:, :2] = X[:, 2:4] + 1e-3 * X[:, :2]
    if case == "huge and constant units":
        X[:, 5:7], X[:, 7] = 1e3 * X[:, 5:7] + 1e4, 3
    numbers = torch.arange(len(X))

    def stream():
        return zip(numbers.split(1_000), X.split(1_000), strict=True)

    def readings():
        return RidgeSearch().fit(stream, numbers < 2_400, numbers >= 2_400, {0: Y})[0].probe.predict(X)

    wanted = readings()
    with like(kind), fitting_on(DEVICE):
        solver = RidgePath(Y)
        solver.add(stream)
        return str(solver._gram.dtype), float((readings() - wanted).norm() / wanted.norm())


def twins_held_after_many_draws():
    """How many twins a claim draws, and how many copies of the network's first layer are then on the device."""
    torch.manual_seed(0)
    X, found = noise(200, 4), []

    def measure(context, log):
        def scored(twin):
            return twin.scan().merit(), twin.scan().score()

        # So wide a spread leaves the verdict to further draws.
        wp.against_twins(context, context.model.scan().score(), scored, smallest=-0.1, spread=10)
        gc.collect()
        layers = [one for one in gc.get_objects() if type(one) is nn.Linear and one.out_features == 17]
        found.extend([1 + len(context._further_twins), len(layers)])
        twin = context.controls["untrained"]
        for site, again in twin.subject.sample(context.model.dataset()).items():
            torch.testing.assert_close(again[0], twin.read().states(site)[0])

    study = wp.Study("twins", wp.Dataset(X, {"place": X[:, :2]}), experiments={"measure": measure}, claims={})
    wp.run(study, nn.Sequential(nn.Linear(4, 17), nn.Tanh(), nn.Linear(17, 2)).to(DEVICE), out=new_folder())
    return found


def twin_on_the_device(free):
    """With so many bytes `free`: the bytes of weights that the twin is sent, those that it holds, and its states."""
    lm = language_model(DEVICE)
    with (
        patch.object(deferred, "_FEWEST_ENTRIES", 512),
        patch.object(untrained, "free_memory", lambda _: SimpleNamespace(size=free)),
    ):
        standin.counts.clear()
        twin = untrained.untrained_twin(lm, seed=1)
    sent = standin.counts["to device bytes"]
    states = wp.capture(twin, ABOVE[:3], 2)[2]
    held = sum(weight.nbytes for weight in twin.model.parameters() if not weight.is_meta)
    size = sum(weight.nbytes for weight in lm.model.parameters())
    return sent / size, held / size, states.numpy()
