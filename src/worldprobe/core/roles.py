"""Finding the role of a control that was given as a bare function, from what it returns."""

from contextlib import suppress

import torch
from torch import Tensor

from worldprobe.core.controls import NoTwin, Role
from worldprobe.core.dataset import Dataset, rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.layouts import nearly_equal, tensors_in
from worldprobe.core.subject import Subject, as_subject, has_run, spread_rows
from worldprobe.errors import InputError

Pair = tuple[Subject, Dataset]


def role_of(given: Pair, controlled: Pair, has_twin: bool) -> Role | None:
    """Finds the role of a control that turns the `given` subject and dataset into the `controlled` ones.

    Another network of the same shape is taken for a twin, unless the study `has_twin` that is known to be one.
    """
    subject, dataset = given
    other, changed = controlled
    if other is subject:
        return "null" if _is_rearranged(dataset, changed) else None
    if is_same_subject(other, subject.outputs()):
        return "outputs"
    if is_same_subject(other, subject.history()) or is_same_subject(other, subject.embeddings()):
        return "inputs"
    with suppress(NoTwin):
        if other is subject.untrained(dataset.seed):
            return "twin"
    if not has_twin and _has_same_sites(given, controlled):
        return "twin"
    return "outputs" if _shows_outputs(given, controlled) else "inputs"


def is_same_subject(one: Subject, other: Subject | None) -> bool:
    """Whether the two have one name, sites and identity. A subject may build its controls anew each time."""
    if other is None or one is other:
        return one is other
    other = as_subject(other)
    return one.name == other.name and list(one.sites) == list(other.sites) and one.identity == other.identity


def _is_rearranged(dataset: Dataset, changed: Dataset) -> bool:
    """Whether the same states and the same truth are paired in another way. Other changes may keep the target."""
    if len(changed) != len(dataset) or changed.truth.keys() != dataset.truth.keys():
        return False
    if changed.permutation is not dataset.permutation:
        return True
    truths = [(target.encoded, changed.truth[name].encoded) for name, target in dataset.truth.items()]
    if changed.inputs is dataset.inputs:
        return all(_is_reordered(_row_keys(before), _row_keys(after)) for before, after in truths)
    has_same_truth = all(content_key(before) == content_key(after) for before, after in truths)
    return has_same_truth and _is_reordered(_input_keys(dataset), _input_keys(changed))


def _row_keys(values: Tensor) -> list[str]:
    return list(map(repr, values.tolist()))


def _input_keys(dataset: Dataset) -> list[str]:
    return [content_key(rows_of(dataset.inputs, [row])) for row in range(len(dataset))]


def _is_reordered(before: list[str], after: list[str]) -> bool:
    return before != after and sorted(before) == sorted(after)


def _has_same_sites(given: Pair, controlled: Pair) -> bool:
    """Whether the two subjects' sites have the same names and the same widths."""
    if list(given[0].sites) != list(controlled[0].sites):
        return False
    ours, theirs = (subject.sample(dataset) for subject, dataset in (given, controlled))
    return all(ours[site].shape[1] == theirs[site].shape[1] for site in ours.keys() & theirs.keys())


def _shows_outputs(given: Pair, controlled: Pair) -> bool:
    """Whether the control's rows begin with one of the subject's outputs, or with the softmax of one."""
    subject, dataset = given
    if not has_run(subject):
        return False
    rows = spread_rows(len(dataset))
    try:
        outputs = tensors_in(subject.run(dataset.take(rows))).values()
    except InputError:
        return False
    flat = [output.float().cpu().reshape(len(rows), -1) for output in outputs if output.shape[:1] == rows.shape]
    shown = [*flat, *(torch.softmax(output, dim=1) for output in flat if output.shape[1] > 1)]
    features = controlled[0].sample(controlled[1]).values()
    return any(nearly_equal(output, states[:, : output.shape[1]]) for output in shown for states in features)
