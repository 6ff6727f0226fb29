"""The interface that the manual shows, as lines of text. `python -m tests.interface` prints them."""

import inspect
import re
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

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


@cache
def words_in_code():
    """For each page of the manual, the words in its code blocks and between its backticks."""
    pages = [page for page in (Path(__file__).parents[1] / "docs").glob("*.md") if page.name != "development.md"]
    code = (re.findall(r"```.*?```|`[^`]+`", page.read_text(encoding="utf-8"), re.DOTALL) for page in pages)
    return [set(re.findall(r"--[\w-]+|\w+", " ".join(pieces))) for pieces in code]


def _is_shown(kind, member):
    """The API page shows a member that has a docstring or is in its class's. Another page must name its class too."""
    found = getattr(kind, member, None)
    is_code = inspect.isroutine(found) or inspect.isdatadescriptor(found) or hasattr(found, "func")
    if (is_code and found.__doc__) or re.search(rf"[`.]{member}\b|^ +{member}:", kind.__doc__ or "", re.MULTILINE):
        return True
    return any({kind.__name__, member} <= words for words in words_in_code())


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("worldprobe")]
    if ours and name not in _MADE_BY_US and not issubclass(kind, Exception):
        yield from _arguments(name, kind)
    members = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    members |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    members |= {member for base in ours for member in re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(base))}
    for member in sorted(members):
        # scikit-learn adds set_fit_request and its kin.
        if not member.startswith(("_", "set_")) and _is_shown(kind, member):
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
