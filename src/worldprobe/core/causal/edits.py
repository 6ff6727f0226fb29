"""An edit of a target at some sites, and the passes that make it beside its random controls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from worldprobe.analysis.changes import RowChanges
from worldprobe.analysis.jackknife import Jackknife
from worldprobe.core.causal.holders import Holder
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.pushes import Hold, Push, RowDirections, Starts
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site, place_words, site_words
from worldprobe.core.steps import Steps
from worldprobe.core.subject import EditMissed, Subject, states_or_miss
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

_MOST_NAMED_SITES = 4
_WATCHED_EXAMPLES = 32


class EditKind(Protocol):
    """What is done to a target, and what that should do to the loss. A case is an example's place in `examples`."""

    metric: str  # The name of the share of the stake that an edit attains.
    control_words: str
    may_lower_the_loss: bool  # Whether an effect in the other direction shows use as well.
    is_made_at_one_step: bool  # Whether one step is enough, for truth about a whole example.

    @property
    def jackknife(self) -> Jackknife:
        """The jackknife over the test cases."""

    def examples(self, split: str) -> Tensor:
        """Returns the numbers (n,) of the `split`'s examples that are edited, in rising order."""

    def rows(self, part: OwnPart, split: str) -> Tensor:
        """The numbers (m,) of the rows of the `part` that may be edited."""

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        """Returns how far (b, r) the target's `values` move in these `rows` (b,), each of one of the `cases` (b,)."""

    def losses(self, outputs: Any, split: str, cases: Tensor) -> Tensor:
        """Returns the losses (truths, b) of the `outputs` for these `cases` (b,), against one or more truths."""

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        """Returns the edit's effect (n,) in each case, from the losses (truths, n) with it and without it."""

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        """Returns each case's stake (n,).

        Their mean is the effect in a network that wholly relies on the own `part`.
        """


@dataclass(frozen=True)
class TargetEdit:
    """An edit at these `holders`, which share their rows.

    Truth about a whole example may be edited at one `step` alone.
    """

    holders: tuple[Holder, ...]
    step: int | None = None

    @property
    def part(self) -> OwnPart:
        return self.holders[0].part

    @property
    def rank(self) -> int:
        return max(holder.rank for holder in self.holders)

    @property
    def site(self) -> SiteName:
        """What stands for its places, in a verdict and its measurements."""
        names = [site_words(holder.site) for holder in self.holders]
        words = (
            f"{len(names)} sites from {names[0]} to {names[-1]}" if len(names) > _MOST_NAMED_SITES else listed(names)
        )
        if self.part.by_step and self.step is None and self.part.position is None:
            return f"all steps of {words}"
        return words if len(names) > 1 else self.holders[0].site

    @property
    def words(self) -> str:
        place = place_words(self.site, self.part.position)
        return place if self.step is None else f"step {self.step} of {place}"

    def save_directions(self, log: MeasurementLog, name: str | None = None) -> None:
        """Saves each site's directions (r, d), at the edit's step or else the clearest.

        The default `name` is the target's.
        """
        for holder in self.holders:
            bases = holder.bases[holder.clearest if self.step is None else self.step].cpu()
            log.under(site=holder.site).save(name or self.part.name, bases)

    def with_nothing_held(self, model: Condition) -> "TargetEdit":
        part = self.part.with_nothing_held()
        return replace(self, holders=tuple(Holder(model, part, holder.site) for holder in self.holders))


class _Cases(NamedTuple):
    data: Dataset
    cases: Tensor  # (b,)
    group: Tensor  # (m,)
    changes: Tensor  # (m, r)


_Pass = Literal["unedited", "edited"] | int
"""With no edit, with the edit, or with the control of that number."""


class _BatchEdit:
    """An `edit` in the rows of one `batch`. Its pushes are found once, and serve all of its controls.

    A control makes the very pushes that the edit has made, in other directions. So it has the edit's rank and size at
    every site and step, and it cannot feed on its own effects.
    """

    def __init__(self, subject: Subject, edit: TargetEdit, batch: _Cases) -> None:
        self._holders = edit.holders
        self._group = batch.group
        rows = torch.arange(len(batch.changes))
        no_states = torch.zeros_like(batch.changes)
        gains = [RowDirections(holder.gains, batch.group) for holder in edit.holders]
        self._amounts = [one.moved(no_states, rows, batch.changes) for one in gains]
        # Where no push reaches the states of another, each is its whole shift. Otherwise it takes two passes to tell.
        reaches_itself = len(rows) > len(batch.cases) and subject._feeds_itself(edit.holders[0].site)
        self._is_settled = len(edit.holders) == 1 and not reaches_itself

    def _at_the_holders(self, changes: Iterable[RowChanges]) -> list[Intervention]:
        pairs = zip(self._holders, changes, strict=True)
        return [Intervention(Site(holder.site, "read"), change) for holder, change in pairs]

    def _pushes(self, which: _Pass) -> list[Intervention]:
        if which == "unedited":
            return []
        bases = [holder.bases if which == "edited" else holder.controls[which, None] for holder in self._holders]
        return self._at_the_holders(map(Push, (RowDirections(one, self._group) for one in bases), self._amounts))

    def rounds(self, wanted: Sequence[_Pass]) -> Iterator[dict[_Pass, list[Intervention]]]:
        """The interventions of at least the `wanted` passes. Each round must have been run before the next is made."""
        if not self._is_settled:
            origins = [Starts(RowDirections(holder.bases, self._group)) for holder in self._holders]
            yield {"unedited": self._at_the_holders(origins)}
            holds = list(map(Hold, origins, self._amounts))
            yield {"edited": self._at_the_holders(holds)}
            self._amounts = [hold.amounts for hold in holds]
            self._is_settled = True
            wanted = [which for which in wanted if isinstance(which, int)]
        if wanted:
            yield {which: self._pushes(which) for which in wanted}


class Editor:
    """Makes the edits of one `kind` in a `subject`. No pass is scored twice."""

    def __init__(self, subject: Subject, kind: EditKind) -> None:
        self._subject = subject
        self._kind = kind
        # Both are by split and batch. The pass with no edit serves all edits, and stands under None.
        self._made: dict[tuple[str, bytes], dict[TargetEdit, _BatchEdit]] = defaultdict(dict)
        self._scored: dict[tuple[str, bytes], dict[tuple[TargetEdit | None, _Pass], Tensor]] = defaultdict(dict)

    def _batches(self, edit: TargetEdit, split: str, most_examples: int | None = None) -> Iterator[_Cases]:
        part = edit.part
        examples = self._kind.examples(split)
        rows = self._kind.rows(part, split)
        rows = rows[torch.isin(part.example[rows], examples[:most_examples])]
        rows = rows if edit.step is None else rows[part.step[rows] == edit.step]
        data = part.data.take(rows)
        for batch in self._subject.batches(data):
            cases = torch.searchsorted(examples, part.example[rows[batch]])
            changes = self._kind.changes(part, rows[batch], split, cases)
            yield _Cases(data.take(batch), cases.unique(), part.group[rows[batch]], changes)

    def _outputs(self, made: _BatchEdit, batch: _Cases, wanted: Sequence[_Pass]) -> Iterator[tuple[_Pass, Any]]:
        for passes in made.rounds(wanted):
            yield from zip(passes, self._subject._run_each(batch.data, list(passes.values())), strict=True)

    def _scored_passes(self, edit: TargetEdit, split: str, batch: _Cases, wanted: Sequence[_Pass]) -> Tensor:
        """Returns the losses (len(wanted), truths, b) of the `wanted` passes over one `batch`."""
        place = split, batch.cases.numpy().tobytes()
        made = self._made[place]
        scored = self._scored[place]
        if edit not in made:
            made[edit] = _BatchEdit(self._subject, edit, batch)

        def key(which: _Pass) -> tuple[TargetEdit | None, _Pass]:
            return None if which == "unedited" else edit, which

        for which, outputs in self._outputs(made[edit], batch, [one for one in wanted if key(one) not in scored]):
            if key(which) not in scored:
                scored[key(which)] = self._kind.losses(outputs, split, batch.cases)
        return torch.stack([scored[key(which)] for which in wanted])

    def first_outputs(self, edit: TargetEdit, control: int, count: int) -> list[Any]:
        """The outputs with no edit, the `edit` and that `control`, for a batch of the first `count` test examples."""
        batch = next(self._batches(edit, "test", count))
        passes = self._outputs(_BatchEdit(self._subject, edit, batch), batch, ["unedited", "edited", control])
        return [outputs for _, outputs in passes]

    def losses(self, edit: TargetEdit, split: str, controls: Sequence[int] = ()) -> Tensor:
        """The losses (2 + len(controls), truths, n) with no edit, the `edit`, and each of the `controls`."""
        parts = []
        cases = []
        for batch in self._batches(edit, split):
            parts.append(self._scored_passes(edit, split, batch, ["unedited", "edited", *controls]))
            cases.append(batch.cases)
        return torch.cat(parts, dim=2)[:, :, torch.cat(cases).argsort()]

    def distances(self, edit: TargetEdit, control: int) -> tuple[float, float, int]:
        """How far the edit and a `control` move the states of some test examples, and the number of those.

        A distance is the root of the mean square, as a share of that between two real states, at the site where it is
        greatest. It includes what earlier pushes have led to. `EditMissed` is raised if the edit does not show.
        """
        batch = next(self._batches(edit, "test", _WATCHED_EXAMPLES))
        sites = [one.site for one in edit.holders]
        unedited, *edited = (
            states_or_miss(self._subject, batch.data, sites, interventions)
            for passes in _BatchEdit(self._subject, edit, batch).rounds(["unedited", "edited", control])
            for interventions in passes.values()
        )

        def distance(states: dict[SiteName, Tensor], site: SiteName) -> float:
            moved = (states[site] - unedited[site]).square().sum(dim=1).mean()
            return float((moved / (2 * unedited[site].var(dim=0).sum())).sqrt().nan_to_num(0))

        for holder in edit.holders:
            if holder.gains.any() and batch.changes.any() and not distance(edited[0], holder.site):
                raise EditMissed(f"the subject's `run` does not make its edits at {site_words(holder.site)}")
        own, at_random = (max(distance(states, site) for site in sites) for states in edited)
        return own, at_random, len(batch.cases)

    def require_carried_on(self, holder: Holder) -> None:
        """Raises `EditMissed` if a carried state is pushed at each example's first step, and no later step shows it."""
        part = holder.part
        if holder.site not in self._subject.carried_sites() or not isinstance(part.data.inputs, Steps):
            return
        rows = torch.isin(part.example, self._kind.examples("validation")[:_WATCHED_EXAMPLES]).nonzero()[:, 0]
        rows = rows[self._subject.batches(part.data.take(rows))[0]]
        is_later = part.example[rows].diff(prepend=torch.tensor([-1])) == 0
        amounts = part.own[rows] @ holder.gains[holder.clearest] * ~is_later[:, None]
        push = Push(RowDirections(holder.bases[holder.clearest, None], part.group[rows]), amounts)
        before, after = (
            states_or_miss(self._subject, part.data.take(rows), [holder.site], trial)[holder.site][is_later]
            for trial in ([], [Intervention(Site(holder.site, "read"), push)])
        )
        if is_later.any() and amounts.any() and torch.equal(before, after):
            raise EditMissed(
                f"an edit at {site_words(holder.site)} does not carry on to later steps, as its state does"
            )
