"""Does the dark room need a map? Nothing that is untrained may read the position there, and an exact filter must.

python -m benchmarks.dark_room [SEED ...]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import worldprobe as wp
from worldprobe.analysis.jackknife import Estimate
from worldprobe.dreamer.checkpoints import save_checkpoint
from worldprobe.dreamer.environments import dark_room
from worldprobe.dreamer.episodes import SingleFrames, record
from worldprobe.dreamer.history import open_history
from worldprobe.dreamer.networks.agent import new_agent
from worldprobe.dreamer.networks.architecture import architecture_of
from worldprobe.dreamer.playing import random_policy, wandering_policy
from worldprobe.dreamer.subject import TrainedAgent
from worldprobe.papers.agent.dark_room import room_study
from worldprobe.papers.agent.experiments.conditions import RIDGE
from worldprobe.papers.agent.presets import AgentSettings

EPISODES = 200
MOST_READ, LEAST_KNOWN = 0.7, 0.9  # In R².
FILTER = "the exact filter"
ACTIONS = len(dark_room.MOVES)
POLICIES = {"wander": wandering_policy(range(ACTIONS)), "random": random_policy(ACTIONS)}


def frame_numbers(positions: np.ndarray) -> np.ndarray:
    """(n,): a number that two of the `positions` (n, 2) share if they show the same frame."""
    return pd.Series([dark_room.frame_at(position).tobytes() for position in positions]).factorize()[0]


def beliefs(rows: pd.DataFrame) -> np.ndarray:
    """(n, places): the probability of each place, given an episode's frames and actions up to each of the `rows`."""
    places = dark_room.PLACES
    shown = frame_numbers(places)
    # For each action, (places, places): whether it leads from the one to the other.
    leads = [(dark_room.moved(places, action)[:, None] == places).all(axis=2) for action in range(ACTIONS)]
    # The true place only looks up which frame was seen.
    seen = shown[(rows[["x", "y"]].to_numpy()[:, None] == places).all(axis=2).argmax(axis=1)]
    actions = rows["action"].to_numpy()
    found = np.zeros((len(rows), len(places)))
    for row, is_first in enumerate(rows["is_first"]):
        prior = np.ones(len(places)) if is_first else found[row - 1] @ leads[actions[row - 1]]
        posterior = prior * (shown == seen[row])
        found[row] = posterior / posterior.sum()
    return found


def measure(policy: str, seed: int, episodes: int, folder: Path) -> dict[str, Estimate]:
    """The R² of the position on test episodes, under the room's own study of an agent that has had no training."""
    checkpoint = folder / "untrained.safetensors"
    untrained = new_agent(architecture_of("tiny", ACTIONS), seed)
    save_checkpoint(checkpoint, untrained, {"environment": dark_room.NAME}, step=0, updates=0)
    agent = TrainedAgent(open_history(checkpoint, 1), seed, torch.device("cpu"))
    recorded = record(folder / "recordings", POLICIES[policy], episodes, seed, dark_room.DarkRoom)
    settings = AgentSettings("quick", policy, episodes, 1, seed)
    study = room_study(lambda: recorded, partial(SingleFrames, None, recorded, 100, seed), settings)
    context = wp.Context(study, agent, folder, seed)
    data, rows = context.model.dataset(), recorded.rows

    def read_from(features: np.ndarray) -> Estimate:
        return wp.scan({"features": torch.tensor(features).float()}, data, probe=RIDGE)["position"].score()

    steps = pd.DataFrame(np.array(list(dark_room.MOVES.values()))[rows["action"]])
    # A row's action comes after its frame.
    summed = steps.groupby(rows["episode"]).cumsum() - steps
    frames = frame_numbers(rows[["x", "y"]].to_numpy())
    best_guess = torch.tensor(beliefs(rows) @ dark_room.PLACES).float()
    return {
        "the pixels": context.controls["baseline pixels"].scan("position").score(),
        "any function of the frame": read_from(np.eye(frames.max() + 1)[frames]),
        "an untrained agent": context.model.scan("position").score(),
        "the sum of the actions": read_from(summed.to_numpy()),
        "the actions so far": context.controls["baseline actions"].scan("position").score(),
        FILTER: data.truth["position"].scores(best_guess, data.test, data.jackknife)[None, "r2"],
    }


def main() -> None:
    print(f"R² of the position on the test quarter of {EPISODES} episodes, with 95% intervals.")
    faults = []
    # The study's own seeds are small, so these episodes are not among its own.
    for seed in map(int, sys.argv[1:] or ["9001", "9002"]):
        for policy in POLICIES:
            print(f"seed {seed}, policy {policy}")
            with tempfile.TemporaryDirectory() as folder:
                scores = measure(policy, seed, EPISODES, Path(folder))
            for name, score in scores.items():
                low, high = score.bounds()
                print(f"  {name:26} {score.value:.3f} [{low:.3f}, {high:.3f}]", flush=True)
                if not (low > LEAST_KNOWN if name == FILTER else high < MOST_READ):
                    faults.append(f"{name} (seed {seed}, {policy})")
    if faults:
        sys.exit(f"The room is not shown to need a map: see {', '.join(faults)}.")


if __name__ == "__main__":
    main()
