"""The ways in which the official code lays out a run, and files that are something else."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from worldprobe import InputError
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.pickles import read_pickle


@pytest.fixture
def run(official_run, tmp_path):
    """A run folder with its settings, and no weights yet."""
    (tmp_path / "run").mkdir()
    shutil.copyfile(official_run / "config.yaml", tmp_path / "run/config.yaml")
    return tmp_path / "run"


@pytest.fixture(scope="module")
def saved(official_weights):
    return read_pickle(official_weights)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol=5))
    path.with_name("done").touch()


def assert_opens(source, agent, step):
    loaded = load_checkpoint(source)
    assert (loaded.step, loaded.updates, loaded.environment) == (step, 308, "crafter")
    assert all(torch.equal(weight, agent.weights()[name]) for name, weight in loaded.agent.weights().items())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_binary_protocol_gives_the_same_arrays(protocol, tmp_path):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    frozen = cube.copy()
    frozen.flags.writeable = False
    arrays = [cube, frozen, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], cube.astype(">f8"), np.array(3), np.int64(7)]
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps(arrays, protocol=protocol))
    for found, wanted in zip(read_pickle(tmp_path / "arrays.pkl"), arrays, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_the_parallel_script_keeps_its_step_with_the_logger(run, saved, agent):
    weights = run / "ckpt/agent/20270101T000000F000000/agent.pkl"
    write(weights, saved)
    write(run / "ckpt/logger/20270101T000002F000000/step.pkl", np.int64(20_000))
    for source in (run, run / "ckpt", run / "ckpt/agent", weights.parent, weights):
        assert_opens(source, agent, 20_000)

    shutil.rmtree(run / "ckpt/logger")
    config = (run / "config.yaml").read_text().replace("script: train", "script: parallel")
    (run / "config.yaml").write_text(config.replace("  envs: 1\n", "  envs: 16\n"))
    assert_opens(run, agent, 8 * 2540)


def test_a_whole_run_in_one_file(run, saved, agent):
    write(run / "checkpoint.pkl", {"step": 5000, "agent": saved, "replay": None, "_timestamp": 1.7e9})
    assert_opens(run, agent, 5000)
    assert_opens(run / "checkpoint.pkl", agent, 5000)


def test_the_parallel_script_of_that_commit(run, saved, agent):
    write(run / "agent.pkl", {"agent": saved, "_timestamp": 1.7e9})
    write(run / "logger.pkl", {"step": np.int64(6000), "_timestamp": 1.7e9})
    assert_opens(run, agent, 6000)


def test_a_sound_file_of_another_kind_is_named(official_run, tmp_path):
    weights = {"weight": torch.zeros(2)}
    torch.save(weights, tmp_path / "new.pt")
    torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "renamed.bin")
    np.savez(tmp_path / "arrays.npz", weight=np.zeros(2))
    shutil.make_archive(tmp_path / "run", "zip", official_run)
    shutil.make_archive(tmp_path / "run", "tar", official_run)
    (tmp_path / "agent.pkl.gz").write_bytes(gzip.compress(pickle.dumps({})))
    (tmp_path / "pointer.pkl").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "notes.txt").write_text("checkpoints are elsewhere\n")
    (tmp_path / "empty.pkl").touch()
    (tmp_path / "half.zip").write_bytes((tmp_path / "run.zip").read_bytes()[:1000])
    for name, cause in {
        "new.pt": "saved by PyTorch",
        "old.pt": "saved by PyTorch",
        "renamed.bin": "Rename it to end in .safetensors",
        "arrays.npz": "NumPy archive",
        "run.zip": "zip archive. Unpack it",
        "run.tar": "archive. Unpack it",
        "agent.pkl.gz": "compressed file",
        "pointer.pkl": "git lfs pull",
        "notes.txt": "is not a checkpoint",
        "empty.pkl": "is empty",
        "half.zip": "cut short or damaged",
    }.items():
        with pytest.raises(InputError, match=cause):
            load_checkpoint(tmp_path / name)
    shutil.unpack_archive(tmp_path / "run.zip", tmp_path / "unpacked")
    assert load_checkpoint(tmp_path / "unpacked").step == 2540
