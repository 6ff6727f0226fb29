"""What the import contracts cannot say."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import worldprobe as wp
from worldprobe import analysis
from worldprobe.core import fingerprints
from worldprobe.core.answer_loss import ScoresAnswers
from worldprobe.core.standard.saving import MeasuredByRunning
from worldprobe.report.figures import FIGURES, StudyFigures
from worldprobe.subjects import abilities

PACKAGE = Path(wp.__file__).parent
ROOT = Path(__file__).parents[1]


def nodes(folder: Path) -> list[ast.AST]:
    return [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def imported_modules(folder: Path) -> set[str]:
    """The modules that the files in `folder` name after `import`, or after `from`."""
    found = set()
    for node in nodes(folder):
        if isinstance(node, ast.Import):
            found |= {name.name for name in node.names}
        elif isinstance(node, ast.ImportFrom):
            found.add("." * node.level + (node.module or ""))
    return found


def test_no_module_imports_the_top_level_package():
    assert {name for name in imported_modules(PACKAGE) if name == "worldprobe" or name.startswith(".")} == set()


def test_only_probes_the_report_and_sweeps_find_a_study_by_name():
    """An import by name is hidden from the contracts."""
    by_name = re.compile(r"""resolve_name|__import__|import_module\(f?["']worldprobe""")
    files = [path for path in PACKAGE.rglob("*.py") if by_name.search(path.read_text(encoding="utf-8"))]
    found = {path.relative_to(PACKAGE).as_posix() for path in files}
    assert found == {"__init__.py", "api/probe/probe.py", "report/figures.py", "sweeps/study_files.py"}


def test_the_command_line_reaches_a_study_only_through_its_calls():
    packages = ("worldprobe.dreamer", "worldprobe.papers", "worldprobe.tables")
    used = {name for name in imported_modules(PACKAGE / "cli") if name.startswith(packages)}
    assert {name for name in used if not name.endswith(".call")} == {"worldprobe.tables.predict"}


def test_hooks_are_registered_in_one_file():
    hooking = re.compile(r"register_(module_)?forward")
    files = [path for path in PACKAGE.rglob("*.py") if hooking.search(path.read_text(encoding="utf-8"))]
    found = {path.relative_to(PACKAGE).as_posix() for path in files}
    assert found == {"subjects/hooks.py"}


def test_a_study_uses_only_members_that_a_subject_or_an_ability_declares():
    """A condition's subject may be a user's own, so it has no type that mypy could check."""
    kinds = (wp.Subject, abilities.Pretrained, abilities.GeneratesText, abilities.ImaginesFrames, ScoresAnswers)
    kinds += (MeasuredByRunning,)
    declared = {name for kind in kinds for name in (*vars(kind), *kind.__annotations__)}
    used = {
        node.attr
        for folder in ("core", "papers", "tables/experiments")
        for node in nodes(PACKAGE / folder)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] == "subject"
    }
    assert "untrained" in used
    assert used - declared == set()


def test_every_listed_study_has_its_figures():
    assert all(isinstance(pkgutil.resolve_name(place), StudyFigures) for place in FIGURES.values())


def test_every_file_that_is_not_code_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    patterns = settings["tool"]["setuptools"]["package-data"]["worldprobe"]
    installed = {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    files = {path for path in PACKAGE.rglob("[!.]*") if path.is_file() and path.suffix not in (".py", ".pyc")}
    assert files - installed == set()


@pytest.mark.parametrize("study", ["tables", "papers/spatial", "papers/agent"])
def test_a_result_is_keyed_by_the_code_that_measures_and_not_by_its_figures(study, monkeypatch):
    read = []
    monkeypatch.setattr(fingerprints, "_file_key", lambda path: read.append(path) or "")
    # These keys are cached, and the made-up ones must not reach another test.
    monkeypatch.setattr(fingerprints, "_folder_key", fingerprints._folder_key.__wrapped__)
    fingerprints.package_key.__wrapped__()
    fingerprints.code_key(pkgutil.resolve_name(f"worldprobe.{study.replace('/', '.')}.presets"))
    folders = ["analysis", "core", "dreamer", "subjects", study]
    measuring = {path for name in folders for path in (PACKAGE / name).rglob("*.py")}
    assert set(read) == measuring - set((PACKAGE / study / "figures").rglob("*.py"))


@pytest.mark.thorough
def test_a_fresh_process_finds_the_figures_of_a_stored_run_and_imports_no_more(tmp_path):
    for study in ("own", "spatial", "agent", "table"):
        shutil.copytree(ROOT / "tests" / "stored" / "format2" / study, tmp_path / study)
    script = """
import sys, worldprobe as wp
wp.write_report("own")
assert not {"worldprobe.papers", "worldprobe.tables"} & set(sys.modules)
for study, package in {"spatial": "papers.spatial", "agent": "papers.agent", "table": "tables"}.items():
    results = wp.load_run(study)
    assert results.summary
    assert f"worldprobe.{package}.figures" in sys.modules
    results.plot(next(iter(results.verdicts)))
assert not {"transformers", "worldprobe.core"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_no_class_name_has_two_meanings():
    counts = Counter(node.name.lstrip("_") for node in nodes(PACKAGE) if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_examples_use_only_public_names():
    used = set()
    for node in nodes(ROOT / "examples"):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("worldprobe"):
            used |= {f"{node.module}.{name.name}" for name in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "wp":
            used.add(f"worldprobe.{node.attr}")
    public = {f"{module.__name__}.{name}" for module in (wp, analysis) for name in module.__all__}
    assert used - public == set()


def test_arrays_and_the_core_need_no_transformers(tmp_path):
    script = f"""
import sys, numpy, pandas, worldprobe as wp
wp.Claim, wp.Site, wp.Intervention, wp.Subject, wp.Estimate, wp.fit_eraser
states = numpy.random.default_rng(0).normal(size=(60, 4))
wp.probe(pandas.DataFrame({{"y": states[:, 0]}}), activations=states, target="y", out={str(tmp_path / "probe")!r})
data = wp.Dataset(states, {{"y": states[:, 0]}})
wp.scan(states, data)["y"].score()
wp.run(wp.Study("own", data), states, out={str(tmp_path / "run")!r})
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.thorough
def test_the_first_use_of_a_name_leaves_a_seeded_generator_as_it_was():
    script = "import random, worldprobe as wp; was = random.getstate(); wp.examine; assert random.getstate() == was"
    subprocess.run([sys.executable, "-c", script], check=True)
