"""Do a target's few values lie in their order, on a line or on a circle, or are they mere clusters?"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.geometry import principal_components
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.neighbours import set_means
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import gathered
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.geometry.runs import shared_clusters
from worldprobe.core.geometry.values import FEWEST_VALUES, SCRAMBLES, FewValues, UnseenReadings, UnseenValues
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, fit_at, states_at, task_of
from worldprobe.core.sites import site_words
from worldprobe.core.standard.decoding import decodable, if_decodable, positioned
from worldprobe.core.standard.dependence import REPEATED_VALUES
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

SHAPES = ("line", "circle")
_READABLE = 0.05
_LEAD = 0.02
# An order is refuted only if more than this share of the scrambled ones do as well.
_COMMON = 0.1
_TIE = 1e-4  # An order's mirror image has its score, but for rounding.
_ABOUT_AS_WELL = 0.15
_FEWEST_RUNS = 7
_DRAWN_ROWS = 600
_MOST_NAMED = 3


class _ShapeFit(NamedTuple):
    """The fit of one shape, at the `site` that the validation rows choose.

    Each `scrambled` order has chosen its own.
    """

    shape: str
    site: SiteName
    merit: float
    readings: UnseenReadings
    scrambled: Tensor

    @property
    def as_good(self) -> int:
        """How many scrambled orders do as well as the true one."""
        return int((self.scrambled >= self.readings.score.value - _TIE).sum())

    def contrasts(self, score: Estimate, count: int) -> list[Contrast]:
        """The contrasts that the `score` of an order of `count` values must pass."""
        # A circle has no first value, and an order is the same as its mirror image.
        orders = math.factorial(count - 1 if self.shape == "circle" else count) // 2
        obstacle = None
        if self.as_good <= _COMMON * SCRAMBLES and orders * Contrast.tail < 1:
            obstacle = f"{count} values have only {orders} orders on a {self.shape}, so luck could give the true one"
        elif Contrast.tail * SCRAMBLES < self.as_good <= _COMMON * SCRAMBLES:
            obstacle = "that is too many to rule out luck, and too few to rule out an order"
        elif self.as_good > _COMMON * SCRAMBLES and orders * _COMMON / 2 < 1 and score.value > _READABLE:
            obstacle = f"{count} values have only {orders} orders on a {self.shape}, which is too few to judge by"
        bar = float(self.scrambled.quantile(1 - Contrast.tail, interpolation="higher"))
        return [
            Contrast("an R² of 0", score, 0, _READABLE, obstacle=obstacle),
            Contrast("the best hundredth of the scrambled orders", score, bar, 0, obstacle=obstacle),
        ]

    def holds(self, count: int) -> bool:
        score = self.readings.score
        is_supported = all(one.verdict == "supported" for one in self.contrasts(score, count))
        return is_supported and score.clusters >= Contrast.fewest_clusters


def _labels(values: FewValues) -> Tensor:
    """The place of each value on each of the `SHAPES`, as (shapes, V, 2)."""
    return torch.stack([values.line(), values.circle()])


def _fits(unseen: UnseenValues, with_scrambled: bool) -> dict[str, _ShapeFit]:
    values = unseen.values
    sites = unseen.scan.sites
    orders = _labels(values)[:, None]
    if with_scrambled:
        scrambled = [values.scrambled(labels, task_of(unseen.scan).dataset.seed) for labels in _labels(values)]
        orders = torch.cat([orders, torch.stack(scrambled)], dim=1)
    best = unseen.best(orders.flatten(0, 1), sites)
    merits, scores, chosen = (one.view(len(SHAPES), -1) for one in (best.merit, best.score, best.site))
    fits = {}
    for number, shape in enumerate(SHAPES):
        site = sites[int(chosen[number, 0])]
        (readings,) = unseen.tested(orders[number, :1], site)
        fits[shape] = _ShapeFit(shape, site, float(merits[number, 0]), readings, scores[number, 1:])
    return fits


class _Order(NamedTuple):
    """The `fits` of the model. Where its values were pooled, `unseen` has the pools, and `words` say so.

    An `obstacle` says why the fits show no order, however good they are.
    """

    unseen: UnseenValues
    fits: dict[str, _ShapeFit]
    words: str = ""
    obstacle: str | None = None


def _order(scan: Scan, values: FewValues) -> _Order:
    """Fits the shapes.

    An order that may rest on neighbours in one cluster must also hold with whole clusters held out.
    """
    unseen = UnseenValues(scan, values)
    count = len(values.amounts)
    fits = _fits(unseen, with_scrambled=True)
    for fit, labels in zip(fits.values(), _labels(values), strict=True):
        if not fit.holds(count) or (run := shared_clusters(unseen, fit.site, fit.readings, labels)) is None:
            continue
        pools = UnseenValues(scan, values.pooled(run))
        runs = int(run.max()) + 1
        words = f"{count} values are told apart only as {runs} runs of neighbours"
        if runs < _FEWEST_RUNS:
            return _Order(unseen, fits, obstacle=f"the {words}, which are too few to show an order")
        pooled = _fits(pools, with_scrambled=True)
        if not pooled[fit.shape].holds(runs):
            return _Order(pools, pooled, f"The {words}, so each run counts as one value")
    return _Order(unseen, fits)


def _plot_frame(unseen: UnseenValues, fit: _ShapeFit, log: MeasurementLog) -> None:
    """Draws the readings of unseen values.

    A probe that has seen them all would draw a perfect shape from any clusters.
    """
    values = unseen.values
    rows, read, _ = fit.readings
    labels = _labels(values)[SHAPES.index(fit.shape)]
    # A probe that reads nothing gives the mean of the other values, and that alone would draw a small, perfect shape.
    if fit.readings.score.value < 0:
        read = read + (labels[values.place[rows]] - labels.mean(dim=0)) / (len(labels) - 1)
    if fit.shape == "line":
        amounts = values.amounts.mean() + values.amounts.std() * read[:, 0]
        read = torch.stack([values.amounts[values.place[rows]], amounts], dim=1)
    tested = torch.zeros(len(values.place), dtype=torch.bool).index_fill_(0, rows, True)
    numbers, states = gathered(states_at(unseen.scan, fit.site), tested)
    present, member = values.place[rows].unique(return_inverse=True)
    means = set_means(states.double()[numbers.argsort()], member)
    components = torch.nn.functional.pad(principal_components(means, 2)[0], (0, 2))[:, :2]
    drawn = torch.randperm(len(rows), generator=generator_for(0, "drawn rows"))[:_DRAWN_ROWS]
    size = 10 ** read.abs().amax().clamp_min(1e-30).log10().floor() / 100
    log.plot_data(
        "shapes",
        shape=fit.shape,
        site=str(fit.site),
        labels=[f"{amount:g}" for amount in values.amounts[present].tolist()],
        unit=float(size),
        points=read[drawn] / size,
        places=member[drawn].tolist(),
        means=set_means(read, member) / size,
        components=components / components.abs().max().clamp_min(1e-30),
    )


def _comparison(order: _Order, told_apart: list[Contrast], log: MeasurementLog) -> tuple[str, str]:
    """The name of the shape that fits, and a sentence. Both shapes are scored at the better one's site."""
    unseen = order.unseen
    fits = order.fits
    count = len(order.unseen.values.amounts)
    leader = max(fits.values(), key=lambda fit: (fit.holds(count), fit.merit))
    tested = unseen.tested(_labels(unseen.values), leader.site)
    scores = dict(zip(SHAPES, (one.score for one in tested), strict=True))
    here = log.under(variant="compared", site=leader.site)
    for shape, score in scores.items():
        here.add("r2", score, unseen.scan.name, source=shape)
    (other,) = set(SHAPES) - {leader.shape}
    lead = here.add(
        "lead", scores[leader.shape] - scores[other], unseen.scan.name, source=f"{leader.shape} over {other}"
    )
    figures = (
        f"On values that the probe never saw, a {leader.shape} has R² {scores[leader.shape].value:z.2f} at "
        f"{site_words(leader.site)} and a {other} {scores[other].value:z.2f}, where mere clusters give 0 or less"
    )
    figures = f"{order.words}. {figures}" if order.words else figures
    if any(one.verdict == "not supported" for one in told_apart):
        return "unread", f"{figures}."
    if any(one.verdict != "supported" for one in told_apart):
        return "unsettled", f"{figures}, but the values are not shown to be readable."
    if order.obstacle:
        return "unsettled", f"{figures}, but {order.obstacle}."
    if not leader.holds(count):
        contrasts = [fit.contrasts(fit.readings.score, count) for fit in fits.values()]
        is_refuted = all(any(one.verdict == "not supported" for one in both) for both in contrasts)
        return "clusters" if is_refuted else "unsettled", f"{figures}."
    low, high = lead.bounds()
    if Contrast(other, scores[leader.shape], scores[other], _LEAD).verdict != "supported":
        found = "either" if max(-low, high) < _ABOUT_AS_WELL else "open"
        return found, f"{figures}. Neither leads clearly: the difference lies between {low:z.2f} and {high:z.2f}."
    return leader.shape, f"{figures}. The {leader.shape} leads by {lead.value:.2f} ({low:.2f} to {high:.2f})."


def _own_shape(scan: Scan) -> str:
    return "circle" if scan.target.kind == "angle" else "line"


def _told_apart(context: Context, name: str) -> list[Contrast]:
    """The contrasts of `decodable`, without its doubt that the values were learned by heart, which an order settles."""
    return [
        replace(one, obstacle=None) if (one.obstacle or "").startswith(REPEATED_VALUES) else one
        for one in decodable(context, name).contrasts
    ]


def _left_out_words(scan: Scan, values: FewValues) -> str:
    absent = scan.target.values.flatten()[task_of(scan).used & (values.place < 0)].unique().tolist()
    names = [f"{one:g}" for one in absent[:_MOST_NAMED]] + (["others"] if len(absent) > _MOST_NAMED else [])
    return f"Rows with {listed(names)} were left out, as far from the rest" if absent else ""


def _log_fits(unseen: UnseenValues, fits: Mapping[str, _ShapeFit], log: MeasurementLog) -> dict[str, Estimate]:
    """Logs and draws the fit of each shape, and returns their scores as they are labelled in the `log`."""
    name = unseen.scan.name
    scores = {}
    for shape, fit in fits.items():
        scores[shape] = log.add("r2", fit.readings.score, name, variant="unseen values", source=shape, site=fit.site)
        _plot_frame(unseen, fit, log.under(target=name))
    return scores


def measure_shape(context: Context, name: str, log: MeasurementLog) -> Evidence:
    """The evidence for `ordered`, which is about the line of a number, and the first circle of an angle."""
    scan = judged_scan(context, context.model, name)
    given = FewValues.of(scan.target, task_of(scan).used & ~fit_at(scan).targets_left_out)
    if given is None:
        return Evidence([], f"at least {FEWEST_VALUES} values of {name}, with several rows for each")
    order = _order(scan, given)
    values = order.unseen.values
    own = order.fits[_own_shape(scan)]
    of_twins = {}
    for condition in context.with_role("twin")[:1]:
        theirs = UnseenValues(judged_scan(context, condition, name), values)
        scores = _log_fits(theirs, _fits(theirs, with_scrambled=False), log.under(**condition.labels))
        of_twins[condition.description] = scores[own.shape]
    here = log.under(**context.model.labels)
    score = _log_fits(order.unseen, order.fits, here)[own.shape]
    told_apart = _told_apart(context, name)
    is_read = all(one.verdict == "supported" for one in told_apart)
    found, sentence = _comparison(order, told_apart, here)
    here.plot_data("shape found", target=name, shape=found, sentence=sentence, own=own.shape)
    here.plot_data("scrambled", target=name, true=score.value, scores=own.scrambled.clamp_min(-1).sort().values)
    twin = "".join(f", against {one.value:z.2f} for {words}" for words, one in of_twins.items())
    finding = (
        f"At {site_words(own.site)}{chosen_step(context, name).words}, probes that each lacked one of the "
        f"{len(values.amounts)} values place that one on a {own.shape} with R² {score.value:z.2f}{twin}. Of "
        f"{SCRAMBLES} scrambled orders, {own.as_good or 'none'} did as well"
    )
    finding = ". ".join(filter(None, [_left_out_words(scan, given), order.words, finding]))
    contrasts = [
        replace(one, obstacle=order.obstacle or one.obstacle) for one in own.contrasts(score, len(values.amounts))
    ]
    evidence = Evidence(contrasts, finding, own.site, quoted=of_twins)
    evidence = positioned(context, name, evidence)
    return replace(evidence, presumes=told_apart) if is_read else if_decodable(context, name, evidence)
