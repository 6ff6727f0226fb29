"""From a position, in any of the ways that a user gives one, to the steps that it stands for."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps, last_steps
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.contract import STEPS, Batch, Characters, SiteInfo
from worldprobe.subjects.pooling import Pooling

READ = "read"
"""The position that stands for the steps at which a dataset's rows are read."""

NOBODY = -1

ONWARD = sys.maxsize
"""The end of a range of tokens that runs on through all that is generated."""

Span = tuple[int, int]


def mask_of(lengths: Sequence[int], steps: int | None = None) -> Tensor:
    """Returns a mask (len(lengths), steps) that is False at padding. By default `steps` is the greatest length."""
    return torch.arange(max(lengths) if steps is None else steps) < torch.tensor(lengths)[:, None]


def step_numbers(at: Sequence[int], length: int, of: str) -> list[int]:
    """Returns each of `at` as a number from 0, in a sequence of this `length`. A negative one counts from the end."""
    if outside := [position for position in at if not -length <= position < length]:
        raise InputError(f"There is no position {outside[0]} among the {length} steps of {of}. Choose an earlier one.")
    return sorted({position % length for position in at})


def step_ranges(at: str | Sequence[int], length: int, of: str) -> list[range]:
    """The steps that `intervene` means by `at`: "all", "last" for the last one and all after it, or these numbers."""
    if isinstance(at, str):
        return [range(0 if at == "all" else length - 1, ONWARD)]
    return [range(step, step + 1) for step in step_numbers(at, length, of)]


def tokens_read(text: Characters, at: str, span: Span | None = None, looks_ahead: bool = False) -> range:
    """The "first" token, or the "last" or for a "mean" all of those in the `span`, by default the whole text."""
    if at == "first":
        return range(1)
    if at == "all" and span in (None, (0, len(text.text))):  # With the special tokens, as sentence-transformers pools.
        return range(len(text.tokens))
    if at == "last" and span is None and not looks_ahead:
        # In a causal model only the very last token has seen everything, even if it is one of a chat template's.
        return range(len(text.tokens) - 1, len(text.tokens))
    start, end = (0, -1) if span is None else span
    tokens = text.positions((start, len(text.text) if end == -1 else end))
    return tokens[-1:] if at == "last" else tokens


def token_ranges(
    texts: Sequence[Characters], position: int | str | None, dataset: Dataset, looks_ahead: bool = False
) -> list[range]:
    """The tokens that each row of the `dataset` has at the `position`, which is as for `select`.

    `texts` are the examples that the rows belong to. A row that is a step at another position has an empty range.
    """
    _require_position(position, dataset)
    if isinstance(dataset.inputs, Steps):
        lengths = torch.tensor([len(text.tokens) for text in texts])
        is_chosen = _are_at(dataset.inputs, position, lengths).tolist()
        steps = dataset.inputs.step.tolist()
        return [range(step, step + 1 if chosen else step) for step, chosen in zip(steps, is_chosen, strict=True)]
    if position is None:
        return [range(ONWARD)] * len(texts)
    if not isinstance(position, str):
        return [step_ranges([position], len(text.tokens), f"row {row}")[0] for row, text in enumerate(texts)]
    if position not in dataset.spans:
        return [tokens_read(text, dataset.at, None, looks_ahead) for text in texts]
    spans = zip(texts, dataset.spans[position].tolist(), strict=True)
    if position == READ:
        return [tokens_read(text, dataset.at, (start, end)) for text, (start, end) in spans]
    return [_in_span(text, start, end, looks_ahead) for text, (start, end) in spans]


def _in_span(text: Characters, start: int, end: int, looks_ahead: bool) -> range:
    """An `end` of -1 is the end of the text, and for a causal model of all that follows it."""
    tokens = text.positions((start, len(text.text) if end == -1 else end))
    return range(tokens.start, ONWARD) if end == -1 and not looks_ahead else tokens


def select(batch: Batch, site: SiteInfo, position: int | str | None, dataset: Dataset) -> Tensor:
    """Returns the row of the `dataset` that each state is chosen for, or `NOBODY`, with shape (examples, steps).

    `position` is a number among an example's real steps, `READ`, the name of a span, or None for all real steps.
    Where the dataset's rows are steps, only those can be chosen, and a number chooses the ones at that step.
    """
    _require_position(position, dataset)
    real = torch.ones(batch.count, 1, dtype=torch.bool) if site.stream is None else batch.masks[site.stream]
    if isinstance(dataset.inputs, Steps):
        return _own_steps(site, real, position, dataset.inputs)
    if position is None:
        chosen = real
    elif not isinstance(position, str):
        _require_step(position, real.sum(dim=1))
        chosen = steps_among(real, int(position))
    elif batch.texts and site.stream is not None:
        chosen = torch.zeros_like(real)
        for row, tokens in enumerate(token_ranges(batch.texts, position, dataset, site.looks_ahead)):
            chosen[row, tokens.start : min(tokens.stop, len(batch.texts[row].tokens))] = True
    elif position == READ:
        chosen = _where_read(site, real, dataset)
    else:
        raise InputError("The network's inputs have no characters. Give a step's number, in place of a span.")
    return torch.arange(len(dataset))[:, None].where(chosen, NOBODY)


def steps_of_span(batch: Batch, span: str | None, dataset: Dataset) -> Tensor:
    """Returns a mask (examples, steps) of all tokens of the named `span`, or with None of the whole text."""
    tokens = SiteInfo(Pooling((1,)), STEPS)
    return select(batch, tokens, span, dataset.replace(at="mean")) != NOBODY


def _require_position(position: object, dataset: Dataset) -> None:
    if isinstance(position, str):
        require_known("span", position, dict.fromkeys([READ, *dataset.spans]), " in the dataset")
    elif position is not None and (isinstance(position, bool) or not hasattr(position, "__index__")):
        raise InputError(
            f'There is no position {position!r}. Give one step\'s number, the name of a span, "read", or None for all.'
        )


def steps_among(real: Tensor, position: int) -> Tensor:
    """Returns a mask (n, steps) of each example's step with this number among its `real` (n, steps) ones."""
    wanted = position if position >= 0 else real.sum(dim=1, keepdim=True) + position
    return real & (real.cumsum(dim=1) - 1 == wanted)


def _require_step(position: int, lengths: Tensor) -> None:
    step_numbers([position], int(lengths.min()), f"row {int(lengths.argmin())}")


def _step_of_each(position: int, lengths: Tensor) -> Tensor:
    """Returns the `position` as a number from 0 (n,), in examples of these `lengths` (n,)."""
    _require_step(position, lengths)
    return int(position) % lengths


def _places(steps: Steps) -> Tensor:
    """Returns the place (m,) of each step's example, among the examples that have any of the steps."""
    return steps.example.unique(return_inverse=True)[1]


def _are_at(steps: Steps, position: int | str | None, lengths: Tensor) -> Tensor:
    """Returns a mask (m,) of the `steps` that the `position` chooses, in examples of these `lengths` (n,)."""
    if position is None or isinstance(position, str):
        return torch.ones(len(steps), dtype=torch.bool)
    return steps.step == _step_of_each(position, lengths)[_places(steps)]


def _own_steps(site: SiteInfo, real: Tensor, position: int | str | None, steps: Steps) -> Tensor:
    if site.stream != STEPS:
        raise InputError("The dataset's rows are steps, and this site does not have those steps. Choose another.")
    # A number counts the leading tokens and skips the padding, as it does in a dataset of whole examples.
    columns = steps.step + site.leading
    counted = Steps(steps.examples, steps.example, real.cumsum(dim=1)[_places(steps), columns] - 1)
    is_chosen = _are_at(counted, position, real.sum(dim=1))
    rows = torch.arange(len(steps)).where(is_chosen, NOBODY)
    found = torch.full(real.shape, NOBODY).index_put((_places(steps), columns), rows)
    if (found != NOBODY).sum() < is_chosen.sum():
        raise InputError("The dataset has two rows for one step of an example. Give each step once.")
    return found


def _where_read(site: SiteInfo, real: Tensor, dataset: Dataset) -> Tensor:
    """An example's class token, its last scored step, or all of them at a site that sees later inputs."""
    steps = torch.arange(real.shape[1])
    if site.leading:
        return real & (steps >= site.leading if dataset.at == "mean" else steps == 0)
    scored = dataset.mask if site.stream == STEPS and dataset.mask is not None else real
    return scored if site.looks_ahead else torch.arange(scored.shape[1]) == last_steps(scored)[:, None]
