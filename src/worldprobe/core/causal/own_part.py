"""A target's own part: what is left of it once the other targets, its rivals, have explained what they can."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.joint_curves import joint_curves
from worldprobe.core.context import Context, data_of, study_examples
from worldprobe.core.dataset import Dataset, examples_of
from worldprobe.core.steps import Steps, common_values, evenly, example_numbers, last_steps, sample_examples
from worldprobe.core.targets import Target, at_steps
from worldprobe.errors import listed

_MOST_ROWS = 20_000
_FEWEST_EXAMPLES = 400
_MOST_PROBED_STEPS = 8
# As shares of the target's variance: in one direction that is edited, and in all for a verdict.
_LEAST_IN_A_DIRECTION = 0.02
_LEAST_OWN_SHARE = 0.05
# Of the own part. Another step of a rival that explains less would move a verdict's share by under 0.04.
_LEAST_STEP_GAIN = 0.2
_MOST_LAGS = 3
_MOST_OTHER_STEPS = 12
_MOST_BENDS = 12
_EXAMPLES_A_BEND = 20
_THE_STEP = "the step"
_RIDGE = 1e-5  # For each row, of columns with a variance of 1.


class OwnPart:
    """The own part of the target `name`, in the rows of `data`.

    Rivals may also come from the `truth` of whole examples.

    `values` (m, r) is the target, in the r directions in which some of it is its own, and `own` (m, r) is what a
    regression on the `rivals` (m, j) leaves of that. Each `group` (m,) of rows has a regression of its own. With
    `by_step` the groups are the steps, since a network may keep a fact in a new way at each. Otherwise there is one.
    Tokens may be given other groups. `position` names the span that the rows lie in, if the dataset has spans.

    A network may read a rival through a curve. So `rivals` has bent copies of numbers, and what the rivals explain
    of the target only together, as by a product, or at another step. `plain_rivals` has none of those.
    """

    def __init__(
        self,
        data: Dataset,
        name: str,
        truth: Mapping[str, Target],
        by_step: bool = False,
        group: Tensor | None = None,
        position: str | None = None,
    ) -> None:
        self.truth = truth
        self.position = position
        self.groups_are_steps = by_step and group is None
        self.data = data
        self.name = name
        self.by_step = by_step
        self.example = example_numbers(data)
        self.step = _steps_of(data)
        usual_group = self.step if by_step else torch.zeros_like(self.step)
        self.group = usual_group if group is None else group
        self.group_count = int(self.group.max()) + 1
        target = data.truth[name]
        self.known = target.known
        self.fitted, self.checked = (self._sample(split & self.known) for split in (data.train, data.validation))
        rivals = {other: one for other, one in truth.items() if other != name}
        plain = {other: standardised(self._encoded(other, one), self.fitted) for other, one in rivals.items()}
        bendable = sum(columns.shape[1] for other, columns in plain.items() if not rivals[other].classes)
        bends = min(_MOST_BENDS, len(self.example[self.fitted].unique()) // _EXAMPLES_A_BEND // max(bendable, 1))
        self._rivals = {
            other: _with_bends(columns, self.fitted, 0 if rivals[other].classes else bends).float()
            for other, columns in plain.items()
        }
        self.rival_names = list(rivals)
        self.plain_rivals = torch.cat([torch.zeros(len(data), 0), *plain.values()], dim=1).float()
        # A rare class is a small part of a target, and a number in small units is not.
        self._target = target.encoded.double() if target.classes else standardised(target.encoded, self.fitted)
        values = _whitened(self._target, self.fitted)
        self._hold_at_other_steps(values)
        self.rivals = self._with_joint_curves(list(plain.values()), values)
        own = self._left_by(self.rivals, values, self.group).where(target.known[:, None], 0)
        variances, axes = torch.linalg.eigh(own[self.fitted].T @ own[self.fitted] / len(self.fitted))
        axes = axes[:, variances >= min(_LEAST_IN_A_DIRECTION, float(variances.max()))]
        self.values = (values @ axes).float()
        self.own = (own @ axes).float()

    @classmethod
    def of(cls, context: Context, name: str, corrupt: Tensor | None = None) -> "OwnPart":
        """Returns the own part of a study's target, which counts as missing in the rows that `corrupt` (m,) marks."""
        data = data_of(context.model, name)
        if corrupt is not None and corrupt.any():
            target = copy.copy(data.truth[name])
            target.known = target.known & ~corrupt
            data = data.replace(truth=data.truth | {name: target}, split=data.split)
        return cls(data, name, _all_truth(context, data))

    def beside_the_step(self) -> "OwnPart":
        """Returns the part with the step's number as one more rival, if the target trends with it and is no mere clock.

        To erase the trend would also erase the network's count of the steps, which it may read in the target's place.
        """
        if not isinstance(self.data.inputs, Steps) or self.by_step:
            return self
        without_trend = self._left_by(self.rivals[:, :0], self.own.double(), self.step)
        left = float(without_trend[self.checked].square().sum() / self.own[self.checked].square().sum())
        if not (left < 1 - _LEAST_STEP_GAIN and left * self.share >= 2 * _LEAST_OWN_SHARE):
            return self
        mask = self.data.inputs.examples.mask
        clock = Target(torch.arange(mask.shape[1]).expand_as(mask), per_step=True)
        return OwnPart(self.data, self.name, {**self.truth, _THE_STEP: clock}, position=self.position)

    def at_all_steps(self, context: Context) -> "OwnPart | None":
        """Returns the same part with a row for each step, if the target is about whole examples that have steps."""
        if self.data.mask is None or isinstance(self.data.inputs, Steps):
            return None
        steps = self.data.replace(split=self.data.split).by_step(targets=[self.name])
        return OwnPart(steps, self.name, _all_truth(context, self.data), by_step=True)

    def with_nothing_held(self) -> "OwnPart":
        group = None if self.groups_are_steps else self.group
        return OwnPart(self.data, self.name, {}, self.by_step, group, self.position)

    def _sample(self, among: Tensor) -> Tensor:
        """The numbers of the rows of some of the examples that the mask `among` (m,) marks."""
        most = max(_FEWEST_EXAMPLES, _MOST_ROWS * len(self.example.unique()) // len(self.example))
        return sample_examples(self.data, among, most, generator_for(self.data.seed, "own part"))

    def _encoded(self, name: str, target: Target) -> Tensor:
        """The encoded `target` (m, k), at the step of each row."""
        return (self.data.truth[name] if name in self.data.truth else at_steps(target, self.example, self.step)).encoded

    def _columns_of(self, names: Sequence[str]) -> Tensor:
        return torch.cat([torch.zeros(len(self.data), 0), *(self._rivals[name] for name in names)], dim=1)

    def _at_other_steps(self, name: str) -> Iterator[Tensor]:
        """The rival's standardised columns (m, k) at each other step that might be read in the target's place.

        For truth about each step those are the few before. For truth about a whole example they are spread over all.
        """
        examples = examples_of(self.data)
        truth = {**self.truth, **examples.truth}
        if examples.mask is None or not truth[name].per_step:
            return
        if truth[self.name].per_step:
            steps = [self.step - lag for lag in range(1, _MOST_LAGS + 1)]
        else:
            spread = evenly(torch.arange(examples.mask.shape[1]), _MOST_OTHER_STEPS)
            steps = [torch.full_like(self.step, step) for step in spread]
        for step in steps:
            is_real = (step >= 0) & examples.mask[self.example, step.clamp_min(0)]
            encoded = at_steps(truth[name], self.example, step.where(is_real, self.step)).encoded
            yield standardised(encoded, self.fitted).float().where(is_real[:, None], 0)

    def _hold_at_other_steps(self, values: Tensor) -> None:
        """Also holds each rival at the other step where it explains most of the `values` (m, r), if it explains much.

        It is not held there if next to nothing stays. The target is then that rival in another form, as a velocity is
        the change of a position.
        """
        held = None
        for name in self.rival_names:
            held = held or _PartialRegression(self._columns_of(self.rival_names), values, self.fitted, self.checked)
            best = min(self._at_other_steps(name), key=held.error_with, default=None)
            if best is not None and _LEAST_OWN_SHARE <= held.error_with(best) < (1 - _LEAST_STEP_GAIN) * held.error:
                self._rivals[name] = torch.cat([self._rivals[name], best], dim=1)
                held = None

    def _with_joint_curves(self, plain: Sequence[Tensor], values: Tensor) -> Tensor:
        """The rivals' columns (m, j), with what the `plain` ones explain of the `values` (m, r) only together."""
        columns = self._columns_of(self.rival_names)
        if self.plain_rivals.shape[1] < 2:
            return columns
        left = self._left_by(columns, values, self.group)
        return torch.cat([columns, joint_curves(plain, left, self.fitted, self.checked)], dim=1)

    def _left_by(self, columns: Tensor, values: Tensor, group: Tensor) -> Tensor:
        """What a regression on the `columns` (m, j) leaves of the `values` (m, k), within each `group` (m,)."""
        left = torch.zeros_like(values)
        members = dict(in_groups(torch.arange(len(group)), group))
        for number, train in in_groups(self.fitted, group):
            rows = members[number]
            centred = columns[rows].double() - columns[train].double().mean(dim=0)
            left[rows] = values[rows] - values[train].mean(dim=0) - centred @ slopes(columns[train], values[train])
        return left

    def _share_left(self, rivals: Sequence[str], group: Tensor) -> float:
        """The share of the target's variance within each `group` that these `rivals` leave, on validation rows."""
        held = self.rivals if len(rivals) == len(self.rival_names) else self._columns_of(rivals)
        left, whole = (
            self._left_by(columns, self._target, group)[self.checked].square().sum() for columns in (held, held[:, :0])
        )
        return float((left / whole).clamp_max(1)) if whole > 1e-9 else 1.0

    @cached_property
    def share(self) -> float:
        """The share of the target's variance that is its own."""
        return self._share_left(self.rival_names, self.group)

    @cached_property
    def share_between_examples(self) -> float:
        """The own share of how two examples differ at one step. A trend with the step is no part of that."""
        return self._share_left(self.rival_names, self.step) if _THE_STEP in self.rival_names else self.share

    @cached_property
    def target_curves(self) -> Tensor:
        """The target's standardised columns, beside the curves in them that explain the `rivals`: (m, k).

        Without the curves, a regression of the states would credit a bent code of the target to a rival.
        """
        plain = standardised(self._target, self.fitted).float()
        left = self._left_by(plain, self.rivals.double(), self.group)
        return torch.cat([plain, joint_curves([plain], left, self.fitted, self.checked)], dim=1)

    @cached_property
    def obstacle(self) -> str | None:
        """Says why no edit can tell the target from its rivals, if too little of it is its own.

        A rival may settle the target in another way at each step, as whose turn it is does in a game.
        If that accounts for most of what the edit takes for the own part, then the edit does not hold the rival fixed.
        """

        def left_by(rivals: list[str]) -> float:
            groups = [self.group, *([self.step] if isinstance(self.data.inputs, Steps) else [])]
            return min(self._share_left(rivals, group) for group in groups)

        least = max(_LEAST_OWN_SHARE, self.share / 2)
        if not self.rival_names or (left := left_by(self.rival_names)) >= least:
            return None
        nearest = min(self.rival_names, key=lambda rival: left_by([rival]))
        rivals = nearest if left_by([nearest]) < least else listed(self.rival_names)
        return (
            f"only {left:.0%} of it is its own beside {rivals}, so no edit can tell which of them is used. To test "
            f"them together, give the truth without {rivals}"
        )

    @cached_property
    def probed_groups(self) -> list[int]:
        """The few groups in which a probe is fitted. They are evenly spread over those that most examples have."""
        return evenly(common_values(self.group[self.fitted]), _MOST_PROBED_STEPS)


class _PartialRegression:
    """A regression of `values` (m, k) on `columns` (m, j), made in the rows `fitted` and scored in those `checked`.

    Further columns are fitted to what these leave. That gives the regression on all, without solving it afresh.
    """

    def __init__(self, columns: Tensor, values: Tensor, fitted: Tensor, checked: Tensor) -> None:
        self._fitted = fitted
        self._checked = checked
        self._seen, self._unseen = self._centred(columns)
        self._inverse = solved(self._seen.T @ self._seen, torch.eye(columns.shape[1]).double(), len(fitted))
        own = self._inverse @ (self._seen.T @ values[fitted])
        self._left_in_fit = values[fitted] - self._seen @ own
        self._left = values[checked] - self._unseen @ own
        self.error = float(self._left.square().mean())

    def _centred(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        seen = columns[self._fitted].double()
        unseen = columns[self._checked].double()
        return seen - seen.mean(dim=0), unseen - seen.mean(dim=0)

    def error_with(self, further: Tensor) -> float:
        """The mean square that is left in the checked rows, with these `further` columns (m, any) too."""
        seen, unseen = self._centred(further)
        shared = self._seen.T @ seen
        by_columns = self._inverse @ shared
        own = solved(seen.T @ seen - shared.T @ by_columns, seen.T @ self._left_in_fit, len(seen))
        return float((self._left - (unseen - self._unseen @ by_columns) @ own).square().mean())


def in_groups(rows: Tensor, group: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each `group` (m,) that the row numbers `rows` fall in, with those of them that it has."""
    numbers, counts = group[rows].unique(return_counts=True)
    return zip(numbers.tolist(), rows[group[rows].argsort(stable=True)].split(counts.tolist()), strict=True)


def means_by(values: Tensor, labels: Tensor) -> Tensor:
    """Each row of `values` (m, k) becomes the mean of all rows that share its label in `labels` (m,)."""
    _, place, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(counts) == len(labels):
        return values
    place = place.to(values.device)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, place, values)
    return (sums / counts[:, None].to(values))[place]


def slopes(columns: Tensor, values: Tensor) -> Tensor:
    """The float64 slopes (j, k) of a regression of `values` (m, k) on `columns` (m, j) whose variances are about 1."""
    centred = columns.double() - columns.double().mean(dim=0)
    return solved(centred.T @ centred, centred.T @ values.double(), len(columns))


def state_slopes(columns: Tensor, states: Tensor) -> Tensor:
    """The slopes (j, d) of `states` (m, d) on `columns` (m, j), in the states' dtype and on their device."""
    centred = columns.double() - columns.double().mean(dim=0)
    return solved(centred.T @ centred, centred.T, len(columns)).to(states) @ (states - states.mean(dim=0))


def solved(squares: Tensor, products: Tensor, rows: int) -> Tensor:
    """A regression's slopes (..., j, k), from its sums over `rows`. A slight ridge allows for columns that repeat."""
    return torch.linalg.solve(squares + _RIDGE * rows * torch.eye(squares.shape[-1]).to(squares), products)


def _all_truth(context: Context, data: Dataset) -> dict[str, Target]:
    """A study keeps the truth for each step and that for each example in two datasets."""
    examples = study_examples(context, otherwise=examples_of(data))
    return examples.truth | data.truth


def _steps_of(data: Dataset) -> Tensor:
    """Returns each row's own step (m,), or the last step of its example."""
    if isinstance(data.inputs, Steps):
        return data.inputs.step
    return torch.zeros(len(data), dtype=torch.long) if data.mask is None else last_steps(data.mask)


def standardised(values: Tensor, train: Tensor) -> Tensor:
    """The `values` (m, k) in float64, with a variance of 1 in the `train` rows.

    A column that is constant there is 0.
    """
    scale = values[train].double().std(dim=0)
    return ((values - values[train].double().mean(dim=0)) / scale).where(scale > 0, 0)


def _with_bends(columns: Tensor, train: Tensor, count: int) -> Tensor:
    """The `columns` (m, k), and for each `count` more that bend at its quantiles, so that a regression fits curves."""
    ordered = columns[train].sort(dim=0).values
    knots = ordered[torch.linspace(0, len(train) - 1, count + 2).long()[1:-1]]
    return standardised(torch.cat([columns, (columns[:, None] - knots).relu().flatten(1)], dim=1), train)


def _whitened(values: Tensor, train: Tensor) -> Tensor:
    """Returns uncorrelated columns (m, r) with a variance of 1 in the `train` rows.

    A one-hot's spare column is dropped.
    """
    centred = values - values[train].mean(dim=0)
    variances, axes = torch.linalg.eigh(centred[train].T @ centred[train] / len(train))
    kept = variances >= 1e-8 * variances.max()
    return centred @ axes[:, kept] / variances[kept].clamp_min(1e-30).sqrt()
