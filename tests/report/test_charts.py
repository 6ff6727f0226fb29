import pytest

from worldprobe.report.charts import _log_ticks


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
