"""The places that an edit must reach, before its having no effect can count against a claim of use.

An edit at one site shows nothing while the outputs can take the target from another site, or from other steps.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.ridge import fit_ridge
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site, site_words
from worldprobe.core.steps import Steps, example_numbers, sample_examples
from worldprobe.core.subject import EditMissed, read_or_miss
from worldprobe.core.task_loss import TaskLoss
from worldprobe.store.activations import SiteName

# As shares of what the best place holds. An edit at a faint holder mostly changes what only goes with the target.
CLEAR, FAINT = 0.5, 0.25
STAGES = {"clear holders": CLEAR, "all holders": FAINT}  # Each with its `variant` in the measurements.
_LEAST_SHARE, _LEAST_UNEXPLAINED = 0.05, 0.01
_MOST_EXAMPLES, _MOST_SEQUENCES, _MOST_ROWS = 2_000, 400, 4_000
_DISTURBED_EXAMPLES = 32
_PENALTIES = torch.logspace(-4, 3, 8)  # For each row, of units with a variance of 1.


def places_words(places: Sequence[Site]) -> str:
    sites = list(dict.fromkeys(place.layer for place in places))
    if len(sites) > 4:
        return f"{len(sites)} sites from {site_words(sites[0])} to {site_words(sites[-1])}"
    *earlier, last = map(site_words, sites)
    return f"{', '.join(earlier)} and {last}" if earlier else last


def site_label(places: Sequence[Site]) -> SiteName:
    """What stands for the `places` of an edit, in a verdict and its measurements."""
    if any(place.position is None for place in places):
        return f"all steps of {places_words(places)}"
    return places[0].layer if len({place.layer for place in places}) == 1 else places_words(places)


def faint_obstacle(places: Sequence[Site]) -> str:
    """The obstacle, if an edit has no effect until it also reaches places that hold the target faintly."""
    return (
        f"some of it is within the outputs' reach elsewhere. An edit at {site_words(site_label(places))} may move "
        "them, but so faint a code cannot be told from what only goes with it"
    )


class _Sample(NamedTuple):
    """Whole examples of the training and validation splits, as `data`. Only the rows that are `kept` (m,) are used."""

    data: Dataset
    example: Tensor  # (m,), the number of each row's example
    kept: Tensor
    is_train: Tensor  # (kept,)
    target: Tensor  # (kept, k)
    others: Tensor  # (kept, j), a constant and then the other targets

    @classmethod
    def of(cls, data: Dataset, target: str) -> "_Sample":
        generator = generator_for(data.seed, "holders")
        most = _MOST_SEQUENCES if isinstance(data.inputs, Steps) else _MOST_EXAMPLES
        parts = [sample_examples(data, data.train, most, generator)]
        parts += [sample_examples(data, data.validation, most // 2, generator)]
        rows = torch.cat(parts).sort().values
        known = data.truth[target].known[rows].nonzero()[:, 0]
        kept = torch.zeros(len(rows), dtype=torch.bool)
        kept[known[torch.randperm(len(known), generator=generator)[:_MOST_ROWS]]] = True
        used = rows[kept]
        others = [one.encoded[used] for name, one in data.truth.items() if name != target]
        if isinstance(data.inputs, Steps):
            whole = {name: one for name, one in data.inputs.examples.truth.items() if not one.per_step}
            others += [one.encoded[data.inputs.example[used]] for name, one in whole.items() if name not in data.truth]
        columns = torch.cat([torch.ones(len(used), 1).double(), *(one.double() for one in others)], dim=1)
        encoded = data.truth[target].encoded[used].double()
        return cls(data.take(rows), example_numbers(data)[rows], kept, data.train[used], encoded, columns)


class _Code:
    """How some `features` (kept, d) of a `sample` hold its target, as a probe finds it on the training rows.

    It is not fitted again under an edit. A state that keeps its latest inputs always lets a new probe read what follows
    from those, in a way that the network has never used.
    """

    def __init__(self, sample: _Sample, features: Tensor) -> None:
        self._is_held_out = ~sample.is_train
        self._target = _centred(sample.target[self._is_held_out])
        self.scale = features.std(dim=0)  # (d,)
        train = self._standard(features[sample.is_train])
        self._probe = fit_ridge(train, sample.target[sample.is_train], _PENALTIES * len(train))

    def _standard(self, features: Tensor) -> Tensor:
        return (features / self.scale).where(self.scale > 0, 0).double().nan_to_num(0, 0, 0)

    def explained(self, features: Tensor) -> float:
        """The R² on the other rows. An edit may shift the code or make it larger, and still not remove it."""
        read = _centred(self._probe.predict(self._standard(features[self._is_held_out])))
        slope = ((read * self._target).sum() / read.square().sum()).clamp(0, 1)
        left = (self._target - slope * read).square().sum() / self._target.square().sum()
        return 1 - float(left.nan_to_num(1, 1, 1))


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(dim=0)


class _Disturbance:
    """Moves states whose units have this `scale` (d,) by about that much, and notes that it has.

    Each state moves by an amount of its own, which follows from that state alone.
    """

    def __init__(self, scale: Tensor, seed: int) -> None:
        reading, writing = torch.randn(2, len(scale), generator=generator_for(seed, "disturbance"))
        self._read = (reading / scale).where(scale > 0, 0) / len(scale) ** 0.5
        self._write = writing * scale
        self.has_run = False

    def __call__(self, states: Tensor) -> Tensor:
        self.has_run = True
        amounts = (3 * states @ self._read.to(states)).cos()
        return states + amounts[:, None] * self._write.to(states)


class Holders:
    """The places that may hold one target: the scanned sites, and those that carry a state from step to step.

    A place's position is "read". Where the target is about a whole example, a site with steps is also a place at all
    of them, with the position None. Any method may raise `EditMissed`.
    """

    def __init__(self, context: Context, target: str, loss: TaskLoss) -> None:
        self._subject, self._loss = context.model.subject, loss
        data = context.model.dataset(context._dataset_of(target))
        self._samples: dict[int | str | None, _Sample] = {"read": _Sample.of(data, target)}
        scanned = context.model.scan(target).sites
        self._carried = self._subject.carried_sites()
        sites = [*(site for site in self._carried if site not in scanned), *scanned]
        stepped: Sequence[SiteName] = []
        if data.mask is not None and not isinstance(data.inputs, Steps):
            steps = data.by_step(targets=[target])
            if stepped := [*self._carried, *self._subject.sites_of(steps)]:
                self._samples[None] = _Sample.of(steps, target)
        self._places = [Site(site, at) for site in sites for at in (None, "read") if at or site in stepped]
        self._codes: dict[Site, _Code] = {}
        self._by_others = {at: _Code(one, one.others).explained(one.others) for at, one in self._samples.items()}
        self._known_shares: dict[tuple[Intervention, ...], dict[Site, float]] = {}

    def _states(self, places: Sequence[Site], edits: Sequence[Intervention]) -> dict[Site, Tensor]:
        """(kept, d) for each place."""
        found: dict[Site, Tensor] = {}
        for position, sample in self._samples.items():
            sites = [place.layer for place in places if place.position == position]
            # A dataset of all steps cannot say where an example is read, and an edit there changes no earlier step.
            made = [edit for edit in edits if position is not None or edit.site.position is None]
            parts: dict[SiteName, list[Tensor]] = {site: [] for site in sites}
            batches = self._subject.batches(sample.data) if sites else []
            for rows in batches:
                for site, states in read_or_miss(self._subject, sample.data.take(rows), sites, made).items():
                    parts[site].append(states[sample.kept[rows]])
            for site in sites:
                order = torch.cat([rows[sample.kept[rows]] for rows in batches]).argsort()
                found[Site(site, position)] = torch.cat(parts.pop(site))[order]
        return found

    def training_rows(self, place: Site, edits: Sequence[Intervention] = ()) -> tuple[Tensor, Tensor]:
        """The states (m, d) at the `place` under the `edits`, and the target (m, k)."""
        sample = self._samples[place.position]
        return self._states([place], edits)[place][sample.is_train], sample.target[sample.is_train]

    def _shares(self, places: Sequence[Site], edits: Sequence[Intervention]) -> dict[Site, float]:
        """What each place explains beyond the other targets, as a share of what they leave. Ask with no edit first."""
        known = self._known_shares.setdefault(tuple(edits), {})
        for place, states in self._states([place for place in places if place not in known], edits).items():
            if not edits:
                self._codes[place] = _Code(self._samples[place.position], states)
            by_others = self._by_others[place.position]
            known[place] = (self._codes[place].explained(states) - by_others) / max(1 - by_others, _LEAST_UNEXPLAINED)
        return known

    def holding(self, least: float, edits: Sequence[Intervention] = (), only: Site | None = None) -> list[Site]:
        """The places that the outputs read, and that under the `edits` hold the `least` share of what the best does."""
        unedited = self._shares(self._places, ())
        bar = max(least * (max(unedited.values()) if least == CLEAR else self._best_that_is_read), _LEAST_SHARE)
        places = [place for place in self._places if unedited[place] >= bar and only in (None, place)]
        shares = self._shares(places, edits)
        return [place for place in places if shares[place] >= bar and self._is_read(place, edits)]

    @cached_property
    def _best_that_is_read(self) -> float:
        """A strong code that nothing reads must not hide the faint one that the outputs depend on."""
        unedited = self._shares(self._places, ())
        best_first = sorted(self._places, key=lambda place: -unedited[place])
        read = (place for place in best_first if unedited[place] >= _LEAST_SHARE and self._is_read(place, ()))
        return next((unedited[place] for place in read), 0)

    def _few_examples(self, position: int | str | None) -> tuple[Dataset, Tensor]:
        """One batch, with the numbers of its examples."""
        sample = self._samples[position]
        rows = torch.isin(sample.example, sample.example.unique()[:_DISTURBED_EXAMPLES]).nonzero()[:, 0]
        rows = rows[self._subject.batches(sample.data.take(rows))[0]]
        return sample.data.take(rows), sample.example[rows].unique()

    def _is_read(self, place: Site, edits: Sequence[Intervention]) -> bool:
        """Whether a change there moves the loss. Such a change must run, and in a carried state must carry on.

        Copies elsewhere may outvote it, so it is also tried while all the other sites are disturbed.
        """
        data, examples = self._few_examples("read")
        disturbances = {one: _Disturbance(self._codes[one].scale, number) for number, one in enumerate(self._places)}
        own = Intervention(place, disturbances[place])
        others = [Intervention(*pair) for pair in disturbances.items() if pair[0].layer != place.layer]

        def moves_the_loss(beside: Sequence[Intervention]) -> bool:
            trials = ([*edits, *beside], [*edits, *beside, own])
            before, after = (self._loss.true_loss(self._subject.run(data, one), examples) for one in trials)
            return not torch.allclose(before, after, rtol=1e-4, atol=0)

        is_read = moves_the_loss([]) or (bool(others) and moves_the_loss(others))
        if not disturbances[place].has_run:
            raise EditMissed(f"the subject's `run` never makes an edit at {site_words(place.layer)}")
        if place.layer in self._carried:
            self._require_carried_on(place.layer, disturbances[place])
        return is_read

    def _require_carried_on(self, site: SiteName, disturbance: _Disturbance) -> None:
        """A change to each example's first step must show in the site's later ones."""
        data, _ = self._few_examples(None if None in self._samples else "read")
        if not isinstance(data.inputs, Steps):
            return
        is_later = data.inputs.example.diff(prepend=torch.tensor([-1])) == 0
        at_the_first = [torch.clone if later else disturbance for later in is_later.tolist()]
        trials: list[list[Intervention]] = [[], [Intervention(Site(site, "read"), at_the_first)]]
        before, after = (read_or_miss(self._subject, data, [site], edits)[site][is_later] for edits in trials)
        if is_later.any() and torch.equal(before, after):
            raise EditMissed(f"an edit at {site_words(site)} does not carry on to later steps, as its state does")
