"""Telling an encoder from a causal language model, and loading it."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_MASKED_LM_MAPPING, MODEL_MAPPING, AutoModel, AutoTokenizer

# transformers' own export of it asks for torchvision, though it works with Pillow alone.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from worldprobe.errors import InputError, as_list
from worldprobe.machine.devices import choose_device
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.language.refusals import explained
from worldprobe.subjects.language.sources import ModelSource

log = logging.getLogger("worldprobe")

CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")
# For each way in which sentence-transformers pools, the place to read that gives the same.
_POOLINGS = {"cls": "first", "cls_token": "first", "mean": "all", "mean_tokens": "all"}


def _takes_images(config: Any) -> bool:
    classes = MODEL_MAPPING.get(type(config), None)
    return getattr(classes, "main_input_name", None) == "pixel_values" and not hasattr(config, "text_config")


def is_encoder(config: Any) -> bool:
    is_causal = any(name.endswith(CAUSAL_HEADS) for name in config.architectures or ())
    if config.is_encoder_decoder or getattr(config, "is_decoder", False) or is_causal:
        return False
    is_half = any(name.endswith("EncoderModel") for name in config.architectures or ())  # Such as T5's encoder alone.
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING or is_half or _takes_images(config)


def holds_encoder(source: ModelSource) -> bool:
    with explained(source.name):
        return source.base is None and is_encoder(source.config)


def load_encoder(source: ModelSource, processor: Any, device: Any, device_map: Any, dtype: torch.dtype) -> Encoder:
    """Loads an encoder with the head that it was saved with. That head's logits are then its outputs."""
    if device_map is not None:
        raise InputError(f"{source.name} is an encoder, which runs on one device. Give a device, and no device map.")
    saved_as = next(iter(source.config.architectures or ()), "")
    with explained(source.name):
        model, loading = getattr(transformers, saved_as, AutoModel).from_pretrained(
            source.name, config=source.config, revision=source.commit, dtype=dtype, output_loading_info=True
        )
        if processor is None:
            maker: Any = AutoImageProcessor if _takes_images(source.config) else AutoTokenizer
            processor = maker.from_pretrained(source.name, **source.options)
    missing = sorted(loading["missing_keys"])
    if lacking := [name for name in missing if "pooler." not in name]:
        raise InputError(
            f"{source.name} lacks weights, such as {lacking[0]}, which would be left random. Save it whole."
        )
    if missing:  # It would be random, and so differ from one loading to the next.
        model.base_model.pooler = None
    return Encoder(model.to(choose_device(device)).eval(), processor, source.name, source.commit, _pooled_at(source))


def _pooled_at(source: ModelSource) -> str:
    """Where the model is read by default. A sentence-transformers model says how it pools its tokens."""
    modules = _settings(source, "modules.json") or ()
    pooler = next((module for module in modules if module.get("type", "").endswith(".Pooling")), None)
    if pooler is None or (settings := _settings(source, f"{pooler['path']}/config.json")) is None:
        return "last"
    flags = [name for name, value in settings.items() if name.startswith("pooling_mode_") and value]
    modes = as_list(settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags])
    if len(modes) == 1 and modes[0] in _POOLINGS:
        return _POOLINGS[modes[0]]
    log.warning(
        '%s pools by %s, which no value of `at` gives. By default it is read at="all", the mean of all tokens. For its '
        "own pooling, give the SentenceTransformer itself to `examine`.",
        *(source.name, " and ".join(modes)),
    )
    return "all"


def _settings(source: ModelSource, file: str) -> Any:
    with explained(source.name):
        return None if (path := source.file(file)) is None else json.loads(Path(path).read_bytes())
