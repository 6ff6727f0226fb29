"""Checks each CUDA path against the CPU's result, and prints the speed of both. It needs no network.

`--device cpu` tries the checks themselves, on a machine with no GPU.
"""

import argparse
import logging
import sys
import traceback
from functools import cache, partial
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import worldprobe as wp
from benchmarks.timing import seconds
from examples.walker import Walker, loss, train, walks
from tests.dreamer.test_update import SHAPE, inputs, new_agent
from tests.tiny import save_tiny
from worldprobe.dreamer.training.learner import Learner

SIZES = {"hidden_size": 512, "intermediate_size": 1_024, "num_hidden_layers": 4, "initializer_range": 0.05}
PAIRS = list(permutations(["cup", "pen", "key", "book", "lamp", "box"], 2))
ABOVE, BELOW = ([f"The {a} is {side} the {b}. So the {a} is" for a, b in PAIRS] for side in ("above", "below"))
SCRATCH = TemporaryDirectory()


@cache
def model(device: str) -> wp.LanguageModel:
    folder = Path(SCRATCH.name, "model")
    return wp.load_model(folder if folder.exists() else save_tiny(folder, **SIZES), device=device)


def capture(method: str, device: str) -> Tensor:
    states = wp.capture(model(device), ABOVE + BELOW, [2, "3.mlp", 4], method=method)
    return torch.cat([states[site] for site in states], dim=1)


def interventions(device: str) -> Tensor:
    lm, basis = model(device), torch.randn(SIZES["hidden_size"], 4, generator=torch.Generator().manual_seed(0))
    donors, scores = wp.capture(lm, BELOW, 2)[2], []
    for change in ({"add": basis[:, 0]}, {"scale": 0.5}, {"erase": basis}, {"replace": donors, "within": basis}):
        with wp.intervene(lm, 2, at=-1, **change):
            scores.append(wp.score(lm, ABOVE, [" above"] * len(ABOVE)))
    return torch.stack(scores) - wp.score(lm, ABOVE, [" above"] * len(ABOVE))


def patching(device: str) -> Tensor:
    return wp.patch(model(device), ABOVE, BELOW, " above", at=[-1, -2, -3]).values


def generation(device: str) -> Tensor:
    """The texts' log-probabilities on the CPU, since two tokens that tie may fall either way."""
    return wp.score(model("cpu"), ABOVE, [text or "." for text in wp.generate(model(device), ABOVE, 4)])


def probes(device: str) -> Tensor:
    states = torch.randn(4_000, 512, generator=torch.Generator().manual_seed(0)).to(device)
    ridge, softmax = (
        wp.fit_ridge(states, states[:, :3].tanh()),
        wp.fit_softmax(states, states[:, :3].argmax(dim=1), warn=False),
    )
    return torch.cat([ridge.predict(states), softmax.probabilities(states)], dim=1)


@cache
def walker() -> tuple[dict, Tensor, Tensor]:
    torch.manual_seed(0)
    return train(Walker(), 200).state_dict(), *walks(400)


def examine(device: str) -> Tensor:
    (weights, moves, positions), network = walker(), Walker()
    network.load_state_dict(weights)
    with TemporaryDirectory() as out:
        truth = {"position": wp.Target(positions, per_step=True)}
        table = wp.examine(network.to(device), moves, truth, loss=loss, twins=1, out=out).measurements
    own = table.query(
        "condition == 'model' and metric in ['r2', 'share_lost', 'share_followed'] and variant != 'chosen'"
    )
    return torch.tensor(own["value"].to_numpy())


def dreamer_updates(device: str) -> Tensor:
    """Enough of them for the captured graph to take over."""
    learner = Learner(new_agent(SHAPE, 0).to(device))
    return torch.stack([learner.update(*inputs(index, device)).figures.clone() for index in range(8)])


# Each with the error that it may have, as a share of the norm. TF32 and bfloat16 round more than the CPU does.
CHECKS = {
    "capture, as a tree": (partial(capture, "tree"), 1e-3),
    "capture, in batches": (partial(capture, "plain"), 1e-3),
    "interventions": (interventions, 1e-2),
    "patching": (patching, 1e-3),
    "generation": (generation, 0.05),
    "probes": (probes, 1e-2),
    "examine": (examine, 0.05),
    "DreamerV3 updates": (dreamer_updates, 0.1),
}


def passes(name: str, device: str) -> bool:
    (check, tolerance), found = CHECKS[name], []
    check(device)  # The first call also loads the model and its kernels.
    cpu, other = (seconds(lambda on=on: found.append(check(on).double().cpu())) for on in ("cpu", device))
    error = float((found[1] - found[0]).norm() / found[0].norm())
    verdict = "ok" if error <= tolerance else "WRONG"
    print(f"{name:22}{verdict:7}error {error:.1e}   {other:6.2f} s on {device}, {cpu:6.2f} s on the CPU", flush=True)
    return error <= tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device, failed = parser.parse_args().device, []
    if device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU here, so nothing was checked.")
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    for name in CHECKS:
        try:
            failed += [] if passes(name, device) else [name]
        except Exception:  # One broken path must not hide the state of the others.
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
