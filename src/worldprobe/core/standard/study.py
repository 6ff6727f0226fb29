"""The general study: does a network hold the truth of a dataset, where, and does it use it?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from worldprobe.core.claims import Claim
from worldprobe.core.controls import ControlFunction
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.rule import Transition
from worldprobe.core.dynamics.study import dynamics_of
from worldprobe.core.geometry.conditions import checked_conditions
from worldprobe.core.geometry.study import geometry_of
from worldprobe.core.standard import standard_claims, standard_experiments
from worldprobe.core.study import Study
from worldprobe.core.task_loss import Loss
from worldprobe.errors import InputError

_NO_LOSS = "a loss, given to wp.examine, which says how wrong the outputs are"
WITHOUT_CONTROLS = dict.fromkeys(["learned", "beyond_inputs", "beyond_output"], "the controls")


def examine_study(
    name: str,
    dataset: Dataset | Mapping[str, Dataset],
    *,
    loss: Loss | None = None,
    tests_dynamics: bool = False,
    transition: Transition | None = None,
    across: Mapping[str, Any] | None = None,
    controls: Mapping[str, ControlFunction],
    experiments: Mapping[str, Any] | None = None,
    claims: Mapping[str, Claim] | None = None,
    lacks: Mapping[str, str] | None = None,
    **description: Any,
) -> Study:
    """`experiments` and `claims` join the standard ones, or take their place.

    `lacks` says what some kinds of standard claim would need. If it `tests_dynamics`, targets with steps get those too.
    `across` labels the conditions of the examples, for `general`.
    """
    own = {} if claims is None else claims
    if not isinstance(own, Mapping) or not all(isinstance(claim, Claim) for claim in own.values()):
        raise InputError('Give the claims by name, as in claims={"ordered": wp.Claim(statement, evidence)}.')
    examples = dataset if isinstance(dataset, Dataset) else next(iter(dataset.values()))
    truth = examples.truth
    standard = standard_claims(truth, use=True)
    missing = {} if loss else dict.fromkeys(["needed", "steerable"], _NO_LOSS)
    for kind, needed in (missing | dict(lacks or {})).items():
        standard |= {f"{target}_{kind}": replace(standard[f"{target}_{kind}"], lacks=needed) for target in truth}
    taken = list(experiments or ())
    moving, about_moving = dynamics_of(dataset, loss, transition, _NO_LOSS, taken) if tests_dynamics else ({}, {})
    conditions = checked_conditions({} if across is None else across, examples)
    geometry, about_geometry = geometry_of(examples, conditions, taken)
    return Study(
        name,
        dataset,
        question=f"Does it hold a linear model of {' and '.join(truth)}, where, and does it use it?",
        controls=controls,
        experiments=standard_experiments(loss) | geometry | moving | dict(experiments or {}),
        claims=standard | about_geometry | about_moving | dict(own),
        **description,
    )
