"""The agent study, in one call."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from worldprobe.api.results import Results, write_report
from worldprobe.core.fingerprints import content_key
from worldprobe.core.loop import run_study
from worldprobe.core.study import Study
from worldprobe.dreamer.costs import agent_costs
from worldprobe.dreamer.environments import dark_room, make_crafter, make_environment
from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.environments.labelled import Labelled, Targets, recorded_truth
from worldprobe.dreamer.episodes import Episodes, SingleFrames, record
from worldprobe.dreamer.history import TrainingHistory, open_history
from worldprobe.dreamer.playing import AgentPolicy, random_policy, wandering_policy
from worldprobe.dreamer.recording import record_episodes
from worldprobe.dreamer.subject import TrainedAgent
from worldprobe.errors import InputError, as_list, checked_count, require_known
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.papers.agent.any_environment import environment_study
from worldprobe.papers.agent.dark_room import room_study
from worldprobe.papers.agent.presets import FEWEST_EPISODES, POLICIES, PRESETS, AgentSettings, other_policy
from worldprobe.papers.agent.study import agent_study
from worldprobe.papers.agent.targets import MOVE_ACTIONS
from worldprobe.store.files import folder_name

log = logging.getLogger("worldprobe")

_LONGEST_EPISODE = 400


@dataclass(frozen=True)
class _Recordings:
    """The frames that a study can ask for. Each set is played once, and then read from the run's folder."""

    folder: Path
    agent: TrainedAgent
    history: TrainingHistory
    settings: AgentSettings

    def play(self, name: str, policy: str, episodes: int, make: Callable[[], Environment]) -> Episodes:
        is_crafter = self.history.environment == "crafter"
        moves = MOVE_ACTIONS if is_crafter else range(self.history.shape.actions)
        player = wandering_policy(moves) if policy == "wander" else AgentPolicy(self.agent.network.agent)
        return record(self.folder / name, player, episodes, self.settings.seed, make)

    def episodes(self, make: Callable[[], Environment] | None = None) -> Episodes:
        """Returns the study's main episodes. By default they are played in the agent's own environment."""
        make = make or partial(make_environment, self.history.environment)
        return self.play("recordings", self.settings.policy, self.settings.episodes, make)

    def single_frames(self) -> SingleFrames:
        most = PRESETS[self.settings.preset].single_frames
        return SingleFrames(self.history.probing_set, self.episodes(), most, self.settings.seed)

    def started_anywhere(self) -> Episodes:
        make = partial(make_crafter, anywhere=True)
        return self.play("recordings/anywhere", self.settings.policy, self.settings.further_episodes, make)

    def by_the_other_player(self) -> Episodes:
        policy = other_policy(self.settings.policy)
        return self.play(f"recordings/{policy}", policy, self.settings.further_episodes, make_crafter)


@cpu_by_default
def probe_dreamer(
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    policy: str = "wander",
    episodes: int | None = None,
    checkpoints: int | None = None,
    experiments: Iterable[str] | str = "all",
    seed: int = 0,
    device: str | None = None,
    environment: str | None = None,
    targets: Targets | None = None,
) -> Results:
    """Test where a DreamerV3 agent encodes its position and the time, and whether its predictions rely on them.

    Episodes are recorded, and the agent's states in them are probed and edited. The results and an HTML report are
    written to a folder. Repeat a call to resume it.

    Args:
        checkpoint: A run folder or a checkpoint, ours or official. By default it is the Crafter agent that comes with
            worldprobe, and "dark-room" names the agent that comes for the dark room.
        out: The run's folder. By default it is a new one under `runs/`.
        preset: How many episodes and checkpoints are studied: "smoke", "quick" or "paper".
        policy: Who plays the episodes: "wander", which mostly keeps its direction, or "agent".
        episodes: The number of episodes to record, in place of the preset's. Verdicts need 80 or more.
        checkpoints: The most checkpoints to study: the newest, and others evenly spaced back to the first. Of the agent
            in the package, only the newest is studied unless this is given.
        experiments: The names of the experiments to run. A later call may add others to the run.
        seed: Fixes the episodes, their split, the probes and the controls.
        device: Where the agent runs. By default it is the best one present.
        environment: The environment to play in. By default it is the one that the agent was trained on.
        targets: Outside Crafter and the dark room: names in the environment's `info` or of its attributes, or a
            function from (env, info) to values by name.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report.

    Examples:
        >>> run = wp.probe_dreamer(preset="smoke", experiments="moves", out="runs/agent-study")
        >>> cosines = run.measurements.query("metric == 'cosine'")
    """
    require_known("preset", preset, PRESETS)
    require_known("policy", policy, POLICIES)
    usual = PRESETS[preset]
    if checkpoint is None:
        usual = replace(usual, checkpoints=1)
    settings = AgentSettings(
        preset,
        policy,
        usual.episodes if episodes is None else checked_count("episodes", episodes, FEWEST_EPISODES),
        usual.checkpoints if checkpoints is None else checked_count("checkpoints", checkpoints),
        checked_count("seed", seed, 0),
    )
    place = choose_device(device)
    history = open_history(checkpoint, settings.checkpoints, environment)
    if targets is None and history.environment not in ("crafter", dark_room.NAME):
        raise InputError(
            f"This agent plays {history.environment}, which has no map and no days that worldprobe knows of. "
            "Say what to read with --targets: names in the environment's info, or of its attributes."
        )
    world = {} if targets is None else {"name": history.environment, "targets": _key_of(targets, history)}
    agent = TrainedAgent(history, settings.seed, place)
    folder = Path(out or _default_folder(history, settings, world))
    recordings = _Recordings(folder, agent, history, settings)
    if targets is not None:
        study = _study_of_targets(recordings, targets, world)
    elif history.environment == dark_room.NAME:
        study = room_study(recordings.episodes, recordings.single_frames, settings)
    else:
        study = agent_study(recordings, settings, history.given, folder)

    chosen = study.choose(experiments)
    agents = len(history.snapshots)
    further = len({"starts", "players"} & set(chosen)) * settings.further_episodes
    # Each checkpoint and the untrained agent read the episodes. For `protocols`, each checkpoint reads them again.
    captures = (0 if chosen == ["paper"] else agents + 1) + (agents if "protocols" in chosen else 0)
    costs = agent_costs(history, settings.episodes + further, usual.single_frames, captures)
    require_memory(costs.memory, "This study", "Free some, or give a smaller agent.")
    log.info("The checkpoints are at steps %s", ", ".join(f"{one.step:,}" for one in history.snapshots))
    run_study(study, agent, folder, settings.seed, chosen, "lower --episodes or --checkpoints", costs)
    return write_report(folder)


def _key_of(targets: Targets, history: TrainingHistory) -> Any:
    """A function is known by its source, and by the truth that it gives in one episode of random play."""
    if not callable(targets):
        return as_list(targets)

    def make() -> Environment:
        return Labelled(make_environment(history.environment), targets, _LONGEST_EPISODE)

    (episode,) = record_episodes(make, random_policy(history.shape.actions), 1, seed=0)
    return content_key([targets, recorded_truth(episode.rows)])


def _study_of_targets(recordings: _Recordings, targets: Targets, world: dict[str, Any]) -> Study:
    def make(most_frames: int = _LONGEST_EPISODE) -> Environment:
        return Labelled(make_environment(world["name"]), targets, most_frames)

    def recorded() -> tuple[Episodes, dict[str, Any]]:
        episodes = recordings.episodes(make)
        return episodes, recorded_truth(episodes.rows)

    # Two frames show the targets' names, and any fault in them, before the folder is touched.
    (first,) = record_episodes(partial(make, 2), random_policy(recordings.history.shape.actions), 1, seed=0)
    return environment_study(recorded, tuple(recorded_truth(first.rows)), recordings.settings, world)


def _default_folder(source: TrainingHistory, settings: AgentSettings, world: dict[str, Any]) -> Path:
    """Its name ends in a hash of the weights and the settings, so that two runs never share it."""
    name = folder_name(Path(source.given).resolve().name) if source.given else "shipped"
    key = digest(asdict(settings) | world, [snapshot.weights for snapshot in source.snapshots])
    return Path("runs", f"agent-{name}-{settings.preset}-{key[:6]}")
