"""Inputs with known truth."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife, at_rows
from worldprobe.core.fingerprints import content_key
from worldprobe.core.splits import SPLITS, checked_split, linked, split_clusters
from worldprobe.core.steps import Steps, step_columns
from worldprobe.core.targets import Target, at_steps, real_steps
from worldprobe.errors import InputError, checked_count, checked_name, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.timeline import split_of_blocks, time_blocks

_NAMED_ROWS = 5
_MOST_TARGETS = 1_000
WAYS_TO_READ = ("last", "mean", "first", "all")
_PARTS = ("inputs", "truth", "groups", "split", "mask", "spans", "at", "sites", "rows", "blocks", "seed", "permutation")
_OF_A_SPLIT = {"inputs", "groups", "split", "seed"}
# Each cached property, with the parts that it rests on. A copy keeps its value unless one of those changes.
_RESTS_ON = {
    "_equal_inputs": {"inputs"},
    "_inputs_key": {"inputs", "spans", "at", "sites", "mask"},
    "clusters": {"inputs", "groups", "split"},
    **dict.fromkeys(["split", *SPLITS], _OF_A_SPLIT),
    "jackknife": _OF_A_SPLIT | {"blocks"},
    "key": set(_PARTS),
}


@cpu_by_default
class Dataset:
    """A row for each example, or for each step of one. `inputs` are texts, an array, or whatever a subject reads.

    `truth` maps names to `Target`s, or to their values. `groups` labels the rows that splits and intervals must keep
    together, with several columns if a row belongs to several. Groups are taken to be independent, so `range(n)`
    declares that the rows are. `split` names "train", "validation", "test" or "unused" for each row. Otherwise it is
    drawn from the run's seed, and equal inputs stay together too.
    With a `time` for each row, blocks of time are the groups, and the last quarter is the test.
    `mask` (n, steps) marks the steps of each example that are not padding.

    `spans` names character ranges (n, 2) of texts, where an end of -1 runs on through all that is generated. A subject
    reads its `sites` (by default all) in the span "read" (by default the whole text), `at` its "last" token or "mean".
    The standard experiments also read each other span in that way, and so try all of its `positions`.
    `rows` holds any further labels. Intervals leave out `blocks` of clusters, or with None each cluster alone.

    Examples:
        >>> episodes = wp.Dataset(X, {"position": Y}, groups=torch.arange(400) // 10)
        >>> len(episodes.where(split="test"))
        100
    """

    inputs: Any
    spans: dict[str, np.ndarray]
    mask: Tensor | None
    _groups: np.ndarray | None
    _split: np.ndarray | None
    _time: np.ndarray | None = None
    _taken_from: tuple[dict[str, Target], Tensor]  # The truth of a larger dataset, and the numbers of its own rows.
    _has_own_groups = False  # Whether the user has said which rows are independent.

    def __init__(
        self,
        inputs: Any,
        truth: Mapping[str, Any] | None = None,
        *,
        groups: Any = None,
        split: Any = None,
        time: Any = None,
        mask: Any = None,
        spans: Mapping[str, Any] | None = None,
        at: str = "last",
        sites: Sequence[int | str] | None = None,
        rows: pd.DataFrame | None = None,
        blocks: int | None = 100,
    ) -> None:
        if isinstance(inputs, str):
            raise InputError("Give a list of texts, not one string: [text].")
        self._set(inputs=inputs, truth=truth, spans=spans, groups=groups, split=split, mask=mask)
        named_inputs = self.inputs if isinstance(self.inputs, Mapping) else {"inputs": self.inputs}
        labels = {"groups": groups, "split": split, "time": time, "mask": mask, "rows": rows}
        count = _shared_length(named_inputs, self.truth, self.spans, labels)
        if odd := [name for name, pairs in self.spans.items() if pairs.shape[1:] != (2,)]:
            raise InputError(f"The span {odd[0]} has shape {self.spans[odd[0]].shape}. Give (start, end) for each row.")
        if time is not None:
            self._split_by(time)
        self.mask = real_steps(self.truth, self.mask)
        self.numbers = torch.arange(count)  # Each row's place before any `take`.
        self.rows = pd.DataFrame({"row": range(len(self))}) if rows is None else rows.reset_index(drop=True)
        self.at = at
        self.sites = sites
        self.blocks = blocks
        self.seed = 0
        self.permutation: Tensor | None = None  # For a null: each row gets the activations of the row named here.

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} rows, truth {list(self.truth)})"

    def _set(self, **parts: Any) -> None:
        for name, part in parts.items():
            setattr(self, f"_{name}" if name in ("groups", "split") else name, _checked(name, part))
        if "groups" in parts:
            self._has_own_groups = parts["groups"] is not None

    def _split_by(self, time: Any) -> None:
        """A `split` that was given stands, and so do the groups that came with it."""
        self._time = np.asarray(time.cpu() if isinstance(time, Tensor) else time)
        if self._time.ndim != 1 or self._time.dtype.kind not in "iufMm" or pd.isna(self._time).any():
            raise InputError("Give `time` as one number or one datetime for each row, with none missing.")
        blocks = time_blocks(self._time, None if self._groups is None else linked([self._groups]))
        if self._split is None or self._groups is None:
            self._groups = blocks[:, None]
        if self._split is None:
            self._split = split_of_blocks(blocks)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some of its arguments, or another `seed` or `permutation`."""
        changed = copy.copy(self)
        for name in changes:
            require_known("part of a dataset", name, _PARTS)
        for name, parts in _RESTS_ON.items():
            if name in vars(changed) and not parts.isdisjoint(changes):
                delattr(changed, name)
        changed._set(**changes)
        return changed

    def take(self, rows: Any) -> Self:
        """The rows with these numbers, or those that a mask marks. Each stays in its split."""
        given = rows if isinstance(rows, Tensor) else torch.tensor(np.asarray(rows))
        rows = given.nonzero()[:, 0] if given.dtype == torch.bool else given
        index = rows.numpy()
        part = self.replace(
            inputs=rows_of(self.inputs, index),
            spans={name: pairs[index] for name, pairs in self.spans.items()},
            rows=self.rows.iloc[index].reset_index(drop=True),
            mask=None if self.mask is None else self.mask[rows],
        )
        part._groups = self.clusters[index]
        part._split = self.split[index]
        part.numbers = self.numbers[rows]
        part._time = None if self._time is None else self._time[index]
        if "truth" in vars(part):
            del part.truth
            part._taken_from = dict(self.truth), rows.clone()
        else:  # This dataset is itself a part whose targets have not been cut yet.
            whole, own_rows = self._taken_from
            part._taken_from = whole, own_rows[rows]
        return part

    @cached_property
    def truth(self) -> dict[str, Target]:
        """Its targets, by name."""
        # Most parts are taken only to be run, so their targets are cut when they are first asked for.
        whole, rows = self._taken_from
        return {name: target.take(rows) for name, target in whole.items()}

    def by_step(self, chosen: Any = None, targets: Sequence[str] | None = None) -> "Dataset":
        """A row for each real step, or for each that the mask `chosen` (n, steps) marks. Examples stay whole.

        Its truth is the `targets`, by default those that are given for each step.
        """
        if self.mask is None:
            raise InputError("The dataset has no steps. Give it a mask, or a Target with per_step=True.")
        example, step = (self.mask if chosen is None else self.mask & torch.as_tensor(chosen)).nonzero().T.contiguous()
        names = [name for name, target in self.truth.items() if target.per_step] if targets is None else targets
        steps = Dataset(
            Steps(self, example, step),
            {name: at_steps(self.truth[name], example, step) for name in names},
            sites=self.sites,
            rows=pd.DataFrame({"example": example, "step": step}),
            blocks=self.blocks,
        )
        index = example.numpy()
        steps.seed = self.seed
        given = (self._groups, self._split, self._time)
        steps._groups, steps._split, steps._time = (None if part is None else part[index] for part in given)
        steps._has_own_groups = self._has_own_groups
        return steps

    def at_step(self, step: int) -> "Dataset":
        """A row for each example, at this `step`, with the truth that is about whole examples.

        A negative `step` counts from the end. Where lengths differ, an example that is too short gives its nearest.
        """
        if self.mask is None:
            raise InputError("The dataset has no steps. Give it a mask, or a Target with per_step=True.")
        length = self.mask.shape[1]
        columns = step_columns(self.mask, checked_count("step", step, -length, length - 1))
        chosen = self.mask & (torch.arange(length) == columns[:, None])
        if not chosen.any():
            raise InputError(f"The mask leaves out step {step}. Choose one that it marks.")
        return self.by_step(chosen, [name for name, target in self.truth.items() if not target.per_step])

    @property
    def scanned_spans(self) -> dict[str, np.ndarray]:
        """The spans that are scanned.

        One that is named like a way to read a text, such as "last", serves only interventions.
        """
        return {name: pairs for name, pairs in self.spans.items() if name not in WAYS_TO_READ}

    @property
    def positions(self) -> list[str]:
        """The names of the places in a text that are scanned: first where it is read, and then each other span."""
        return list(dict.fromkeys(["read" if "read" in self.spans else self.at, *self.scanned_spans]))

    def at_position(self, position: str) -> Self:
        """The same rows in the same splits, read at one of its `positions`."""
        require_known("position", position, self.positions, " in the dataset")
        if position == self.positions[0]:
            return self
        # A class token lies in no span.
        at = "last" if self.at == "first" else self.at
        return self.replace(spans=self.spans | {"read": self.spans[position]}, at=at)

    def _places_of(self, part: "Dataset") -> Tensor:
        """The row numbers (len(part),) that the rows of a `part` have in this dataset, from which it was taken."""
        if torch.equal(self.numbers, part.numbers):
            return torch.arange(len(self))
        places = self.numbers.new_zeros(int(self.numbers.max()) + 1)
        places[self.numbers] = torch.arange(len(self))
        return places[part.numbers]

    def where(self, **labels: Any) -> Self:
        """The rows whose `split`, or column of `rows`, has the given value or one of a list of them."""
        chosen = np.ones(len(self), dtype=bool)
        for name, wanted in labels.items():
            column = pd.Series(self.split) if name == "split" else self.rows[name]
            wanted = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
            chosen &= column.isin(checked_split(wanted) if name == "split" else wanted).to_numpy()
        return self.take(chosen)

    @cached_property
    def clusters(self) -> np.ndarray:
        """The labels (n, k) of rows that stay together: the groups, or else a number that equal inputs share."""
        if self._groups is None:
            return self._equal_inputs
        if self._split is None and self._groups.shape[1] == 1:
            return linked([self._groups, self._equal_inputs])[:, None]
        return self._groups

    @cached_property
    def _equal_inputs(self) -> np.ndarray:
        if isinstance(self.inputs, Steps):
            return self.inputs.examples._equal_inputs[self.inputs.example.numpy()]
        if self.inputs is None:
            return np.arange(len(self))[:, None]
        return _row_labels(self.inputs, len(self))[:, None]

    @cached_property
    def split(self) -> np.ndarray:
        """The name of each row's split, (n,)."""
        if self._split is not None:
            return self._split
        return split_clusters(linked([self.clusters, self._equal_inputs]), self.seed)

    @cached_property
    def train(self) -> Tensor:
        """A mask (n,) of the rows that probes are fitted on."""
        return torch.from_numpy(self.split == "train")

    @cached_property
    def validation(self) -> Tensor:
        """A mask (n,) of the rows that choose sites and penalties."""
        return torch.from_numpy(self.split == "validation")

    @cached_property
    def test(self) -> Tensor:
        """A mask (n,) of the rows that are scored."""
        return torch.from_numpy(self.split == "test")

    @cached_property
    def jackknife(self) -> Jackknife:
        """The jackknife over the test rows, which leaves out each block of clusters in turn."""
        return self.jackknife_over(self.test)

    def jackknife_over(self, chosen: Tensor) -> Jackknife:
        """Returns the jackknife over the rows that the mask `chosen` (n,) marks."""
        clusters = self.clusters[chosen.numpy()]
        if self.blocks is not None:
            names, member = np.unique(clusters, return_inverse=True)
            block = np.random.default_rng(self.seed).permutation(len(names)) % self.blocks
            clusters = block[member].reshape(clusters.shape)
        return Jackknife.over(*clusters.T.tolist())

    @cached_property
    def _inputs_key(self) -> str:
        """A key for all that decides what a subject reads."""
        return content_key([self.inputs, self.numbers, self.spans.get("read"), self.at, self.sites, self.mask])

    @cached_property
    def key(self) -> str:
        """A key that changes with anything that the dataset was given, but not with the run's seed."""
        order = None if self._time is None else self._time.argsort(kind="stable")
        return content_key(
            [self._inputs_key, self.truth, self.spans, self._groups, self._split, self.rows, self.blocks, order]
        )


class Grouping(NamedTuple):
    """What a dataset was told about how its rows belong together. Each array is None where nothing was given."""

    groups: np.ndarray | None  # (n, k). They may also be blocks of time, or the clusters of a larger dataset.
    split: np.ndarray | None  # (n,)
    time: np.ndarray | None  # (n,)
    has_own_groups: bool  # Whether the user has said which rows are independent.


def grouping_of(dataset: Dataset) -> Grouping:
    return Grouping(dataset._groups, dataset._split, dataset._time, dataset._has_own_groups)


def examples_of(dataset: Dataset) -> Dataset:
    """The `dataset` itself, or if its rows are steps, the dataset of the examples that they are steps of."""
    return dataset.inputs.examples if isinstance(dataset.inputs, Steps) else dataset


def jackknife_at(dataset: Dataset, rows: Tensor) -> Jackknife:
    """The replicates of the dataset's `jackknife`, over the test rows with these numbers (m,), which may repeat."""
    return at_rows(dataset.jackknife, dataset.test, rows)


def row_names(dataset: Dataset, rows: Tensor) -> str:
    """Names the first few of the rows with these numbers (m,), as the user knows them."""
    columns = [name for name in ("episode", "episode_step", "example", "step", "row") if name in dataset.rows]
    named = dataset.rows[columns] if columns else pd.DataFrame({"row": dataset.numbers})
    first = named.iloc[rows[:_NAMED_ROWS].numpy()].to_dict("records")
    text = "; ".join(", ".join(f"{name} {at}" for name, at in row.items()) for row in first)
    return text + (f"; and {len(rows) - _NAMED_ROWS:,} more" if len(rows) > _NAMED_ROWS else "")


def _shared_length(*kinds: Mapping[str, Any]) -> int:
    """The number of rows that all parts must have. Parts of two `kinds`, as a target and a span, may share a name."""
    lengths = [(name, len(part)) for parts in kinds for name, part in parts.items() if part is not None]
    counts = {length for _, length in lengths}
    if len(counts) != 1 or 0 in counts:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths) or "there are none"
        raise InputError(f"Give the same rows in each part of a dataset: {found}.")
    return counts.pop()


def rows_of(inputs: Any, index: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {name: rows_of(part, index) for name, part in inputs.items()}
    if isinstance(inputs, pd.DataFrame | pd.Series):
        return inputs.iloc[index].reset_index(drop=True)
    if isinstance(inputs, Sequence):
        return [inputs[at] for at in index]
    return None if inputs is None else inputs[index]


def _row_labels(inputs: Any, count: int) -> np.ndarray:
    """Returns a number (count,) that equal rows of the `inputs` share, in the order of their first appearance."""
    keys: list[Any]
    if isinstance(inputs, Mapping):
        keys = list(zip(*(_row_labels(part, count).tolist() for part in inputs.values()), strict=True))
    elif isinstance(inputs, Tensor) and inputs.layout == torch.strided:
        rows = inputs.detach().cpu().contiguous().view(-1).view(torch.uint8).view(count, -1).numpy()
        keys = [hashlib.sha256(row).digest() for row in rows]
    else:
        keys = [content_key(rows_of(inputs, [row])) for row in range(count)]
    labels: dict[Any, int] = {}
    return np.array([labels.setdefault(key, len(labels)) for key in keys])


def named_target(name: str, given: Any) -> Target:
    checked_name("target", name)
    try:
        return given if isinstance(given, Target) else Target(given)
    except InputError as error:
        raise InputError(f"In the truth, {name}: {error}") from None


def _checked(name: str, part: Any) -> Any:
    """An argument, in the form that a dataset holds it."""
    if name in ("truth", "spans"):
        if not isinstance(part, Mapping | pd.DataFrame | None):
            raise InputError(f"Give the dataset's {name} by name: {name}={{name: values}}.")
        named = {} if part is None else dict(part.items())
        if name == "spans":
            return {checked_name("span", key): np.asarray(pairs, dtype=np.int64) for key, pairs in named.items()}
        if len(named) > _MOST_TARGETS:
            raise InputError(
                f"There are {len(named):,} targets. Give at most {_MOST_TARGETS:,}, or join some into one vector."
            )
        return {str(key): named_target(key, one) for key, one in named.items()}
    if name == "groups" and part is not None:
        labels = np.asarray(part.cpu() if isinstance(part, Tensor) else part).reshape(len(part), -1)
        # Labels of mixed types cannot be sorted.
        return labels.astype(str) if labels.dtype.hasobject else labels
    if name == "mask" and part is not None:
        mask = part.detach().cpu() if isinstance(part, Tensor) else torch.tensor(np.asarray(part))
        if mask.ndim != 2 or not (mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all()):
            raise InputError(f"The mask has shape {tuple(mask.shape)}. Give (examples, steps), True at real steps.")
        return mask.bool()
    if name == "split" and part is not None:
        return checked_split(part)
    return part.tolist() if isinstance(part, pd.Series) else part
