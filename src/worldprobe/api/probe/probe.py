"""A run's probes as a result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.analysis.streaming import in_order
from worldprobe.api.examples import are_texts
from worldprobe.api.probe.forms import NO_TRUTH, ArrayForm, Form
from worldprobe.api.probe.reading import NetworkReader, ProbeOutputs
from worldprobe.api.probe.setting import change_to
from worldprobe.api.probe.terms import offset_of, outputs_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, listed, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.store.activations import SiteName
from worldprobe.store.files import write_whole
from worldprobe.store.findings import VALUES, Findings
from worldprobe.store.folder import RECORD, Run, checked_file, read_run
from worldprobe.store.probes import PROBES, ProbeFile, StoredProbe, read_probes
from worldprobe.store.tensors import tensor_file
from worldprobe.subjects.arrays import Survey, open_arrays

# The studies whose examples have a form of their own. They are built on this package, so they are imported by name.
_FORMS = {"table": "worldprobe.tables.predict:TableForm"}


@cpu_by_default
class Probe:
    """The fitted linear probe that a run's verdicts rest on. It reads one or more targets from a network's activations.

    Get one from `Results.probe` or `load_probe`. If it reads several targets, `probe[name]` is the probe for one of
    them, which `site`, `weights`, `bias` and `change_to` need.

    Examples:
        >>> probe = results.probe("position")
        >>> probe.predict(X[:3], net).shape, probe.evaluate(X, Y, net)["metric"].tolist()
        (torch.Size([3, 2]), ['r2', 'mae', 'rmse'])
        >>> with wp.intervene(net, probe.site, probe.change_to([1.0, -1.0])):
        ...     outputs = net(X)
    """

    def __init__(self, file: ProbeFile, reader: NetworkReader, form: Form) -> None:
        self._file = file
        self._reader = reader
        self._form = form

    def __getitem__(self, name: str) -> "Probe":
        require_known("probe for", name, self.sites)
        probes = [probe for probe in self._file.probes if probe.name == name]
        return Probe(replace(self._file, probes=probes), self._reader, self._form)

    def __repr__(self) -> str:
        return f"Probe({self.sites})"

    @property
    def _only(self) -> StoredProbe:
        first, *others = self._file.probes
        if others:
            raise InputError(f"This probe reads {listed(self.sites)}. Choose one, as in probe[{first.name!r}].")
        return first

    @property
    def sites(self) -> dict[str, SiteName]:
        """For each target, the layer or site that its probe reads."""
        return {probe.name: probe.site for probe in self._file.probes}

    @property
    def directions(self) -> dict[str, Tensor]:
        """For each target, the probe's `weights` with a row for each output, with shape (k, d)."""
        return {probe.name: probe.weights.T * probe.scale for probe in self._file.probes}

    @property
    def site(self) -> SiteName:
        """The layer, submodule or variable whose activations the probe reads."""
        return self._only.site

    @property
    def position(self) -> int | str | None:
        """Where in a sequence the probe reads: at a step's number, a span's name, or a rule such as "last".

        It is None for a probe that reads every step.
        """
        probe = self._only
        if probe.per_step:
            return None
        return (probe.span or probe.at) if probe.step is None else probe.step

    @property
    def weights(self) -> Tensor:
        """The weights, with shape (d, k).

        `activations @ weights + bias` gives a number in its own units, the cosines and sines of an angle, or a score
        for each class.
        """
        return self._only.weights * self._only.scale

    @property
    def bias(self) -> Tensor:
        """The bias, with shape (k,). For a table it is in float64, which is precise enough for a timestamp."""
        probe = self._only
        return probe.bias.double() * probe.scale + offset_of(probe) if probe.mean else probe.bias * probe.scale

    @property
    def classes(self) -> list[Any]:
        """The labels of the classes, in the order of the probe's outputs. It is empty for a number or an angle."""
        return list(self._only.classes)

    @property
    def harmonics(self) -> tuple[int, ...]:
        """For an angle, the multiples of it whose cosine and sine the probe reads. It is empty for other targets."""
        return tuple(self._only.harmonics)

    @property
    def test_examples(self) -> Tensor:
        """The indices of the examples, or of the table's rows, on which the run tested the probe, with shape (m,)."""
        if (numbers := self._only.test_examples) is None:
            raise InputError("This probe has format 1, which lists no test rows. The run's `predictions` have them.")
        return numbers.long()

    def predict(
        self,
        inputs: Any,
        model: Any = None,
        *,
        mask: Any = None,
        spans: Mapping[str, Any] | None = None,
        places: Any = None,
        text: str | None = None,
        template: str | None = None,
        balanced: bool = False,
        any_network: bool = False,
    ) -> Any:
        """Run the network on new inputs, and predict the target from its activations.

        Args:
            inputs: New inputs, in the form that the run had.
            model: The network that the probe was fitted on. A pretrained model may be left out, and is then loaded by
                its recorded name.
            mask: (n, steps), True at the steps to read. By default those are all but padding.
            spans: If the run read a named part of its texts, where that part lies in these, as for `examine`.
            places: If the run had `places`, those of these texts, as for `examine`.
            text: If `inputs` is a table, the name of the column of texts.
            template: If `inputs` is a table, a prompt that is filled from its columns.
            balanced: Whether each class's score is divided by the class's share in the run, which favours rare
                classes. By default the likeliest class is predicted.
            any_network: Whether `model` may differ from the run's network. By default another one is refused.

        Returns:
            The predictions in the shape of the truth, or for several targets a dict of them. The probe of a table
            returns a DataFrame with a column `predicted_NAME` for each target column.
        """
        if self._has_no_network(inputs):
            return self.predict_activations(inputs, balanced=balanced)
        options = {"mask": mask, "spans": spans, "places": places, "text": text, "template": template}
        given = self._form.examples(self._file.probes, inputs, NO_TRUTH, **options)
        return self._predictions(self._reader.read(self._file.probes, given, model, any_network), inputs, balanced)

    def predict_activations(self, activations: Any, *, balanced: bool = False) -> Any:
        """Predict the target from activations that you have recorded, and return it as `predict` does.

        Give one array (rows, d), or for a probe that reads several sites a dict of them by site. A file of arrays, a
        `Recorder` and the result of `capture` are taken too.
        """
        return self._predictions(self._from_activations(activations, None, None), None, balanced)

    def evaluate(
        self,
        inputs: Any,
        truth: Any = None,
        model: Any = None,
        *,
        groups: Any = None,
        mask: Any = None,
        spans: Mapping[str, Any] | None = None,
        places: Any = None,
        text: str | None = None,
        template: str | None = None,
        any_network: bool = False,
    ) -> pd.DataFrame:
        """Score the probe on new examples, by the run's metrics. The arguments that it shares are as for `predict`.

        `truth` has the true values, and may be left out if the `inputs` are a table or a `Dataset` that holds them.
        `groups` has a label for each example, and examples with the same label count as one in the intervals.

        Returns:
            A table with the columns `item`, `metric`, `value`, `low`, `high` and `n`, where `low` to `high` is a 95%
            interval. Each target's first row has the metric that its verdicts rest on.
        """
        if self._has_no_network(inputs):
            return self.evaluate_activations(inputs, truth, groups=groups)
        options = {"mask": mask, "spans": spans, "places": places, "text": text, "template": template}
        given = self._form.examples(self._file.probes, inputs, truth, groups=groups, **options)
        return self._scores(self._reader.read(self._file.probes, given, model, any_network))

    def evaluate_activations(self, activations: Any, truth: Any, *, groups: Any = None) -> pd.DataFrame:
        """Score the probe on activations that you have recorded, and return a table as `evaluate` does.

        The `truth` has a value for each row of the activations, even where those rows are the steps of sequences.
        """
        if truth is None:
            raise InputError(f"Give the true values of {listed(self.sites)} as `truth`.")
        by_row = [replace(probe, per_step=False) for probe in self._file.probes]
        return self._scores(self._from_activations(activations, self._form.truth(by_row, truth), groups))

    def change_to(self, value: Any) -> Change | Sequence[Change]:
        """Return a change for `intervene`, after which the probe reads this `value` at its `site`.

        Give one value, or one for each example. A part of it that is NaN or None keeps its present reading. The
        activations move along the directions in which those of the training examples vary with the reading, so whatever
        was correlated with the target there moves too.
        """
        return change_to(self._only, self._form.value(self._only, value))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the probe to one safetensors file, which `load_probe` opens. A file at that `path` is replaced."""
        if Path(path).is_dir():
            raise InputError(f"{path} is a folder. Give a file's name, such as {Path(path, 'mine.safetensors')}.")
        write_whole(Path(path), tensor_file("probe", self._file.tensors, **self._file.record))
        return Path(path)

    def _has_no_network(self, inputs: Any) -> bool:
        """The inputs of a probe that was fitted on given activations are activations."""
        if "activations" not in self._file.source.identity:
            return False
        is_text_table = isinstance(inputs, pd.DataFrame) and inputs.select_dtypes("number").shape != inputs.shape
        if is_text_table or (are_texts(inputs) and not isinstance(inputs, str)):
            raise InputError("This probe was fitted on given activations, so it cannot read text. Give activations.")
        return True

    def _from_activations(
        self, activations: Any, truth: Mapping[str, Target] | None, groups: Any
    ) -> dict[str, ProbeOutputs]:
        sites = list(dict.fromkeys(self.sites.values()))
        arrays = open_arrays(activations, None)
        names = {str(site): site for site in arrays.sites}
        if list(names) == ["activations"] and len(sites) == 1:
            names = {str(sites[0]): "activations"}
        if lacking := [site for site in sites if str(site) not in names]:
            raise InputError(f"The probe reads the site {lacking[0]!r}, and the activations have: {', '.join(names)}.")
        survey = Survey(arrays, [names[str(site)] for site in sites], None)
        rows = Dataset(survey.row_keys, truth, groups=groups)
        found = {}
        for probe in self._file.probes:
            states = arrays.stream(names[str(probe.site)])
            (outputs,) = in_order(states, len(arrays), [partial(outputs_of, probe)])
            found[probe.name] = ProbeOutputs(rows, outputs)
        return found

    def _predictions(self, found: Mapping[str, ProbeOutputs], inputs: Any, balanced: bool) -> Any:
        return self._form.predictions([(probe, found[probe.name]) for probe in self._file.probes], inputs, balanced)

    def _scores(self, found: Mapping[str, ProbeOutputs]) -> pd.DataFrame:
        findings = Findings()
        for probe in self._file.probes:
            read = found[probe.name]
            target = read.rows.truth[probe.name]
            if not target.known.any():
                raise InputError(f"No example has a true value of {probe.name}. Give some that have.")
            scores = self._form.scores(probe, target, read.outputs, read.rows.jackknife_over(target.known))
            headline = (None, probe.metric or target.metric)
            for column, metric in sorted(scores, key=lambda key: (key != headline, key[0] is not None)):
                MeasurementLog(findings).add(metric, scores[column, metric], column or probe.name)
        return pd.DataFrame(findings.measurements).astype(dict.fromkeys(VALUES[:3], float))


def opened_probe(path: Path, model: Any = None, **loading: Any) -> Probe:
    file = read_probes(path)
    study = file.source.study
    form = resolve_name(_FORMS[study]) if study in _FORMS else ArrayForm
    return Probe(file, NetworkReader(file, model, loading), form(file))


def probe_of_run(run: Run, model: Any = None, **loading: Any) -> Probe:
    """Opens the probe that a run has saved, or says why the run has none."""
    # A run of format 1 does not list its files.
    if PROBES not in run.record["files"] and not (run.path / PROBES).exists():
        if run.record["study"] in ("spatial", "agent") or "decode" not in run.record["experiments"]:
            raise InputError(
                f"{run.path} has no probe, since only the standard experiment `decode` saves one. Its `directions` "
                "have the weights that were found."
            )
        raise InputError(
            f"{run.path} has the probes' weights, as its `directions`, but no bias, so it cannot predict. An earlier "
            "release stored none. Make the same call again, which saves the whole probe."
        )
    with checked_file(run.path, run.record, PROBES) as path:
        pass  # Only the checksum is tested here, since the reader has its own messages for a bad file.
    return opened_probe(path, model, **loading)


def load_probe(
    run: str | os.PathLike[str], model: Any = None, *, device: str | None = None, trust_remote_code: bool = False
) -> Probe:
    """Open the probe that a run has fitted, to apply it to new inputs.

    Args:
        run: The folder of a finished run, or a file that `Probe.save` wrote.
        model: The network that the probe was fitted on. It may also be given later, to `predict`. A pretrained model
            may be left out, and is then loaded by its recorded name.
        device: Where a model that is loaded by name runs. By default it is the best device present.
        trust_remote_code: Whether code that comes with that model may run.

    Returns:
        A `Probe` for all the run's targets.

    Examples:
        >>> file = results.probe("position").save("position.safetensors")
        >>> wp.load_probe(file, net).predict(X[:3]).shape
        torch.Size([3, 2])
    """
    loading: dict[str, Any] = {"device": device, "trust_remote_code": trust_remote_code}
    if Path(run, RECORD).is_file() and not Path(run, PROBES).is_file():
        return probe_of_run(read_run(run), model, **loading)
    path = Path(run, PROBES) if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise InputError(f"{path} is not a saved probe. Give the folder of a finished run, or a probe's file.")
    return opened_probe(path, model, **loading)
