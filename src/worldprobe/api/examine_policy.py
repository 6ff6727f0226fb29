"""A recurrent policy in its environment, in one call."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from worldprobe.api.described import loss_record
from worldprobe.api.examine import examples_record, network_controls
from worldprobe.api.examples import require_sound_truth
from worldprobe.api.networks import require_sites_with_steps
from worldprobe.api.results import Results, write_report
from worldprobe.api.run import default_folder
from worldprobe.core.dynamics.rule import Transition
from worldprobe.core.loop import run_study
from worldprobe.core.task_loss import Loss
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.errors import InputError, checked_count, checked_seed
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.subjects.borrowing import borrowed

_FEWEST_EPISODES = 20
_MOST_EPISODES = 100_000
_MOST_STEPS = 10_000


@cpu_by_default
def examine_policy(
    policy: Any,
    environment: str | Callable[[], Any],
    targets: Targets,
    *,
    episodes: int = 800,
    steps: int = 200,
    deterministic: bool = False,
    kinds: Mapping[str, str] | None = None,
    path: Targets | None = None,
    loss: Loss | None = None,
    transition: Transition | None = None,
    out: str | os.PathLike[str] | None = None,
    sites: Sequence[str] | str | None = None,
    seed: int = 0,
    untrained: Callable[[], Any] | None = None,
    twins: int | None = None,
    experiments: Iterable[str] | str = "all",
) -> Results:
    """Test whether a recurrent policy encodes quantities of its environment, where, and whether they guide its actions.

    The policy plays episodes, and its activations are probed for each of the `targets`, as in `examine`. It then plays
    again while they are edited, and its return shows what it relies on. The results and an HTML report are written to a
    folder. Repeat a call to resume it.

    Args:
        policy: A module or a function from (observations, state) to (logits or a distribution, the next state), or
            sb3-contrib's `RecurrentPPO`. It gets a batch of observations as tensors, and None as its first state.
        environment: A Gymnasium id, or a function that makes a new environment.
        targets: The quantities to probe for: keys of the environment's `info`, names of its attributes, or a function
            of (env, info) that returns a dict of values.
        episodes: The number of episodes to record. 60% fit the probes, 15% choose the edits, and 25% score them.
        steps: The most steps in an episode. A longer one is cut off.
        deterministic: Whether the policy takes its likeliest action. By default its action is sampled.
        kinds: "number" or "class" for any target whose kind would otherwise be inferred from its values.
        path: A position whose course the report draws, before and after an edit. Name it as you would a target.
        loss: As for `examine`, on the logits (episodes, steps, actions). Only claims about the outputs, such as
            `steerable`, need it.
        transition: The world's rule, as a function of (the truth at one step, the next step's observations) that
            returns the truth at that next step. The claim `lawful` needs it.
        out: The run's folder. By default it is a new one under `runs/`.
        sites: The names or patterns of the submodules or variables to probe. By default they are found by running the
            policy.
        seed: Fixes the episodes, their split, the probes and the controls.
        untrained: A function that returns the same architecture with new random weights, for the untrained controls. By
            default the network is copied, and the copy's weights are initialised again.
        twins: How many untrained networks are compared at first. More are added if the result is close. The default is
            3, or 1 for a network with a million parameters or more.
        experiments: Which experiments to run, as for `examine`. In "erase" and "guide" the edited policy plays.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report.

    Examples:
        >>> class Policy(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.memory, self.head = torch.nn.GRUCell(4, 16), torch.nn.Linear(16, 2)
        ...
        ...     def forward(self, observations, state):
        ...         state = self.memory(observations, state)
        ...         return self.head(state), state
        >>> def angle(env, info):
        ...     return {"angle": env.unwrapped.state[2]}
        >>> options = {"episodes": 100, "steps": 8, "experiments": "decode", "out": "runs/policy"}
        >>> wp.examine_policy(Policy(), "CartPole-v1", angle, **options).verdicts["angle_decodable"]["verdict"]
        'supported'
    """
    if find_spec("gymnasium") is None:
        raise InputError("examine_policy needs the package gymnasium. Run: pip install 'worldprobe[gymnasium]'")
    # Gymnasium is an extra, and the package must import without it.
    from worldprobe.policies.arena import Arena
    from worldprobe.policies.recording import record
    from worldprobe.policies.study import environment_record, notes_on, policy_study
    from worldprobe.policies.subject import PolicySubject
    from worldprobe.policies.unrolled import UnrolledPolicy
    from worldprobe.policies.wrappers import policy_module

    seed = checked_seed(seed)
    episodes = checked_count("episodes", episodes, _FEWEST_EPISODES, _MOST_EPISODES)
    steps = checked_count("steps", steps, 2, _MOST_STEPS)
    if not isinstance(kinds or {}, Mapping):
        raise InputError('Give the kinds by target, as in kinds={"room": "class"}.')
    module = policy_module(policy)
    with borrowed(module), closing(Arena(environment, targets, steps, seed, bool(deterministic))) as arena:

        def unrolled(given: Any) -> UnrolledPolicy:
            return UnrolledPolicy(policy_module(given), arena.observations.form, arena.actions).eval()

        if path is not None:
            arena.require_readable(path)
        network = unrolled(module)
        played = record(network, arena, episodes)
        examples = played.dataset(kinds or {})
        require_sound_truth(examples)
        build = None if untrained is None else lambda: unrolled(untrained())
        subject = PolicySubject(network, played, sites, build)
        for note in notes_on(played):
            subject.notes.append(note)
            logging.getLogger("worldprobe").warning("%s", note)
        settings = {"seed": seed, "controls": True, "revision": None, "dtype": subject._dtype_name, "checkpoint": None}
        study = policy_study(
            played,
            examples,
            controls=network_controls(subject, twins),
            loss=loss,
            transition=transition,
            path=path,
            settings=settings | {"deterministic": arena.deterministic},
            describe=lambda _: {
                "examples": examples_record(examples) | loss_record(loss),
                "environment": environment_record(played),
            },
        )
        require_sites_with_steps(subject, study.dataset())
        if out is None:
            out = default_folder(study, subject, examples.key)
        smaller = "give fewer `sites`, `episodes` or `steps`"
        run_study(study, subject, Path(out), seed, study.choose(experiments), smaller, replaces=True)
    return write_report(out)
