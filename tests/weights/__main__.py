"""Trains the named test data again, and overwrites its file."""

import argparse

import torch

from tests.taught import train_transformer
from tests.test_manual import train_as_in_the_tutorial
from tests.walkers import TRAINING
from tests.weights import TOKENIZER, save_weights
from tests.weights.tokenizer import trained_tokenizer

NETWORKS = {
    "taught": train_transformer,
    "tutorial": lambda: train_as_in_the_tutorial()["walker"],
    **{f"walker-{kind}": train for kind, train in TRAINING.items()},
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.weights", description=__doc__)
    parser.add_argument("names", nargs="+", choices=["tokenizer", *NETWORKS])
    for name in parser.parse_args().names:
        if name == "tokenizer":
            trained_tokenizer().save(str(TOKENIZER), pretty=False)
        else:
            torch.manual_seed(0)
            save_weights(NETWORKS[name](), name)


if __name__ == "__main__":
    main()
