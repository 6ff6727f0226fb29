"""From a position, in any of the ways that a user gives one, to the steps that it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps, last_steps
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo

READ = "read"
"""The position that stands for the steps at which a dataset's rows are read."""

NOBODY = -1


def step_numbers(at: Sequence[int], length: int, of: str) -> list[int]:
    """Each of `at` as a number from 0, in a sequence of this `length`. A negative one counts from the end."""
    if outside := [position for position in at if not -length <= position < length]:
        raise InputError(f"There is no position {outside[0]} among the {length} steps of {of}. Choose an earlier one.")
    return sorted({position % length for position in at})


def select(batch: Batch, site: SiteInfo, position: int | str | None, dataset: Dataset) -> Tensor:
    """(examples, steps): the row of the `dataset` that each state of the site is chosen for, or `NOBODY`.

    `position` is a number among an example's real steps, `READ`, the name of a span, or None for all real steps.
    """
    rows = torch.arange(len(dataset))
    real = torch.ones(batch.count, 1, dtype=torch.bool) if site.stream is None else batch.masks[site.stream]
    if isinstance(position, str) and position != READ:
        require_known("span", position, [READ, *dataset.spans], " in the dataset")
    if isinstance(dataset.inputs, Steps):
        if site.stream != STEPS:
            raise InputError("The dataset's rows are steps, and this site does not have those steps. Choose another.")
        example = dataset.inputs.example.unique(return_inverse=True)[1]
        return torch.full(real.shape, NOBODY).index_put((example, dataset.inputs.step), rows)
    if position is None:
        chosen = real
    elif isinstance(position, str) and position != READ:
        chosen = _in_spans(batch, real, dataset.spans[position].tolist())
    elif isinstance(position, str):
        chosen = _where_read(site, real, dataset)
    else:
        lengths = real.sum(dim=1, keepdim=True)
        step_numbers([position], int(lengths.min()), f"row {int(lengths.argmin())}")
        chosen = real & (real.cumsum(dim=1) - 1 == position % lengths)
    return rows[:, None].where(chosen, NOBODY)


def _where_read(site: SiteInfo, real: Tensor, dataset: Dataset) -> Tensor:
    """An example's last scored step, or all of them at a site that sees later inputs."""
    scored = dataset.mask if site.stream == STEPS and dataset.mask is not None else real
    return scored if site.looks_ahead else torch.arange(scored.shape[1]) == last_steps(scored)[:, None]


def _in_spans(batch: Batch, real: Tensor, spans: Sequence[Sequence[int]]) -> Tensor:
    if not batch.texts:
        raise InputError("The network's inputs have no characters. Give a step's number, in place of a span.")
    chosen = torch.zeros_like(real)
    for row, (text, (start, end)) in enumerate(zip(batch.texts, spans, strict=True)):
        tokens = text.positions((start, len(text.text) if end == -1 else end))
        chosen[row, tokens.start : tokens.stop] = True
    return chosen
