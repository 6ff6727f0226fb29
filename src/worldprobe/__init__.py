"""Does a neural network hold a linear model of space and time, where, and does it use it?

The names in `__all__`, and those of `worldprobe.analysis`, are the public interface. Every other submodule is private.
"""

import importlib as _importlib
import random as _random
import typing as _typing

from worldprobe.errors import InputError

if _typing.TYPE_CHECKING:
    from worldprobe.analysis.erasure import fit_eraser
    from worldprobe.analysis.estimators import MLPEstimator, RidgeEstimator, SoftmaxEstimator
    from worldprobe.analysis.jackknife import Estimate
    from worldprobe.analysis.ridge import RidgeProbe, fit_least_squares, fit_ridge
    from worldprobe.analysis.trained import MLPProbe, SoftmaxProbe, fit_mlp, fit_softmax
    from worldprobe.api.compare import Comparison, compare
    from worldprobe.api.dry_run import DryRun
    from worldprobe.api.episodes import record_episodes
    from worldprobe.api.examine import examine
    from worldprobe.api.examine_policy import examine_policy
    from worldprobe.api.intervene import intervene
    from worldprobe.api.patch import Patching, patch
    from worldprobe.api.probe.probe import Probe, load_probe
    from worldprobe.api.results import Results, load_run, write_report
    from worldprobe.api.run import run
    from worldprobe.api.scan import scan
    from worldprobe.api.subspace import fit_subspace
    from worldprobe.core.answer_loss import answer_difference, answer_loss
    from worldprobe.core.claims import Claim, Contrast, Evidence
    from worldprobe.core.comparisons import against_floors, against_nonlinear, against_twins, planted_code_found
    from worldprobe.core.context import Condition, Context, Observations
    from worldprobe.core.controls import Control, standard_controls
    from worldprobe.core.costs import Costs
    from worldprobe.core.dataset import Dataset
    from worldprobe.core.experiment import Experiment
    from worldprobe.core.log import MeasurementLog
    from worldprobe.core.scan import Scan
    from worldprobe.core.sites import Intervention, Site
    from worldprobe.core.splits import split_clusters
    from worldprobe.core.standard import decode, standard_claims, standard_experiments
    from worldprobe.core.study import Study
    from worldprobe.core.subject import Subject
    from worldprobe.core.subspace import Subspace
    from worldprobe.core.targets import Target
    from worldprobe.dreamer.call import evaluate_dreamer, train_dreamer
    from worldprobe.papers.agent.call import probe_dreamer
    from worldprobe.papers.spatial.call import spatial
    from worldprobe.store.activations import Activations, load_activations
    from worldprobe.subjects.encoders.model import Encoder
    from worldprobe.subjects.language.capture import capture
    from worldprobe.subjects.language.generation import generate, score
    from worldprobe.subjects.language.loading import load_model
    from worldprobe.subjects.language.model import LanguageModel
    from worldprobe.subjects.language.steering import steer
    from worldprobe.subjects.recorder import Recorder
    from worldprobe.subjects.seq2seq.model import EncoderDecoder
    from worldprobe.sweeps.call import Sweep, sweep
    from worldprobe.tables.call import probe

# Imported on first use, so that `worldprobe --help` loads no PyTorch, and arrays load no transformers.
_MODULES = {
    "analysis.erasure": ("fit_eraser",),
    "analysis.estimators": ("MLPEstimator", "RidgeEstimator", "SoftmaxEstimator"),
    "analysis.jackknife": ("Estimate",),
    "analysis.ridge": ("RidgeProbe", "fit_least_squares", "fit_ridge"),
    "analysis.trained": ("MLPProbe", "SoftmaxProbe", "fit_mlp", "fit_softmax"),
    "api.compare": ("Comparison", "compare"),
    "api.dry_run": ("DryRun",),
    "api.episodes": ("record_episodes",),
    "api.examine": ("examine",),
    "api.examine_policy": ("examine_policy",),
    "api.intervene": ("intervene",),
    "api.patch": ("Patching", "patch"),
    "api.probe.probe": ("Probe", "load_probe"),
    "api.results": ("Results", "load_run", "write_report"),
    "api.run": ("run",),
    "api.scan": ("scan",),
    "api.subspace": ("fit_subspace",),
    "core.answer_loss": ("answer_difference", "answer_loss"),
    "core.claims": ("Claim", "Contrast", "Evidence"),
    "core.comparisons": ("against_floors", "against_nonlinear", "against_twins", "planted_code_found"),
    "core.context": ("Condition", "Context", "Observations"),
    "core.controls": ("Control", "standard_controls"),
    "core.costs": ("Costs",),
    "core.dataset": ("Dataset",),
    "core.experiment": ("Experiment",),
    "core.log": ("MeasurementLog",),
    "core.scan": ("Scan",),
    "core.sites": ("Intervention", "Site"),
    "core.splits": ("split_clusters",),
    "core.standard": ("decode", "standard_claims", "standard_experiments"),
    "core.study": ("Study",),
    "core.subject": ("Subject",),
    "core.subspace": ("Subspace",),
    "core.targets": ("Target",),
    "dreamer.call": ("evaluate_dreamer", "train_dreamer"),
    "papers.agent.call": ("probe_dreamer",),
    "papers.spatial.call": ("spatial",),
    "store.activations": ("Activations", "load_activations"),
    "subjects.encoders.model": ("Encoder",),
    "subjects.language.capture": ("capture",),
    "subjects.language.generation": ("generate", "score"),
    "subjects.language.loading": ("load_model",),
    "subjects.language.model": ("LanguageModel",),
    "subjects.language.steering": ("steer",),
    "subjects.recorder": ("Recorder",),
    "subjects.seq2seq.model": ("EncoderDecoder",),
    "sweeps.call": ("Sweep", "sweep"),
    "tables.call": ("probe",),
}
__all__ = [
    "Activations",
    "Claim",
    "Comparison",
    "Condition",
    "Context",
    "Contrast",
    "Control",
    "Costs",
    "Dataset",
    "DryRun",
    "Encoder",
    "EncoderDecoder",
    "Estimate",
    "Evidence",
    "Experiment",
    "InputError",
    "Intervention",
    "LanguageModel",
    "MLPEstimator",
    "MLPProbe",
    "MeasurementLog",
    "Observations",
    "Patching",
    "Probe",
    "Recorder",
    "Results",
    "RidgeEstimator",
    "RidgeProbe",
    "Scan",
    "Site",
    "SoftmaxEstimator",
    "SoftmaxProbe",
    "Study",
    "Subject",
    "Subspace",
    "Sweep",
    "Target",
    "against_floors",
    "against_nonlinear",
    "against_twins",
    "answer_difference",
    "answer_loss",
    "capture",
    "compare",
    "decode",
    "evaluate_dreamer",
    "examine",
    "examine_policy",
    "fit_eraser",
    "fit_least_squares",
    "fit_mlp",
    "fit_ridge",
    "fit_softmax",
    "fit_subspace",
    "generate",
    "intervene",
    "load_activations",
    "load_model",
    "load_probe",
    "load_run",
    "patch",
    "planted_code_found",
    "probe",
    "probe_dreamer",
    "record_episodes",
    "run",
    "scan",
    "score",
    "spatial",
    "split_clusters",
    "standard_claims",
    "standard_controls",
    "standard_experiments",
    "steer",
    "sweep",
    "train_dreamer",
    "write_report",
]


def _import_module(name: str) -> _typing.Any:
    """A library that we import draws from Python's generator, which the caller may have seeded by then."""
    state = _random.getstate()
    try:
        return _importlib.import_module(name)
    finally:
        _random.setstate(state)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("worldprobe")
    if name == "analysis":
        return _import_module("worldprobe.analysis")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_import_module(f"worldprobe.{module}"), name)
    raise AttributeError(f"module 'worldprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
