"""What an ordinary Crafter episode ties together, taken apart.

It always starts at one tile and one hour, so position is displacement, and the step is the time of day. Most moves
succeed, so position is also nearly the sum of the actions.
"""

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.api.scan import scan as scan_arrays
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.core.targets import Target
from worldprobe.dreamer.episodes import Episodes
from worldprobe.papers.agent.experiments.conditions import MAIN, RIDGE, AgentContext, baseline_scans, by_episodes, truth
from worldprobe.papers.agent.targets import DAY, baselines_of, columns, earlier, tried_moves


def started_anywhere(episodes: Episodes, seed: int) -> Dataset:
    rows = episodes.rows
    position = columns(rows, "x", "y")
    targets = {
        "position": Target(position),
        "displacement": Target(position - position[earlier(rows, len(rows))]),
        "time": Target(columns(rows, "episode_step")),
        "time_of_day": Target(columns(rows, "clock")[:, 0], period=DAY),
    }
    return by_episodes(episodes, targets, seed)


def by_the_other_player(episodes: Episodes, seed: int) -> Dataset:
    targets = {"position": columns(episodes.rows, "x", "y"), "time": columns(episodes.rows, "episode_step")}
    return by_episodes(episodes, {name: Target(values) for name, values in targets.items()}, seed)


def _log_scores(context: AgentContext, name: str, targets: tuple[str, ...], log: MeasurementLog) -> None:
    """Logs the R² of each condition at the site that it chooses, and of the baselines that need no network."""
    dataset = context.dataset(name)
    log = log.under(split="episodes")
    for condition in context.conditions:
        for target in targets:
            scan = condition.scan(target, name)
            log.add("r2", scan.score(), target, site=scan.site, **scan.labels)
    baselines = baselines_of(dataset.rows)
    for baseline in ("actions", "step"):
        # The step number is the target `time` itself.
        read = {one: dataset.truth[one] for one in targets if (baseline, one) != ("step", "time")}
        scans = scan_arrays({baseline: baselines[baseline]["position"]}, dataset.replace(truth=read), probe=RIDGE)
        for target, scan in scans.items():
            log.add("r2", scan.score(), target, site=baseline, condition=baseline, probe="ridge")


def run_starts(context: AgentContext, log: MeasurementLog) -> None:
    _log_scores(context, "anywhere", tuple(context.dataset("anywhere").truth), log.under(variant="anywhere"))


def run_players(policies: tuple[str, str], context: AgentContext, log: MeasurementLog) -> None:
    """`policies` are those of the study's episodes, and of the other player's."""
    for policy, name in zip(policies, ("history", "other player"), strict=True):
        _log_scores(context, name, MAIN, log.under(variant=policy))


def run_blocked(context: AgentContext, log: MeasurementLog) -> dict[Condition | str, Estimate]:
    """Returns, for each condition, how much further its reading of position goes on a free move than a blocked one."""
    dataset = context.model.dataset()
    before = earlier(dataset.rows, 1)
    test = dataset.test
    is_first = before == torch.arange(len(before))
    tried = tried_moves(dataset.rows)[before].masked_fill(is_first[:, None], 0)
    has_moved = truth(context, "move").any(dim=1)
    moves = {"free": has_moved, "blocked": tried.any(dim=1) & ~has_moved}
    jackknives = {kind: dataset.jackknife.only(chosen[test]) for kind, chosen in moves.items()}

    def measure(scan: Scan) -> Estimate:
        here = log.under(variant="history", split="episodes", site=scan.site, **scan.labels)
        read: Tensor = scan.predict()
        advance = ((read - read[before]) * tried).sum(dim=1)[test]
        for kind, jackknife in jackknives.items():
            here.add("r2", jackknife.r2(read[test], scan.target.encoded[test]), kind)
            here.add("advance", jackknife.mean(advance), kind)
        return here.add("advance", jackknives["free"].mean(advance) - jackknives["blocked"].mean(advance), "difference")

    log.add_value(
        "share", float(moves["blocked"].sum() / tried.any(dim=1).sum()), len(dataset), "blocked", condition="recording"
    )
    scans: dict[Condition | str, Scan] = {one: one.scan("position") for one in context.conditions}
    scans["actions"] = baseline_scans(context)["actions"]["position"]
    return {condition: measure(scan) for condition, scan in scans.items()}
