"""Running the agent study into a folder: checks, then the recording, then whichever experiments are not finished."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

import torch

from worldprobe.dreamer.agent import Agent, count_weights, new_agent
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.distributions import stream, stream_seed
from worldprobe.dreamer.episodes import Episodes, record
from worldprobe.dreamer.inference import site_widths
from worldprobe.dreamer.playing import AgentPolicy, wandering_policy
from worldprobe.dreamer.recording import Recording
from worldprobe.runs.devices import require_memory
from worldprobe.runs.files import digest
from worldprobe.runs.folder import RunFolder
from worldprobe.studies.agent.costs import agent_costs
from worldprobe.studies.agent.experiments import CLAIMS, EXPERIMENTS, run_experiment
from worldprobe.studies.agent.presets import PRESETS, Settings
from worldprobe.studies.agent.source import Source, file_key
from worldprobe.studies.agent.study import Study
from worldprobe.studies.agent.subjects import Subjects
from worldprobe.studies.agent.targets import MOVE_ACTIONS
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.verdicts import not_run
from worldprobe.worlds import SPLITS

log = logging.getLogger("worldprobe")

_FEWEST_KEPT_FRAMES = 100


def _lone_frames(source: Source, episodes: Episodes, settings: Settings) -> tuple[Recording, str]:
    """The frames of the paper's protocol, and where they come from."""
    kept = Recording.load(source.probing_set) if source.probing_set else None
    pool = kept if kept and len(kept.rows) >= _FEWEST_KEPT_FRAMES else episodes
    order = torch.randperm(len(pool.rows), generator=stream(settings.seed, "lone frames"))
    return pool.take(order[: PRESETS[settings.preset].lone_frames]), "training" if pool is kept else "episodes"


def run_study(
    source: Source, settings: Settings, experiments: Sequence[str], folder: RunFolder, device: torch.device
) -> None:
    identity = {
        "steps": [snapshot.step for snapshot in source.snapshots],
        "weights": [snapshot.weights for snapshot in source.snapshots],
        "probing_set": source.probing_set and file_key(source.probing_set),
    }
    folder.require_study("agent")
    folder.require_same("settings", asdict(settings))
    folder.require_same("model", identity)
    costs = agent_costs(source, settings, experiments)
    require_memory(costs.memory, "This study", "Free some, or give a smaller agent.")
    costs.require_disk(folder.path, ", or lower --episodes or --checkpoints")
    costs.tell(device)
    model = {"name": source.given, "updates": source.snapshots[-1].updates, "widths": site_widths(source.shape)}
    model["parameters"] = count_weights(source.shape)
    folder.begin(
        study="agent", settings=asdict(settings), seed=settings.seed, model=model | identity, device=device.type
    )
    log.info("Studying steps %s, into %s", ", ".join(f"{one.step:,}" for one in source.snapshots), folder.path)

    untrained_seed = stream_seed(settings.seed, "untrained")

    @lru_cache(1)
    def load(path: Path | None) -> Agent:
        """One agent at a time is in memory. None is the untrained one."""
        return (load_checkpoint(path).agent if path else new_agent(source.shape, untrained_seed)).to(device)

    start, wanders = time.monotonic(), settings.policy == "wander"
    policy = wandering_policy(MOVE_ACTIONS) if wanders else AgentPolicy(load(source.snapshots[-1].path))
    episodes = record(folder.path / "recordings", policy, settings.episodes, settings.seed)
    log.info("%d episodes, %s steps: %.0f s", settings.episodes, f"{len(episodes.rows):,}", time.monotonic() - start)
    lone, origin = _lone_frames(source, episodes, settings)
    subjects = Subjects(episodes, lone, folder.activations, settings.seed, device)
    study = Study(
        episodes.rows,
        lambda rows: episodes.take(rows).images,
        episodes.terrain,
        [subjects.agent("model", partial(load, one.path), one.weights, one.step) for one in source.snapshots],
        subjects.agent("untrained", partial(load, None), digest(asdict(source.shape), untrained_seed)),
        subjects.pixels(),
        settings.seed,
        PRESETS[settings.preset].draws,
    )
    split = {name: study.split.episodes[getattr(study.split, name)] for name in SPLITS}
    folder.begin(
        frames={"steps": len(episodes.rows), "lone": len(lone.rows), "lone_from": origin},
        episodes={name: members.unique().tolist() for name, members in split.items()},
    )
    key = digest(asdict(settings), identity, code_key("analysis", "dreamer", "studies"))
    run_unfinished(folder, experiments, key, partial(run_experiment, study))
    unjudged = {
        title: not_run(
            claim.statement,
            claim.experiment,
            f"the experiment {claim.experiment}",
            settings.command(source.given, claim.experiment, folder.path),
        )
        for title, claim in CLAIMS.items()
    }
    folder.finish(list(EXPERIMENTS), unjudged)
