"""A model's size, for the checks and estimates that come before it is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from worldprobe.errors import InputError
from worldprobe.language.refusals import NOT_CAUSAL, explained


@dataclass(frozen=True)
class Description:
    """What a model's config tells before its weights are fetched."""

    weights: int
    block_weights: int  # Those outside the embeddings, which every token is multiplied by.
    depth: int
    width: int


def describe(name: str, revision: str | None, trust_remote_code: bool) -> Description:
    if not Path(name).is_dir() and (name.startswith((".", "~")) or Path(name).is_absolute()):
        raise InputError(f"There is no folder {name}. Give a hub id, or a folder written by save_pretrained.")
    with explained(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        masked = any("MaskedLM" in architecture for architecture in config.architectures or ())
        if not known or masked or config.is_encoder_decoder:
            raise InputError(NOT_CAUSAL.format(name))
        with torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    return description_of(shell)


def description_of(model: Any) -> Description:
    text, weights = model.config.get_text_config(), model.num_parameters()
    tables = {
        id(part.weight): part.weight.numel() for part in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    return Description(weights, weights - sum(tables.values()), text.num_hidden_layers, text.hidden_size)
