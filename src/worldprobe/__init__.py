"""Does a neural network hold a linear model of space and time, where, and does it use it?

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from worldprobe.errors import InputError

if _TYPE_CHECKING:
    from worldprobe.analysis.estimators import MLPEstimator, RidgeEstimator, SoftmaxEstimator
    from worldprobe.analysis.ridge import RidgeProbe, fit_least_squares, fit_ridge
    from worldprobe.analysis.trained import MLPProbe, SoftmaxProbe, fit_mlp, fit_softmax
    from worldprobe.api.agent import probe_dreamer
    from worldprobe.api.compare import Comparison, compare
    from worldprobe.api.dreamer import evaluate_dreamer, train_dreamer
    from worldprobe.api.predict import TableProbe, load_probe
    from worldprobe.api.probe import probe
    from worldprobe.api.results import Results, load_run, write_report
    from worldprobe.api.spatial import spatial
    from worldprobe.api.sweep import Sweep, sweep
    from worldprobe.language.capture import capture
    from worldprobe.language.generation import generate, score
    from worldprobe.language.loading import load_model
    from worldprobe.language.model import LanguageModel
    from worldprobe.language.steering import steer
    from worldprobe.runs.activations import Activations, load_activations
    from worldprobe.runs.recorder import Recorder

__all__ = [
    "Activations",
    "Comparison",
    "InputError",
    "LanguageModel",
    "MLPEstimator",
    "MLPProbe",
    "Recorder",
    "Results",
    "RidgeEstimator",
    "RidgeProbe",
    "SoftmaxEstimator",
    "SoftmaxProbe",
    "Sweep",
    "TableProbe",
    "capture",
    "compare",
    "evaluate_dreamer",
    "fit_least_squares",
    "fit_mlp",
    "fit_ridge",
    "fit_softmax",
    "generate",
    "load_activations",
    "load_model",
    "load_probe",
    "load_run",
    "probe",
    "probe_dreamer",
    "score",
    "spatial",
    "steer",
    "sweep",
    "train_dreamer",
    "write_report",
]

# Imported on first use, so that `worldprobe --help` loads no PyTorch.
_MODULES = {
    "analysis.estimators": ("MLPEstimator", "RidgeEstimator", "SoftmaxEstimator"),
    "analysis.ridge": ("RidgeProbe", "fit_least_squares", "fit_ridge"),
    "analysis.trained": ("MLPProbe", "SoftmaxProbe", "fit_mlp", "fit_softmax"),
    "api.agent": ("probe_dreamer",),
    "api.compare": ("Comparison", "compare"),
    "api.dreamer": ("evaluate_dreamer", "train_dreamer"),
    "api.predict": ("TableProbe", "load_probe"),
    "api.probe": ("probe",),
    "api.results": ("Results", "load_run", "write_report"),
    "api.spatial": ("spatial",),
    "api.sweep": ("Sweep", "sweep"),
    "language.capture": ("capture",),
    "language.generation": ("generate", "score"),
    "language.loading": ("load_model",),
    "language.model": ("LanguageModel",),
    "language.steering": ("steer",),
    "runs.activations": ("Activations", "load_activations"),
    "runs.recorder": ("Recorder",),
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("worldprobe")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_import_module(f"worldprobe.{module}"), name)
    raise AttributeError(f"module 'worldprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
