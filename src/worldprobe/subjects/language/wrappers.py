"""What may be wrapped around a transformers model: PEFT adapters, torch.compile, or a module of the user's own.

The wrapper is what runs, so that it has its say. The model inside it answers questions about the architecture.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from worldprobe.errors import InputError


def base_model(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, which may be `model` itself."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    if hasattr(model, "get_output_embeddings") and hasattr(model, "config"):
        return model
    raise InputError(
        f"{type(model).__name__} is not a transformers model, and has none inside it. Load one with "
        "AutoModelForCausalLM, or collect this module's activations with a Recorder."
    )


def without_replicas(model: nn.Module) -> nn.Module:
    """Replicas compute what their module does, and would each show a hook only a part of the batch."""
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _adapter_configs(model: nn.Module) -> list[Any]:
    owner = next((module for module in model.modules() if hasattr(module, "peft_config")), None)
    if owner is None:
        return []
    configs: Any = owner.peft_config
    # A PeftModel has a list of names, and a transformers model a method that gives it.
    active: Any = getattr(owner, "active_adapters", list(configs))
    return [configs[name] for name in (active() if callable(active) else active)]


def virtual_tokens(model: nn.Module) -> int:
    """The places in the context that prompt tuning or prefix tuning fills before the text."""
    return sum(config.num_virtual_tokens for config in _adapter_configs(model) if config.is_prompt_learning)


def require_causal_adapters(model: nn.Module, name: str) -> None:
    if any(getattr(config, "alora_invocation_tokens", None) for config in _adapter_configs(model)):
        raise InputError(
            f"{name} has an activated LoRA, which starts at the last invocation in its input. A token's state then "
            "depends on the text after it, so it cannot be read exactly. Study the base model, or a plain LoRA."
        )
