"""Any PyTorch module under the contract for networks, as a survey has measured it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.dataset import Dataset, rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.layouts import Place, map_tensors
from worldprobe.core.steps import last_steps
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, Visit
from worldprobe.subjects.module.axes import loop_length
from worldprobe.subjects.module.calls import Caller
from worldprobe.subjects.module.inputs import Inputs, constants_in, example_count, named_tensors
from worldprobe.subjects.module.survey import NetworkSurvey
from worldprobe.subjects.module.taps import watching
from worldprobe.subjects.twins import built_twin, drawn_twin


def module_key(network: nn.Module) -> str:
    """Returns a key for the network's layers and weights."""
    return content_key([repr(network), network.state_dict()])


class ModuleNetwork:
    """`main_stream` is the survey's name for the steps that a dataset's mask is about. `build` makes a twin."""

    def __init__(
        self,
        survey: NetworkSurvey,
        main_stream: str | None,
        build: Callable[[], nn.Module] | None = None,
        call: Caller | None = None,
    ) -> None:
        self.survey = survey
        self.main_stream = main_stream
        self._build = build
        self.call = call or survey.call
        self.name = type(self.call.network).__name__
        self.batch_size = survey.batch_size
        self.device = self.call.like.device
        self.dtype = self.call.like.dtype
        self.shuffled: list[str] = []  # In a twin, the parameters that nothing has drawn afresh.
        self._sites: dict[SiteName, SiteInfo] = {
            name: replace(tap.info, stream=self.stream_name(tap.info.stream)) for name, tap in survey.taps.items()
        }
        self._streams = {tap.info.stream for tap in (*survey.taps.values(), *survey.outputs.values())}

    def stream_name(self, measured: str | None) -> str | None:
        return STEPS if measured is not None and measured == self.main_stream else measured

    @cached_property
    def key(self) -> dict[str, str]:
        constants = constants_in(self.call.form)
        key = {"weights": module_key(self.call.network)}
        return key | ({"constants": content_key(constants)} if constants else {})

    def sites(self) -> Mapping[SiteName, SiteInfo]:
        return self._sites

    def real_steps(self, stream: str, inputs: Inputs) -> Tensor:
        """Returns a mask (n, steps) that is False at the network's padding. The `stream` has the survey's name."""
        if stream in self.survey.possible_streams:
            return self.survey.possible_streams[stream].real(inputs)
        return torch.ones(example_count(inputs), loop_length(stream), dtype=torch.bool)

    def encode(self, examples: Dataset) -> Batch:
        inputs = named_tensors(examples.inputs)
        masks = {str(self.stream_name(one)): self.real_steps(one, inputs) for one in self._streams if one is not None}
        if examples.mask is not None and self._ends_with_the_mask:
            masks[STEPS] &= torch.arange(examples.mask.shape[1]) <= last_steps(examples.mask)[:, None]
        seed = derive_seed(examples.seed, f"noise {content_key(examples.numbers)}") if self.survey.is_noisy else 0
        return Batch(inputs, len(examples), masks, seed=seed)

    @cached_property
    def _ends_with_the_mask(self) -> bool:
        """A network that never looks ahead needs no padding of its own: what follows the last scored step is that."""
        infos = [info for info in self._sites.values() if info.stream == STEPS]
        has_padding = self.main_stream in self.survey.streams and self.survey.streams[self.main_stream].padding
        return bool(infos) and not has_padding and not any(info.looks_ahead for info in infos)

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False) -> Any:
        """The outputs have the batch's order and all of its steps, although the network may sort or cut the batch."""
        order = self._order(batch.inputs)

        def in_the_batchs_order(site: SiteName, states: Tensor, first: int) -> Tensor:
            assert order is not None
            given = states[order.argsort()]
            changed = visit(site, given, first)
            return states if changed is given else changed[order]

        taps = {str(site): self.survey.taps[str(site)] for site in sites}
        visiting = visit if order is None else in_the_batchs_order
        size = self.survey.size_of(batch.inputs)
        with self._gradients(), watching(self.call.network, taps, size, visiting, batch.changed, reads_only=reads_only):
            outputs = self.call(batch.inputs if order is None else rows_of(batch.inputs, order), batch.seed)
        return map_tensors(lambda place, tensor: self._as_in_batch(place, tensor, batch, order), outputs)

    def _order(self, inputs: Inputs) -> Tensor | None:
        """Returns the examples' numbers (n,) by falling length, for a network that needs them so."""
        if self.survey.sorted_by is None:
            return None
        padding, steps = self.survey.sorted_by
        if padding.kind != "lengths":
            steps = inputs[padding.name].shape[1]
        return padding.real(inputs, steps).sum(dim=1).argsort(descending=True, stable=True)

    def _as_in_batch(self, place: Place, tensor: Tensor, batch: Batch, order: Tensor | None) -> Tensor:
        tap = self.survey.outputs.get(place)
        if tap is None or not tap.layout.fits(tensor, batch.count):
            return tensor
        given = states = tap.layout.view(tensor, batch.count)
        stream = self.stream_name(tap.info.stream)
        if stream is not None and (missing := batch.masks[stream].shape[1] - states.shape[1]) > 0:
            states = torch.cat([states, states.new_zeros(batch.count, missing, *states.shape[2:])], dim=1)
        states = states if order is None else states[order.argsort()]
        return tensor if states is given else tap.layout.restore(states)

    def _gradients(self) -> AbstractContextManager[Any]:
        """What a gradient needs of a network that may have been written for inference alone."""
        stack = ExitStack()
        if torch.is_grad_enabled() and self.device.type != "cpu":
            # cuDNN has no gradient for a recurrent layer in evaluation mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        if torch.is_grad_enabled() and self.survey.flow.graph.works_in_place:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_kept_safe, lambda tensor: tensor))
        return stack

    def redrawn(self, seed: int) -> Self:
        network = self.call.network
        shuffled = list[str]()

        def run(other: nn.Module) -> Any:
            return replace(self.call, network=other)(self.survey.trial)

        if self._build:
            drawn = built_twin(network, self._build, seed, run)
        else:
            drawn, shuffled = drawn_twin(network, seed, run)
        twin = type(self)(self.survey, self.main_stream, self._build, replace(self.call, network=drawn))
        twin.shuffled = shuffled
        return twin


def _kept_safe(tensor: Tensor) -> Tensor:
    """Returns a copy, which a later write in place cannot reach. Nothing writes to weights."""
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    return tensor if is_weight else tensor.detach().clone()
