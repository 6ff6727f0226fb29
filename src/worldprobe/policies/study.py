"""The general study, with `needed` judged by the return and `guides` added."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from worldprobe.core.claims import Claim
from worldprobe.core.controls import Control
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.rule import Transition
from worldprobe.core.dynamics.study import dynamics_of
from worldprobe.core.experiment import Experiment
from worldprobe.core.fingerprints import content_key
from worldprobe.core.standard import standard_claims
from worldprobe.core.standard.study import examine_study
from worldprobe.core.study import Study
from worldprobe.core.task_loss import Loss
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.errors import InputError, listed
from worldprobe.policies.erasing import erase_in_play
from worldprobe.policies.guiding import guide, guides
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.spaces import assembled

_NO_LOSS = "a loss, given to wp.examine_policy, which says how wrong the logits are for a given truth"
_FEW_DISTINCT = 0.25


def _on_observations(transition: Transition | None, episodes: PolicyEpisodes, examples: Dataset) -> Transition | None:
    """The study keeps an observation as named arrays, and the user's `transition` gets it as the policy does."""
    if not callable(transition):
        return transition
    if not any(target.per_step for target in examples.truth.values()):
        raise InputError("A transition needs a target that changes within an episode. Give one, or no transition.")
    return lambda truth, arrays: transition(truth, assembled(episodes.arena.observations.form, arrays))


def policy_study(
    episodes: PolicyEpisodes,
    examples: Dataset,
    *,
    controls: Mapping[str, Control],
    loss: Loss | None,
    transition: Transition | None,
    path: Targets | None,
    **description: Any,
) -> Study:
    """`examples` are the `episodes` as a dataset. A `loss` serves the standard claims that are about the outputs."""
    standard = standard_claims(examples.truth, use=True)
    claims = {}
    for target in examples.truth:
        named = target if len(examples.truth) > 1 else f"{target}, together with what goes with it,"
        claims[f"{target}_needed"] = replace(
            standard[f"{target}_needed"], statement=f"Erasing {named} lowers the return.", rule=1
        )
        claims[f"{target}_guides"] = Claim(
            f"From another episode's state, putting back {named} restores the return.",
            partial(guides, target=target),
            "guide",
        )
    experiments = {
        "erase": Experiment(partial(erase_in_play, episodes=episodes), check=lambda _: episodes.key),
        "guide": Experiment(
            partial(guide, episodes=episodes, path=path), check=lambda _: content_key([episodes.key, path])
        ),
    }
    rule = _on_observations(transition, episodes, examples)
    moving, about_moving = dynamics_of(examples, loss, rule, _NO_LOSS, (), "wp.examine_policy")
    lacks = {} if loss else {"steerable": _NO_LOSS}
    return examine_study(
        "policy",
        examples,
        loss=loss,
        controls=controls,
        experiments=experiments | moving,
        claims=claims | about_moving,
        lacks=lacks,
        clusters="episodes",
        **description,
    )


def notes_on(episodes: PolicyEpisodes) -> list[str]:
    """What a reader should know of the episodes, in sentences."""
    arena = episodes.arena
    notes = []
    if cut := int(episodes.is_cut_off.sum()):
        notes.append(
            f"{cut:,} of {len(episodes):,} episodes had not ended after {arena.steps:,} steps, and were cut off there. "
            "Raise `steps` if later rewards matter."
        )
    if arena.observations.left_out:
        notes.append(f"The policy is not given {listed(arena.observations.left_out)}, since that is no array.")
    if episodes.replay_fault:
        notes.append(
            f"The environment does not replay: the same seed and actions gave {episodes.replay_fault}. So `guides` is "
            "not run, and `needed` compares episodes that differ by chance too."
        )
    if (distinct := episodes.distinct) < _FEW_DISTINCT * len(episodes):
        notes.append(
            f"The policy meets only {distinct:,} different episodes, so the test episodes repeat those that probes are "
            "fitted on. The verdicts are about these alone."
        )
    return notes


def environment_record(episodes: PolicyEpisodes) -> dict[str, Any]:
    return {
        "name": episodes.arena.name,
        "episodes": len(episodes),
        "mean_return": float(episodes.returns.mean()),
        "shortest": int(episodes.lengths.min()),
        "longest": int(episodes.lengths.max()),
        "cut_off": int(episodes.is_cut_off.sum()),
        "replays": episodes.replay_fault is None,
    }
