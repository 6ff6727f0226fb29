"""Where a fit is made. tests/devices has the fits themselves, on a second device."""

import pytest
import torch

from worldprobe.machine.fitting import fitted_on_device, fitting_device, fitting_on


@fitted_on_device
def doubled_where_there_is_room(rows, error):
    if fitting_device().type != "cpu":
        raise error
    return 2 * rows


@pytest.fixture
def on_a_gpu(monkeypatch):
    """No tensor goes there, so it need not exist."""
    monkeypatch.setattr("worldprobe.machine.fitting.float64_device", lambda device: device)
    with fitting_on("mps"):
        yield
    assert fitting_device().type == "cpu"


def test_a_fit_with_no_room_on_the_device_is_made_on_the_cpu(on_a_gpu):
    assert doubled_where_there_is_room(torch.ones(2), torch.OutOfMemoryError()).tolist() == [2, 2]
    assert fitting_device().type == "mps"


def test_any_other_error_is_not_hidden(on_a_gpu):
    with pytest.raises(RuntimeError, match="singular"):
        doubled_where_there_is_room(torch.ones(2), RuntimeError("singular"))
