"""Keys for data and for code. They change with what is computed, and not with a comment."""

import ast
import hashlib
import inspect
import sysconfig
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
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


def content_key(value: Any) -> str:
    """For arrays, tables, plain values, code, objects that have a `key`, and containers or objects made of those."""
    hashed = hashlib.sha256()
    for part in _parts(value, ()):
        hashed.update(len(part).to_bytes(8) + part)
    return hashed.hexdigest()[:16]


def _parts(value: Any, owners: tuple[int, ...]) -> Iterator[bytes]:
    """`owners` are the containers on the way here, to which it may refer back."""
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
        return [value.__name__, code_key(value)]
    if isinstance(value, torch.nn.Module):
        return [type(value), repr(value), value.state_dict()]
    if hasattr(value, "key"):
        return [value.key]
    return [vars(value)] if hasattr(value, "__dict__") else None


@cache
def package_key(*further: str) -> str:
    """For the code of worldprobe that any measurement may depend on, and that in any `further` packages."""
    return digest([_folder_key(_PACKAGE / name) for name in (*_MEASURING, *further)])


@cache
def _folder_key(folder: Path) -> str:
    """Code in a folder named `figures` only draws what was measured, so it is left out."""
    paths = [path for path in sorted(folder.rglob("*.py")) if "figures" not in path.relative_to(folder).parts]
    return digest([_file_key(path) for path in paths])


def _study_keys(file: Path) -> list[str]:
    """A file of a packaged study stands for the whole study, with its inputs. `package_key` covers the other files."""
    studies = [
        folder for folder in file.parents if folder == _PACKAGE / "tables" or folder.parent == _PACKAGE / "papers"
    ]
    return [_folder_key(folder) for folder in studies]


def _file_key(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return digest(ast.dump(tree))


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def code_key(*things: Any) -> str:
    """For functions, and the classes of other objects: their code and file, and the constants and code that they name.

    A list, dict or other object that a function names is not followed, since running the function may change it.
    """
    parts: list[Any] = []
    seen: dict[int, Any] = {}
    waiting = [thing if callable(thing) or isinstance(thing, ModuleType) else type(thing) for thing in things]
    while waiting:
        if id(thing := waiting.pop()) not in seen:
            seen[id(thing)] = thing
            parts += _follow(thing, waiting)
    return content_key(parts)


def _follow(thing: Any, waiting: list[Any]) -> list[Any]:
    """What `thing` adds to a key. Whatever it leads to joins `waiting`."""
    if isinstance(thing, tuple):
        waiting += thing
    elif isinstance(thing, _IMMUTABLE + _ARRAYS):
        return [thing]
    elif isinstance(thing, partial):
        waiting += [thing.func, *thing.args, *thing.keywords.items()]
    elif callable(thing) and not isinstance(thing, type | FunctionType):
        waiting += [getattr(thing, "__func__", type(thing)), getattr(thing, "__wrapped__", None)]
    elif isinstance(thing, type | FunctionType | ModuleType):
        file = getattr(inspect.getmodule(thing), "__file__", None)
        if isinstance(thing, FunctionType):
            file = thing.__code__.co_filename
            waiting += [cell.cell_contents for cell in thing.__closure__ or ()]
        if file and Path(file).is_relative_to(_PACKAGE):
            return _study_keys(Path(file))
        if file and file.startswith(tuple(_LIBRARIES)):
            return []
        parts = [_file_key(Path(file))] if file and file.endswith(".py") and Path(file).is_file() else []
        if isinstance(thing, FunctionType):
            waiting += [thing.__defaults__, tuple((thing.__kwdefaults__ or {}).items())]
            compiled = _bytecode(thing.__code__, thing.__globals__, waiting)
            return parts + [part for part in compiled if part is not thing.__doc__]
        if isinstance(thing, type):
            waiting += [*thing.__bases__, *(one for one in vars(thing).values() if isinstance(one, FunctionType))]
        return parts
    return []


def _bytecode(code: CodeType, namespace: Mapping[str, Any], waiting: list[Any]) -> list[Any]:
    """A notebook's cells have no file to go by."""
    waiting += [namespace[name] for name in code.co_names if name in namespace]
    parts: list[Any] = [code.co_code, code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            parts += _bytecode(constant, namespace, waiting)
        else:
            parts.append(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
    return parts
