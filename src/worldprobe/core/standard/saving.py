"""The probe that each target's verdicts rest on, in the form in which it is stored."""

import math
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.logistic import LogisticProbe
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.streaming import gathered, thinned
from worldprobe.core.context import Context, data_of, study_of, targets_of
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, blocks_at, fit_at
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.core.steps import Steps, example_numbers
from worldprobe.core.targets import Target, period_of
from worldprobe.store.activations import SiteName
from worldprobe.store.probes import ProbeFile, ProbeSource, StoredProbe

# The patterns are estimated on a sample of the training rows that holds about so many numbers.
_SAMPLED_NUMBERS = 2**22
_FEWEST_SAMPLED_ROWS = 1_024
# Outputs that vary by less than this share of the largest, once standardised, are float32 rounding.
_NEGLIGIBLE = 1e-5


@runtime_checkable
class MeasuredByRunning(Protocol):
    """A subject whose sites were found on the run's own examples, as a module's are."""

    def reading_of(self, site: SiteName) -> dict[str, Any]:
        """What it takes to read this site in the same way on other examples, as plain values."""

    def sample_pass(self) -> Mapping[str, Tensor]:
        """A few inputs with their outputs, by which the network is known again."""


def save_probes(context: Context, log: MeasurementLog) -> None:
    if (file := chosen_probes(context)).probes:
        log.save_probes(file.tensors, **file.record)


def chosen_probes(context: Context) -> ProbeFile:
    return context.once(lambda: _chosen_probes(context), (chosen_probes, context.model))


def _chosen_probes(context: Context) -> ProbeFile:
    subject = context.model.subject
    record = subject.record
    source = ProbeSource(
        study=study_of(context).name,
        name=subject.name,
        identity=subject.identity,
        model=record["name"] if {"depth", "revision", "weights"} <= record.keys() else None,
        revision=record.get("revision"),
        dtype=subject._dtype_name,
    )
    scans = [judged_scan(context, context.model, name) for name in targets_of(context)]
    # A study may put any kind of probe in the place of ridge, and only a linear one can be stored.
    probes = [_stored(context, scan) for scan in scans if isinstance(scan.probe(), RidgeProbe | LogisticProbe)]
    return ProbeFile(source, probes, subject.sample_pass() if isinstance(subject, MeasuredByRunning) else {})


def _stored(context: Context, scan: Scan) -> StoredProbe:
    probe = scan.probe()
    subject = context.model.subject
    data = data_of(context.model, scan.name)
    position = chosen_step(context, scan.name).step
    read = data.at_position(position) if isinstance(position, str) else data
    span = position if position in data.scanned_spans else "read" if "read" in data.spans else None
    scored = fit_at(scan).scored
    return StoredProbe(
        name=scan.name,
        site=scan.site,
        weights=probe.weights.cpu(),
        bias=probe.bias.cpu(),
        alpha=probe.alpha,
        is_logistic=isinstance(probe, LogisticProbe),
        patterns=_patterns(scan),
        test_examples=example_numbers(data)[scored].unique().int(),
        per_step=isinstance(data.inputs, Steps),
        at=read.at,
        span=None if span is None else str(span),
        step=position if isinstance(position, int) else None,
        reading=subject.reading_of(scan.site) if isinstance(subject, MeasuredByRunning) else None,
        kind=scan.target.kind,
        columns=list(map(str, scan.target.columns)),
        scale=float(scan.target.scale),
        metric=scan.target.metric,
        **(_class_terms(scan) if scan.target.classes else _number_terms(scan.target)),
    )


def _linear_outputs(scan: Scan, states: Tensor) -> Tensor:
    """The probe's outputs (m, k) in float64 for `states` (m, d). For classes they are the logits."""
    probe = scan.probe()
    return states.double() @ probe.weights.cpu().double() + probe.bias.cpu()


def _patterns(scan: Scan) -> Tensor:
    """The slopes (k, d) of the states on the probe's outputs. A step along row i moves output i alone, by 1."""
    most = max(_SAMPLED_NUMBERS // max(scan.probe().weights.shape), _FEWEST_SAMPLED_ROWS)
    rows = thinned(fit_at(scan).masks["train"], most)
    states = gathered(blocks_at(scan), rows)[1].double()
    states = states - states.mean(dim=0)
    outputs = states @ scan.probe().weights.cpu().double()
    sizes = outputs.norm(dim=0)
    sizes = sizes.where(sizes > 0, 1)
    patterns = torch.linalg.pinv(outputs / sizes, rtol=_NEGLIGIBLE) @ states / sizes[:, None]
    return patterns.to(scan.probe().weights.dtype)


def _class_terms(scan: Scan) -> dict[str, Any]:
    target = scan.target
    classes = len(target.classes)
    train = fit_at(scan).masks["train"]
    cells = math.prod(target.grid)
    sums = torch.zeros(cells, classes, classes, dtype=torch.float64)
    for rows, states in blocks_at(scan)():
        members = (target.encoded[rows] * train[rows, None]).double().view(-1, cells, classes)
        sums += torch.einsum("nct,nco->cto", members, _linear_outputs(scan, states).view(-1, cells, classes))
    counts = target.encoded[train].sum(dim=0).view(cells, classes, 1)
    return {
        "shape": list(target.grid),
        "classes": list(map(plain_label, target.classes)),
        "class_shares": torch.from_numpy(target._class_shares),
        "class_outputs": (sums / counts).float(),
    }


def _number_terms(target: Target) -> dict[str, Any]:
    shape = list(target.values.shape[1:])
    if target.kind != "angle":
        # A subclass may encode its values in its own way, and is then predicted in those terms.
        width = target.encoded.shape[1]
        return {"shape": shape if math.prod(shape) == width else [width]}
    angles = target.values[target.known].double().reshape(-1, math.prod(shape))
    least, most = angles.aminmax(dim=0)
    middle = ((least + most) / 2).where(most - least <= period_of(target), period_of(target) / 2)
    return {"shape": shape, "period": period_of(target), "harmonics": list(target.harmonics), "middle": middle.tolist()}


def plain_label(label: Any) -> Any:
    """A class as JSON can hold it. A date, say, becomes its text."""
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    is_plain = isinstance(label, str | int) or (isinstance(label, float) and math.isfinite(label))
    return label if is_plain else str(label)
