import hashlib
import subprocess
import sys

import crafter
import numpy as np
import pytest

from worldprobe import InputError
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.environments.crafter import Crafter, CrafterAnywhere, _Game
from worldprobe.dreamer.environments.recall import Recall
from worldprobe.dreamer.playing import random_policy
from worldprobe.dreamer.recording import Recording, record_episodes


def long_life(seed):
    """A digest of a day and a night with a player who cannot die, so that many creatures come and go."""
    game, digest = Crafter(), hashlib.sha256()
    game.reset(seed)
    for action in np.random.default_rng(0).integers(17, size=330):
        game._game._player.health = 9
        digest.update(game.step(action).image.tobytes())
    creatures = [(type(thing).__name__, *thing.pos) for thing in game._game._world.objects]
    return hashlib.sha256(f"{digest.hexdigest()} {creatures}".encode()).hexdigest()


@pytest.mark.thorough
def test_a_seed_fixes_crafter_across_processes():
    script = "from tests.dreamer.test_environments import long_life; print(long_life(0), long_life(1))"
    elsewhere = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert elsewhere.split() == [long_life(0), long_life(1)]
    assert len(set(elsewhere.split())) == 2


def test_the_quick_view_draws_the_pixels_of_crafters_own():
    class Stock(crafter.Env):
        _balance_chunk = lambda self, chunk, objs: super()._balance_chunk(  # noqa: E731
            chunk, sorted(objs, key=lambda creature: tuple(creature.pos))
        )

    # On a small map the view reaches past the edge.
    games = [kind(area=(10, 14), seed=3) for kind in (Stock, _Game)]
    assert np.array_equal(*(game.reset() for game in games))
    slept, darkest = False, 1.0
    for step, action in enumerate(np.random.default_rng(0).integers(17, size=320)):
        for game in games:
            game._player.inventory |= {"health": 9, "wood": step % 10, "sapling": 1}
        theirs, ours = (game.step(action) for game in games)
        assert np.array_equal(theirs[0], ours[0])
        assert theirs[1:3] == ours[1:3]
        slept, darkest = slept or games[0]._player.sleeping, min(darkest, games[0]._world.daylight)
    assert slept
    assert darkest < 0.1


def test_recorded_labels_follow_the_actions(tmp_path):
    first, second = record_episodes(Crafter, random_policy(17), episodes=2, seed=0)
    assert not np.array_equal(first.images[0], second.images[0])
    rows = first.rows
    assert rows.loc[0, ["x", "y", "reward", "inventory_health"]].tolist() == [32, 32, 0, 9]
    assert rows.episode_step.tolist() == list(range(len(rows)))
    assert rows.is_first.tolist() == [True] + [False] * (len(rows) - 1)
    assert rows.is_last.tolist() == rows.is_terminal.tolist() == rows.is_first.tolist()[::-1]
    assert rows.iloc[-1][["action", "inventory_health"]].tolist() == [0, 0]
    assert len(rows.filter(like="achieved_").columns) == 22
    np.testing.assert_allclose(rows.daylight, 1 - np.abs(np.cos(np.pi * (rows.episode_step / 300 + 0.3))) ** 3)

    moves = {1: (-1, 0), 2: (1, 0), 3: (0, -1), 4: (0, 1)}
    shifts = np.diff(rows[["x", "y"]].to_numpy(), axis=0)
    assert shifts.any(1).sum() > 5
    for step in np.flatnonzero(shifts.any(1)):
        assert tuple(shifts[step]) == moves[rows.action[step]] == tuple(rows.loc[step + 1, ["facing_x", "facing_y"]])

    first.save(tmp_path / "episode.safetensors")
    loaded = Recording.load(tmp_path / "episode.safetensors")
    assert loaded.rows.equals(rows)
    assert loaded.images.equal(first.images)


def test_other_starts_untie_position_from_displacement_and_the_hour_from_the_step():
    game = CrafterAnywhere()
    starts = [game.reset(seed) for seed in (0, 1, 2, 2)]
    assert (
        len({(one.labels["x"], one.labels["y"]) for one in starts}) == len({one.labels["clock"] for one in starts}) == 3
    )
    assert np.array_equal(starts[2].image, starts[3].image)
    after = game.step(0).labels
    assert after["clock"] == (starts[3].labels["clock"] + 1) % 300
    assert after["daylight"] == pytest.approx(1 - abs(np.cos(np.pi * (after["clock"] / 300 + 0.3))) ** 3)


def test_the_time_limit_ends_an_episode_without_a_death():
    game = Crafter(length=2)
    game.reset(0)
    assert [game.step(0)[2:4] for _ in range(2)] == [(False, False), (True, False)]


def test_an_episode_does_not_depend_on_how_many_are_recorded():
    few, many = (list(record_episodes(Recall, random_policy(4), episodes, seed=5)) for episodes in (3, 23))
    assert [episode.rows.episode[0] for episode in many] == list(range(23))
    assert all(one.rows.equals(other.rows) for one, other in zip(few, many, strict=False))


def test_recall_hides_its_cue_until_the_answer_and_pays_for_naming_it():
    episodes = list(record_episodes(Recall, random_policy(4), episodes=40, seed=0))
    assert len({episode.images[0].numpy().tobytes() for episode in episodes}) == 4
    assert len({episode.images[2:-1].numpy().tobytes() for episode in episodes}) == 1
    for rows in (episode.rows for episode in episodes):
        assert rows.reward.sum() == (rows.action.iloc[-2] == rows.cue[0])


@pytest.mark.parametrize("package", ["crafter", "numba"])
def test_a_missing_extra_says_how_to_install_it(monkeypatch, package):
    monkeypatch.delitem(sys.modules, "worldprobe.dreamer.environments.crafter")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"^[^\n]*{package}[^\n]*pip install 'worldprobe\[crafter\]'$"):
        make_environment("crafter")
