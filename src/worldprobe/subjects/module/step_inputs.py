"""Where a module's inputs have their steps, as its survey has measured that."""

from collections.abc import Sequence

from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.step_inputs import StepInputs
from worldprobe.core.layouts import Place
from worldprobe.store.activations import SiteName
from worldprobe.subjects.module.inputs import named_tensors
from worldprobe.subjects.module.network import ModuleNetwork


def step_inputs(
    network: ModuleNetwork, examples: Dataset, sites: Sequence[SiteName], outputs: Sequence[Place]
) -> StepInputs | None:
    """Describes the inputs of a network that is read at these `sites`. Returns None if it has no steps."""
    survey = network.survey
    main = network.main_stream
    if main is None:
        return None
    taps = [*(survey.taps[str(site)] for site in sites), *(survey.outputs[place] for place in outputs)]
    looks_ahead = any(tap.info.looks_ahead for tap in taps if tap.info.stream == main)
    stream = survey.possible_streams.get(main)
    padding = stream.padding if stream else None
    length = padding.name if padding and padding.kind == "lengths" else None
    return StepInputs(named_tensors(examples.inputs), stream.axes if stream else {}, length, outputs, looks_ahead)
