"""A loaded language model."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from worldprobe.errors import InputError, as_list
from worldprobe.language.blocks import Blocks
from worldprobe.runs.files import digest


@dataclass(frozen=True)
class Origin:
    """How another process gets the same model. With a `seed`, it is that model's untrained twin."""

    name: str
    revision: str | None
    dtype: torch.dtype
    trust_remote_code: bool
    device: str | None
    device_map: str | None
    seed: int | None = None


class LanguageModel:
    """A Hugging Face causal `model` and its `tokenizer`. Get one from `load_model`.

    Its layers run from 0, the embeddings, to `depth`, the last block's output before the final norm.
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, revision: str | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self._blocks = Blocks(model)
        self._steering: list[Any] = []
        self._trials: dict[tuple, dict[int, str | None]] = {}
        self._faults_told: set[str] = set()
        self._origin: Origin | None = None
        self._halvings = 0  # Of its packs and batches, after running out of memory.

    @property
    def depth(self) -> int:
        return len(self._blocks)

    @property
    def width(self) -> int:
        return self._blocks.width

    @property
    def device(self) -> torch.device:
        return self._blocks.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, {self.depth} layers of width {self.width}, {self.dtype}, {self.device})"


def text_setting(lm: LanguageModel, name: str) -> Any:
    """A setting of the text model, which a multimodal model nests. None if it has no such setting."""
    return getattr(lm.model.config.get_text_config(), name, None)


def context_length(lm: LanguageModel) -> int | None:
    length = text_setting(lm, "max_position_embeddings") or text_setting(lm, "max_seq_len")
    return length if length and length > 0 else None


def check_layer(layer: Any, depth: int) -> int:
    if not hasattr(layer, "__index__") or not 0 <= int(layer) <= depth:
        raise InputError(f"There is no layer {layer!r}. Choose from 0 (the embeddings) to {depth} (the last block).")
    return int(layer)


def checked_layers(layers: Any, depth: int) -> list[int]:
    """One layer or several, in order and each once."""
    chosen = sorted({check_layer(layer, depth) for layer in as_list(layers)})
    if not chosen:
        raise InputError(f"There are no layers to read. Choose from 0 to {depth}.")
    return chosen


def weight_of(module: nn.Module, name: str = "weight") -> Tensor:
    """Also where a device map has offloaded it."""
    with align_module_device(module):
        return getattr(module, name).detach()


def fingerprint(lm: LanguageModel) -> str:
    """A key for every weight and setting that activations depend on. It reads all the weights."""
    weights = hashlib.sha256()
    for name, weight in lm.model.state_dict().items():
        if weight.is_meta:
            owner, _, own_name = name.rpartition(".")
            weight = weight_of(lm.model.get_submodule(owner), own_name)
        weights.update(name.encode())
        weights.update(weight.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
    settings = {name: value for name, value in lm.model.config.to_diff_dict().items() if name not in incidental}
    return digest(weights.hexdigest(), settings)
