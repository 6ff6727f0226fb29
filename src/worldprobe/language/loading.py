"""Loading a model, with a clear refusal for each way that it can go wrong."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file, extract_commit_hash

from worldprobe.errors import InputError, require_known
from worldprobe.language.description import describe
from worldprobe.language.model import LanguageModel, Origin
from worldprobe.language.refusals import NOT_CAUSAL, explained
from worldprobe.language.untrained import untrained_twin
from worldprobe.runs.devices import choose_device, require_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TOO_LARGE = "Use --dtype bfloat16, --device-map auto, a smaller model or another device."
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(
    model: str | os.PathLike[str] | torch.nn.Module,
    tokenizer: Any = None,
    *,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Load a causal language model from a hub id or a folder, or wrap one that is loaded already.

    `device` defaults to the best one present and `dtype` ("float32" or "bfloat16") to float32. A loaded model stays
    as it is unless they are given. A model's own code runs only with `trust_remote_code`. A `device_map`, such as
    "auto", shards the model as transformers does.
    """
    check_device_map(device, device_map)
    if isinstance(model, torch.nn.Module):
        if device_map is not None:
            raise InputError("The model is loaded already. Give device_map to from_pretrained instead.")
        return _wrap(model, tokenizer, device, dtype)
    name = os.fspath(model)
    place, precision = choose_device(device), choose_dtype(dtype)
    size = describe(name, revision, trust_remote_code).weights * precision.itemsize
    if device_map is None:
        require_memory(size, name, TOO_LARGE, place)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    with explained(name):
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=precision,
            device_map=device_map or place,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        commit = extract_commit_hash(cached_file(name, "config.json", revision=revision), None)
    network, loading = loaded
    if loading["mismatched_keys"]:
        raise InputError(
            f"The weights of {name} do not fit its config, such as {min(loading['mismatched_keys'])[0]}. "
            "Save the model again with save_pretrained."
        )
    if loading["missing_keys"]:
        raise InputError(
            f"{name} lacks weights, such as {min(loading['missing_keys'])}, which would be left random. "
            "Save the whole causal language model, with its head."
        )
    lm = _checked(network, tokenizer, name, commit)
    found_at = str(Path(name).resolve()) if Path(name).is_dir() else name
    sharding = "auto" if isinstance(device_map, dict) else device_map
    lm._origin = Origin(found_at, commit, precision, trust_remote_code, str(device) if device else None, sharding)
    return lm


def load_again(origin: Origin) -> LanguageModel:
    options = asdict(origin)
    name, seed = options.pop("name"), options.pop("seed")
    lm = load_model(name, **options)
    return lm if seed is None else untrained_twin(lm, seed)


def check_device_map(device: Any, device_map: Any) -> None:
    if device_map is not None and device is not None:
        raise InputError("A device map places the model by itself. Give a device or a device map, not both.")
    if device_map is not None and not isinstance(device_map, dict):
        require_known("device map", device_map, _DEVICE_MAPS)


def _wrap(model: Any, tokenizer: Any, device: Any, dtype: Any) -> LanguageModel:
    name = getattr(model, "name_or_path", "") or type(model).__name__
    if tokenizer is None:
        raise InputError("A loaded model needs its tokenizer: load_model(model, tokenizer=tokenizer).")
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise InputError(f"{name} has no language-model head. Load it with AutoModelForCausalLM.")
    if model.config.is_encoder_decoder:
        raise InputError(NOT_CAUSAL.format(name))
    if device is not None:
        model.to(choose_device(device))
    if dtype is not None:
        model.to(choose_dtype(dtype))
    return _checked(model, tokenizer, name, None)


def _checked(model: Any, tokenizer: Any, name: str, revision: str | None) -> LanguageModel:
    if not tokenizer("the", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer beside it with save_pretrained.")
    lm = LanguageModel(model, tokenizer, name, revision)
    # BERT and its kin load as "causal" models, but their tokens see the ones that follow.
    tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]], device=lm.device)
    seen: dict[int, Tensor] = {}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    lm._blocks.run(inputs, lambda layer, states: seen.setdefault(layer, states), 0, lm.depth)
    one, other = seen[lm.depth][:, 1].float()
    if (one - other).norm() > (1e-4 if lm.dtype.itemsize >= 4 else 2e-2) * one.norm():
        raise InputError(NOT_CAUSAL.format(name))
    return lm


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"The dtype {name!r} is not supported. Choose {' or '.join(DTYPES)}.")
    return DTYPES[name]
