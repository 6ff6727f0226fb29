"""A model's weights as they act, whether they are offloaded, adapted or quantised."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.pytorch_utils import Conv1D

from worldprobe.keys import digest
from worldprobe.subjects.hooks import Point, hooked
from worldprobe.subjects.language.model import LanguageModel

# A twin's attribute of this name says how each large weight is drawn, which keys it without reading its numbers.
DRAWN_WEIGHTS = "_drawn_weights"


def weight_of(module: nn.Module, name: str = "weight") -> Tensor:
    """Returns a module's weight, also where a device map has offloaded it."""
    with align_module_device(module):
        return getattr(module, name).detach()


def linear_shape(module: Any) -> tuple[int, int] | None:
    """A linear map's numbers of outputs and inputs, or None for any other module."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if type(module) is nn.Linear:  # Whoever prunes its weights may not update its attributes.
        return module.weight.shape[0], module.weight.shape[1]
    return (module.out_features, module.in_features) if hasattr(module, "in_features") else None


def linear_weights(lm: LanguageModel, module: Any) -> Tensor:
    """Returns the matrix (outputs, inputs) of a linear map."""
    if isinstance(module, Conv1D):
        return weight_of(module).T
    if type(module) is nn.Linear and not is_traceable_wrapper_subclass(module.weight):
        return weight_of(module)
    # However an adapter or a quantiser stores the map, its outputs for the unit vectors are its columns.
    with lm._blocks.inference():
        outputs = module(_origin_and_units(module.in_features).to(lm.device, lm.dtype)).float()
    return (outputs[1:] - outputs[0]).T


def _origin_and_units(width: int) -> Tensor:
    return torch.cat([torch.zeros(1, width), torch.eye(width)])


def input_embeddings(lm: LanguageModel) -> Tensor:
    """Returns the table of embeddings, with shape (vocabulary, embedding width)."""
    table = lm._blocks.base.get_input_embeddings()
    if isinstance(table, nn.Embedding):
        return weight_of(table)
    with lm._blocks.inference():
        return table(torch.arange(len(table.weight), device=lm.device))


def logit_directions(lm: LanguageModel, tokens: list[int]) -> Tensor:
    """The direction in the last layer that raises each token's logit above the mean: float32 (len(tokens), d)."""
    head = lm._blocks.base.get_output_embeddings()
    weights = linear_weights(lm, head)
    directions = (weights[tokens].float() - weights.mean(dim=0, dtype=torch.float32)).cpu()
    if directions.shape[1] == lm.width:
        return directions
    # Some models, such as OPT-350M, project their states to another width before the head.
    projected: list[Tensor] = []

    def keep(states: Tensor, _: int) -> Tensor:
        projected.append(states[:, -1].float().cpu())
        return states

    with hooked([(Point(head, before=True), keep)]):
        lm._blocks.logits(_origin_and_units(lm.width), skip_blocks=False)
    return directions @ (projected[0][1:] - projected[0][0]).T


def fingerprint(lm: LanguageModel) -> str:
    """A key for every weight and setting that activations depend on. It reads all the weights."""
    return weights_key(lm.model, lm._blocks.base.config)


def weights_key(model: nn.Module, config: Any) -> str:
    weights = hashlib.sha256()
    for name, weight in (model.state_dict() | getattr(model, DRAWN_WEIGHTS, {})).items():
        if getattr(weight, "is_meta", False):
            owner, _, own_name = name.rpartition(".")
            weight = weight_of(model.get_submodule(owner), own_name)
        # Compiling renames the weights, and changes nothing that they compute.
        weights.update(name.replace("_orig_mod.", "").encode())
        for part in _stored_bytes(weight):
            weights.update(part)
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
    settings = {name: value for name, value in config.to_diff_dict().items() if name not in incidental}
    return digest(weights.hexdigest(), settings)


def _stored_bytes(entry: Any) -> Iterator[bytes | memoryview]:
    """A quantiser may keep several tensors, or its settings, in one entry of a state dict."""
    if is_traceable_wrapper_subclass(entry):
        entry = [getattr(entry, part) for part in entry.__tensor_flatten__()[0]]
    if isinstance(entry, tuple | list):
        for part in entry:
            yield from _stored_bytes(part)
    elif isinstance(entry, Tensor):
        plain = entry.dequantize() if entry.is_quantized else entry.detach()
        yield plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    else:
        yield repr(entry).encode()
