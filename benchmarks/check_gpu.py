"""Checks every public call on a GPU against the CPU's result, and prints the time of both. It needs no network.

The calls are those that `make test` makes on a stand-in. `--device standin` tries this script on a machine with no GPU.
"""

import argparse
import logging
import sys
import traceback

import torch
from torch import Tensor

import worldprobe as wp
from benchmarks.timing import seconds
from tests.devices import standin
from tests.devices.calls import CALLS, call, figures, new_folder, noise, on_the_cpu
from tests.dreamer.test_update import SHAPE, inputs, new_agent
from worldprobe.dreamer.training.learner import Learner
from worldprobe.machine.devices import choose_device


# TF32 and bfloat16 round more than the CPU does.
@call(tolerance=0.1)
def dreamer_updates(device: str) -> Tensor:
    """Enough of them for the captured graph to take over."""
    learner = Learner(new_agent(SHAPE, 0).to(device))
    return torch.stack([learner.update(*inputs(index, device)).figures.clone() for index in range(8)]).double().cpu()


@call(tolerance=1e-2)
def wide_scan(device: str) -> Tensor:
    """The other calls are so small that a GPU only adds to their time."""
    network, X = torch.nn.Sequential(torch.nn.Linear(1_024, 1_024), torch.nn.Tanh()), noise(20_000, 1_024)
    options = {"sites": "1", "controls": False, "experiments": "decode", "out": new_folder()}
    return figures(wp.examine(network.to(device), X, {"place": X[:, :2]}, **options))


def passes(name: str, device: str) -> bool:
    check, found = CALLS[name], []
    check.run(device)  # The first call also loads the model and its kernels.
    cpu, other = seconds(lambda: on_the_cpu(name)), seconds(lambda: found.append(check.run(device)))
    error = float((found[0] - on_the_cpu(name)).norm() / on_the_cpu(name).norm())
    verdict = "ok" if error <= check.tolerance else "WRONG"
    print(f"{name:36}{verdict:7}error {error:.1e}   {other:6.2f} s on {device}, {cpu:6.2f} s on the CPU", flush=True)
    return error <= check.tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("calls", nargs="*", help=f"By default all of: {', '.join(CALLS)}.")
    options = parser.parse_args()
    if options.device == standin.NAME:
        standin.install()
    try:
        choose_device(options.device)
    except wp.InputError as error:
        sys.exit(f"Nothing was checked. {error}")
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    failed = []
    for name in options.calls or CALLS:
        try:
            failed += [] if passes(name, options.device) else [name]
        except Exception:  # One broken path must not hide the state of the others.
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
