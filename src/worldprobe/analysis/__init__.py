"""Probes, erasure, geometry and intervals, as pure functions on arrays. The names in `__all__` are public."""

from worldprobe.analysis.changes import Add
from worldprobe.analysis.erasure import Eraser, Whitening
from worldprobe.analysis.geometry import (
    centred,
    cosine,
    degrees,
    frame_margin,
    frame_scores,
    in_majority,
    principal_components,
    unit,
    variance_explained,
)
from worldprobe.analysis.globe import kilometres
from worldprobe.analysis.jackknife import Jackknife, jackknife_weights, wilson
from worldprobe.analysis.searches import MLPSearch, NonlinearSearch, RidgeSearch
from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.analysis.streaming import Moments, collect, only
from worldprobe.analysis.ties import best_class

__all__ = [
    "Add",
    "Eraser",
    "Jackknife",
    "MLPSearch",
    "Moments",
    "NonlinearSearch",
    "RidgeSearch",
    "Whitening",
    "best_class",
    "centred",
    "collect",
    "cosine",
    "degrees",
    "derive_seed",
    "frame_margin",
    "frame_scores",
    "generator_for",
    "in_majority",
    "jackknife_weights",
    "kilometres",
    "only",
    "principal_components",
    "unit",
    "variance_explained",
    "wilson",
]
