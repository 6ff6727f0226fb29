"""The user's `transition`: the rule by which the world goes from one step's truth to the next."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import row_names
from worldprobe.core.dynamics.histories import DrivableHistories, Unsuited
from worldprobe.core.dynamics.step_inputs import Tensors
from worldprobe.core.dynamics.values import hashes
from worldprobe.errors import InputError

Transition = Callable[[dict[str, Tensor], Any], Any]
"""From the truth at one step and the inputs at the next, to the truth after those inputs."""

_CHECKED_MOVES = 2_000
_MAY_MISS = 0.03
# A continuous target may miss by this share of the mean square of its changes.
_TOLERANCE = 0.05


class NextTruth(NamedTuple):
    """The next `truth`, which stays as it was where the move `is_impossible` (m,) or `is_unknown` (m,).

    An unknown move leads beyond the values that the data has, where no probe could be trusted.
    """

    truth: dict[str, Tensor]
    is_impossible: Tensor
    is_unknown: Tensor


class Rule:
    """The user's `transition`, applied to many moves at once. Making a rule checks it against recorded moves."""

    def __init__(self, transition: Transition, histories: DrivableHistories) -> None:
        self._transition = transition
        self._histories = histories
        self.targets = list(histories.data.truth)
        if not len(moves := histories.moves):
            raise Unsuited("examples that have the truth at 2 or more steps in a row")
        order = torch.randperm(len(moves), generator=generator_for(histories.data.seed, "checked moves"))
        before, after = moves[order[:_CHECKED_MOVES]].T
        examples = histories.example[before]
        truth = self.truth_at(before)
        inputs = histories.inputs.at(examples, histories.step[after])
        self._require_like_the_data(self.apply(truth, inputs, examples), before, after)
        shuffled = {name: part.roll(1, dims=0) for name, part in inputs.items()}
        self.says_what_is_impossible = bool(self.apply(truth, shuffled, examples).is_impossible.any())

    def truth_at(self, rows: Tensor) -> dict[str, Tensor]:
        """Every target, in the form in which a loss gets it."""
        return {name: values.target.values[rows] for name, values in self._histories.values.items()}

    def keys(self, truth: Mapping[str, Tensor]) -> Tensor:
        """Returns a label (m,) that equal states share. Every target must be discrete."""
        values = self._histories.values
        codes = [values[name].codes(values[name].encoded(one)) for name, one in truth.items()]
        return hashes(codes, len(codes[0]))

    def scaled(self, truth: Mapping[str, Tensor]) -> Tensor:
        """Returns all targets of the `truth` side by side (m, k), in units in which each column counts alike."""
        return torch.cat([one.scaled(one.encoded(truth[name])) for name, one in self._histories.values.items()], dim=1)

    def _call(self, truth: Mapping[str, Tensor], inputs: Tensors, examples: Tensor) -> Mapping[str, Any]:
        every = self._histories.inputs.tensors
        given = {name: inputs[name].clone() if name in inputs else part[examples] for name, part in every.items()}
        as_given: Any = given
        if all(isinstance(name, int) for name in given):
            as_given = tuple(given.values()) if len(given) > 1 else next(iter(given.values()))
        try:
            found = self._transition({name: values.clone() for name, values in truth.items()}, as_given)
        except Exception as error:  # The user's code can fail in any way.
            shapes = ", ".join(f"{name} {tuple(values.shape)}" for name, values in truth.items())
            raise InputError(
                f"transition(truth, inputs) fails ({type(error).__name__}: {error}). It was given a dict of the truth "
                f"at one step, {shapes}, and that step's inputs, of shape "
                f"{', '.join(str(tuple(part.shape)) for part in given.values())}. For a move that cannot be made, "
                "return NaN."
            ) from error
        if not isinstance(found, Mapping) and len(self.targets) == 1:
            return {self.targets[0]: found}
        if not isinstance(found, Mapping) or not found.keys() >= set(self.targets):
            raise InputError(f"The transition must return a dict with the next value of each of {self.targets}.")
        return found

    @cached_property
    def _recorded(self) -> dict[str, Tensor]:
        """For each target, the classes that the data has, or the least and the greatest (2, ...) of its numbers."""
        found = {}
        for name in self.targets:
            target = self._histories.values[name].target
            known = target.values[target.known]
            found[name] = (known.unique() if target.classes else torch.stack(known.aminmax(dim=0))).double()
        return found

    def _as_tensor(self, name: str, given: Any, before: Tensor) -> Tensor:
        try:
            values = torch.as_tensor(given).detach().cpu().double()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The transition gives a {type(given).__name__} for {name}. Return a tensor.") from error
        if values.shape != before.shape:
            raise InputError(
                f"The transition gives {name} the shape {tuple(values.shape)}. Return the shape that it was given, "
                f"{tuple(before.shape)}."
            )
        return values

    def apply(self, truth: Mapping[str, Tensor], inputs: Tensors, examples: Tensor) -> NextTruth:
        """Makes m moves under the `inputs` of one step. Inputs that have no steps are those of the `examples` (m,)."""
        returned = self._call(truth, inputs, examples)
        count = len(examples)
        found = {name: self._as_tensor(name, returned[name], truth[name]) for name in self.targets}
        is_impossible, is_unknown = torch.zeros(2, count, dtype=torch.bool)
        for name, values in found.items():
            target = self._histories.values[name].target
            recorded = self._recorded[name]
            is_value = torch.isin(values, recorded) if target.classes else values.isfinite()
            is_impossible |= ~is_value.reshape(count, -1).all(dim=1)
            if target.kind == "number":
                slack = 1e-4 * (recorded[1] - recorded[0])
                is_beyond = (values < recorded[0] - slack) | (values > recorded[1] + slack)
                is_unknown |= is_beyond.reshape(count, -1).any(dim=1)
        moved = dict(truth)
        for name, values in found.items():
            moved[name] = values.nan_to_num(0, 0, 0).to(truth[name].dtype)
            moved[name][is_impossible | is_unknown] = truth[name][is_impossible | is_unknown]
        return NextTruth(moved, is_impossible, is_unknown)

    def _require_like_the_data(self, outcome: NextTruth, before: Tensor, after: Tensor) -> None:
        for name in self.targets:
            values = self._histories.values[name]
            errors = (values.scaled(values.encoded(outcome.truth[name])) - values.of(after)).square().sum(dim=1)
            changes = (values.of(after) - values.of(before)).square().sum(dim=1)
            is_missed = (errors > _TOLERANCE * changes.mean() + 1e-9) | outcome.is_impossible
            if (share := float(is_missed.float().mean())) > _MAY_MISS:
                raise InputError(
                    f"The transition does not give the recorded {name} in {share:.0%} of {len(after):,} steps, such as "
                    f"{row_names(self._histories.data, after[is_missed][:1])}. It gets the truth at one step and the "
                    "inputs at the next, and must return the truth at that next step."
                )
