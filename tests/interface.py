"""The public interface as lines of text. `python -m tests.interface` prints them."""

import inspect
from dataclasses import fields, is_dataclass

from typer.main import get_command

import worldprobe as wp
from worldprobe import analysis
from worldprobe.cli import app

# Users get these from a call, and their constructors take private types.
_MADE_BY_US = {"Activations", "Comparison", "Encoder", "LanguageModel", "Results", "Subspace", "Sweep", "Probe"}
_MADE_BY_US |= {"Condition", "Context", "MeasurementLog", "Observations", "Patching", "Scan"}
_MADE_BY_US |= {"analysis.Eraser", "analysis.Jackknife", "analysis.Moments", "analysis.Whitening"}


def _arguments(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self":
            default = "" if one.default is one.empty else f"={one.default!r}"
            yield f"{name}({one.name}{default})" + f" at {place}" * (one.kind != one.KEYWORD_ONLY)


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("worldprobe")]
    if ours and name not in _MADE_BY_US and not issubclass(kind, Exception):
        yield from _arguments(name, kind)
    members = {member for base in ours for member in vars(base)}
    members |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    for member in sorted(members):
        if not member.startswith(("_", "set_")):  # scikit-learn adds set_fit_request and its kin.
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)


def _flags(name, command):
    yield name
    for one in command.params:
        yield from (f"{name} {flag}" for flag in [*one.opts, *one.secondary_opts] if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", inner)


def interface():
    lines = list(_flags("worldprobe", get_command(app)))
    public = {name: getattr(wp, name) for name in wp.__all__}
    public |= {f"analysis.{name}": getattr(analysis, name) for name in analysis.__all__}
    for name, thing in public.items():
        lines += [name, *(_members if inspect.isclass(thing) else _arguments)(name, thing)]
    return lines


if __name__ == "__main__":
    print("\n".join(interface()))
