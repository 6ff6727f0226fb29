"""Detours: routes that set out from a recorded step, and go on by moves that the data seldom makes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dynamics.histories import NO_ROW, DrivableHistories, Unsuited
from worldprobe.core.dynamics.rule import Rule
from worldprobe.core.dynamics.step_inputs import Tensors
from worldprobe.core.dynamics.values import first_of_each, hashes

LONGEST_ROUTE = 10
# A map has many edges to try, and elsewhere only a mean is wanted.
_ROUTES_ON_A_MAP, _ROUTES = 1_000, 300
_MOST_DISTINCT_INPUTS = 128
_NEAREST_INPUTS = 8
_MOST_DRAWN_FROM = 1_000

Truth = dict[str, Tensor]


@dataclass(frozen=True)
class Detours:
    """n routes of up to h steps, from the test rows `starts` (n,). `inputs` are those of n whole examples.

    `truth` has each target (n, 1 + h, ...), and `is_real` (n, 1 + h) marks the steps before a route has ended.
    """

    starts: Tensor
    inputs: Tensors
    truth: Truth
    is_real: Tensor


class Driver:
    """Chooses each next input from among those that the data has at that step, and favours the moves that are rare."""

    def __init__(self, histories: DrivableHistories, rule: Rule) -> None:
        self._histories = histories
        self._rule = rule
        self._generator = generator_for(histories.data.seed, "detours")
        has_few_states = all(values.are_few for values in histories.values.values())
        before, after = histories.moves.T
        # Where the world is a map, with few states and few inputs: the keys of the moves in the data, and their counts.
        self._recorded_moves: tuple[Tensor, Tensor] | None = None
        if has_few_states and self._distinct_inputs(after[:_MOST_DRAWN_FROM]) is not None:
            self._recorded_moves = self._keys(rule.truth_at(before), self._inputs_into(after)).unique(
                return_counts=True
            )

    def _inputs_into(self, rows: Tensor) -> Tensors:
        return self._histories.inputs.at(self._histories.example[rows], self._histories.step[rows])

    def _keys(self, truth: Truth, inputs: Tensors) -> Tensor:
        """Returns a label (m,) that equal moves share."""
        states = self._rule.keys(truth)
        return hashes([states, *inputs.values()], len(states))

    def _distinct_inputs(self, rows: Tensor) -> Tensor | None:
        """Returns one of the `rows` for each distinct input that leads into them, or None if inputs seldom repeat."""
        distinct = rows[first_of_each(hashes(self._inputs_into(rows).values(), len(rows)))]
        return distinct if len(distinct) <= min(_MOST_DISTINCT_INPUTS, max(1, len(rows) // 2)) else None

    def _candidates(self, recorded: Tensor, truth: Truth) -> Tensor:
        """Rows (m, c) whose inputs might follow the `truth` of m routes, from among the `recorded` moves (r, 2).

        An input that seldom repeats may show the world as well as move it, so it must have followed a like truth.
        """
        before, after = recorded.T
        ours = self._rule.scaled(truth)
        if (distinct := self._distinct_inputs(after)) is not None:
            return distinct.expand(len(ours), -1)
        distances = torch.cdist(ours, self._rule.scaled(self._rule.truth_at(before)))
        return after[distances.topk(min(_NEAREST_INPUTS, len(after)), largest=False).indices]

    def _rarity_on_a_map(self, truth: Truth, inputs: Tensors) -> Tensor:
        """The weight (m,) of each move, which is 1 / (1 + how often the data makes it)."""
        assert self._recorded_moves is not None
        known, counts = self._recorded_moves
        keys = self._keys(truth, inputs)
        places = torch.searchsorted(known, keys).clamp_max(len(known) - 1)
        seen = counts[places] * (known[places] == keys)
        # Unless the rule tells them apart, a move that the data never makes may be one that cannot be made.
        return ((seen > 0) | self._rule.says_what_is_impossible) / (1 + seen)

    def _remoteness(self, recorded: Tensor, before: Truth, after: Truth, is_allowed: Tensor) -> Tensor:
        """How far (m,) each allowed move lies from the nearest few `recorded` ones (r, 2), in start and change."""
        start, end = (self._rule.scaled(self._rule.truth_at(rows)) for rows in recorded.T)
        own_start, own_end = (
            self._rule.scaled({name: values[is_allowed] for name, values in truth.items()}) for truth in (before, after)
        )
        # Changes are small beside the values themselves, and would otherwise count for nothing.
        weight = (start.var(dim=0).sum() / (end - start).var(dim=0).sum()).sqrt().nan_to_num(1, 1, 1)
        ours = torch.cat([own_start, weight * (own_end - own_start)], dim=1)
        distances = torch.cdist(ours, torch.cat([start, weight * (end - start)], dim=1))
        nearest = distances.kthvalue(min(_NEAREST_INPUTS, len(start)), dim=1).values
        return torch.zeros(len(is_allowed)).masked_scatter(is_allowed, nearest + 1e-6)

    def _move(self, step: int, truth: Truth, examples: Tensor) -> tuple[Tensors, Truth, Tensor]:
        """Moves m routes on.

        Returns the inputs at this `step`, the truth after them, and whether (m,) any move was open.
        """
        recorded = self._histories.moves[self._histories.step[self._histories.moves[:, 1]] == step]
        recorded = recorded[torch.randperm(len(recorded), generator=self._generator)[:_MOST_DRAWN_FROM]]
        candidates = self._candidates(recorded, truth)
        count, choices = candidates.shape
        inputs = self._inputs_into(candidates.flatten())
        repeated = {name: values.repeat_interleave(choices, dim=0) for name, values in truth.items()}
        outcome = self._rule.apply(repeated, inputs, examples.repeat_interleave(choices))
        is_allowed = ~(outcome.is_impossible | outcome.is_unknown)
        if self._recorded_moves is not None:
            weights = is_allowed * self._rarity_on_a_map(repeated, inputs)
        else:
            weights = (
                self._remoteness(recorded, repeated, outcome.truth, is_allowed) if is_allowed.any() else is_allowed
            )
        weights = weights.float().view(count, choices)
        is_open = weights.any(dim=1)
        drawn = weights.where(is_open[:, None], 1).multinomial(1, generator=self._generator)[:, 0]
        chosen = choices * torch.arange(count) + drawn
        return (
            {name: part[chosen] for name, part in inputs.items()},
            {name: values[chosen] for name, values in outcome.truth.items()},
            is_open,
        )

    def detours(self) -> Detours:
        histories = self._histories
        rows = histories.moves[histories.data.test[histories.moves[:, 0]], 0]
        if not len(rows):
            raise Unsuited("test examples that have the truth at 2 or more steps in a row")
        count = _ROUTES if self._recorded_moves is None else _ROUTES_ON_A_MAP
        starts = rows[torch.randint(len(rows), (count,), generator=self._generator)]
        examples = histories.example[starts]
        first_steps = histories.step[starts]
        is_real = histories.following(starts, LONGEST_ROUTE) != NO_ROW
        inputs = histories.inputs.of(examples)
        now = self._rule.truth_at(starts)
        truth = {name: torch.stack([values] * (1 + LONGEST_ROUTE), dim=1) for name, values in now.items()}
        for step in (first_steps[:, None] + torch.arange(1 + LONGEST_ROUTE))[is_real].unique().tolist():
            places = (step - first_steps).clamp(0, LONGEST_ROUTE + 1)
            routes = ((places > 0) & (places <= is_real.sum(dim=1) - 1)).nonzero()[:, 0]
            if not len(routes):
                continue
            places = places[routes]
            before = {name: values[routes, places - 1] for name, values in truth.items()}
            given, after, is_open = self._move(step, before, examples[routes])
            histories.inputs.put(inputs, routes, step, given)
            for name, values in after.items():
                truth[name][routes, places] = values
            is_real[routes[~is_open]] &= torch.arange(1 + LONGEST_ROUTE) < places[~is_open, None]
        return Detours(starts, inputs, truth, is_real)
