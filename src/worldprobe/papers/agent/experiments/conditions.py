"""The recorded frames as datasets, and the scans that several experiments share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis import RidgeSearch, generator_for
from worldprobe.api.scan import scan as scan_arrays
from worldprobe.core.causal.own_part import standardised
from worldprobe.core.context import Condition, Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan
from worldprobe.core.splits import split_clusters
from worldprobe.core.subject import Subject
from worldprobe.core.targets import Target
from worldprobe.dreamer.episodes import Episodes, SingleFrames
from worldprobe.papers.agent.targets import baselines_of, circular_shift, columns, targets_of

MAIN = ("position", "time")
RIDGE = RidgeSearch(least_power=-4, refit=False, rescale=False)

AgentContext = Context[None]

Concepts = Mapping[str, Sequence[str]]
"""For each thing that is erased or swapped, the targets that make it up."""


def by_rows(count: int, seed: int) -> np.ndarray:
    """The paper's split: 80% to fit on, of which a fifth validates, at random."""
    return split_clusters(range(count), seed, "split by rows", validation=0.16, test=0.2)


def _frames(frames: Episodes | SingleFrames, truth: dict[str, Target], split: np.ndarray, at: str) -> Dataset:
    """Intervals resample whole episodes, however the rows are split."""
    rows = frames.rows
    return Dataset(frames, truth, groups=rows["episode"], split=split, at=at, rows=rows, blocks=None)


def by_episodes(episodes: Episodes, truth: dict[str, Target], seed: int) -> Dataset:
    """Whole episodes with the state carried, split by episode."""
    return _frames(episodes, truth, split_clusters(episodes.rows["episode"], seed, "split by episodes"), "history")


def with_history(episodes: Episodes, seed: int) -> Dataset:
    """Returns the main dataset. Shuffled labels are further targets in it, so each checkpoint is fitted to them."""
    dataset = by_episodes(episodes, targets_of(episodes.rows), seed)
    null = null_rows(dataset, seed, 0)
    nulls = {f"shuffled {name}": dataset.truth[name].take(null) for name in (*MAIN, "move")}
    return dataset.replace(truth=dataset.truth | nulls)


def papers_frames(frames: SingleFrames, seed: int) -> Dataset:
    # The paper calls its time target both the elapsed time and the episode count.
    truth = {
        "position": Target(columns(frames.rows, "x", "y"), columns=("x", "y")),
        "time": Target(columns(frames.rows, "episode_step")),
        "episode": Target(columns(frames.rows, "episode")),
    }
    return _frames(frames, truth, by_rows(len(frames), seed), "lone")


def pixels(subject: Subject, dataset: Dataset) -> Any:
    """Each frame is read alone, without the frames before it."""
    return subject.embeddings(), dataset.replace(at="lone")


def null_rows(dataset: Dataset, seed: int, draw: int) -> Tensor:
    """Returns row numbers (n,) that give each episode the labels of another episode of its own split."""
    splits = torch.where(dataset.test, 2, torch.where(dataset.validation, 1, 0))
    return circular_shift(dataset.rows, splits, generator_for(seed, "null", draw))


def null_scan(condition: Condition, target: str) -> Scan:
    """Returns the scan of the labels of other episodes, under the name of the real target."""
    scan = condition.scan(f"shuffled {target}")
    scan.name = target
    scan.labels["condition"] = "shuffled"
    return scan


def baseline_scans(context: AgentContext) -> dict[str, dict[str, Scan]]:
    """Returns the scans of the baselines that need no network, by baseline and then by target."""
    dataset = context.model.dataset()

    def scan(name: str, target: str, features: Tensor) -> Scan:
        alone = dataset.replace(truth={target: dataset.truth[target]})
        return scan_arrays({name: features}, alone, probe=RIDGE, condition=name)[target]

    def every() -> dict[str, dict[str, Scan]]:
        baselines = baselines_of(dataset.rows).items()
        return {name: {target: scan(name, target, one) for target, one in own.items()} for name, own in baselines}

    return context.once(every, baseline_scans)


def truth(context: AgentContext, target: str) -> Tensor:
    """Returns the target's values in the recorded episodes, with shape (n, k)."""
    return context.model.dataset().truth[target].encoded


def concept_truth(context: AgentContext, concepts: Concepts) -> tuple[dict[str, Tensor], Tensor]:
    """Each concept (n, k), with columns of variance 1, and a mask (n,) of the rows in which all are known."""
    recorded = context.model.dataset()
    known = torch.stack([recorded.truth[name].known for names in concepts.values() for name in names]).all(dim=0)
    joined = {concept: torch.cat([truth(context, name) for name in names], 1) for concept, names in concepts.items()}
    fitted = known & recorded.train
    return {name: standardised(values, fitted).float() for name, values in joined.items()}, known


def blocks_of(condition: Condition, site: int | str) -> Callable[[], Iterable[tuple[Tensor, Tensor]]]:
    """Returns a stream of the site's states in the recorded episodes, as blocks of whole episodes in order."""
    return partial(condition.read().activations.blocks, site)


def episode_numbers(dataset: Dataset) -> Tensor:
    return torch.tensor(dataset.rows["episode"].to_numpy())


def episodes_by_split(dataset: Dataset) -> dict[str, list[int]]:
    splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    return {name: episode_numbers(dataset)[rows].unique().tolist() for name, rows in splits.items()}


def sample_rows(chosen: Tensor, most: int, seed: int, purpose: str) -> Tensor:
    """A mask of at most so many of the `chosen` (n,) rows."""
    rows = chosen.nonzero()[:, 0]
    kept = rows[torch.randperm(len(rows), generator=generator_for(seed, purpose))[:most]]
    return torch.zeros_like(chosen).index_fill_(0, kept, True)
