"""The form in which a study's examples and truth are given, and in which its predictions come back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.api.frames import GivenExamples
from worldprobe.api.networks import is_loaded_model
from worldprobe.api.probe.reading import NewExamples, ProbeOutputs
from worldprobe.api.probe.terms import class_shares, coded_as_in_the_run, decoded, given_target, labels_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.targets import Scores, Target
from worldprobe.errors import InputError, listed, require_known
from worldprobe.store.probes import ProbeFile, StoredProbe

NO_TRUTH: Any = object()
"""Stands for the truth in a call that only predicts. None would mean that the inputs hold it."""


class Form(Protocol):
    """Converts between a study's own way of giving examples and predictions, and what a saved probe works with."""

    def __init__(self, file: ProbeFile) -> None: ...

    def examples(self, probes: Sequence[StoredProbe], inputs: Any, truth: Any, **options: Any) -> NewExamples:
        """Returns the examples that the arguments of `predict` or `evaluate` describe."""

    def truth(self, probes: Sequence[StoredProbe], truth: Any) -> dict[str, Target]:
        """Returns the `probes`' targets, from the true values that a user gives."""

    def value(self, probe: StoredProbe, value: Any) -> Any:
        """Returns a value that a user has written, as numbers or labels."""

    def predictions(self, found: Sequence[tuple[StoredProbe, ProbeOutputs]], inputs: Any, balanced: bool) -> Any:
        """Returns what `predict` gives. `inputs` are those that the user gave, or None for activations."""

    def scores(self, probe: StoredProbe, target: Target, outputs: Tensor, jackknife: Jackknife) -> Scores:
        """Scores the `outputs` (m, k) on the rows in which the `target` is known."""


class ArrayForm:
    """The form of `examine` and `run`, in which predictions have the shape of the truth."""

    def __init__(self, file: ProbeFile) -> None:
        self._run_probes = file.probes

    def examples(self, probes: Sequence[StoredProbe], inputs: Any, truth: Any, **options: Any) -> NewExamples:
        if isinstance(inputs, Dataset):
            own = {"mask": inputs.mask, "groups": inputs._groups}
            given = self.examples(
                probes,
                inputs.inputs,
                inputs.truth if truth is None else truth,
                **options | {name: part for name, part in own.items() if options.get(name) is None},
            )
            return replace(given, characters=inputs.spans, rows=inputs.rows)
        # A column that was a target of the run is no input.
        names = inputs.columns if isinstance(inputs, pd.DataFrame) else getattr(inputs, "column_names", [])
        in_columns = {
            probe.name: probe.columns or probe.name
            for probe in self._run_probes
            if set(probe.columns or [probe.name]) <= set(names)
        }
        named = {} if truth is None or truth is NO_TRUTH else _by_name(probes, truth)
        columns = GivenExamples(inputs, in_columns | named, None, options["spans"], options.get("groups"), None, None)
        columns = columns.from_columns(options["text"], options["template"], None)
        if len(names) and getattr(columns.inputs, "shape", ())[1:] > (1,):
            raise InputError(
                "A run does not record the names of its input columns, so these could be in another order. Give "
                "table[columns].to_numpy(), with the columns in the run's order."
            )
        return NewExamples(
            columns.inputs,
            None if truth is NO_TRUTH else self.truth(probes, columns.truth),
            options["mask"],
            columns.groups,
            columns.spans or {},
            places=options["places"],
        )

    def truth(self, probes: Sequence[StoredProbe], truth: Any) -> dict[str, Target]:
        named = _by_name(probes, truth)
        for probe in probes:
            if not named:
                raise InputError(f"Give the true values of {probe.name} as `truth`.")
            require_known("target", probe.name, named, " in the truth")
        return {probe.name: given_target(probe, named[probe.name]) for probe in probes}

    def value(self, probe: StoredProbe, value: Any) -> Any:
        return value

    def predictions(self, found: Sequence[tuple[StoredProbe, ProbeOutputs]], inputs: Any, balanced: bool) -> Any:
        values = {probe.name: _shaped_as_truth(probe, read, balanced) for probe, read in found}
        return values if len(values) > 1 else next(iter(values.values()))

    def scores(self, probe: StoredProbe, target: Target, outputs: Tensor, jackknife: Jackknife) -> Scores:
        coded = coded_as_in_the_run(probe, target)
        if probe.classes:
            coded._class_shares = class_shares(probe).numpy()
        return coded.scores(outputs * probe.scale, coded.known, jackknife)


def _by_name(probes: Sequence[StoredProbe], truth: Any) -> dict[str, Any]:
    if isinstance(truth, torch.nn.Module) or is_loaded_model(truth):
        raise InputError("The network stands in the place of the truth. Give evaluate(inputs, truth, model).")
    if isinstance(truth, Mapping) or (isinstance(truth, pd.DataFrame) and probes[0].name in truth):
        return {str(name): values for name, values in truth.items()}
    if len(probes) > 1:
        raise InputError(f"Give the truth by name, for each of {listed(probe.name for probe in probes)}.")
    return {probes[0].name: truth}


def _shaped_as_truth(probe: StoredProbe, read: ProbeOutputs, balanced: bool) -> Any:
    values = decoded(probe, read.outputs, balanced)
    if read.columns is not None:
        steps = read.rows.inputs
        (numbers,) = read.rows.truth.values()
        padded = values.new_full((len(steps.examples), read.columns, *probe.shape), torch.nan)
        values = padded.index_put((steps.example, numbers.values.long()), values)
    return labels_of(probe, values) if probe.classes else values
