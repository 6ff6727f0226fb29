"""The study that a sweep or a command names: one of worldprobe's own, or one in a Python file."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, cast

from worldprobe.api.examine import examine
from worldprobe.api.results import Results
from worldprobe.api.run import run
from worldprobe.core.study import Study
from worldprobe.errors import InputError, did_you_mean
from worldprobe.report.compare.runs import step_in
from worldprobe.subjects.borrowing import own_random_state

# A study is imported when it is asked for, since the spatial study loads transformers.
_COMMANDS = {
    "spatial": "worldprobe.papers.spatial.call:spatial",
    "probe": "worldprobe.tables.call:probe",
    "dreamer probe": "worldprobe.papers.agent.call:probe_dreamer",
}


def study_call(name: str) -> Callable[..., Results]:
    """Returns a function that runs the named study. It takes only keywords, which its signature lists.

    A file has a `study`: a Study, or a function of options that returns one. It may have a function `subject`, which
    makes a subject from what is given as `model`. Or it has a function `examination` of a `checkpoint`'s path and
    options, which returns the arguments of `examine`.
    """
    if name in _COMMANDS:
        return resolve_name(_COMMANDS[name])
    if not (name.endswith(".py") and Path(name).is_file()):
        choices = f"{', '.join(_COMMANDS)}, or a Python file that defines `study`"
        raise InputError(f"There is no study {name!r}.{did_you_mean(name, _COMMANDS)} Choose from: {choices}.")
    module = _imported(Path(name))
    if callable(getattr(module, "examination", None)):
        return _examining(module.examination)
    given: Any = getattr(module, "study", None)
    if not (isinstance(given, Study) or callable(given)):
        raise InputError(
            f"{name} defines no `study`. Set it to a Study, or to a function that returns one. "
            "To examine checkpoints, define `examination`."
        )
    options = {} if isinstance(given, Study) else inspect.signature(given).parameters
    running = {key: one for key, one in inspect.signature(run).parameters.items() if one.kind == one.KEYWORD_ONLY}
    del running["dry_run"]

    def call(*, model: str, **arguments: Any) -> Results:
        study = (
            given if isinstance(given, Study) else given(**{key: arguments[key] for key in options if key in arguments})
        )
        subject = module.subject(model) if callable(getattr(module, "subject", None)) else model
        return cast(Results, run(study, subject, **{key: value for key, value in arguments.items() if key in running}))

    parameters = {**inspect.signature(call).parameters, **running, **options}
    del parameters["arguments"]
    return _taking(call, parameters)


def _examining(examination: Callable[..., Any]) -> Callable[..., Results]:
    def call(*, out: Path | None = None, seed: int = 0, **options: Any) -> Results:
        # Whatever examples it draws must be the same for every checkpoint.
        with own_random_state(seed):
            given = examination(**options)
        if not isinstance(given, Mapping):
            raise InputError(f"examination gives a {type(given).__name__}. Return a dict of `examine`'s arguments.")
        step = step_in(Path(options.get("checkpoint", "")).name)
        return cast(Results, examine(**{"checkpoint": step, **given, "out": out, "seed": seed, "dry_run": False}))

    parameters = {**inspect.signature(call).parameters, **inspect.signature(examination).parameters}
    del parameters["options"]
    return _taking(call, parameters)


def _taking(call: Callable[..., Results], parameters: Mapping[str, inspect.Parameter]) -> Callable[..., Results]:
    keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters.values()]
    call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return call


def _imported(path: Path) -> ModuleType:
    """Imports a user's file as if it were run, so that it may import the files beside it."""
    spec: Any = importlib.util.spec_from_file_location(f"worldprobe_study_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module
