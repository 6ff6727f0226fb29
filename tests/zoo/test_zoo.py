"""One seed of the zoo. `make bench-zoo` gives the rates over many."""

import pytest

from tests.marks import thorough_except
from tests.zoo.feedforward import FEEDFORWARD, dormant_path
from tests.zoo.geometry import GEOMETRY
from tests.zoo.members import trials
from tests.zoo.moving import MOVING
from tests.zoo.recurrent import RECURRENT


@pytest.mark.parametrize("build", thorough_except([*FEEDFORWARD, *RECURRENT, *MOVING, *GEOMETRY], dormant_path))
def test_no_verdict_is_wrong_and_most_are_settled(build):
    rows = trials(build, seed=0)
    assert [row for row in rows if row["verdict"] == ("not supported" if row["is_true"] else "supported")] == []
    assert sum(row["verdict"] in ("supported", "not supported") for row in rows) >= len(rows) / 2
