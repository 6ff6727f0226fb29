"""Hooks for MkDocs, which give the site the README and the files of the repository that its pages link to."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_LINK_OUTSIDE = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    start = readme.replace("](", "](../").replace("](../docs/", "](").replace("](../http", "](http")
    files.append(File.generated(config, "index.md", content=start))
    linked = {name for page in files.documentation_pages() for name in _LINK_OUTSIDE.findall(page.content_string)}
    # A file that is missing is left out, so that the build fails on its link.
    for name in filter(lambda name: (_ROOT / name).is_file(), linked):
        files.append(File.generated(config, f"source/{name}.txt", abs_src_path=str(_ROOT / name)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return _LINK_OUTSIDE.sub(r"](source/\1.txt)", markdown)
