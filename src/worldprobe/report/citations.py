"""The works that a run's methods rest on, in words and as BibTeX."""

from collections.abc import Sequence
from typing import NamedTuple


class Citation(NamedTuple):
    """Each of the `authors` is "Family, Given". `arxiv` is the number of its preprint, which starts with its year."""

    authors: Sequence[str]
    title: str
    arxiv: str | None = None

    @property
    def family_names(self) -> list[str]:
        return [author.partition(",")[0] for author in self.authors]

    @property
    def year(self) -> str:
        return f"20{self.arxiv[:2]}" if self.arxiv else ""

    def __str__(self) -> str:
        *others, last = self.family_names
        return f"{', '.join(others)} and {last}, “{self.title}”" if others else f"{last}, “{self.title}”"

    @property
    def bibtex(self) -> str:
        fields = {"title": f"{{{self.title}}}", "author": " and ".join(self.authors)}
        if self.arxiv:
            fields |= {"year": self.year, "eprint": self.arxiv, "archivePrefix": "arXiv"}
        return _entry(f"{self.family_names[0].lower()}{self.year}", fields)


def _entry(key: str, fields: dict[str, str]) -> str:
    return f"@misc{{{key},\n" + "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items()) + "}\n"


def bibtex(version: str, citations: Sequence[Citation]) -> str:
    """The entry of this `version` of worldprobe comes first."""
    own = {"title": "{worldprobe}", "author": "{The worldprobe contributors}", "note": f"Software, version {version}"}
    return "\n".join([_entry("worldprobe", own), *(citation.bibtex for citation in citations)])
