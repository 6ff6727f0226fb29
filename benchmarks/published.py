"""Published networks, as their authors wrote them and at default settings.

python -m benchmarks.published FOLDER [ring ring-and-context torus timer]

FOLDER holds `outside.py`, with the networks and their trials, and the weights. Those are not ours to distribute.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch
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


NETWORKS = {"ring": integrator, "ring-and-context": ring_and_context, "torus": integrator, "timer": timer}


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
