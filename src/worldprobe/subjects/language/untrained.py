"""The control that has a model's architecture and none of its training."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from accelerate import cpu_offload, dispatch_model
from torch import Tensor, nn

from worldprobe.errors import InputError
from worldprobe.machine.memory import free_memory
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.structure import stacks_of
from worldprobe.subjects.language.weights import DRAWN_WEIGHTS, linear_shape
from worldprobe.subjects.twins.deferred import DeferredDraws, Draw

log = logging.getLogger("worldprobe")

_CPU = torch.device("cpu")
# What must stay free on a host that takes the twin, for the passes and the probes.
_WORKING_MEMORY = 2**31
# A GPU draws a weight about as fast as it reads one, so there a twin is held only if it takes this share of the room.
_HELD_SHARE = 0.25


def untrained_twin(lm: LanguageModel, seed: int) -> LanguageModel:
    """Builds the same architecture with freshly drawn weights, and with no adapter, wrapper or quantiser.

    Its large weights are drawn on the model's device. Where there is little room beside the model they are not held:
    each is drawn again, with the same numbers, whenever its layer runs.
    """
    with torch.random.fork_rng(devices=[]), _CPU, DeferredDraws(seed) as deferred:
        torch.default_generator.manual_seed(seed)
        network = _built(lm).eval()
    draws = deferred.of_parameters(network)
    setattr(network, DRAWN_WEIGHTS, {name: f"{draw} on {lm.device.type}" for name, draw in draws.items()})
    placed = _held(network, draws, lm) if _has_room(lm) else _drawn_as_it_runs(network, draws, lm.device)
    twin = LanguageModel(placed, lm.tokenizer, f"{lm.name} (untrained)")
    if (twin.depth, twin.width) != (lm.depth, lm.width):
        raise InputError(
            f"The config of {lm.name} gives {twin.depth} blocks of width {twin.width}, and {lm.depth} of width "
            f"{lm.width} run, so no untrained twin can be drawn from it. Correct the config, or give --no-controls."
        )
    twin._origin = lm._origin and replace(lm._origin, seed=seed)
    # Whether the prefix tree is exact is a matter of the architecture, so a check that the model has passed holds.
    for arithmetic, checks in lm._self_checks.items():
        twin._self_checks[arithmetic] = {length: None for length, fault in checks.items() if fault is None}
    return twin


def _built(lm: LanguageModel) -> Any:
    """Builds the network from the config, and then prunes it as the model was pruned."""
    base = lm._blocks.base
    config = copy.deepcopy(lm._blocks.base.config)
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


def _has_room(lm: LanguageModel) -> bool:
    """Whether there is room to hold a twin that is spread over the devices as the model is."""
    sizes = Counter[torch.device]()
    for weight in lm._blocks.base.parameters():
        sizes[_place_of(weight)] += weight.numel()
    # A quantised weight holds several numbers in each of its entries.
    entry_size = lm._blocks.base.num_parameters() * lm.dtype.itemsize / sizes.total()
    return all(entry_size * size <= _room_on(device) for device, size in sizes.items())


def _room_on(device: torch.device) -> float:
    free = free_memory(device).size
    return free - _WORKING_MEMORY if device == _CPU else _HELD_SHARE * free


def _place_of(weight: Tensor) -> torch.device:
    """The twin has no files of its own to offload to."""
    return _CPU if weight.is_meta else weight.device


def _held(network: Any, draws: Mapping[str, Draw], lm: LanguageModel) -> Any:
    device_map = getattr(lm._blocks.base, "hf_device_map", None) or {}
    places = {part: "cpu" if place == "disk" else place for part, place in device_map.items()}
    is_sharded = lm.device != _CPU and len(set(places.values())) > 1
    drawn: dict[Draw, nn.Parameter] = {}
    for name, draw in draws.items():
        if draw not in drawn:
            own = (place for part, place in places.items() if is_sharded and name.startswith(f"{part}."))
            drawn[draw] = nn.Parameter(draw.on(lm.device).to(next(own, lm.device)))
        owner, _, word = name.rpartition(".")
        setattr(network.get_submodule(owner), word, drawn[draw])
    return dispatch_model(network, places) if is_sharded else network.to(lm.device)


def _drawn_as_it_runs(network: Any, draws: Mapping[str, Draw], device: torch.device) -> Any:
    log.info("The untrained twin is too large to hold beside the model, so each layer is drawn as it runs.")
    small = {name: tensor for name, tensor in network.state_dict().items() if name not in draws}
    return cpu_offload(network, execution_device=device, state_dict=_DrawnStateDict(small, draws, device))


class _DrawnStateDict(Mapping[str, Tensor]):
    """A state dict that holds the `small` tensors, and makes one of the `draws` on the `device` when it is asked."""

    def __init__(self, small: Mapping[str, Tensor], draws: Mapping[str, Draw], device: torch.device) -> None:
        self._small = small
        self._draws = draws
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        return self._draws[name].on(self._device) if name in self._draws else self._small[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._small, *self._draws])

    def __len__(self) -> int:
        return len(self._small) + len(self._draws)
