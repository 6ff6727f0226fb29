"""Files that stand alone, such as a checkpoint: safetensors, with a versioned JSON record in the header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.store.files import openable, write_whole
from worldprobe.store.records import versioned

FORMATS = {"agent": 1, "recording": 1, "training state": 1, "replay": 1, "probe": 2, "sample": 1}


def tensor_file(kind: str, tensors: Mapping[str, Tensor], **record: Any) -> bytes:
    header = json.dumps({"kind": kind, "format": FORMATS[kind], **record}, allow_nan=False)
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return save(on_host, metadata={"worldprobe": header})


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **record: Any) -> None:
    write_whole(path, tensor_file(kind, tensors, **record))


class Stored(Mapping[str, Tensor]):
    """A file's `record`, and its tensors, each read when it is asked for."""

    def __init__(self, file: Any, record: dict[str, Any]) -> None:
        self._file = file
        self.record = record

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.keys())

    def __len__(self) -> int:
        return len(self._file.keys())


@contextmanager
def open_tensors(path: Path, kind: str) -> Iterator[Stored]:
    try:
        with openable(path) as same:
            file = safe_open(same, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged. Check the path, or restore the file from a copy.") from error
    with file:
        try:
            record = json.loads(file.metadata()["worldprobe"])
            found = record["kind"]
            record["format"] = int(record["format"])
        except (TypeError, KeyError, ValueError):
            found = None
        if found != kind:
            raise InputError(f"{path} is not a worldprobe {kind} file. Check the path.")
        yield Stored(file, versioned(record, FORMATS[kind], path))
