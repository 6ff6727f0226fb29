"""The experiments and claims that ask whether a network holds a target, where, and whether it uses it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from worldprobe.core.behaviour import loss_key
from worldprobe.core.claims import Claim, Evidence
from worldprobe.core.experiment import Experiment
from worldprobe.core.standard import decoding, erasing, estimates, swapping
from worldprobe.core.standard.decoding import decode
from worldprobe.core.standard.locating import locate
from worldprobe.core.task_loss import Loss, task_loss
from worldprobe.errors import as_list

__all__ = ["decode", "standard_claims", "standard_experiments"]


class _Standard(NamedTuple):
    evidence: Callable[..., Evidence]
    statement: str
    experiment: str
    rule: int


_CLAIMS = {
    "decodable": _Standard(decoding.decodable, "A linear probe reads {} on held-out rows.", "decode", 5),
    "linear": _Standard(decoding.linear, "Non-linear parts add little to a linear probe's reading of {}.", "decode", 5),
    "learned": _Standard(decoding.learned, "Reading {} takes a trained network.", "decode", 5),
    "beyond_inputs": _Standard(decoding.beyond_inputs, "It holds more of {} than its inputs show.", "decode", 1),
    "beyond_output": _Standard(decoding.beyond_output, "It holds more of {} than its outputs show.", "decode", 3),
    "needed": _Standard(erasing.needed, "Erasing {} hurts the task.", "erase", 5),
    "steerable": _Standard(
        swapping.steerable, "When {} is swapped for another example's, the outputs follow.", "swap", 4
    ),
}


def standard_experiments(loss: Loss | None = None) -> dict[str, Experiment]:
    """`decode` and `locate`, and with a `loss` of (outputs, truth) also `erase` and `swap`.

    Examples:
        >>> list(wp.standard_experiments(loss))
        ['decode', 'locate', 'erase', 'swap']
    """
    # The control of the outputs covers what the loss reads, so `decode` needs the loss to be checked too.
    decoding_check = None if loss is None else partial(task_loss, function=loss)
    experiments = {
        "decode": Experiment(decode, costs=estimates.decoding_costs, check=decoding_check),
        "locate": Experiment(locate, costs=estimates.locating_costs),
    }
    if loss is None:
        return experiments
    check = partial(loss_key, function=loss)
    return experiments | {
        "erase": Experiment(partial(erasing.erase, function=loss), costs=estimates.erasing_costs, check=check),
        "swap": Experiment(partial(swapping.swap, function=loss), costs=estimates.swapping_costs, check=check),
    }


def standard_claims(targets: Iterable[str] | str, use: bool = False) -> dict[str, Claim]:
    """For each target, `TARGET_decodable`, `_linear`, `_learned`, `_beyond_inputs` and `_beyond_output`.

    Those rest on `decode`. With `use` also `_needed` and `_steerable`, which rest on `erase` and `swap`.

    Examples:
        >>> list(wp.standard_claims("year", use=True))[-2:]
        ['year_needed', 'year_steerable']
    """
    names = as_list(targets)

    def statement(one: _Standard, target: str) -> str:
        """The claim's words. With no other target to hold fixed, no edit can tell a target from what goes with it."""
        is_alone = one.experiment != "decode" and len(names) == 1
        return one.statement.format(f"{target}, together with what goes with it," if is_alone else target)

    return {
        f"{target}_{kind}": Claim(
            statement(one, target), partial(one.evidence, target=target), one.experiment, rule=one.rule
        )
        for target in names
        for kind, one in _CLAIMS.items()
        if use or one.experiment == "decode"
    }
