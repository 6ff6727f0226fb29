import numpy as np
import pytest
import torch
import torch.nn.functional as F

from worldprobe.dreamer.networks.architecture import architecture_of
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.playing import Frame
from worldprobe.dreamer.training import replay as module
from worldprobe.dreamer.training.replay import Replay
from worldprobe.dreamer.training.settings import TrainingSettings
from worldprobe.dreamer.training.trainer import replay_rows

SHAPE = architecture_of("tiny", actions=1000)
CPU = torch.device("cpu")


def states(numbers):
    numbers = torch.as_tensor(numbers).unsqueeze(-1)
    stoch = F.one_hot((numbers % SHAPE.classes).expand(*numbers.shape[:-1], SHAPE.latents), SHAPE.classes)
    return State((numbers / 256).expand(*numbers.shape[:-1], SHAPE.deter), stoch.flatten(-2).float())


def fill(replay, rows):
    """Every part of a row holds the row's number."""
    while replay.added < rows:
        numbers = range(replay.added, replay.added + replay.lanes)
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), False)
        frames = [Frame(np.full((64, 64, 3), n, np.uint8), {"action": n, "reward": n, **flags}) for n in numbers]
        replay.add(frames, states(numbers))
    return replay


@pytest.mark.parametrize("lanes", [1, 3])
def test_windows_follow_one_lane_and_cover_just_what_the_ring_holds(lanes):
    replay = fill(Replay(SHAPE, capacity=50, length=4, lanes=lanes), 120)
    batch, _ = replay.sample(600, np.random.default_rng(0), CPU)
    context = batch.previous[0]
    assert set(context.tolist()) == set(range(70, 120 - 4 * lanes))
    assert torch.equal(batch.reward, context + lanes * torch.arange(1.0, 5).unsqueeze(1))
    assert torch.equal(batch.image[..., 0, 0, 0].float(), batch.reward)
    assert torch.equal(batch.previous, batch.reward.long() - lanes)
    assert torch.equal(batch.deter, states(context).deter)
    assert torch.equal(batch.stoch, states(context).stoch)


def test_fresh_windows_come_first_and_once():
    replay, random = fill(Replay(SHAPE, capacity=200, length=4, lanes=2), 34), np.random.default_rng(0)
    assert replay.sample(4, random, CPU)[0].previous[0].tolist() == [0, 1, 10, 11]
    assert replay.sample(4, random, CPU)[0].previous[0, :2].tolist() == [20, 21]
    assert fill(replay, 40).sample(2, random, CPU)[0].previous[0].tolist() == [30, 31]


def test_training_rewrites_the_context_of_the_rows_that_it_saw():
    replay = fill(Replay(SHAPE, capacity=20, length=4, lanes=1), 10)
    _, places = replay.sample(1, np.random.default_rng(0), CPU)
    replay.set_context(places, states(places + 100))
    assert (replay.columns["deter"][:6, 0] * 256).tolist() == [0, 101, 102, 103, 104, 5]


def test_a_save_writes_what_changed_and_spares_the_last_until_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_ROWS", 8)
    replay = fill(Replay(SHAPE, capacity=30, length=4, lanes=1), 28)
    first, columns = replay.save(tmp_path), {name: column.copy() for name, column in replay.columns.items()}
    fill(replay, 33).set_context(np.array([17]), states([99]))
    second = replay.save(tmp_path)
    rewritten = {key for key, file in second["files"].items() if file != first["files"][key]}
    assert rewritten == {"frames-0000", "frames-0003", "context-0000", "context-0002", "context-0003"}

    for record, wanted in ((first, columns), (second, replay.columns)):
        restored = Replay(SHAPE, capacity=30, length=4, lanes=1)
        restored.restore(tmp_path, record)
        assert all(np.array_equal(restored.columns[name], column) for name, column in wanted.items())
    replay.prune(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(second["files"].values())


def test_the_ring_fills_its_budget_and_no_more():
    shape = architecture_of("200m", 17)
    replay = Replay(shape, replay_rows(TrainingSettings(replay_gib=0.25), shape), length=64, lanes=1)
    assert 0.249 < sum(column.nbytes for column in replay.columns.values()) / 2**30 <= 0.25
