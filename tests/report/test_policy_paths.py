"""A policy's paths are drawn only where they show something."""

from worldprobe.report.policy import _guide_reading, _paths
from worldprobe.report.rows import Rows


def paths(unedited_end):
    ends = {"own state": 1, "unedited": unedited_end, "model": 1}
    shared = {"target": "goal", "episode": 0, "step": 0, "truth": [1], "donor_truth": [0], "follows": "wind"}
    return Rows([shared | {"condition": name, "points": [[0, 0], [1, end]], "earned": 1} for name, end in ends.items()])


def test_paths_that_part_are_drawn_on_named_axes():
    (plot,) = _paths(paths(-1)).figure["plots"]
    assert [plot[axis]["title"]["text"] for axis in ("xaxis", "yaxis")] == ["Step", "wind"]
    assert "No paths" not in _guide_reading(paths(-1))


def test_paths_that_never_part_are_told_in_words():
    assert _paths(paths(1)).figure is None
    assert "wind took the same course" in _guide_reading(paths(1))
