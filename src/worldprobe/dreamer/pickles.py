"""Reading a pickle of plain containers and numeric arrays, without running any code that it names."""

import pickle
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.errors import InputError

_WANTED = "Give a checkpoint from `worldprobe dreamer train`, or an official DreamerV3 run folder or its agent.pkl."
_DAMAGED = "is cut short or damaged. Copy it again from its source."
_PYTORCH = f"was saved by PyTorch, and the agents of other PyTorch projects have other networks. {_WANTED}"
_ARCHIVE = "is {}. Unpack it, and give the run folder or the checkpoint that it holds."
_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
# Before it wrote zip files, torch.save began with a pickle of this number.
_OLD_PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class _Refused(pickle.UnpicklingError):
    pass


def _numeric_dtype(code: str | np.dtype, *flags: bool) -> np.dtype:
    if np.dtype(code).kind not in "biuf":
        raise _Refused(f"arrays of {np.dtype(code).name}")
    return np.dtype(np.dtype(code).str, copy=True)


def _array_from_buffer(
    buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, axis_order: tuple[int, ...] | None = None
) -> np.ndarray:
    """Protocol 5 stores an array as its bytes. NumPy 2.3 and later add the order of a transposed array's axes."""
    values = np.frombuffer(buffer, _numeric_dtype(dtype))
    return values.reshape(shape, order=order) if axis_order is None else values.reshape(shape).transpose(axis_order)


# Our own stand-ins for the functions that NumPy's pickles name. NumPy 2 renamed `core` to `_core`.
_BUILDERS: dict[str, Callable[..., Any] | None] = {
    "numpy.dtype": _numeric_dtype,
    "numpy.ndarray": None,  # It is only ever an argument of _reconstruct.
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy.core.multiarray.scalar": lambda dtype, buffer: _array_from_buffer(buffer, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Protocol 2 stores bytes as text.
}


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and numeric arrays. It imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if wanted not in _BUILDERS:
            raise _Refused(f"{module}.{name}")
        return _BUILDERS[wanted]


def read_pickle(path: Path) -> Any:
    try:
        if (problem := _why_not_a_pickle(path)) is None:
            with path.open("rb") as file:
                return _ArraysOnly(file).load()
    except _Refused as error:
        raise InputError(
            f"{path} asks for {error}, and only numeric numpy arrays are unpickled, since anything else can run code. "
            f"{_WANTED}"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except MemoryError:
        raise InputError(
            f"{path} does not fit in the memory that is free. Free some, or use another machine."
        ) from None
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise InputError(f"{path} {_DAMAGED}") from error
    raise InputError(f"{path} {problem}")


def _why_not_a_pickle(path: Path) -> str | None:
    """What the file is instead and what to do, as the rest of a sentence that begins with its name."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty. Copy it again from its source."
    if start.startswith(b"PK"):
        return _what_zip_is(path)
    if _OLD_PYTORCH_MAGIC in start:
        return _PYTORCH
    if start[4:10] == b'\0\0\0\0{"':
        return "is a safetensors file under another name. Rename it to end in .safetensors."
    if start.startswith(pickle.PROTO):
        return None
    if start.startswith(_COMPRESSED_STARTS) or tarfile.is_tarfile(path):
        return _ARCHIVE.format("a compressed file or an archive")
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository."
    return f"is not a checkpoint: it is neither safetensors nor a binary pickle. {_WANTED}"


def _what_zip_is(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return _PYTORCH
    if all(name.endswith(".npy") for name in names):
        return f"is a NumPy archive, which DreamerV3 does not write. {_WANTED}"
    return _ARCHIVE.format("a zip archive")
