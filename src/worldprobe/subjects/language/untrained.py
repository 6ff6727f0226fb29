"""The control that has a model's architecture and none of its training."""

import copy
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import cpu_offload, dispatch_model
from torch import nn

from worldprobe.errors import InputError
from worldprobe.machine.memory import free_memory
from worldprobe.store.files import require_disk
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.structure import stacks_of
from worldprobe.subjects.language.weights import linear_shape

log = logging.getLogger("worldprobe")

_CPU = torch.device("cpu")
# What must stay free on a device that takes the twin, for the passes and the probes.
_WORKING_MEMORY = 2**31


def untrained_twin(lm: LanguageModel, seed: int, scratch: Path | None = None) -> LanguageModel:
    """The same architecture and tokenizer, with freshly drawn weights, and no adapter, wrapper or quantiser.

    Where it does not fit in memory beside the model, its weights lie in nameless files under `scratch`.
    """
    size = lm._blocks.base.num_parameters() * lm.dtype.itemsize
    on_disk = nullcontext() if _has_room(_CPU, size) else _weights_on_disk(scratch or Path(tempfile.gettempdir()), size)
    # Drawn on the CPU, so that a seed gives the same control on every device.
    with torch.random.fork_rng(devices=[]), on_disk:
        torch.default_generator.manual_seed(seed)
        network = _draw(lm)
    twin = LanguageModel(_placed(network.eval(), lm, size), lm.tokenizer, f"{lm.name} (untrained)")
    if (twin.depth, twin.width) != (lm.depth, lm.width):
        raise InputError(
            f"The config of {lm.name} gives {twin.depth} blocks of width {twin.width}, and {lm.depth} of width "
            f"{lm.width} run, so no untrained twin can be drawn from it. Correct the config, or give --no-controls."
        )
    twin._origin = lm._origin and replace(lm._origin, seed=seed)
    return twin


def _draw(lm: LanguageModel) -> Any:
    """From the config, and then pruned as the model was."""
    base, config = lm._blocks.base, copy.deepcopy(lm._blocks.base.config)
    vars(config).pop("quantization_config", None)
    network = type(base)._from_config(config, dtype=lm.dtype)
    drawn_stacks = stacks_of(network)
    for name, blocks in stacks_of(base).items():
        drawn = drawn_stacks.get(name, ())
        if blocks == lm._blocks.stack and len(drawn) > len(blocks):
            slots = lm._blocks.cache_slots
            kept = slots if len(set(slots)) == len(slots) and max(slots) < len(drawn) else range(len(blocks))
            network.set_submodule(name, nn.ModuleList(drawn[place] for place in kept))
    trained = dict(base.named_modules())
    for name, module in list(network.named_modules()):
        shape = linear_shape(trained.get(name))
        if type(module) is nn.Linear and shape not in (None, linear_shape(module)):
            outputs, inputs = shape
            network.set_submodule(name, narrowed := nn.Linear(inputs, outputs, module.bias is not None, dtype=lm.dtype))
            network._init_weights(narrowed)
    return network


def _has_room(device: torch.device, size: int) -> bool:
    return size + _WORKING_MEMORY <= free_memory(device).size


@contextmanager
def _weights_on_disk(folder: Path, size: int) -> Iterator[None]:
    """New weights are mapped from files, whose pages the system evicts as it needs to. The draws stay the same."""
    require_disk(folder, size, "Free some for the untrained twin, or give --no-controls.")
    log.info("The untrained twin does not fit in memory beside the model, so it runs from the disk.")
    mapped: set[int] = set()
    with tempfile.TemporaryFile(dir=folder) as file:

        def move_to_file(_: nn.Module, __: str, weight: nn.Parameter) -> None:
            if weight.data_ptr() not in mapped and weight.numel():  # A tied weight is registered twice.
                end = -(-file.seek(0, 2) // 64) * 64
                pages = torch.from_numpy(np.memmap(file, np.uint8, "r+", offset=end, shape=weight.nbytes))
                weight.data = pages.view(weight.dtype).view(weight.shape).copy_(weight.data)
                mapped.add(weight.data_ptr())

        with nn.modules.module.register_module_parameter_registration_hook(move_to_file):
            yield


def _placed(network: Any, lm: LanguageModel, size: int) -> Any:
    """Like the model where there is room. Otherwise each part visits the device only while it runs."""
    if lm.device == _CPU:
        return network
    held = Counter[torch.device]()
    for weight in lm._blocks.base.parameters():
        held[weight.device] += weight.numel()
    shares = {device: count / held.total() for device, count in held.items() if device.type not in ("cpu", "meta")}
    if not all(_has_room(device, int(share * size)) for device, share in shares.items()):
        return cpu_offload(network, execution_device=lm.device)
    # The twin has no files of its own to offload to.
    device_map = getattr(lm._blocks.base, "hf_device_map", None) or {}
    places = {part: "cpu" if place == "disk" else place for part, place in device_map.items()}
    return dispatch_model(network, places) if len(set(places.values())) > 1 else network.to(lm.device)
