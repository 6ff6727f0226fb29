"""Reading a module's site on new examples as a run read it, and telling whether it is the run's network.

The axes are measured again, since new examples may have other lengths. What a few examples cannot show is taken from
the run: where the padding lies, and whether the site sees later steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.layouts import tensors_in
from worldprobe.errors import InputError
from worldprobe.subjects.module.calls import Caller
from worldprobe.subjects.module.inputs import Inputs, constants_in, example_count, input_words, split_inputs
from worldprobe.subjects.module.network import ModuleNetwork, module_key
from worldprobe.subjects.module.padding import Padding, is_declared
from worldprobe.subjects.module.streams import Stream
from worldprobe.subjects.module.survey import NetworkSurvey, survey_network
from worldprobe.subjects.module.trials import along, if_it_runs, with_other_values

Reading = Mapping[str, Any]

_LARGEST_SAMPLE = 2**20
_COMPARED_OUTPUTS = 4_096
_SURVEYED_EXAMPLES = 24
# As a share of the outputs' norm. It allows for another device's rounding.
_TOLERANCE = 2e-3
_COARSE_TOLERANCE = 5e-2


def reading_of(network: ModuleNetwork, site: str, axes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`axes` are those that the user has named. Inputs are named by their place among the run's."""
    survey = network.survey
    info = survey.taps[site].info
    names = list(survey.trial)
    reading: dict[str, Any] = {
        "inputs": list(map(str, names)),
        "constants": content_key(constants_in(survey.call.form)),
        "axes": {name: list(words) for name, words in axes.items()},
        "shape": list(info.pooling.shape),
        "has_steps": info.stream is not None,
        "follows_mask": info.stream is not None and info.stream == network.main_stream,
        "looks_ahead": info.looks_ahead,
        "stream": None,
    }
    if stream := survey.possible_streams.get(str(info.stream or network.main_stream)):
        padding = stream.padding and [names.index(stream.padding.name), stream.padding.kind, stream.padding.value]
        steps = [[names.index(name), axis] for name, axis in stream.axes.items()]
        reading["stream"] = {"axes": steps, "length": stream.length, "padding": padding}
    return reading


def sample_pass(survey: NetworkSurvey) -> dict[str, Tensor]:
    """The key of the weights, and unless they are large, a few made-up examples with some of their outputs."""
    sample = {"weights": _as_bytes(module_key(survey.call.network))}
    parts = survey.trial.values()
    # Safetensors holds no complex128 and no sparse tensor.
    are_plain = all(part.layout == torch.strided and not part.is_complex() for part in parts)
    if not are_plain or sum(part.numel() for part in parts) > _LARGEST_SAMPLE:
        return sample
    inputs = _made_up(survey)
    if (outputs := if_it_runs(lambda: _some_outputs(survey.call, inputs))) is None:
        return sample
    sample |= {f"inputs/{place}": part for place, part in enumerate(inputs.values())}
    # Another device draws other noise from the same seed.
    return sample if survey.is_noisy else sample | {"outputs": outputs}


def _made_up(survey: NetworkSurvey) -> dict[Any, Tensor]:
    """Random inputs with the shapes, the ranges and the padding of the survey's. A probe's file gets shared."""
    generator = generator_for(0, "sampled inputs")
    paddings = {one.padding.name: one.padding for one in survey.possible_streams.values() if one.padding}

    def drawn(name: Any, part: Tensor) -> Tensor:
        padding = paddings.get(name)
        numbers = part.cpu().double().nan_to_num(0, 0, 0)
        if padding and padding.kind != "filler":
            return part
        low, high = numbers.aminmax()
        draws = torch.rand(part.shape, generator=generator, dtype=torch.float64)
        is_whole = torch.equal(numbers, numbers.round())
        made = (low + draws * (high - low + 1)).floor() if is_whole else low + draws * (high - low)
        if padding:
            made = made.where(made != padding.value, low if low != padding.value else high)
            made = made.where(numbers != padding.value, numbers)
        return made.to(part)

    return {name: drawn(name, part) for name, part in survey.trial.items()}


def _as_bytes(key: str) -> Tensor:
    return torch.tensor(list(key.encode()), dtype=torch.uint8)


@torch.no_grad()
def _some_outputs(call: Caller, inputs: Inputs) -> Tensor:
    parts = [one.detach().to_dense().real.flatten().float().cpu() for one in tensors_in(call(inputs)).values()]
    numbers = torch.cat([torch.zeros(0), *parts]).nan_to_num(0, 0, 0)
    spread = torch.linspace(0, len(numbers) - 1, min(len(numbers), _COMPARED_OUTPUTS), dtype=torch.float64)
    return numbers[spread.long()]


def has_same_weights(network: nn.Module, sample: Mapping[str, Tensor]) -> bool:
    return torch.equal(_as_bytes(module_key(network)), sample["weights"])


def computes_the_same(survey: NetworkSurvey, reading: Reading, sample: Mapping[str, Tensor]) -> bool:
    """Weights do not show a hook, an attribute or other code. Other constants, such as a graph, rightly give others."""
    if "outputs" not in sample or content_key(constants_in(survey.call.form)) != reading["constants"]:
        return True
    held = sample["outputs"]
    found = _some_outputs(survey.call, _sampled_inputs(list(survey.trial), sample))
    is_coarse = survey.call.like.itemsize < 4 or not survey.call.like.is_cpu
    tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
    return found.shape == held.shape and bool((found - held).norm() <= tolerance * held.norm())


def _sampled_inputs(names: Sequence[Any], sample: Mapping[str, Tensor]) -> dict[Any, Tensor]:
    return {name: sample[key] for place, name in enumerate(names) if (key := f"inputs/{place}") in sample}


def as_in_the_run(given: Any, reading: Reading) -> tuple[dict[Any, Tensor], Any]:
    """The tensors that have a row for each example, in the run's order, and the form in which they are taken."""
    every = {str(name): part for name, part in split_inputs(given)[0].items()}
    first = every.get(reading["inputs"][0])
    tensors, form = split_inputs(given, None if first is None else len(first))
    names = {str(name): name for name in tensors}
    if names.keys() != set(reading["inputs"]):
        wanted = ", ".join(input_words(int(name) if name.isdecimal() else name) for name in reading["inputs"])
        raise InputError(
            f"The run's inputs were {wanted}, and these are {', '.join(map(input_words, tensors))}. Give them in the "
            "same form, each with a row for every example."
        )
    return {names[name]: tensors[names[name]] for name in reading["inputs"]}, form


def network_as_read(
    network: nn.Module, form: Any, inputs: Inputs, site: str, reading: Reading, sample: Mapping[str, Tensor]
) -> ModuleNetwork:
    """Measures the `network` on new `inputs`, as the run's `reading` says. Use it while it is `borrowed`."""
    if not example_count(inputs):
        raise InputError("The inputs have no example. Give at least one.")
    names = list(inputs)
    sampled = _sampled_inputs(names, sample)
    for name, part in sampled.items():
        if part.ndim != inputs[name].ndim:
            raise InputError(
                f"{input_words(name)} has shape {tuple(inputs[name].shape)}, and in the run it had {part.ndim} axes. "
                "Give a row for each example, even if there is only one."
            )
    stream = _stream_of(names, reading)
    inputs = _lengthened(inputs, stream) if stream and stream.steps_in(inputs) == 1 else inputs
    surveyed = _varied(inputs, sampled, stream)
    declared = None
    if stream and reading["has_steps"]:
        declared = torch.ones(example_count(surveyed), stream.steps_in(inputs), dtype=torch.bool)
    survey = survey_network(network, form, surveyed, declared, reading["axes"])

    tap = survey.taps.get(site)
    if tap is None:
        raise InputError(
            f"On these inputs the network has no site {site}. Give inputs of the shapes that the run had. Inside an "
            "`intervene` block, record the site with a `Recorder`, and give its states to `predict_activations`."
        )
    if list(tap.info.pooling.shape) != reading["shape"] or (tap.info.stream is not None) != reading["has_steps"]:
        units = " x ".join(map(str, reading["shape"])) + (" units at each step" if reading["has_steps"] else " units")
        raise InputError(
            f"On these inputs the site {site} has {tap.info.reading}, and in the run it had {units}. Give inputs of "
            "the shapes that the run had."
        )
    survey.taps[site] = replace(tap, info=replace(tap.info, looks_ahead=reading["looks_ahead"]))
    if stream and (own := survey.possible_streams.get(name := str(tap.info.stream))):
        padding = stream.padding or _unmistakable(own.padding, surveyed, network)
        survey.streams[name] = survey.possible_streams[name] = replace(own, padding=padding)
    return ModuleNetwork(survey, tap.info.stream if reading["follows_mask"] else None)


def _stream_of(names: Sequence[Any], reading: Reading) -> Stream | None:
    if (stream := reading["stream"]) is None:
        return None
    padding = stream["padding"] and Padding(names[stream["padding"][0]], *stream["padding"][1:])
    return Stream({names[place]: axis for place, axis in stream["axes"]}, stream["length"], padding)


def _lengthened(inputs: Inputs, stream: Stream) -> Inputs:
    """One step cannot show which axis holds the steps, so the survey gets it repeated to the run's length."""
    some = rows_of(inputs, torch.linspace(0, example_count(inputs) - 1, 2 * _SURVEYED_EXAMPLES).long())
    longer = {name: some[name].repeat_interleave(stream.length, dim=axis) for name, axis in stream.axes.items()}
    if stream.padding and stream.padding.kind == "lengths":
        longer[stream.padding.name] = some[stream.padding.name] * stream.length
    return {**some, **longer}


def _unmistakable(padding: Padding | None, inputs: Inputs, network: nn.Module) -> Padding | None:
    """The run's examples may have had none. Among a few new ones, a last input that changes nothing looks like it."""
    return padding if padding and (padding.kind != "filler" or is_declared(padding, inputs, network)) else None


def _varied(inputs: Inputs, sampled: Inputs, stream: Stream | None) -> Inputs:
    """Axes are measured by changing one example among others, so too few different ones are joined by made-up ones."""
    spread = torch.linspace(0, example_count(inputs) - 1, 2 * _SURVEYED_EXAMPLES).long()
    distinct = list({content_key(rows_of(inputs, [row])): row for row in spread.tolist()}.values())
    if len(distinct) >= _SURVEYED_EXAMPLES:
        return inputs
    given = rows_of(inputs, distinct)
    if sampled and all(part.shape[1:] == given[name].shape[1:] for name, part in sampled.items()):
        given = {name: torch.cat([part, sampled[name].to(part.dtype)]) for name, part in given.items()}
    originals = example_count(given)
    copies = rows_of(given, torch.arange(originals + _SURVEYED_EXAMPLES) % originals)
    is_copy = torch.arange(example_count(copies)) >= originals

    # The input with most values is the content, and not a mask or the lengths.
    stepped = stream.axes if stream else {}
    name = max(stepped or copies, key=lambda one: (copies[one].ndim > 1, len(copies[one].unique())))
    part = copies[name]
    real = torch.ones_like(part, dtype=torch.bool)
    if stream and name in stepped:
        real = along(part, (0, stepped[name]), stream.real(copies)).expand_as(part)
    draws = torch.rand(part.shape, generator=generator_for(0, "made-up examples"))
    chosen = real & along(part, (0,), is_copy)
    if part.is_floating_point() and not torch.equal(part, part.round()):
        return copies | {name: (part * (0.5 + draws / 2)).to(part.dtype).where(chosen, part)}
    return copies | {name: with_other_values(part, chosen & (draws < 0.5), real)}
