"""The public calls on a second device, which computes on the CPU and refuses what CUDA or mps would."""

import inspect
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import worldprobe as wp
from tests.devices import checks
from tests.devices.calls import CALLS
from tests.marks import thorough, thorough_except

pytestmark = pytest.mark.xdist_group("stand-in")

# These read or write files, or only put together what a study of the calls above then runs.
WITHOUT_TENSORS = {"compare", "load_run", "sweep", "write_report"}
RUN_BY_A_STUDY = {"against_twins", "decode", "standard_claims", "standard_controls"}
RUN_BY_A_STUDY |= {"standard_experiments"}


@pytest.fixture(scope="module")
def there():
    """Calls a function in the process that has the stand-in."""
    with ProcessPoolExecutor(1, get_context("spawn"), checks.start) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_every_public_function_is_among_the_calls():
    functions = {name for name in wp.__all__ if inspect.isfunction(getattr(wp, name))}
    covered = {name for call in CALLS.values() for name in call.covers}
    assert covered <= set(wp.__all__)
    assert functions - covered == WITHOUT_TENSORS | RUN_BY_A_STUDY


# The device that refuses most: it has no float64, and any tensor that names no device is made on it.
@pytest.mark.parametrize("kind", thorough_except(["cuda", "default mps"], "default mps"))
@pytest.mark.parametrize("name", [name if call.is_quick else thorough(name) for name, call in CALLS.items()])
def test_a_call_gives_what_it_gives_on_the_cpu(there, name, kind):
    assert there(checks.error_of, name, kind) <= CALLS[name].tolerance


@pytest.mark.parametrize("study", thorough_except(list(checks.STUDIES), "perceptron"))
def test_nearly_all_of_a_studys_matrix_arithmetic_is_on_the_device(there, study):
    assert there(checks.share_on_the_device, study) >= 0.95


@pytest.mark.parametrize("work", checks.BATCHED)
def test_the_host_waits_no_more_often_for_a_larger_batch(there, work):
    there(checks.waits, work, 4)  # The first call also checks the model.
    small, large = (there(checks.waits, work, rows) for rows in (4, 24))
    assert 0 < large.total() <= small.total(), large - small


def test_a_study_leaves_the_process_as_it_was(there):
    assert there(checks.changed_by_a_study) == []


def test_a_small_change_to_a_network_is_noticed_as_on_the_cpu(there):
    before, after = there(checks.scores_before_and_after_a_small_change)
    assert before < 0.1 and after > 0.9


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(
    ("case", "dtype"), [("plain", "float32"), ("huge and constant units", "float32"), ("collinear", "float64")]
)
def test_ridge_sums_in_float32_only_where_that_changes_nothing(there, case, dtype, kind):
    found, error = there(checks.ridge_on_the_device, case, kind)
    assert found == f"torch.{dtype}"
    assert error < 1e-4


def test_a_twin_is_drawn_on_the_device_and_a_large_one_is_never_held(there):
    sent, held, states = there(checks.twin_on_the_device, 2**40)
    assert sent < 0.02 and held == 1
    sent, held, drawn_as_it_runs = there(checks.twin_on_the_device, 0)
    assert sent < 0.02 and held == 0
    np.testing.assert_allclose(drawn_as_it_runs, states, atol=1e-5)


def test_a_modules_twins_are_dropped_once_they_are_measured_and_come_back_the_same(there):
    drawn, held = there(checks.twins_held_after_many_draws)
    assert drawn >= 3 and held == 1
