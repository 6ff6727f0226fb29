"""Reading a user's TOML file, with the place of whatever is wrong in it."""

import tomllib
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError, require_known

_KINDS = {str: "text in quotes", list: "a list in square brackets", dict: "a table", int: "a whole number"}


@dataclass(frozen=True)
class Entry:
    """A value, and where it stands."""

    value: Any
    file: str
    place: str = ""

    @property
    def where(self) -> str:
        return f"{self.place} of {self.file}" if self.place else self.file

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self.file}: {self.place or 'the file'} {problem}")

    def of_type(self, kind: type) -> Any:
        if type(self.value) is not kind:
            raise self.fault(f"is {self.value!r:.80}. Give {_KINDS[kind]}.")
        return self.value

    def table(self, known: Collection[str] | None = None, required: Collection[str] = ()) -> dict[str, "Entry"]:
        """Known keys may be in any letter case."""
        entries = {}
        for given, value in self.of_type(dict).items():
            key = given if known is None else given.strip().lower().replace("-", "_")
            if known is not None:
                require_known("key", key, known, f" in {self.where}")
            if key in entries:
                raise self.fault(f"has the key {key} twice. Keep one.")
            entries[key] = Entry(value, self.file, f"{self.place}.{key}".removeprefix("."))
        if lacking := [key for key in required if key not in entries]:
            raise self.fault(f"has no {lacking[0]}. Add it.")
        return entries

    def items(self, count: int | None = None) -> list["Entry"]:
        values = self.of_type(list)
        if count is not None and len(values) != count:
            raise self.fault(f"has {len(values)} entries. Give {count}.")
        return [Entry(value, self.file, f"{self.place}[{number}]") for number, value in enumerate(values, start=1)]

    def text(self) -> str:
        if not (text := unicodedata.normalize("NFC", self.of_type(str)).replace("\N{NO-BREAK SPACE}", " ").strip()):
            raise self.fault("is empty. Fill it in, or remove it.")
        return text

    def texts(self, count: int | None = None) -> tuple[str, ...]:
        return tuple(entry.text() for entry in self.items(count))


def read_toml(path: Path) -> Entry:
    try:
        return Entry(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.name)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path.name} is not valid TOML: {error}. Text goes in straight quotes, as in key = ["one", "two"].'
        ) from error
