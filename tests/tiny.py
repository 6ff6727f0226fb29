"""Tiny language models with random weights, and a tokenizer for them. Nothing here touches the network."""

import copy
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

import worldprobe as wp
from tests.weights import TOKENIZER

END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

_COMMON = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 512}
_LLAMA = _COMMON | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_ENCODER = _COMMON | {"intermediate_size": 64}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_SECTIONED_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
# The vision tower is deeper and larger than the text model, so size alone picks the wrong one.
_VISION = _ENCODER | {"num_hidden_layers": 6, "intermediate_size": 128, "image_size": 16, "patch_size": 8}
_VISION_SETTINGS = {
    "gemma3": {"vision_config": _VISION, "mm_tokens_per_image": 4},
    "smolvlm": {"vision_config": _VISION, "pad_token_id": 0},
    "mistral3": {"vision_config": _VISION | {"head_dim": 8}},
    "qwen2_5_vl": {"vision_config": _VISION | {"depth": 6, "num_heads": 4, "out_hidden_size": 32}},
}

# For each family: its model type, and the settings that make it small.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _LLAMA),
    "llama3.2": ("llama", _LLAMA | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "qwen3_moe": ("qwen3_moe", _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "mistral": ("mistral", _LLAMA),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "gemma2": ("gemma2", _LLAMA | {"query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3_text", _LLAMA | {"query_pre_attn_scalar": 8, "sliding_window_pattern": 2}),
    "gemma3_multimodal": ("gemma3", _LLAMA | {"query_pre_attn_scalar": 8, "sliding_window_pattern": 2}),
    "qwen2_5_vl": ("qwen2_5_vl", _LLAMA | {"rope_parameters": _SECTIONED_ROPE}),
    "smolvlm": ("smolvlm", _LLAMA | {"model_type": "llama"}),
    "mistral3": ("mistral3", _LLAMA | {"model_type": "mistral"}),
    "gpt_oss": ("gpt_oss", _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "olmo2": ("olmo2", _LLAMA),
    "phi": ("phi", _ENCODER),
    "phi3": ("phi3", _LLAMA),
    "gpt2": ("gpt2", _COMMON),
    "gptj": ("gptj", _COMMON | {"rotary_dim": 4}),
    "gpt_neox": ("gpt_neox", _ENCODER),
    "gpt_neo": (
        "gpt_neo",
        _COMMON | {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 8},
    ),
    "opt": ("opt", _COMMON | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "opt_narrow_head": (
        "opt",
        _COMMON | {"ffn_dim": 64, "word_embed_proj_dim": 16, "do_layer_norm_before": False},  # As in OPT-350M.
    ),
    "falcon": ("falcon", _COMMON),
    "bloom": ("bloom", _COMMON),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 4, "state_size": 4}),
    "lfm2": ("lfm2", _LLAMA | {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}),
}


@cache
def _trained() -> Tokenizer:
    return Tokenizer.from_file(str(TOKENIZER))


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """A new byte-level BPE in which each word of the worlds is one token. It pads with its end token."""
    return PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_trained()), eos_token=END, pad_token=END, chat_template=CHAT_TEMPLATE
    )


def tiny_network(family: str = "llama", seed: int = 0, **config_overrides: Any) -> torch.nn.Module:
    """A new model of one of the `FAMILIES`: 4 blocks of width 32, with a context of 512 tokens."""
    kind, settings = FAMILIES[family]
    tokens = {"vocab_size": _trained().get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    # At the usual 0.02, so narrow a model attends evenly, and a wrong position would hardly show.
    settings = tokens | {"initializer_range": 0.15} | settings | config_overrides
    auto_class = AutoModelForCausalLM
    if kind in _VISION_SETTINGS:
        settings, auto_class = {"text_config": settings, **_VISION_SETTINGS[kind]}, AutoModelForImageTextToText
    # Importing some architectures makes transformers look for kernels on the hub.
    with torch.random.fork_rng(devices=[]), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        torch.default_generator.manual_seed(seed)
        return auto_class.from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings))).eval()


def tiny_model(family: str = "llama", seed: int = 0, **config_overrides: Any) -> wp.LanguageModel:
    return wp.load_model(tiny_network(family, seed, **config_overrides), tokenizer=tiny_tokenizer())


def save_tiny(folder: str | Path, family: str = "llama", seed: int = 0, **config_overrides: Any) -> Path:
    """Save a `tiny_model` with its tokenizer, for `load_model` or `--model`."""
    lm = tiny_model(family, seed, **config_overrides)
    lm.model.save_pretrained(folder)
    lm.tokenizer.save_pretrained(folder)
    return Path(folder)
