"""Which runs are compared."""

from dataclasses import replace
from pathlib import Path

from worldprobe.report.compare.runs import comparable_runs
from worldprobe.store.folder import read_run


def test_a_run_that_lacks_a_term_of_the_others_is_left_out_with_the_reason():
    stored = read_run(Path(__file__).parents[1] / "stored" / "format2" / "agent")
    plain, named = (
        replace(stored, path=Path(name), record=stored.record | {"environment": {"name": "dark-room", **more}})
        for name, more in [("plain", {}), ("named", {"targets": ["x"]})]
    )
    assert comparable_runs([plain, named], {}, {}).left_out == {
        "named": "Its targets is ['x'], and that of the others not given."
    }
    assert list(comparable_runs([named, plain], {}, {}).left_out) == ["plain"]
