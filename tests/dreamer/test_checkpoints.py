import math
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from worldprobe import InputError
from worldprobe.dreamer.checkpoints import list_checkpoints, load_checkpoint, save_checkpoint
from worldprobe.dreamer.networks.agent import new_agent, weight_shapes
from worldprobe.dreamer.networks.architecture import SIZES, Architecture, architecture_of
from worldprobe.dreamer.official import _architecture, read_config
from worldprobe.dreamer.pickles import read_pickle
from worldprobe.dreamer.training.settings import TrainingSettings
from worldprobe.store import tensors


@pytest.fixture
def copy(official_run, tmp_path):
    return shutil.copytree(official_run, tmp_path / "run")


def rewrite(run, change):
    path = next(run.glob("ckpt/*/agent.pkl"))
    path.write_bytes(pickle.dumps(change(read_pickle(path)), protocol=4))


def test_a_run_folder_a_checkpoint_folder_and_a_file_open_alike(official_run, official_weights):
    for source in (official_run, official_run / "ckpt", official_weights.parent, official_weights):
        loaded = load_checkpoint(source)
        assert (loaded.path, loaded.environment, loaded.step, loaded.updates) == (
            official_weights,
            "crafter",
            2540,
            308,
        )
        assert loaded.agent.shape == Architecture(17, deter=96, hidden=24, classes=5, depth=4, units=20, latents=6)
        assert sum(weight.numel() for weight in loaded.agent.trained().values()) == 95_335


def test_an_unfinished_official_checkpoint_is_passed_over(copy):
    finished = list_checkpoints(copy)
    (copy / "ckpt/20270101T000000F000000").mkdir()
    (copy / "ckpt/20270101T000000F000000/agent.pkl").write_bytes(b"half")
    assert list_checkpoints(copy) == finished


def test_a_lone_file_from_numpy_2_opens(tmp_path):
    agent = new_agent(architecture_of("1m", 17), seed=0)
    params = {name: weight.detach().numpy() for name, weight in agent.weights().items()}
    (tmp_path / "agent.pkl").write_bytes(pickle.dumps({"params": params}, protocol=4))
    loaded = load_checkpoint(tmp_path / "agent.pkl").agent
    assert loaded.shape == agent.shape
    assert all(torch.equal(weight, agent.weights()[name]) for name, weight in loaded.weights().items())


@pytest.mark.parametrize("size", [size for size in SIZES if size != "tiny"])
def test_every_size_is_recognised_and_about_as_large_as_its_name(size, tmp_path):
    shape = architecture_of(size, 17)
    shapes = weight_shapes(shape)
    assert _architecture(tmp_path, shapes, latents=None) == shape
    assert 0.7 < sum(map(math.prod, shapes.values())) / (1e6 * int(size[:-1])) < 1.1


def test_small_numbers_in_the_config_are_numbers(official_run):
    settings = read_config(official_run / "config.yaml")["agent"]
    assert (settings["opt"]["eps"], settings["advnorm"]["limit"]) == (1e-20, 1e-8)


@pytest.mark.parametrize("protocol", [4, 5])
def test_only_numeric_arrays_are_unpickled(copy, tmp_path, protocol):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    original = read_pickle(next(copy.glob("ckpt/*/agent.pkl")))
    for extra, named in ((MakesAFile(), "open"), (np.array([None]), "arrays of object")):
        next(copy.glob("ckpt/*/agent.pkl")).write_bytes(pickle.dumps(original | {"extra": extra}, protocol=protocol))
        with pytest.raises(InputError, match=f"asks for .*{named}"):
            load_checkpoint(copy)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda params: {f"agent/{name}": array for name, array in params.items()}, "lacks con/.* it has agent/con/"),
        (lambda params: params | {"dyn/dynhid1/bias": np.zeros(96)}, "it has dyn/dynhid1/bias"),
        (lambda params: params | {"enc/cnn1/kernel": np.zeros((4, 4, 8, 12))}, r"\(4, 4, 8, 12\), not \(5, 5, 8, 12\)"),
        (lambda params: params | {"dyn/dynin0/kernel": np.zeros(3)}, "other numbers of axes"),
    ],
)
def test_another_layout_is_told_apart(copy, change, message):
    rewrite(copy, lambda content: content | {"params": change(content["params"])})
    with pytest.raises(InputError, match=message):
        load_checkpoint(copy)


def test_older_and_damaged_files_are_explained(copy, tmp_path):
    rewrite(copy, lambda content: {"agent": content["params"], "step": 1})
    with pytest.raises(InputError, match="the keys agent, step, and no `params`"):
        load_checkpoint(copy)
    path = next(copy.glob("ckpt/*/agent.pkl"))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="cut short"):
        load_checkpoint(copy)
    with pytest.raises(InputError, match="holds no finished checkpoint"):
        load_checkpoint(tmp_path)
    (tmp_path / "checkpoint.ckpt").touch()
    with pytest.raises(InputError, match=r"older layout: one checkpoint\.ckpt"):
        load_checkpoint(tmp_path)


def test_settings_that_the_weights_do_not_show(copy):
    config = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(config.replace("task: crafter_reward", "task: atari_pong"))
    with pytest.raises(InputError, match="trained on the task atari_pong"):
        load_checkpoint(copy).require_environment()
    (copy / "config.yaml").write_text(config.replace("act: silu, blocks", "act: gelu, blocks"))
    with pytest.raises(InputError, match=r"agent\.dyn\.rssm\.act to gelu, not silu"):
        load_checkpoint(copy)
    (copy / "config.yaml").unlink()
    with pytest.raises(InputError, match=r"30 latent units.*config\.yaml"):
        load_checkpoint(copy)


def test_our_own_checkpoints_round_trip_and_carry_a_version(agent, tmp_path, monkeypatch):
    path = tmp_path / "agent.safetensors"
    with monkeypatch.context() as later:
        later.setitem(tensors.FORMATS, "agent", 2)
        save_checkpoint(path, agent, {"environment": "crafter"}, 7, 3)
    with pytest.raises(InputError, match="has format 2"):
        load_checkpoint(path)

    save_checkpoint(path, agent, {"environment": "crafter"}, 7, 3)
    loaded = load_checkpoint(path)
    assert (loaded.step, loaded.updates, loaded.agent.shape) == (7, 3, agent.shape)
    assert all(torch.equal(weight, agent.trained()[name]) for name, weight in loaded.agent.trained().items())

    save_file({"x": torch.zeros(1)}, path)
    with pytest.raises(InputError, match="not a worldprobe agent file"):
        load_checkpoint(path)


def test_initial_weights_have_the_official_scales():
    shape = replace(architecture_of("1m", 17), depth=16)
    weights = new_agent(shape, seed=0).weights()
    fans = {"dyn/dynin0": 512, "dyn/dyngru": 512, "enc/cnn3": 25 * 64, "pol/head/action/logits": 64 * 100**2}
    for name, fan in fans.items():
        scaled = weights[f"{name}/kernel"] * math.sqrt(fan)
        assert scaled.std().item() == pytest.approx(1, abs=0.07), name
        assert scaled.abs().max() <= 2.28
    assert not weights["rew/head/logits/kernel"].any()
    assert not weights["val/head/logits/kernel"].any()
    assert torch.equal(weights["slowval/mlp/linear0/kernel"], weights["val/mlp/linear0/kernel"])


def test_the_shipped_agent_is_small_and_has_the_papers_two_checkpoints():
    paths, shipped = list_checkpoints(), load_checkpoint()
    assert sum(path.stat().st_size for path in paths[0].parents[1].rglob("*")) < 12_000_000
    assert [load_checkpoint(path).step for path in paths[-2:]] == [1_100_000, 1_600_000]
    assert shipped.updates >= 5_000
    assert [restart["step"] for restart in shipped.restarts] == [250_000, 500_000, 600_000]
    assert TrainingSettings(**shipped.settings).environment == "crafter"


def test_the_agent_of_the_dark_room_is_shipped_and_a_folder_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = list_checkpoints("dark-room")
    assert sum(path.stat().st_size for path in paths) < 2_000_000
    assert [load_checkpoint(path).step for path in paths] == [0, 60_000, 120_000, 180_000]
    assert load_checkpoint("dark-room").environment == "dark-room"
    (tmp_path / "dark-room" / "checkpoints").mkdir(parents=True)
    shutil.copy(paths[1], tmp_path / "dark-room" / "checkpoints")
    assert load_checkpoint("dark-room").step == 60_000
