"""The control that has a model's architecture and none of its training."""

import copy
from dataclasses import replace

import torch
from accelerate import dispatch_model

from worldprobe.language.model import LanguageModel


def untrained_twin(lm: LanguageModel, seed: int) -> LanguageModel:
    """The same architecture and tokenizer, with freshly drawn weights."""
    # Drawn on the CPU, so that a seed gives the same control on every device.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = type(lm.model)._from_config(copy.deepcopy(lm.model.config), dtype=lm.dtype)
    # Placed like the model, except that it has no files to offload to.
    places = {
        part: "cpu" if at == "disk" else at for part, at in (getattr(lm.model, "hf_device_map", None) or {}).items()
    }
    network = dispatch_model(network, places) if len(set(places.values())) > 1 else network.to(lm.device)
    twin = LanguageModel(network.eval(), lm.tokenizer, f"{lm.name} (untrained)")
    twin._origin = lm._origin and replace(lm._origin, seed=seed)
    return twin
