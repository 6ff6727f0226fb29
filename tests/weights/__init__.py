"""Trained weights that are kept as test data, so that no verdict in a test depends on how a training run turns out.

`python -m tests.weights NAME` trains one again. Another processor gives other weights, so the measurements in
`tests/recorded` that rest on them must then be recorded again.
"""

from pathlib import Path

from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent
TOKENIZER = FOLDER / "tokenizer.json"


def save_weights(network, name):
    """Stores the parameters in half precision. A parameter that two modules share is stored once."""
    halved = {key: weight.detach().half() for key, weight in network.named_parameters()}
    save_file(halved, FOLDER / f"{name}.safetensors")


def load_weights(network, name):
    stored = load_file(FOLDER / f"{name}.safetensors")
    for key, weight in network.named_parameters():
        weight.data.copy_(stored[key])
    return network
