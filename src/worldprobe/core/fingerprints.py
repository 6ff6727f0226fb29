"""Keys for data and for code. They change with what is computed, and not with a comment."""

import ast
import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from textwrap import dedent
from tokenize import TokenError
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.keys import digest

_PACKAGE = Path(__file__).parents[1]
_MEASURING = ("analysis", "core", "dreamer", "subjects")
_LIBRARIES = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
_IMMUTABLE = (str, bytes, int, float, complex, tuple, range, type(None), np.generic)
_ARRAYS = (Tensor, np.ndarray, pd.DataFrame, pd.Series)
_LONG_TEXT = r'"""(?:[^"\\]+|\\[\s\S]|"(?!""))*+"""'
_SHORT_TEXT = r'"(?:[^"\\\n]+|\\.)*+"' + r"|'(?:[^'\\\n]+|\\.)*+'"
_TEXT_IN_BRACKETS = rf"[(\[{{,]\n *+r?{_LONG_TEXT}"
# A docstring, a comment or a blank line. Any other `text` is matched too, so that nothing inside it is taken for one.
_INERT = re.compile(
    rf"\n *+r?{_LONG_TEXT}(?=\n)|\n *+#.*|  #.*|\n(?=\n)|(?P<text>{_TEXT_IN_BRACKETS}|{_LONG_TEXT}|{_SHORT_TEXT})"
)


def content_key(value: Any) -> str:
    """A key for arrays, tables, plain values, code, objects that have a `key`, and whatever is made of those."""
    hashed = hashlib.sha256()
    for part in _parts(value, ()):
        hashed.update(len(part).to_bytes(8) + part)
    return hashed.hexdigest()[:16]


def _parts(value: Any, owners: tuple[int, ...]) -> Iterator[bytes]:
    """Yields the bytes that stand for a `value`.

    `owners` are the containers on the way here, which it may refer back to.
    """
    if isinstance(value, bytes):
        yield value
    elif (members := _members(value)) is None:
        yield repr(value).encode(errors="backslashreplace")
    elif id(value) not in owners:
        yield b"%d" % len(members)
        for member in members:
            yield from _parts(member, (*owners, id(value)))


def _members(value: Any) -> Sequence[Any] | None:
    """What it is made of, or None for a plain value."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, _IMMUTABLE):
        return None
    if isinstance(value, pd.DataFrame | pd.Series):
        return [value.to_json(double_precision=15, default_handler=str)]
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject and pd.api.types.infer_dtype(value.ravel(), skipna=False) == "string":
            return [repr(value.tolist())]
        return [value.tolist()] if value.dtype.hasobject else [value.dtype.str, value.shape, value.tobytes()]
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.detach().to_sparse_coo().coalesce()
        return [tuple(value.shape), sparse.indices(), sparse.values()]
    if isinstance(value, Tensor):
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return [str(value.dtype), tuple(value.shape), raw.numpy().tobytes()]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return sorted(map(content_key, value))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type | FunctionType | ModuleType):
        return [value.__name__, code_key(value), *_bound_values(value)]
    if isinstance(value, torch.nn.Module):
        return [type(value), repr(value), value.state_dict()]
    if hasattr(value, "key"):
        return [value.key]
    return [vars(value)] if hasattr(value, "__dict__") else None


@cache
def package_key(*further: str) -> str:
    """A key for the code of worldprobe that any measurement may depend on, and for any `further` packages."""
    return digest([_folder_key(_PACKAGE / name) for name in (*_MEASURING, *further)])


@cache
def _folder_key(folder: Path) -> str:
    """Code in a folder named `figures` only draws what was measured, so it is left out."""
    paths = [path for path in sorted(folder.rglob("*.py")) if "figures" not in path.relative_to(folder).parts]
    return digest([_file_key(path) for path in paths])


def _study_keys(file: Path) -> list[str]:
    """A file of a packaged study stands for the whole study, with its inputs. `package_key` covers the other files."""
    studies = [
        folder
        for folder in file.parents
        if folder in (_PACKAGE / "tables", _PACKAGE / "policies") or folder.parent == _PACKAGE / "papers"
    ]
    return [_folder_key(folder) for folder in studies]


def _file_key(path: Path) -> str:
    return digest(acting_code(path.read_text(encoding="utf-8")))


def acting_code(source: str) -> str:
    """The `source` of one of worldprobe's own files, without its docstrings, comments and blank lines.

    Parsing all of them would take a second in every process. Their layout is fixed by the formatter, so a pattern does.
    """
    return _INERT.sub(r"\g<text>", f"\n{source}")


def _text_key(source: str | bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return digest(ast.dump(tree))


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def code_key(*things: Any) -> str:
    """A key for the source of functions, and of the classes of other objects. A library is known by its version.

    Source does not show all that a user's code does, which may read a global, a file or another module. So a result of
    such code is either made again or keyed by what the code does, and this key only adds to that.
    """
    return digest([_source_keys(one) for thing in things for one in _definitions(thing)])


def is_packaged(thing: Any) -> bool:
    """Whether a function, or the class of another object, is worldprobe's own, so that its source decides it."""
    file = _file_of(_definitions(thing)[0])
    return file is not None and file.is_relative_to(_PACKAGE)


def _definitions(thing: Any) -> Sequence[Any]:
    """The function or module that it is, or its class and then those that this derives from."""
    if isinstance(thing, partial):
        return _definitions(thing.func)
    if isinstance(thing, MethodType):
        return _definitions(thing.__func__)
    if isinstance(thing, FunctionType | ModuleType):
        return [thing]
    return (thing if isinstance(thing, type) else type(thing)).__mro__


def _file_of(definition: Any) -> Path | None:
    # A wrapper takes the module's name from the function that it wraps, but its code keeps its own file.
    if isinstance(definition, FunctionType):
        return Path(definition.__code__.co_filename)
    file = getattr(inspect.getmodule(definition), "__file__", None)
    return Path(file) if file else None


def _source_keys(definition: Any) -> list[str]:
    file = _file_of(definition)
    if file and file.is_relative_to(_PACKAGE):
        return _study_keys(file)
    if file and str(file).startswith(tuple(_LIBRARIES)):
        return []
    keys = [_text_key(file.read_bytes())] if file and file.suffix == ".py" and file.is_file() else []
    # A notebook has no file, but it keeps the lines of each function.
    for member in vars(definition).values() if isinstance(definition, type) else [definition]:
        if isinstance(member, FunctionType):
            with suppress(OSError, SyntaxError, TokenError):
                keys.append(_text_key(dedent(inspect.getsource(member))))
    return keys


def _bound_values(function: Any) -> list[Any]:
    """The plain values and arrays among its defaults and in its closure, which tell apart functions of one source."""
    if not isinstance(function, FunctionType):
        return []
    bound = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A cell is empty until its variable is assigned.
            bound.append(cell.cell_contents)
    return [value for value in bound if isinstance(value, _IMMUTABLE + _ARRAYS) and not isinstance(value, tuple)]
