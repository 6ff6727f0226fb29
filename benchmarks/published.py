"""Published networks, as their authors wrote them and at default settings.

python -m benchmarks.published FOLDER [ring torus timer]

FOLDER holds `outside.py`, with the networks and their trials, and the weights. Those are not ours to distribute.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch

import worldprobe as wp

WALKS, WALK_STEPS, TRIALS = 400, 50, 400


def integrator(outside, name):
    """Low, Giocomo and Williams (2023). It gives the cosine and the sine of each angle, with the steps first."""
    inputs, degrees, _ = outside["walks"](WALKS, WALK_STEPS, dimensions={"ring": 1, "torus": 2}[name])

    def loss(outputs, truth):
        angles = torch.deg2rad(truth["position"])
        wanted = torch.stack([angles.cos(), angles.sin()], dim=3).flatten(2)
        return (outputs[0].transpose(0, 1) - wanted).square().mean(dim=2)

    return outside["integrator"](name), inputs, {"position": wp.Target(degrees, per_step=True, period=360)}, loss


def timer(outside, _):
    """Beiran and others (2023). It has noise at every step."""
    pulses, interval = outside["intervals"](TRIALS)
    return outside["timer"](), pulses, {"interval": interval}, outside["ramp_loss"]


NETWORKS = {"ring": integrator, "torus": integrator, "timer": timer}


def main(folder, *names):
    outside = runpy.run_path(str(Path(folder, "outside.py")))
    for name in names or NETWORKS:
        network, inputs, truth, loss = NETWORKS[name](outside, name)
        start = time.process_time()
        with tempfile.TemporaryDirectory() as out:
            verdicts = wp.examine(network, inputs, truth, loss=loss, out=out).verdicts
        print(f"{name}, in {time.process_time() - start:.0f} s of processor time")
        for claim, verdict in verdicts.items():
            print(f"  {claim}: {verdict['verdict']}. {verdict['sentence']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
