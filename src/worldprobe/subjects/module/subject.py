"""A PyTorch module as the subject of a study."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from torch import Tensor, nn

from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.step_inputs import StepInputs
from worldprobe.core.layouts import Layout, Place
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject, spread_rows
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, as_list
from worldprobe.store.activations import SiteName
from worldprobe.subjects.arithmetic import operations_of
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.module.axes import checked_axes
from worldprobe.subjects.module.choice import DefaultSites, named_sites
from worldprobe.subjects.module.controls import InputsSoFar, Outputs
from worldprobe.subjects.module.cuts import is_bypassed, misaligned
from worldprobe.subjects.module.inputs import input_words, named_tensors
from worldprobe.subjects.module.network import ModuleNetwork
from worldprobe.subjects.module.rereading import reading_of, sample_pass
from worldprobe.subjects.module.step_inputs import step_inputs
from worldprobe.subjects.module.survey import NetworkSurvey, survey_network
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.twins import undrawn_note

log = logging.getLogger("worldprobe")

# A small network spends most of its time outside its matmuls: for each number in its states, as long as this many take.
_OPERATIONS_A_STATE = 800


class ModuleSubject(NetworkSubject[ModuleNetwork]):
    """A module that is read at the `sites` that the user names, or at a choice. Use it while it is `borrowed`.

    `form` is how the network takes the inputs of the `examples`, and `axes` names the axes of some sites' tensors.
    `untrained` builds a twin, in place of the network's own initialisation.
    """

    reads_any_step = True

    def __init__(
        self,
        network: nn.Module,
        form: Any,
        examples: Dataset,
        sites: Sequence[SiteName] | str | None = None,
        untrained: Callable[[], nn.Module] | None = None,
        axes: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(axes or {}, Mapping):
            raise InputError('Give `axes` by site, as in axes={"mixer": "examples units steps"}.')
        self._inputs = named_tensors(examples.inputs)
        self._axes = words = {site: checked_axes(text) for site, text in (axes or {}).items()}
        survey = survey_network(network, form, self._inputs, examples.mask, words)
        for site in words:
            named_sites(survey, [site])
        self._usual = DefaultSites(survey)
        self._are_named = sites is not None
        names = self._usual.names if sites is None else named_sites(survey, as_list(sites))
        super().__init__(ModuleNetwork(survey, _main_stream(survey, names, examples), untrained), names)
        if not names:
            reason = next(iter(self._usual.blind_spots), "it gives no tensor of numbers with a row for each example")
            raise InputError(
                f"{self.name} has no site: {reason}. Write that part with plain tensor operations on a batch."
            )
        self.notes: list[str] = []
        if sites is None and self._usual.omitted:
            likely = len(names) + self._usual.omitted
            self._note(f"Of {likely} likely sites, {len(names)} are read. Name others with `sites`.")
        if survey.call.turned:
            self._require_examples_first(examples)
            self.notes.append("The network takes its steps first, so its inputs are turned for it.")
        if survey.is_noisy:
            self.notes.append("The network draws random numbers. Passes with and without an edit get the same draws.")

    def _require_examples_first(self, examples: Dataset) -> None:
        """Inputs that were given with their steps first would pass for a few long examples."""
        steps = max(self._inputs[name].shape[1] for name in self.network.call.turned)
        are_all_turned = len(self.network.call.turned) == len(self._inputs)
        if steps > len(examples) and are_all_turned and not any(map(_shows_the_examples, examples.truth.values())):
            raise InputError(
                f"The network takes its steps first, and there seem to be {len(examples)} examples of {steps} steps. "
                "Give the inputs and the truth as (examples, steps, ...). They are turned for the network."
            )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.warning("%s", text)

    @property
    def key(self) -> dict[str, Any]:
        return self.network.key | {"sites": list(self.sites)}

    @property
    def record(self) -> dict[str, Any]:
        parameters = sum(weight.numel() for weight in self.network.call.network.parameters())
        readings = {site: self.info(site).reading for site in self.sites}
        return super().record | {"parameters": parameters, "readings": readings, "notes": self.notes}

    def reading_of(self, site: SiteName) -> dict[str, Any]:
        return reading_of(self.network, str(site), self._axes)

    def sample_pass(self) -> dict[str, Tensor]:
        return sample_pass(self.network.survey)

    def findings(self) -> list[str]:
        """What was measured of its inputs and outputs, in sentences."""
        survey = self.network.survey
        lines = []
        for name, stream in survey.streams.items():
            inputs = ", ".join(f"axis {axis} of {input_words(one)}" for one, axis in stream.axes.items())
            padding = f"padding {stream.padding}" if stream.padding else "no padding that the network passes over"
            title = self.network.stream_name(name)
            lines.append(f'The {stream.length} "{title}" are {inputs or "those of its own loop"}, with {padding}.')
        shown = (".".join(map(str, ("outputs", *at))) + f" {survey.outputs[at].axes}" for at in self._usual.outputs)
        return [*lines, f"The control of the outputs reads {', '.join(shown) or 'nothing'}, and all that a loss reads."]

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """A dataset may name any site that the network has."""
        if not dataset.sites:
            return super().sites_of(dataset)
        names = named_sites(self.network.survey, list(map(str, dataset.sites)))
        return [site for site in names if not isinstance(dataset.inputs, Steps) or self.info(site).stream == STEPS]

    def with_steps(self, dataset: Dataset) -> Dataset:
        """Returns the dataset with a mask of the scored steps: those that are real and that the user has marked."""
        if self.network.main_stream is None or isinstance(dataset.inputs, Steps):
            return dataset
        real = self.network.real_steps(self.network.main_stream, named_tensors(dataset.inputs))
        scored = real if dataset.mask is None else real & dataset.mask
        if len(empty := (~scored.any(dim=1)).nonzero()):
            raise InputError(
                f"In example {int(empty[0])} the mask marks only steps that the network takes for padding. Give a mask "
                "that is True at real steps."
            )
        return dataset.replace(mask=scored)

    def costs(self, dataset: Dataset) -> Costs:
        examples = dataset.inputs.examples if isinstance(dataset.inputs, Steps) else dataset
        steps = 1 if examples.mask is None else examples.mask.shape[1]
        sample = examples.take(spread_rows(len(examples)))
        products = operations_of(self.network.call.network, partial(self.run, sample), len(sample) * steps)
        each = products / len(sample) + _OPERATIONS_A_STATE * steps * sum(self._widths(examples))
        return Costs(each * len(examples)) + super().costs(dataset)

    def blind_spot(self, dataset: Dataset) -> str | None:
        if self._are_named or dataset.sites:
            return None
        if isinstance(dataset.inputs, Steps) and (
            site := next(misaligned(self.network.survey, self._usual, self.network.main_stream), None)
        ):
            return (
                f"{site} was not read, since its steps are not the target's: it has {self.info(site).reading}. Give "
                "the truth for each of its steps, or name the sites to be judged with `sites`"
            )
        spot = next(iter(self._usual.blind_spots), None)
        if spot is None and is_bypassed(self.network.survey, self._usual.names, self._usual.outputs):
            spot = "the outputs follow the inputs by a way that passes none of the sites that were read"
        return spot and f"{spot}. Name the sites to be judged with `sites`"

    def output_layouts(self, examples: Dataset) -> dict[Place, Layout]:
        main = self.network.main_stream
        taps = self.network.survey.outputs
        return {
            at: one.layout if one.info.stream == main else replace(one.layout, steps=None) for at, one in taps.items()
        }

    def step_inputs(self, examples: Dataset) -> StepInputs | None:
        return step_inputs(self.network, examples, self.sites, self._usual.outputs)

    def _of(self, network: ModuleNetwork) -> Self:
        if network.shuffled:
            self._note(undrawn_note(network.shuffled))
        return super()._of(network)

    @cached_property
    def _history(self) -> InputsSoFar:
        return InputsSoFar(self, self.network, self._inputs)

    def history(self) -> Subject:
        return self._history

    def sample_input(self, dataset: Dataset) -> Tensor | None:
        return self._history.own_input(dataset)

    @cached_property
    def _outputs(self) -> Outputs | None:
        return Outputs(self, self.network, self._usual.outputs) if self._usual.outputs else None

    def outputs(self) -> Subject | None:
        return self._outputs

    def cover_outputs(self, read: Mapping[Place, bool]) -> None:
        if self._outputs is not None:
            self._outputs.cover(read)


def _shows_the_examples(target: Target) -> bool:
    """Whether the target has no steps, or clearly changes less from step to step than from example to example."""
    if not target.per_step:
        return True
    values = target.values.double().nan_to_num(0, 0, 0)
    return bool(values.diff(dim=1).abs().mean() < 0.7 * values.diff(dim=0).abs().mean())


def _main_stream(survey: NetworkSurvey, sites: Sequence[str], examples: Dataset) -> str | None:
    """The survey's name for the steps that the examples' mask, and their truth for each step, are about."""
    read = [stream for site in sites if (stream := survey.taps[site].info.stream)]
    given_out = [stream for tap in survey.outputs.values() if (stream := tap.info.stream)]
    if examples.mask is None:
        return next((one for one in [*given_out, *reversed(read)] if one in read), None)
    mask = examples.mask
    inputs = named_tensors(examples.inputs)
    fitting = [name for name, stream in survey.streams.items() if stream.length == mask.shape[1]]
    same_padding = [name for name in fitting if not mask.all() and survey.streams[name].real(inputs).equal(mask)]
    for sign in (read, same_padding, given_out):
        fitting = [name for name in fitting if name in sign] or fitting
    if len(fitting) > 1 and any(target.per_step for target in examples.truth.values()):
        some = [
            next(site for site in sites if survey.taps[site].info.stream == name) for name in fitting if name in read
        ]
        raise InputError(
            f"The network has {len(fitting)} sequences of {mask.shape[1]} steps, and the truth could be about either. "
            f"Name the sites of one with `sites`{', such as ' + ' or '.join(some) if some else ''}."
        )
    return fitting[-1] if fitting else None
