"""Does a probe that was fitted in some conditions, such as rooms, read the target in the others?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.geometry.carrying import KEPT_SHARE, LEAST_SIZE, Carrier, Likeness
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, fit_at, readable_sites, share_explained, states_at, task_of
from worldprobe.core.sites import site_words
from worldprobe.core.standard.decoding import METRIC_WORDS, if_decodable, positioned
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.core.steps import Steps, evenly, last_steps, step_columns
from worldprobe.core.targets import Target, at_steps
from worldprobe.errors import InputError, checked_name, listed
from worldprobe.store.activations import SiteName

_READABLE = 0.05
_MOST_VARIABLES = 8
_MOST_FOLDS = 8
_MOST_SITES = 12
_MOST_NAMED = 3
_MOST_COLUMNS = 16
# On the validation rows. Other sites are tried where less carries over, and taken if they lead by the margin.
_ENOUGH = 0.9
_MARGIN = 0.05


def checked_conditions(across: Mapping[str, Any], examples: Dataset) -> dict[str, Target]:
    """Returns each kind of condition as classes, with a label for each example or for each step of each."""
    if not isinstance(across, Mapping) or len(across) > _MOST_VARIABLES:
        raise InputError(f'Give up to {_MOST_VARIABLES} kinds of condition by name, as in across={{"room": rooms}}.')
    checked = {}
    for name, given in across.items():
        try:
            checked[checked_name("condition", name)] = _labels(given, examples)
        except InputError as error:
            reason = str(error).replace("The target", "It").partition(" If they are amounts")
            advice = " If they are amounts, cut them into a few ranges." if reason[1] else ""
            raise InputError(f"In `across`, {name}: {reason[0]}{advice}") from None
    return checked


def _labels(given: Any, examples: Dataset) -> Target:
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != len(examples):
        raise InputError(f"Give a label for each of the {len(examples):,} examples.")
    if isinstance(given, Target):
        labels = given if given.kind == "class" else Target(given.values, per_step=given.per_step, kind="class")
    else:
        labels = Target(given, per_step=np.ndim(next(iter(given))) > 0, kind="class")
    steps = () if examples.mask is None else examples.mask.shape[1:]
    if labels.values.shape[1:] != (steps if labels.per_step else ()):
        wanted = f"({len(examples)},)" + (f" or {(len(examples), *steps)}" if steps else "")
        raise InputError(f"It has shape {tuple(labels.values.shape)}. Give the shape {wanted}.")
    real = at_steps(labels, *examples.mask.nonzero().T) if labels.per_step and examples.mask is not None else labels
    if not real.known.all():
        raise InputError(f"{int((~real.known).sum()):,} labels are missing. Fill them in, or leave out those examples.")
    if len(real.codes.unique()) < 2:
        raise InputError("Every example has the same label. Give at least two conditions.")
    return labels


def _at_rows(labels: Target, data: Dataset, step: int | str | None) -> Target:
    """Returns the `labels` of the rows of `data`. A whole example has the label of the `step` at which it is read."""
    if isinstance(data.inputs, Steps):
        return at_steps(labels, data.inputs.example, data.inputs.step)
    if not labels.per_step or data.mask is None:
        return labels
    columns = step_columns(data.mask, step) if isinstance(step, int) else last_steps(data.mask)
    return at_steps(labels, torch.arange(len(data)), columns)


class _Fold(NamedTuple):
    """The `rows` (n,) of one or more conditions of a `variable`, and the `others` (n,) in which its probe is fitted."""

    variable: str
    name: str
    rows: Tensor
    others: Tensor
    condition: Tensor

    @property
    def words(self) -> str:
        return f"{self.variable} {self.name}"

    @property
    def is_mixed(self) -> bool:
        return len(self.condition[self.rows].unique()) > 1


def _test_clusters(scan: Scan, rows: Tensor) -> int:
    return len(np.unique(task_of(scan).dataset.clusters[(task_of(scan).masks["test"] & rows).numpy(), 0]))


def _fold(scan: Scan, variable: str, labels: Target, members: Tensor) -> _Fold:
    """The fold that holds out the conditions whose codes are the `members` (m,)."""
    names = [str(labels.classes[member]) for member in members.tolist()]
    more = [f"{len(names) - _MOST_NAMED:,} more"] if len(names) > _MOST_NAMED else []
    rows = torch.isin(labels.codes, members)
    others = ~rows
    if scan.target.classes and not scan.target.grid:  # No probe can name a class that it has never seen.
        rows = rows & torch.isin(scan.target.codes, scan.target.codes[others & task_of(scan).masks["train"]])
    return _Fold(variable, listed([*names[:_MOST_NAMED], *more]), rows, others, labels.codes)


def _folds(scan: Scan, variable: str, labels: Target) -> Iterator[_Fold]:
    """A fold for each condition. Many conditions, or small ones, are dealt into fewer folds."""
    codes = labels.codes
    present = codes.unique()
    enough = sum(_test_clusters(scan, codes == one) for one in present) // (2 * Contrast.fewest_clusters)
    count = min(len(present), max(2, min(_MOST_FOLDS, enough)))
    dealt = torch.randperm(len(present), generator=generator_for(task_of(scan).dataset.seed, "conditions")) % count
    for members in sorted(present[dealt == fold].tolist() for fold in range(count)):
        yield _fold(scan, variable, labels, torch.tensor(members))


def _doubtful_folds(
    scan: Scan, carrier: Carrier, across: Mapping[str, Target], probed: list[tuple[_Fold, Any]]
) -> Iterator[_Fold]:
    """A fold's mean can hide a condition that fails. Those that fail in their training rows make one more fold."""
    for variable, labels in across.items():
        mixed = [one for one in probed if one[0].variable == variable and one[0].is_mixed]
        failing = [carrier.misread(probe, fold.others, fold.rows, fold.condition) for fold, probe in mixed]
        if any(map(len, failing)):
            doubtful = _fold(scan, variable, labels, torch.cat(failing).sort().values)
            if not any(fold.words == doubtful.words for fold, _ in mixed):
                yield doubtful


def _carrier(scan: Scan, site: SiteName) -> Carrier:
    return Carrier(task_of(scan), states_at(scan, site), ~fit_at(scan, site).left_out)


class _SiteProbes(NamedTuple):
    """Each fold's probe at one `site`, and the `merit` of the one that carries over least on the validation rows."""

    site: SiteName
    probes: list[Any]
    merit: float


def _best_site(scan: Scan, folds: list[_Fold]) -> _SiteProbes:
    """Chooses the site. The one that reads best may have a code for each condition, while another has one for all."""

    def tried(site: SiteName) -> _SiteProbes:
        carrier = _carrier(scan, site)
        probes = [carrier.fitted(fold.others).probe for fold in folds]
        merits = [carrier.merit(probe, fold.rows) for probe, fold in zip(probes, folds, strict=True)]
        return _SiteProbes(site, probes, min(merits))

    first = tried(scan.site)
    others = [site for site in readable_sites(scan) if site != scan.site]
    if first.merit >= _ENOUGH * share_explained(scan) or not others:
        return first
    best = max((tried(others[at]) for at in evenly(torch.arange(len(others)), _MOST_SITES)), key=lambda one: one.merit)
    return best if best.merit > max(first.merit, 0) + _MARGIN else first


class _Transfer(NamedTuple):
    """Test scores for one `fold`: of the others' probe there and at `home`, and of a probe of its `own`."""

    fold: _Fold
    carried: Estimate
    home: Estimate
    own: Estimate
    contrasts: list[Contrast]
    failure: str

    @property
    def is_refuted(self) -> bool:
        return any(contrast.verdict == "not supported" for contrast in self.contrasts)

    @property
    def is_supported(self) -> bool:
        return all(contrast.verdict == "supported" for contrast in self.contrasts)


def _leads(score: Estimate, chance: float) -> bool:
    return Contrast("chance", score, chance, _READABLE).verdict == "supported"


def _without_shifts(carrier: Carrier, probe: Any, fold: _Fold) -> Estimate | None:
    """The score once each condition's mean shift is taken out. Training rows in that condition give it."""
    train, test = (carrier.kept & carrier.task.masks[split] & fold.rows for split in ("train", "test"))
    conditions = fold.condition[test].unique()
    if len(conditions) > _MOST_FOLDS or not torch.isin(conditions, fold.condition[train]).all():
        return None
    parts = [fold.rows & (fold.condition == one) for one in conditions]
    outputs = [carrier.read_without_shift(probe, fold.others, rows) for rows in parts]
    return carrier.score(torch.stack(outputs).sum(dim=0), fold.rows)


def _why_open(scan: Scan, carrier: Carrier, fold: _Fold, home: Estimate, own: Estimate) -> str | None:
    """Why a low score in the `fold` would not show that its code differs."""
    if not _leads(home, carrier.chance(fold.others)):
        return "that probe is not shown to read it even where it was fitted"
    encoded = scan.target.encoded.double()
    here, there = (encoded[rows & task_of(scan).used].var(dim=0).sum() for rows in (fold.rows, fold.others))
    if here < there / 2 and not _leads(own, carrier.chance(fold.rows)):
        return f"it varies too little in {fold.words} to be read there"
    return None


def _kind_of_failure(shifted: Estimate, contrasts: list[Contrast], likeness: Likeness) -> str:
    """A sentence, with no full stop, from the score without the shift and its `contrasts`."""
    verdicts = {one.verdict for one in contrasts}
    less = f"with the mean shift of the states taken out, the score is {shifted.value:z.2f}"
    if "not supported" in verdicts and likeness.has_one_direction:
        return f"The code has much the same direction there, at {likeness.size:.0%} of its size, but {less}"
    if "not supported" in verdicts:
        return f"The code has another direction or size there, or more noise: {less}"
    return f"{'The failure is' if verdicts == {'supported'} else 'It is open whether that is'} only a shift: {less}"


def _lost_column(carrier: Carrier, output: Tensor, own: Tensor, fold: _Fold) -> tuple[Contrast, str] | None:
    """A column of a short vector that does not carry over, with a sentence. The mean over the columns could hide it.

    `output` (n, k) is that of the others' probe, and `own` (n, k) that of the fold's.
    """
    target = carrier.task.target
    if target.kind != "number" or not 1 < target.encoded.shape[1] <= _MOST_COLUMNS:
        return None
    scored = [(output, fold.rows), (output, fold.others), (own, fold.rows)]
    for number, (carried, *bars) in enumerate(zip(*(carrier.column_scores(*one) for one in scored), strict=True)):
        if all(_leads(bar, 0) for bar in bars):
            name = target.columns[number] if target.columns else number
            bar = min(bars, key=lambda one: one.value)
            contrast = Contrast(f"half of the score of column {name}, in {fold.words}", carried, bar, 0, KEPT_SHARE)
            if contrast.verdict == "not supported":
                return contrast, f"Column {name} alone has {carried.value:z.2f} there, against {bar.value:z.2f}"
    return None


def _transfer(scan: Scan, carrier: Carrier, probe: Any, fold: _Fold, log: MeasurementLog) -> _Transfer:
    log = log.under(across=fold.words)

    def scored(source: str, score: Estimate) -> Estimate:
        return log.add(carrier.metric, score, scan.name, source=source)

    output = carrier.read(probe, fold.rows | fold.others)
    carried = scored("others", carrier.score(output, fold.rows))
    home = scored("at home", carrier.score(output, fold.others))
    own_output = carrier.read(carrier.fitted(fold.rows).probe, fold.rows)
    own = scored("own", carrier.score(own_output, fold.rows))
    chance = carrier.chance(fold.rows)
    # A probe that had few rows, or a condition that is hard to read, must not pass for a failure to carry over.
    bars = {"its score where it was fitted": home, "the score of a probe fitted there": own}
    bar = min(bars, key=lambda words: bars[words].value)
    sizes = []
    if scan.target.classes:
        size = log.add(
            "share", carrier.size(probe, fold.others, fold.rows), scan.name, source="distance of the classes"
        )
        sizes = [Contrast(f"no distance between the classes, in {fold.words}", size, 0, LEAST_SIZE)]

    def contrasts_of(score: Estimate) -> list[Contrast]:
        return [
            Contrast(f"chance, in {fold.words}", score, chance, _READABLE),
            Contrast(f"half of {bar}, in {fold.words}", score, bars[bar], (1 - KEPT_SHARE) * chance, KEPT_SHARE),
            *sizes,
        ]

    verdicts = {one.verdict for one in contrasts_of(carried)}
    obstacle = None if verdicts == {"supported"} else _why_open(scan, carrier, fold, home, own)
    if (count := _test_clusters(scan, fold.rows)) < Contrast.fewest_clusters:
        obstacle = f"{fold.words} has only {count} independent test examples ({Contrast.fewest_clusters} are needed)"
    contrasts = contrasts_of(carried)
    failure = ""
    if "not supported" in verdicts and not obstacle:
        if not _leads(own, chance):
            failure = "A probe that is fitted there is not shown to read it either"
        elif shifted := _without_shifts(carrier, probe, fold):
            shifted = scored("others, less the shift", shifted)
            failure = _kind_of_failure(shifted, contrasts_of(shifted), carrier.likeness(fold.others, fold.rows))
            is_shift = all(one.verdict != "not supported" for one in contrasts_of(shifted))
            if is_shift and carrier.falls_short(probe, fold.others, fold.rows):
                failure = f"With its mean error taken out, it has {shifted.value:z.2f} there"
                obstacle = (
                    "the values there lie so far from the others that a probe of a shared code may fall short too"
                )
    elif not obstacle and (lost := _lost_column(carrier, output, own_output, fold)):
        contrasts = [*contrasts, lost[0]]
        failure = lost[1]
    return _Transfer(fold, carried, home, own, [replace(one, obstacle=obstacle) for one in contrasts], failure)


def measure_conditions(context: Context, name: str, across: Mapping[str, Target], log: MeasurementLog) -> Evidence:
    """The evidence for `general`. The probe must carry over to every condition, of every variable."""
    scan = judged_scan(context, context.model, name)
    choice = chosen_step(context, name)
    first = _carrier(scan, scan.site)
    across = {variable: _at_rows(labels, task_of(scan).dataset, choice.step) for variable, labels in across.items()}

    def varied(folds: Iterable[_Fold]) -> list[_Fold]:
        return [
            fold for fold in folds if all(first.varies(one & task_of(scan).used) for one in (fold.rows, fold.others))
        ]

    def testable(folds: Iterable[_Fold]) -> list[_Fold]:
        return [fold for fold in folds if first.can_be_probed(fold.rows) and first.can_be_probed(fold.others)]

    every = varied(fold for variable, labels in across.items() for fold in _folds(scan, variable, labels))
    if not (folds := testable(every)):
        return Evidence([], f"conditions within which {name} varies, each with examples in all three splits")
    site, probes, _ = _best_site(scan, folds)
    carrier = _carrier(scan, site)
    probed = list(zip(folds, probes, strict=True))
    doubtful = varied(_doubtful_folds(scan, carrier, across, probed))
    probed += [(fold, carrier.fitted(fold.others).probe) for fold in testable(doubtful)]
    here = log.under(variant="conditions", site=site, **context.model.labels)
    found = [_transfer(scan, carrier, probe, fold, here) for fold, probe in probed]

    worst = min(found, key=lambda one: (not one.is_refuted, one.is_supported, one.carried.value))
    finding = (
        f"At {site_words(site)}{choice.words}, a probe that was fitted without {worst.fold.words} has "
        f"{METRIC_WORDS[first.metric]} {worst.carried.value:z.2f} there, against {worst.home.value:z.2f} where it was "
        f"fitted and {worst.own.value:z.2f} for a probe that was fitted there"
    )
    if len(found) > 1:
        others = sorted(one.carried.value for one in found if one is not worst)
        span = " to ".join(dict.fromkeys(f"{one:z.2f}" for one in (others[0], others[-1])))
        finding += f". Holding out the {'others' if len(others) > 1 else 'other'} gives {span}"
    if scan.target.classes:
        size = worst.contrasts[-1].score.value
        finding += (
            f". Along that probe, the classes lie {size:z.0%} as far apart in {worst.fold.words} as where it was fitted"
        )
    if worst.is_supported and any(fold.is_mixed for fold in folds):
        finding += ". Conditions were scored several at a time, so a small one could differ unseen"
    if worst.failure:
        finding += f". {worst.failure}"
    if worst.is_refuted:
        shared = scan.score(site).value
        is_shared = shared >= _ENOUGH * min(worst.home.value, worst.own.value)
        opening = "That does not rule out a shared read-out: one" if is_shared else "A probe"
        finding += f". {opening} that is fitted in all conditions has {shared:z.2f}"
    untested = [fold.words for fold in (*every, *doubtful) if not any(fold is one.fold for one in found)]
    obstacle = f"{listed(untested)} has too few examples to be tested" if untested and not worst.is_refuted else None
    contrasts = [contrast for one in found for contrast in one.contrasts]
    quoted = {"a probe fitted there": worst.own, "the same probe where it was fitted": worst.home}
    evidence = Evidence(contrasts, finding, site, obstacle, quoted=quoted)
    return if_decodable(context, name, positioned(context, name, evidence))
