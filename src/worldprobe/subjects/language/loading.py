"""Loading a model, with a clear refusal for each way that it can go wrong."""

import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from worldprobe.errors import InputError, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.subjects.encoders.loading import CAUSAL_HEADS, holds_encoder, is_encoder, load_encoder
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.language.description import describe
from worldprobe.subjects.language.exactness import require_exact
from worldprobe.subjects.language.model import LanguageModel, Origin, sees_pictures
from worldprobe.subjects.language.precision import cast_weights, choose_dtype, warn_of_rounded_positions
from worldprobe.subjects.language.refusals import explained
from worldprobe.subjects.language.sources import ModelSource, find_source
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.language.wrappers import base_model, require_causal_adapters
from worldprobe.subjects.seq2seq.loading import holds_encoder_decoder, load_encoder_decoder, require_text_to_text
from worldprobe.subjects.seq2seq.model import EncoderDecoder

TOO_LARGE = "Use --dtype=bfloat16, --device-map=auto, a smaller model or another device."
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@cpu_by_default
def load_model(
    model: str | os.PathLike[str] | torch.nn.Module,
    tokenizer: Any = None,
    *,
    processor: Any = None,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a model from the hub or a folder, or wrap one that is loaded already.

    Args:
        model: A hub id or a folder, of a model or a PEFT adapter, or a loaded model. That stays as it is, unless
            `device` or `dtype` is given.
        tokenizer: That of a loaded model.
        processor: In place of `tokenizer`, for a loaded model that takes images.
        device: "cpu", "cuda", "cuda:N" or "mps". By default it is the best one present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.

    Returns:
        A `LanguageModel` for a causal language model or a vision-language model, an `Encoder` for a text encoder or a
        vision model, and an `EncoderDecoder` for a model such as T5.

    Examples:
        >>> half = wp.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
        >>> half.dtype
        torch.bfloat16
    """
    check_device_map(device, device_map)
    if processor is None and hasattr(tokenizer, "image_processor"):
        processor = tokenizer
        tokenizer = None
    if processor is not None:
        if tokenizer is not None:
            raise InputError("A processor holds its own tokenizer. Give one of the two.")
        tokenizer = processor.tokenizer if hasattr(processor, "image_processor") else processor
    if isinstance(model, torch.nn.Module):
        if device_map is not None:
            raise InputError("The model is loaded already. Give device_map to from_pretrained instead.")
        loaded = _wrap(model, tokenizer, device, dtype)
    else:
        source = find_source(os.fspath(model), revision, trust_remote_code)
        loaded = _loader(source)(source, tokenizer, device, device_map, choose_dtype(dtype))
    if isinstance(loaded, LanguageModel) and processor is not None:
        loaded.processor = processor
    return loaded


def _loader(source: ModelSource) -> Callable[..., LanguageModel | Encoder | EncoderDecoder]:
    if holds_encoder(source):
        return load_encoder
    return load_encoder_decoder if holds_encoder_decoder(source) else load_source


def load_source(
    source: ModelSource, tokenizer: Any, device: str | torch.device | None, device_map: Any, dtype: torch.dtype
) -> LanguageModel:
    name = source.name
    place = choose_device(device)
    size = describe(source).size(dtype)
    if device_map is None:
        require_memory(size, name, TOO_LARGE, place)
    with explained(name):
        tokenizer = source.tokenizer() if tokenizer is None else tokenizer
        network = _load_weights(source.base or source, dtype, device_map or place)
        if source.base:
            network = _with_adapter(network, source, len(tokenizer))
    lm = _checked(network, tokenizer, name, source.commit)
    if sees_pictures(lm):
        lm._load_processor = source.processor
    found_at = str(Path(name).resolve()) if Path(name).is_dir() else name
    sharding = "auto" if isinstance(device_map, dict) else device_map
    lm._origin = Origin(
        found_at, source.commit, dtype, source.trust_remote_code, str(device) if device else None, sharding
    )
    return lm


def _load_weights(source: ModelSource, dtype: torch.dtype, device_map: Any) -> Any:
    network, loading = source.model_class.from_pretrained(
        source.name,
        config=source.config,
        revision=source.commit,
        trust_remote_code=False,  # The source has found the model's own class already, if it may.
        dtype=dtype,
        device_map=device_map,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if loading["mismatched_keys"]:
        raise InputError(
            f"The weights of {source.name} do not fit its config, such as {min(loading['mismatched_keys'])[0]}. "
            "Set the sizes in its config.json to those of the weights."
        )
    if loading["missing_keys"]:
        raise InputError(
            f"{source.name} lacks weights, such as {min(loading['missing_keys'])}, which would be left random. "
            "Save the whole causal language model, with its head. If blocks were removed, give their new number in "
            "its config.json."
        )
    return network


def _with_adapter(network: Any, source: ModelSource, vocabulary: int) -> Any:
    from peft import PeftModel

    # An adapter that was trained with added tokens brings their embeddings.
    if source.has("tokenizer_config.json") and vocabulary > len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(vocabulary, mean_resizing=False)
    try:
        with warnings.catch_warnings():
            # PEFT would only warn, and leave those parts of the adapter untrained.
            warnings.filterwarnings("error", "Found missing adapter keys")
            return PeftModel.from_pretrained(network, source.name, revision=source.commit)
    except (UserWarning, RuntimeError) as error:
        if not any(sign in str(error) for sign in ("missing adapter keys", "size mismatch")):
            raise
        raise InputError(
            f"The adapter {source.name} does not fit {network.name_or_path}: its weights have other names or shapes. "
            "Set base_model_name_or_path in its adapter_config.json to the model that it was trained on."
        ) from error


def load_again(origin: Origin) -> LanguageModel:
    options = asdict(origin)
    name = options.pop("name")
    seed = options.pop("seed")
    lm = load_model(name, **options)
    return lm if seed is None else untrained_twin(lm, seed)


def check_device_map(device: Any, device_map: Any) -> None:
    if device_map is not None and device is not None:
        raise InputError("A device map places the model by itself. Give a device or a device map, not both.")
    if device_map is not None and not isinstance(device_map, dict):
        require_known("device map", device_map, _DEVICE_MAPS)


def _wrap(model: Any, tokenizer: Any, device: Any, dtype: Any) -> LanguageModel | Encoder | EncoderDecoder:
    base = base_model(model)
    name = getattr(base, "name_or_path", "") or type(base).__name__
    if tokenizer is None:
        raise InputError(
            "A loaded model needs its tokenizer: load_model(model, tokenizer=tokenizer). For images, give "
            "processor=processor instead."
        )
    kind = type(base).__name__
    if kind.endswith("EncoderModel") or (is_encoder(base.config) and not kind.endswith(CAUSAL_HEADS)):
        return Encoder(model.to(device and choose_device(device), dtype and choose_dtype(dtype)), tokenizer, name)
    if base.config.is_encoder_decoder:
        require_text_to_text(base.config, kind, name)
        if base.get_output_embeddings() is None:
            raise InputError(f"{name} has no language-model head. Load it with AutoModelForSeq2SeqLM.")
        if model is not base:
            raise InputError(f"{name} is wrapped. Give the model inside, after merging any adapter into it.")
        model.to(device and choose_device(device), dtype and choose_dtype(dtype))
        return EncoderDecoder(model, tokenizer, name)
    if base.get_output_embeddings() is None:
        maker = "AutoModelForImageTextToText" if hasattr(base.config, "vision_config") else "AutoModelForCausalLM"
        raise InputError(f"{name} has no language-model head. Load it with {maker}.")
    if dtype is not None and getattr(base, "is_quantized", False):
        raise InputError(f"{name} is quantised, so its dtype cannot change. Give dtype to from_pretrained instead.")
    if device is not None:
        model.to(choose_device(device))
    if dtype is not None:
        cast_weights(model, base, choose_dtype(dtype))
    return _checked(model, tokenizer, name, None)


def _checked(model: Any, tokenizer: Any, name: str, revision: str | None) -> LanguageModel:
    if not tokenizer("the", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer beside it with save_pretrained.")
    require_causal_adapters(model, name)
    lm = LanguageModel(model, tokenizer, name, revision)
    require_exact(lm)
    warn_of_rounded_positions(lm)
    return lm
