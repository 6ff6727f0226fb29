"""What the import contract cannot say."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import worldprobe as wp
from worldprobe import analysis

PACKAGE = Path(wp.__file__).parent


def nodes(folder):
    return [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def test_no_class_name_has_two_meanings():
    counts = Counter(node.name.lstrip("_") for node in nodes(PACKAGE) if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_examples_use_only_public_names():
    used = set()
    for node in nodes(Path(__file__).parents[1] / "examples"):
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
