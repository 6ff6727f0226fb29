"""Does the target guide the policy? An episode goes on from another's state, and this part alone is put back."""

from dataclasses import replace

from worldprobe.core.causal.trial import TestedEdit
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.policies.paths import log_paths
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.restoring import Restoring, best_restoring, memories
from worldprobe.policies.trial import (
    ClosedLoopTest,
    cut_off_note,
    lack_of_skill,
    logged_returns,
    why_returns_cannot_tell,
)

_RETURNS = {
    "own state": "with its own state",
    "unedited": "from the other episode's state",
    "model": "with the target put back",
    "random": "after the best random edit",
}


def _evidence(kind: Restoring, found: TestedEdit, log: MeasurementLog) -> Evidence:
    splices = kind.splices
    edit = found.edit
    returns = logged_returns(found, _RETURNS, [kind.returns("test")[0], *-found.losses[:, 0]], log)
    own, spliced, edited, at_random = (f"{estimate.value:z.3g}" for estimate in returns.values())
    steps = splices.steps[kind.examples("test")].unique().tolist()
    when = f"after step {steps[0]}" if len(steps) == 1 else f"{splices.moment:.0%} of the way through"
    stake = "what was lost" if kind.is_costly else "its lead over a player that sees nothing"
    finding = (
        f"Going on from another episode's state {when} takes the return from {own} to {spliced}, and putting back "
        f"this part alone, at {edit.words}, gives {edited}. The best of {RANDOM_CONTROLS} random edits of that size "
        f"gives {at_random}. The gain is {found.share.value:z.0%} of {stake}{cut_off_note(splices.episodes)}. "
        f"{found.scope}"
    )
    obstacle = why_returns_cannot_tell(found, kind.stakes(edit.part, "test")) or found.obstacle
    if not obstacle and found.has_no_effect:
        obstacle = kind.other_form()
    return replace(found.evidence(finding, obstacle, returns), position=steps[0] if len(steps) == 1 else None)


def _guide_target(
    context: Context, episodes: PolicyEpisodes, target: str, path: Targets | None, log: MeasurementLog
) -> Evidence:
    kind = best_restoring(context, episodes, target)
    if kind is None:
        return Evidence(
            [],
            f"an environment that replays. With the same seed and actions it gave {episodes.replay_fault}. Have it "
            "draw from self.np_random after super().reset(seed=seed), and keep nothing from one episode to the next",
        )
    found = ClosedLoopTest(context, kind, kind.editor, memories(context, target), kind.is_momentary).outcome(log)
    log_paths(context.model.subject, kind, found.edit, path, log)
    return _evidence(kind, found, log)


def guide(context: Context, log: MeasurementLog, episodes: PolicyEpisodes, path: Targets | None) -> dict[str, Evidence]:
    """`path` is what the report follows through some episodes."""
    unskilled = lack_of_skill(episodes, log)
    return {name: unskilled or _guide_target(context, episodes, name, path, log) for name in episodes.truth}


def guides(context: Context, target: str) -> Evidence:
    return if_decodable(context, target, context.outcome[target])
