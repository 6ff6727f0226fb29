"""The user's own activations, as the subject of a table study."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from worldprobe.errors import InputError, require_known
from worldprobe.runs.activations import Activations, Blocks, Site
from worldprobe.runs.arrays import Survey, open_arrays
from worldprobe.runs.devices import require_memory
from worldprobe.runs.files import readable
from worldprobe.studies.costs import ridge_memory
from worldprobe.studies.table.subjects import Subject
from worldprobe.worlds.table.dataset import Dataset, count_leaks, counted
from worldprobe.worlds.table.splits import Splitting


def given_subject(
    dataset: Dataset, activations: Any, untrained: Any, layers: list[Any] | None
) -> tuple[Dataset, list[Site], Subject]:
    """The dataset comes back with any leak that the activations show."""
    sources = {"model": activations} | ({} if untrained is None else {"untrained": untrained})
    parts, surveys = {}, {}
    for condition, source in sources.items():
        arrays = open_arrays(source, len(dataset.rows))
        sites = _chosen_sites(arrays, layers)
        parts[condition] = _readable_part(arrays, sites, dataset)
        surveys[condition] = Survey(arrays, sites, dataset.readable)
    if len({part.sites for part in parts.values()}) > 1:
        ours, theirs = (", ".join(map(str, part.sites)) for part in parts.values())
        raise InputError(f"The activations have the sites {ours}, and the untrained ones {theirs}. Give the same.")
    widest = max(width for survey in surveys.values() for width in survey.widths.values())
    require_memory(ridge_memory(widest), f"A probe of {widest:,} features", "Free some, or pool them.")

    untrained_key = None if untrained is None else surveys["untrained"].key
    identity = {"activations": surveys["model"].key, "untrained": untrained_key}
    name = readable(Path(activations).name) if isinstance(activations, str | os.PathLike) else "Given activations"
    record = {"name": name, "widths": {str(site): width for site, width in surveys["model"].widths.items()}}
    conditions = {condition: partial(parts.__getitem__, condition) for condition in parts}
    subject = Subject(conditions, record | identity, identity, "cpu")
    return _with_leaks(dataset, surveys["model"]), list(parts["model"].sites), subject


def _chosen_sites(arrays: Activations, layers: list[Any] | None) -> list[Site]:
    if layers is None:
        return list(arrays.sites)
    for layer in layers or [""]:
        require_known("layer", str(layer), map(str, arrays.sites), " in the activations")
    return [site for site in arrays.sites if str(site) in map(str, layers)]


def _with_leaks(dataset: Dataset, survey: Survey) -> Dataset:
    if "text" in dataset.rows or not (leaks := count_leaks(survey.row_keys, dataset.rows["split"].to_numpy())):
        return dataset
    note = (
        f"{counted(leaks, 'test row has', 'test rows have')} the same activations as a row that the probe is "
        f"fitted on. {_leak_advice(dataset.splitting)}"
    )
    return replace(dataset, leaks=leaks, notes=[*dataset.notes, note])


def _leak_advice(splitting: Splitting) -> str:
    if splitting.split:
        return f"Give equal rows the same {splitting.split}, or drop the repeats."
    if splitting.hold_out:
        return "They lie both inside and outside the block. Name the rows with --text, or drop the repeats."
    if splitting.group:
        return f"They differ in {splitting.group}. Give equal rows the same {splitting.group}, or drop the repeats."
    return "To keep equal rows on one side, give --text or --group."


def _readable_part(activations: Activations, sites: list[Site], dataset: Dataset) -> Activations:
    kept = torch.from_numpy(dataset.readable.copy())
    renumbered = kept.cumsum(dim=0) - 1

    def read(site: Site) -> Blocks:
        for numbers, block in activations.blocks(site):
            if (chosen := kept[numbers]).any():
                yield renumbered[numbers[chosen]], block[chosen]

    return Activations(pd.DataFrame(index=range(int(kept.sum()))), sites, read, activations.method)
