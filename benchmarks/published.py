"""Published networks, as their authors wrote them and at default settings.

python -m benchmarks.published FOLDER [ring ring-and-context ring-across torus timer clock pizza]

FOLDER holds `outside.py`, with the networks and their trials, and the weights. Those are not ours to distribute.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch
from sklearn.linear_model import Ridge
from torch.nn.functional import cross_entropy

import worldprobe as wp

WALKS, WALK_STEPS, TRIALS = 400, 50, 400


def position_loss(outputs, truth):
    angles = torch.deg2rad(truth["position"])
    wanted = torch.stack([angles.cos(), angles.sin()], dim=3).flatten(2)
    return (outputs[0].transpose(0, 1) - wanted).square().mean(dim=2)


def integrator(outside, name):
    """Low, Giocomo and Williams (2023). It gives the cosine and the sine of each angle, with the steps first."""
    inputs, degrees, _ = outside["walks"](WALKS, WALK_STEPS, dimensions={"ring": 1, "torus": 2}[name])
    truth = {"position": wp.Target(degrees, per_step=True, period=360)}
    return outside["integrator"](name), inputs, truth, {"loss": position_loss}


def ring_and_context(outside, _):
    """The ring with its whole state as the truth, and with the rule by which that moves."""
    inputs, degrees, context = outside["walks"](WALKS, WALK_STEPS)
    truth = {
        "position": wp.Target(degrees, per_step=True, period=360),
        "context": wp.Target(context, per_step=True, kind="class"),
    }

    def loss(outputs, truth):
        wrong_context = cross_entropy(outputs[1].permute(1, 2, 0), truth["context"], reduction="none")
        return position_loss(outputs, truth) + wrong_context

    def transition(truth, inputs):
        _, velocity, cues = inputs
        context = cues.argmax(dim=1).where(cues.any(dim=1), truth["context"])
        return {"position": (truth["position"] + torch.rad2deg(velocity)) % 360, "context": context}

    return outside["integrator"]("ring"), inputs, truth, {"loss": loss, "transition": transition}


def timer(outside, _):
    """Beiran and others (2023). It has noise at every step."""
    pulses, interval = outside["intervals"](TRIALS)
    return outside["timer"](), pulses, {"interval": interval}, {"loss": outside["ramp_loss"]}


def ring_across(outside, _):
    """The ring's transfer between its contexts, after that of a plain script on the same walks and split."""
    # The walks of the seeds 0 to 2 have steered the choice of the penalty.
    inputs, degrees, context = outside["walks"](WALKS, WALK_STEPS, seed=3)
    network, truth = outside["integrator"]("ring"), {"position": wp.Target(degrees, per_step=True, period=360)}
    split = wp.split_clusters(range(WALKS), seed=0)
    with torch.no_grad():
        states = network(inputs[0], *(one.transpose(0, 1) for one in inputs[1:]))[2].transpose(0, 1)
    circle = torch.cat([degrees.deg2rad().cos(), degrees.deg2rad().sin()], dim=2)
    is_test = torch.from_numpy(split == "test")[:, None]
    for held_out in (0, 1):
        fitted, tested = ~is_test & (context != held_out), is_test & (context == held_out)
        probes = {alpha: Ridge(alpha).fit(states[fitted].double(), circle[fitted]) for alpha in (0.01, 1, 100)}
        scores = [f"{one.score(states[tested], circle[tested]):.2f} at {alpha}" for alpha, one in probes.items()]
        print(f"A plain script, without context {held_out}: R² there by penalty, {', '.join(scores)}")
    options = {"across": {"context": context}, "split": split, "experiments": ["decode", "transfer"]}
    return network, inputs, truth, options


def adder(outside, name):
    """Zhong and others (2023). It adds two numbers modulo 59."""
    pairs = outside["all_pairs"]()
    truth = {"sum": wp.Target(pairs.sum(dim=1) % 59, period=59)}

    def loss(outputs, truth):
        return cross_entropy(outputs, truth["sum"], reduction="none")

    return outside["adder"](name), pairs, truth, {"loss": loss}


NETWORKS = {"ring": integrator, "ring-and-context": ring_and_context, "ring-across": ring_across, "torus": integrator}
NETWORKS |= {"timer": timer, "clock": adder, "pizza": adder}


def main(folder, *names):
    outside = runpy.run_path(str(Path(folder, "outside.py")))
    for name in names or NETWORKS:
        network, inputs, truth, options = NETWORKS[name](outside, name)
        start = time.process_time()
        with tempfile.TemporaryDirectory() as out:
            verdicts = wp.examine(network, inputs, truth, out=out, **options).verdicts
        print(f"{name}, in {time.process_time() - start:.0f} s of processor time")
        for claim, verdict in verdicts.items():
            print(f"  {claim}: {verdict['verdict']}. {verdict['sentence']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
