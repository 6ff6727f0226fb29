"""The agent study, in one call."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from worldprobe.api.results import Results, write_report
from worldprobe.core.loop import run_study
from worldprobe.errors import checked_count, require_known
from worldprobe.keys import digest
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.store.files import folder_name
from worldprobe.studies.agent.presets import FEWEST_EPISODES, POLICIES, PRESETS, AgentSettings
from worldprobe.studies.agent.study import agent_study
from worldprobe.studies.agent.targets import MOVE_ACTIONS
from worldprobe.subjects.dreamer.costs import agent_costs
from worldprobe.subjects.dreamer.episodes import Episodes, SingleFrames, record
from worldprobe.subjects.dreamer.history import TrainingHistory, open_history
from worldprobe.subjects.dreamer.playing import AgentPolicy, wandering_policy
from worldprobe.subjects.dreamer.subject import TrainedAgent

log = logging.getLogger("worldprobe")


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
) -> Results:
    """Study where a Crafter agent keeps space and time, and write the report to `out`.

    `checkpoint` is a run folder or a checkpoint, ours or official; by default, the agent that comes with worldprobe.
    The same call resumes, and a call with further `experiments` adds them to the run.
    """
    require_known("preset", preset, PRESETS)
    require_known("policy", policy, POLICIES)
    usual = PRESETS[preset]
    settings = AgentSettings(
        preset,
        policy,
        usual.episodes if episodes is None else checked_count("episodes", episodes, FEWEST_EPISODES),
        usual.checkpoints if checkpoints is None else checked_count("checkpoints", checkpoints),
        checked_count("seed", seed, 0),
    )
    place, history = choose_device(device), open_history(checkpoint, settings.checkpoints)
    agent, folder = TrainedAgent(history, settings.seed, place), Path(out or _default_folder(history, settings))

    @cache
    def recorded() -> Episodes:
        player = wandering_policy(MOVE_ACTIONS) if policy == "wander" else AgentPolicy(agent.load())
        whole = record(folder / "recordings", player, settings.episodes, settings.seed)
        log.info("%d episodes, %s steps", settings.episodes, f"{len(whole):,}")
        return whole

    def single_frames() -> SingleFrames:
        return SingleFrames(history.probing_set, recorded(), usual.single_frames, settings.seed)

    study = agent_study(recorded, single_frames, settings, history.given, folder)
    chosen, agents = study.choose(experiments), len(history.snapshots)
    captures = (0 if chosen == ["paper"] else agents + 1) + (agents if "protocols" in chosen else 0)
    costs = agent_costs(history, settings.episodes, usual.single_frames, captures)
    require_memory(costs.memory, "This study", "Free some, or give a smaller agent.")
    log.info("The checkpoints are at steps %s", ", ".join(f"{one.step:,}" for one in history.snapshots))
    run_study(study, agent, folder, settings.seed, chosen, "lower --episodes or --checkpoints", costs)
    return write_report(folder)


def _default_folder(source: TrainingHistory, settings: AgentSettings) -> Path:
    """Its last part covers the weights and settings, so that two commands never meet in one folder."""
    name = folder_name(Path(source.given).resolve().name) if source.given else "shipped"
    key = digest(asdict(settings), [snapshot.weights for snapshot in source.snapshots])
    return Path("runs", f"agent-{name}-{settings.preset}-{key[:6]}")
