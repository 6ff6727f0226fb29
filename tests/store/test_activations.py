import pandas as pd
import pytest
import torch

from worldprobe.errors import InputError
from worldprobe.store.activations import Store, load_activations

ROWS = pd.DataFrame({"text": ["a", "café", "c"], "x": [1, -1, 0]})
VALUES = {7: torch.arange(6.0).view(3, 2) * 1e5, "deter": torch.arange(12.0).view(3, 4) / 7}


@pytest.fixture
def folder(tmp_path):
    store = Store(tmp_path, "key")
    store.begin(ROWS, list(VALUES), shards=2, method="tree")
    for shard, rows in enumerate([torch.tensor([2, 0]), torch.tensor([1])]):
        store.write(shard, rows, {site: values[rows] for site, values in VALUES.items()})
    return tmp_path


def test_rows_come_back_exactly_and_in_order(folder):
    activations = load_activations(str(folder))
    assert (list(activations), len(activations), activations.method) == ([7, "deter"], 3, "tree")
    pd.testing.assert_frame_equal(activations.rows, ROWS)
    assert all(torch.equal(activations[site], values) for site, values in VALUES.items())
    with pytest.raises(KeyError, match="These were"):
        activations[8]


@pytest.mark.parametrize("name", ["shard-00001.safetensors", "rows.parquet"])
def test_a_missing_or_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-4])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_activations(folder)[7]
    (folder / name).unlink()
    with pytest.raises(InputError, match="unfinished"):
        load_activations(folder)


def test_a_folder_without_a_capture_is_refused(tmp_path):
    with pytest.raises(InputError, match="is missing"):
        load_activations(tmp_path)
