"""The dark room, the filter that measures it, and its two commands."""

from collections import Counter

import numpy as np
import pytest

import worldprobe as wp
from benchmarks import dark_room as benchmark
from worldprobe.dreamer.environments import dark_room, make_environment
from worldprobe.dreamer.environments.dark_room import MOVES, PLACES, PLAN, frame_at, moved
from worldprobe.dreamer.playing import random_policy
from worldprobe.dreamer.recording import record_episodes


def test_a_move_is_one_step_unless_the_plan_has_a_wall_there():
    floor = {(x, y) for y, row in enumerate(PLAN) for x, tile in enumerate(row) if tile != "#"}
    assert set(map(tuple, PLACES.tolist())) == floor
    for action, (right, down) in enumerate(MOVES.values()):
        expected = [[x + right, y + down] if (x + right, y + down) in floor else [x, y] for x, y in PLACES.tolist()]
        assert moved(PLACES, np.full(len(PLACES), action)).tolist() == expected


def test_a_frame_shows_the_tile_underfoot_and_the_walls_that_it_touches():
    def lit(x, y):
        return (frame_at(np.array([x, y]))[8::16, 8::16].max(axis=2) > 100).astype(int).tolist()

    assert lit(2, 0) == [[0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert lit(1, 2) == [[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]
    assert not np.any(lit(2, 2)), "a landmark does not show from the tile beside it"


def test_only_a_landmark_has_a_frame_of_its_own():
    frames = benchmark.frame_numbers(PLACES)
    counts = Counter(frames)
    alone = [PLAN[y][x] for (x, y), frame in zip(PLACES, frames, strict=True) if counts[frame] == 1]
    assert sorted(alone) == list("BGRY")


def test_an_episode_starts_anywhere_and_is_cut_off():
    room = make_environment("dark-room")
    assert len({tuple(room.reset(seed).labels.values()) for seed in range(1_000)}) == len(PLACES)
    steps = [room.step(0) for _ in range(dark_room.FRAMES - 1)]
    assert [step.is_last for step in steps] == [False] * (dark_room.FRAMES - 2) + [True]
    assert not any(step.is_terminal or step.reward for step in steps)


def test_the_filter_equals_a_count_of_the_starts_that_fit_the_frames():
    for episode in record_episodes(dark_room.DarkRoom, random_policy(4), 2, seed=0):
        walkers, beliefs = PLACES, benchmark.beliefs(episode.rows)
        for image, action, belief in zip(episode.images.numpy(), episode.rows["action"], beliefs, strict=True):
            walkers = walkers[[np.array_equal(frame_at(walker), image) for walker in walkers]]
            assert belief == pytest.approx((walkers[:, None] == PLACES).all(axis=2).mean(axis=0))
            walkers = moved(walkers, action)


@pytest.mark.thorough
def test_one_command_trains_and_one_studies(tmp_path):
    agent = wp.train_dreamer(preset="room", steps=400, checkpoint_every=400, out=tmp_path / "agent")
    results = wp.probe_dreamer(agent, preset="smoke", out=tmp_path / "study")
    standard = ("decodable", "linear", "learned", "beyond_inputs", "beyond_output", "needed", "steerable")
    assert list(results.verdicts) == [f"position_{kind}" for kind in (*standard, "persistent", "coherent", "lawful")]
    assert [one["checkpoint"] for one in results.verdicts["position_learned"]["over_training"]] == [0, 400]
    single = results.measurements.query("variant == 'paper' and item == 'position' and metric == 'r2'")
    assert set(single["condition"]) == {"model", "untrained", "baseline pixels"}
    assert (single.query("site == 'deter' and probe == 'ridge'")["value"] <= 0).all(), "it is constant there"
    page = results.report.read_text(encoding="utf-8")
    assert ">0.230<" in page, "the paper's R²"
    assert ">65.90<" not in page, "the paper's error in steps of Crafter"


def test_the_crafter_agent_in_the_dark_room_points_to_that_rooms_own(tmp_path):
    with pytest.raises(wp.InputError, match="give dark-room as the checkpoint"):
        wp.probe_dreamer(environment="dark-room", out=tmp_path / "run")
