import pytest

from worldprobe.report.charts import _log_ticks, dots
from worldprobe.report.facets import Facet
from worldprobe.report.legend import MLP
from worldprobe.report.rows import Mark
from worldprobe.report.styles import NUMBER, Scale


@pytest.mark.parametrize(
    ("places", "ticks"),
    [
        ([124.0, 135.0, 362.0, 1710.0], [124.0, 362.0, 1710.0]),
        ([124.0, 135.0], [124.0, 135.0]),
        ([0.25, 0.5, 0.75, 1.0, 1.5, 2.0], [0.25, 0.5, 1.0, 2.0]),
        ([135.0], [135.0]),
    ],
)
def test_a_logarithmic_axis_labels_only_places_that_are_apart(places, ticks):
    assert _log_ticks(places) == ticks


def test_an_axis_of_percentages_is_wide_enough_for_its_ticks_to_differ():
    facet = Facet("Share", Scale(1, None, 100, "%"), {"nothing": {MLP: Mark(1e-8, 0, 2e-8)}})
    low, high = dots([facet])["plots"][0]["xaxis"]["range"]
    assert high - low >= 0.01


def test_an_interval_is_drawn_whole_or_else_marked():
    def plot(low):
        marks = {"near": Mark(1, 0.5, 1.5), "far": Mark(0.5, low, 1)}
        return dots([Facet("R²", NUMBER, {name: {MLP: mark} for name, mark in marks.items()})])["plots"][0]

    whole, cut = plot(-0.8), plot(-50)
    assert whole["xaxis"]["range"][0] < -0.8
    assert (whole["is_cut"], cut["is_cut"]) == (False, True)
    assert (cut["traces"][1]["x"], cut["traces"][1]["y"]) == ([cut["xaxis"]["range"][0]], [1])
