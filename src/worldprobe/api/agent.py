"""The agent study, in one call."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from worldprobe.api.results import Results, write_report
from worldprobe.errors import as_list, checked_count, require_known
from worldprobe.runs.devices import choose_device, memory_explained
from worldprobe.runs.files import digest, folder_name
from worldprobe.runs.folder import open_run
from worldprobe.studies.agent.experiments import EXPERIMENTS
from worldprobe.studies.agent.presets import FEWEST_EPISODES, POLICIES, PRESETS, Settings
from worldprobe.studies.agent.run import run_study
from worldprobe.studies.agent.source import Source, open_source
from worldprobe.studies.running import choose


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
    chosen = choose(as_list(experiments), list(EXPERIMENTS), {"all": list(EXPERIMENTS)})
    require_known("preset", preset, PRESETS)
    require_known("policy", policy, POLICIES)
    usual = PRESETS[preset]
    settings = Settings(
        preset,
        policy,
        usual.episodes if episodes is None else checked_count("episodes", episodes, FEWEST_EPISODES),
        usual.checkpoints if checkpoints is None else checked_count("checkpoints", checkpoints),
        checked_count("seed", seed, 0),
    )
    place, source = choose_device(device), open_source(checkpoint, settings.checkpoints)
    with (
        open_run(_default_folder(source, settings) if out is None else Path(out)) as folder,
        memory_explained("Free some and run the same command again, which keeps finished work."),
    ):
        run_study(source, settings, chosen, folder, place)
        return write_report(folder.path)


def _default_folder(source: Source, settings: Settings) -> Path:
    """Its last part covers the weights and settings, so that two commands never meet in one folder."""
    name = folder_name(Path(source.given).resolve().name) if source.given else "shipped"
    key = digest(asdict(settings), [snapshot.weights for snapshot in source.snapshots])
    return Path("runs", f"agent-{name}-{settings.preset}-{key[:6]}")
