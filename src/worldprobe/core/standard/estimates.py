"""What each standard experiment costs, beyond reading the model and its controls once and fitting ridge to that.

Each function counts the fits and the passes that its experiment usually makes. The constants were fitted to the
processor times of `benchmarks.studies` and `benchmarks.growth`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from worldprobe.core.context import Context, target_datasets
from worldprobe.core.costs import Costs, repeated
from worldprobe.core.dataset import Dataset, examples_of
from worldprobe.core.geometry.values import FewValues
from worldprobe.core.interchange import MOST_PAIRS
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject
from worldprobe.core.subspace import RANDOM_CONTROLS, SubspaceSearch
from worldprobe.core.targets import Target
from worldprobe.store.activations import SiteName

_TRAINING_SHARE = 0.6
# Of one target's probe at one site, with its check for outliers and its intervals.
_SECONDS_A_FIT, _SECONDS_A_NUMBER = 0.008, 1e-6
# In matmul operations for each number in the states: of logistic regression for each class, and of the rival's MLP.
_LOGISTIC_COST, _MLP_COST = 1_500, 100_000
_RIVAL_SECONDS = 0.6
_MLP_ROWS = 30_000
_FEWEST_MLP_ROWS = 2_048
_CHECKING_FITS = 12  # Of the search for dependent rows.
_SURVEYED_EXAMPLES = 4_000
_SURVEYED_STEPS = 64
_FITTED_STEPS = 12
# An edit at each site runs beside two random ones. A swap is also tried at some single steps.
_CURVE_PASSES = 3
_SINGLE_STEPS = 4
_HOLDER_ROWS, _HOLDER_STEPS = 4_000, 8
_SECONDS_A_PASS = 0.005
_UNSEEN_VALUE_FITS = 2
_USUAL_FOLDS = 4
_SPLICED_EXAMPLES = 5_000  # In all passes that test one target's dynamics.


class _CostedTarget(NamedTuple):
    """One target of the study, with its `data`, and the `widths` of the `sites` at which that is read."""

    subject: Subject
    data: Dataset
    target: Target
    sites: list[SiteName]
    widths: list[int]

    @property
    def examples(self) -> Dataset:
        return examples_of(self.data)

    @property
    def steps(self) -> int:
        """The number of steps at which truth about a whole example is also sought."""
        return 0 if self.data.mask is None else self.data.mask.shape[1]

    def fits(self, count: float, rows: int | None = None) -> Costs:
        """The costs of `count` probes, each at a typical site and by default on all rows. Targets share the ridge."""
        rows = min(rows or len(self.data), len(self.data))
        width = sum(self.widths) // len(self.widths)
        ridge = Costs.of_probing(rows, [width]).probe_operations / len(self.data.truth)
        return repeated(Costs(probe_operations=ridge) + self.own_work(rows, width), count)

    def own_work(self, rows: int, width: int) -> Costs:
        """The costs of one probe, without its ridge."""
        columns = self.target.encoded.shape[1]
        logistic = _LOGISTIC_COST * rows * min(width, rows) * columns if self.target.classes else 0
        return Costs(probe_operations=logistic, other_seconds=_SECONDS_A_FIT + _SECONDS_A_NUMBER * rows * columns)

    def passes(self, examples: float, in_all_steps: bool) -> Costs:
        """The costs of edited passes at a typical site, over so many `examples` in all."""
        whole = self.subject._edited_pass(self.examples, self.sites, in_all_steps)
        return repeated(whole, examples / len(self.examples))

    def tested(self, split: str) -> int:
        return min(int(getattr(self.examples, split).sum()), MOST_PAIRS[split])


def _jobs(context: Context) -> Iterator[_CostedTarget]:
    subject = context.model.subject
    for dataset in target_datasets(context):
        data = context.dataset(dataset)
        if sites := subject.sites_of(data):
            widths = subject._widths(data)
            # A scan will refuse truth for each step in a dataset of whole examples, and say why.
            yield from (
                _CostedTarget(subject, data, one, sites, widths) for one in data.truth.values() if not one.per_step
            )


def decoding_costs(context: Context) -> Costs:
    """The costs of each target's own work in every scan, of its non-linear rival, and of the survey of steps."""
    total = Costs()
    networks = len(context.models) + len(context.with_role("twin")) + len(context.with_role("null"))
    for job in _jobs(context):
        rows = len(job.data)
        width = max(job.widths)
        scans = (networks * len(job.sites) + len(context.conditions) - networks) * len(job.data.positions)
        total += repeated(job.own_work(rows, width), scans) + job.fits(_CHECKING_FITS, _HOLDER_ROWS)
        has_mlp = _TRAINING_SHARE * rows >= _FEWEST_MLP_ROWS
        mlp = _MLP_COST * min(rows, _MLP_ROWS) * width if has_mlp else 0
        total += Costs(probe_operations=mlp, other_seconds=_RIVAL_SECONDS)
        if job.subject.reads_any_step:
            total += job.fits(min(job.steps, _SURVEYED_STEPS) * (len(job.sites) + 1), _SURVEYED_EXAMPLES)
    return total


def locating_costs(context: Context) -> Costs:
    """The costs of probing all sites together, the leading components and each step, in the model and a twin."""
    total = Costs()
    for job in _jobs(context):
        total += job.fits(2 * (len(job.sites) + 2))
        if job.steps and len(job.data.positions) == 1:
            reading = Costs(job.subject.costs(job.data).model_operations)
            total += repeated(reading, 2 * min(1, _SURVEYED_EXAMPLES / len(job.data)) / len(job.data.truth))
            total += job.fits(min(job.steps, _FITTED_STEPS) * (len(job.sites) + 2), _SURVEYED_EXAMPLES)
    return total


def _causal_test(job: _CostedTarget, single_steps: int) -> Costs:
    """The costs of the curve over all sites, and then of the chosen edit beside all of its controls."""
    validation = job.tested("validation")
    test = job.tested("test")
    positions = len(job.data.positions)
    has_steps = job.examples.mask is not None or positions > 1
    curve = _CURVE_PASSES * len(job.sites)
    chosen = RANDOM_CONTROLS * validation + 2 * test
    # Either way of editing may be the one that is chosen, where the target is read or at all steps.
    total = job.passes(positions * curve * (validation + test) + chosen / 2, in_all_steps=False)
    if has_steps:
        total = job.passes(curve * (validation + test / 2) + chosen / 2, in_all_steps=True) + total
    total += job.passes(_CURVE_PASSES * min(job.steps, single_steps) * validation, in_all_steps=False)
    ways_to_edit = positions + 1 if has_steps else positions
    calls = ways_to_edit * 2 * curve + RANDOM_CONTROLS
    # Erasing and swapping share their holders.
    holders = job.fits(len(job.sites) * (positions + min(job.steps, _HOLDER_STEPS)) / 2, _HOLDER_ROWS)
    return total + holders + Costs(other_seconds=_SECONDS_A_PASS * calls)


def erasing_costs(context: Context) -> Costs:
    return sum((_causal_test(job, 0) for job in _jobs(context)), Costs())


def swapping_costs(context: Context) -> Costs:
    """Whether a subspace must be learned is not known beforehand. `search_costs` tells of that when it is."""
    return sum((_causal_test(job, _SINGLE_STEPS) for job in _jobs(context)), Costs())


def search_costs(subject: Subject, examples: Dataset, sites: list[SiteName]) -> Costs:
    """The most that it costs to learn subspaces at up to three of the `sites`, and then at two further ranks."""
    search = SubspaceSearch()
    attempts = min(len(sites), 3) + 2
    # The weights need no gradient, so the backward pass costs about as much as the forward one.
    passes = repeated(subject._edited_pass(examples, sites, False), 2 * search.batch_size / len(examples))
    return repeated(passes + Costs(other_seconds=2 * _SECONDS_A_PASS), attempts * search.steps)


def splicing_costs(context: Context) -> Costs:
    jobs = (job for job in _jobs(context) if isinstance(job.data.inputs, Steps))
    return sum((job.passes(_SPLICED_EXAMPLES, False) + job.fits(2, _HOLDER_ROWS) for job in jobs), Costs())


def shape_costs(context: Context) -> Costs:
    """Few values are held out at every site, in the model and a twin, and for an angle once more for its harmonics."""
    total = Costs()
    for job in _jobs(context):
        if FewValues.of(job.target):
            rounds = 3 if job.target.kind == "angle" else 2
            total += job.fits(_UNSEEN_VALUE_FITS * len(job.sites) * rounds)
    return total


def transfer_costs(variables: int, context: Context) -> Costs:
    """Two probes for each fold of each of so many `variables`, and one for each of some steps."""
    total = Costs()
    for job in _jobs(context):
        # The probes of all steps together see no more rows than one on the whole dataset.
        over_steps = 0 if job.examples.mask is None else 1
        total += job.fits(2 * _USUAL_FOLDS * variables + over_steps)
    return total
