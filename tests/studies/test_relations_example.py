"""The file of relations that the manual shows."""

import re
from pathlib import Path

import worldprobe as wp
from tests.relation_files import saved
from tests.tiny import tiny_model
from worldprobe.store.folder import read_run


def test_it_runs_and_holds_out_none_of_the_worked_examples_objects(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "relations.md").read_text(encoding="utf-8")
    relations = saved(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    options = {"preset": "smoke", "experiments": "decode", "layers": 1, "controls": False}
    results = wp.spatial(tiny_model(), relations=relations, out=tmp_path / "run", **options)
    objects = read_run(results.path).record["objects"]
    assert sorted(objects["train"]) == ["Flasche", "Kerze", "Lampe", "Tasse"]
    assert (len(objects["validation"]), len(objects["test"])) == (3, 3)
