"""On a language model's real activations, a linear code must be `linear`, and one with a product added must not."""

import argparse
import logging
import sys
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

import worldprobe as wp
from worldprobe.tables.inputs.cities import cities

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LAYERS, COMPONENTS = 4_000, [5, 15, 22, 29], 8
NOISE, PRODUCT = 0.2, 0.15  # As shares of the target's variance.
LEAST_SUPPORTED = 0.9


def activations(file: Path) -> dict[int, Tensor]:
    """(ROWS, 576) for each layer, at the last token of a city's name. They are captured once."""
    if not file.exists():
        captured = wp.capture(wp.load_model(MODEL), cities(ROWS).texts("name"), layers=LAYERS)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save({layer: captured[layer] for layer in LAYERS}, file)
    return torch.load(file)


def target(states: Tensor, product_share: float, seed: int) -> Tensor:
    """(n,): a random linear function of the leading principal components, a product of two of them, and noise."""
    generator, centred = torch.Generator().manual_seed(seed), (states - states.mean(dim=0)).double()
    components = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -COMPONENTS:]
    components = (components / components.std(dim=0)).float()
    linear = components @ torch.randn(COMPONENTS, generator=generator)
    product = components[:, torch.randperm(COMPONENTS, generator=generator)[:2]].prod(dim=1)
    # Components with long tails have products that are partly linear in them.
    product -= wp.fit_least_squares(components, product).predict(components)
    noise = torch.randn(len(states), generator=generator)
    parts = [(1 - NOISE - product_share, linear), (product_share, product), (NOISE, noise)]
    return torch.stack([share**0.5 * part / part.std() for share, part in parts]).sum(dim=0)


def trial(states: Tensor, product_share: float, seed: int) -> dict[str, object]:
    data = wp.Dataset(None, {"y": target(states, product_share, seed)}).replace(seed=seed)
    linear, rival = (wp.scan(states, data, probe=probe)["y"] for probe in ("ridge", "nonlinear"))
    verdict = wp.against_nonlinear(linear, rival).verdict
    return {"linear": linear.score().value, "rival": rival.score().value, "verdict": verdict}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="for each layer")
    parser.add_argument("--activations", type=Path, default=Path("runs/bench-linear/activations.pt"))
    options = parser.parse_args()
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    trials = pd.DataFrame(
        {"product": share, "layer": layer, "seed": seed} | trial(states, share, seed)
        for layer, states in activations(options.activations).items()
        for seed in range(100 * layer, 100 * layer + options.seeds)
        for share in (0, PRODUCT)
    )
    print(trials.sort_values(["product", "layer"]).to_string(index=False, float_format="{:.3f}".format))
    print(trials.groupby("product")["verdict"].value_counts().to_string())
    supported = (trials["verdict"] == "supported").groupby(trials["product"]).mean()
    sys.exit(int(supported[0] < LEAST_SUPPORTED or supported[PRODUCT] > 0))


if __name__ == "__main__":
    main()
