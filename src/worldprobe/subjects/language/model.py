"""A loaded language model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from worldprobe.errors import InputError, as_list
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.language.blocks import Blocks, Part
from worldprobe.subjects.language.wrappers import virtual_tokens
from worldprobe.subjects.seq2seq.model import EncoderDecoder

if TYPE_CHECKING:
    from worldprobe.subjects.language.interventions import Active

log = logging.getLogger("worldprobe")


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
    A vision-language model is one too, with a `processor` for prompts that have pictures.

    Examples:
        >>> wp.capture(lm, texts, layers=lm.depth)[lm.depth].shape == (2, lm.width)
        True
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, revision: str | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self._blocks = Blocks(model)
        self._steering: list[Active] = []  # The interventions that are on.
        # The parts of its blocks, with the modules that they were found among.
        self._parts: tuple[list[torch.nn.Module], dict[str, Part]] | None = None
        self._self_checks: dict[tuple, dict[int, str | None]] = {}
        self._cache_checks: dict[tuple, Any] = {}
        self._warned: set[str] = set()
        self._origin: Origin | None = None
        self._head_error: float | None = None  # How far its logits are from following from its last layer.
        self._halvings = 0  # Of its packs and batches, after running out of memory.
        self._load_processor: Callable[[], Any] | None = None

    @cached_property
    def processor(self) -> Any:
        """It turns pictures and texts into a vision-language model's inputs, and is loaded when it is first needed.

        It is None for a model that takes no pictures, or that was wrapped with a tokenizer alone.
        """
        return None if self._load_processor is None else self._load_processor()

    @property
    def depth(self) -> int:
        """The number of its blocks."""
        return len(self._blocks)

    @property
    def width(self) -> int:
        """The number of units in its residual stream."""
        return self._blocks.width

    @property
    def device(self) -> torch.device:
        """Where its inputs go."""
        return self._blocks.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of its weights."""
        return self._blocks.base.get_input_embeddings().weight.dtype

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, {self.depth} layers of width {self.width}, {self.dtype}, {self.device})"


def text_setting(lm: LanguageModel, name: str) -> Any:
    """A setting of the text model, which a multimodal model nests. None if it has no such setting."""
    return getattr(lm._blocks.base.config.get_text_config(), name, None)


def context_length(lm: LanguageModel) -> int | None:
    length = text_setting(lm, "max_position_embeddings") or text_setting(lm, "max_seq_len")
    return length - virtual_tokens(lm.model) if length and length > 0 else None


def vocabulary_size(lm: LanguageModel) -> int:
    return len(lm._blocks.base.get_input_embeddings().weight)


def end_tokens(lm: LanguageModel) -> set[int]:
    ends = getattr(getattr(lm._blocks.base, "generation_config", None), "eos_token_id", None)
    return {*(ends if isinstance(ends, list) else [ends]), lm.tokenizer.eos_token_id} - {None}


def sees_pictures(lm: LanguageModel) -> bool:
    return hasattr(getattr(lm._blocks.base, "base_model", None), "get_image_features")


def placeholder_tokens(lm: LanguageModel) -> set[int]:
    """The special tokens that stand for a picture or a video."""
    names = ("image_token_id", "video_token_id", "boi_token_id") if sees_pictures(lm) else ()
    tokens = {getattr(lm._blocks.base.config, name, None) for name in names}
    return {token for token in tokens if token is not None and token in lm.tokenizer.added_tokens_decoder}


def require_pictures(lm: LanguageModel) -> None:
    if not sees_pictures(lm):
        raise InputError(
            f"{lm.name} takes no images, so it has no vision tower either. Give a list of texts, or choose a "
            "vision-language model such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    if not hasattr(lm.processor, "image_processor"):
        raise InputError(f"Images need the processor of {lm.name}: load_model(model, processor=processor).")
    if "mm_encoder_outputs" not in lm._blocks.arguments or not hasattr(lm.processor, "image_token"):
        raise InputError(
            f"In this version of transformers, {lm.name} cannot be given its pictures' features as tokens. Upgrade "
            "transformers, or give the model itself to `examine`, with the processor's tensors."
        )


def warn_once(lm: LanguageModel, message: str) -> None:
    if message not in lm._warned:
        lm._warned.add(message)
        log.warning("%s", message)


def check_layer(layer: Any, depth: int) -> int:
    if not hasattr(layer, "__index__") or not 0 <= int(layer) <= depth:
        raise InputError(f"There is no layer {layer!r}. Choose from 0 (the embeddings) to {depth} (the last block).")
    return int(layer)


def checked_layers(layers: Any, depth: int) -> list[int]:
    """Returns one layer or several in order and each once. None stands for all layers."""
    given = range(depth + 1) if layers is None else as_list(layers)
    chosen = sorted({check_layer(layer, depth) for layer in given})
    if not chosen:
        raise InputError(f"There are no layers to read. Choose from 0 to {depth}.")
    return chosen


def checked_language_model(lm: object) -> LanguageModel:
    if isinstance(lm, Encoder):
        raise InputError(
            f"{lm.name} is an encoder, so it cannot generate, score, steer or patch. Use capture, probe or examine. "
            "To change its states, give its `model` and a submodule's name to intervene."
        )
    if isinstance(lm, EncoderDecoder):
        raise InputError(
            f'{lm.name} is an encoder-decoder, whose sites have names. Use intervene(model, "decoder.1", add=vector).'
        )
    if not isinstance(lm, LanguageModel):
        raise InputError(f"The model is a {type(lm).__name__}. Give what load_model returns.")
    return lm
