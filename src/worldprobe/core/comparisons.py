"""The contrasts that every study needs, each with the check that keeps its verdict honest.

A probe that finds nothing may only be too weak for these rows. So before a verdict rests on that, a code is planted in
the very same activations, and the same probe must find it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, mean_of
from worldprobe.analysis.nonlinear import leading_axes
from worldprobe.analysis.outliers import state_remoteness
from worldprobe.analysis.searches import NonlinearSearch, RidgeSearch
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import collect, in_order, only, robust_scaler, thinned
from worldprobe.core.claims import Contrast, FailedCheck, hangs_on_draws
from worldprobe.core.context import Condition, Context, Observations, draw_further_twin, read_by_both, required_twins
from worldprobe.core.dataset import row_names
from worldprobe.core.folds import can_be_folded, score_over_folds
from worldprobe.core.scan import (
    Scan,
    Search,
    fit_and_read,
    fit_at,
    once_for_a_scan,
    output_on_test_rows,
    search_of,
    states_at,
    task_of,
)
from worldprobe.core.sites import site_words
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.store.activations import SiteName

# Planted linear codes: how many, the share of variance that each explains, and how much of it a probe must find.
_LINEAR_CODES = 8
_LINEAR_SHARE = 0.25
_LINEAR_FOUND = 0.4
# Likewise for planted products, each just larger than a non-linear part may be.
_NONLINEAR_CODES = 3
_NONLINEAR_SHARE = 0.06
_NONLINEAR_FOUND = 0.6
_SURELY_FOUND = 0.85
_MAY_ADD = 0.05
# Folds take three more fits of the rival, so it must first add this much on the test rows.
_WORTH_FOLDS = 0.04
# The principal components are taken in bands that end at these ranks. All the others are one more band.
_BANDS = (4, 8, 16, 32, 64)
_SAMPLED_NUMBERS = 2**23
# Where no other can be drawn, a wider allowance would leave most verdicts open for good.
_SPREAD_OF_A_GIVEN_TWIN = 0.05
_FEW_ROWS = 0.02
_FEWEST_TWINS = 3
# A twin's states are compared on so many rows, and are the model's if they differ by this share of their spread.
_COMPARED_ROWS = 256
_ROUNDING = 1e-3


def _random_readings(scan: Scan, site: SiteName, count: int, generator: torch.Generator) -> Tensor:
    """The standardised states (n, count) along `count` random directions."""
    states = states_at(scan, site)
    train = fit_at(scan, site).masks["train"]
    scale = robust_scaler(states, train)
    width = scan.probe(site).weights.shape[0]
    directions = torch.randn(width, count, generator=generator)
    return _standardised(in_order(states, len(train), [lambda block: scale(block) @ directions])[0], train)


def _readings_as_strong(scan: Scan, count: int, generator: torch.Generator) -> Tensor:
    """The standardised states (n, count) along random directions that are as strong in them as the linear code is.

    Each takes the same share of its variance from each band of principal components as the probe's reading does.
    """
    states = states_at(scan)
    train = fit_at(scan).masks["train"]
    weights = scan.probe().weights.float()
    sample = collect(only(states, thinned(train, max(_SAMPLED_NUMBERS // len(weights), 2 * _BANDS[-1]))))
    mean = sample.mean(dim=0)
    centred = sample - mean
    axes, spreads = leading_axes(centred, _BANDS[-1])
    drawn = torch.randn(len(weights), count, generator=generator)
    # Each pair is the probe's weights within one band, and random weights within it.
    bands = [(weights - axes @ (axes.T @ weights), drawn - axes @ (axes.T @ drawn))]
    for band, sizes in zip(axes.tensor_split(_BANDS[:-1], dim=1), spreads.tensor_split(_BANDS[:-1]), strict=True):
        bands.append((band @ (band.T @ weights), band / sizes @ (band.T @ drawn)))
    directions = sum(
        random * (centred @ own).norm() / (centred @ random).norm(dim=0).clamp_min(1e-30) for own, random in bands
    )
    return _standardised(in_order(states, len(train), [lambda block: (block - mean) @ directions])[0], train)


def _standardised(values: Tensor, train: Tensor) -> Tensor:
    return (values - values[train].mean(dim=0)) / values[train].std(dim=0).clamp_min(1e-30)


def _share_found(
    scan: Scan, site: SiteName, search: Search, code: Tensor, share: float, generator: torch.Generator
) -> float:
    """How much of a `code` (n, k) the `search` finds, in a target of which it explains that `share` beside noise."""
    train, validation, test = fit_at(scan, site).masks.values()
    if not code[test].any():  # States that never vary can hold no code, so none is missed.
        return 1
    noisy = code + math.sqrt(1 / share - 1) * torch.randn(code.shape, generator=generator)
    (output,) = fit_and_read(search, states_at(scan, site), [noisy], train, validation, test)
    return max(0.0, 1 - float((output - code)[test].square().sum() / code[test].square().sum()))


@once_for_a_scan
def _linear_codes_found(scan: Scan, site: SiteName) -> float:
    generator = generator_for(task_of(scan).dataset.seed, "planted linear code")
    search = search_of(scan) if isinstance(search_of(scan), RidgeSearch) else RidgeSearch()
    code = _random_readings(scan, site, _LINEAR_CODES, generator)
    return _share_found(scan, site, search, code, _LINEAR_SHARE, generator)


@cpu_by_default
def planted_code_found(scan: Scan, site: SiteName | None = None) -> float:
    """The share that the probe finds of linear codes that are planted at `site`, by default the chosen one.

    Examples:
        >>> wp.planted_code_found(wp.scan(X, data)["position"]) > 0.4
        True
    """
    return _linear_codes_found(scan, scan.site if site is None else site)


@once_for_a_scan
def _why_nothing_is_shown(scan: Scan, site: SiteName) -> str | None:
    """An obstacle, if a low score at this `site` does not show that the target is absent."""
    task = task_of(scan)
    fit = fit_at(scan, site)
    if fit.targets_left_out.any():
        return "a code may lie in the rows that were left out for their extreme targets. Mend or transform those"
    if task.are_few(extreme := (task.remoteness.abs() > 1).any(dim=1)):
        named = row_names(task.dataset, extreme.nonzero()[:, 0])
        return f"a few extreme targets decide the fit ({named}). Transform the target, as with a logarithm"
    if not scan.target.classes:
        test = fit.masks["test"]
        errors = (output_on_test_rows(scan, site) - scan.target.encoded).square().sum(dim=1).where(test, 0)
        worst = errors.topk(math.ceil(_FEW_ROWS * int(test.sum())))
        if worst.values.sum() > errors.sum() / 2 and test.sum() >= Contrast.fewest_clusters:
            named = row_names(task.dataset, worst.indices)
            return f"more than half of the error is in {named}. Mend those, or leave them out"
    if (found := planted_code_found(scan, site)) >= _LINEAR_FOUND:
        return None
    words = f"on these rows the probe also misses most of a planted code, of which it finds {found:.0%}"
    return FailedCheck.of(words, "the share of a planted code that is found", found, "reach", _LINEAR_FOUND)


@cpu_by_default
def against_floors(
    scan: Scan, floors: Mapping[str, Estimate | float], smallest: float, site: SiteName | None = None
) -> list[Contrast]:
    """The score at `site`, by default the chosen one, must lead each of the `floors` by `smallest`.

    Falling short is "not supported" only where the probe finds a planted linear code, and no few rows decide it.

    Examples:
        >>> contrasts = wp.against_floors(wp.scan(X, data)["position"], {"chance": 0.0}, smallest=0.05)
        >>> contrasts[0].verdict
        'supported'
    """
    site = scan.site if site is None else site
    contrasts = [Contrast(name, scan.score(site), floor, smallest) for name, floor in floors.items()]
    if not any(one.verdict == "not supported" for one in contrasts):
        return contrasts
    obstacle = _why_nothing_is_shown(scan, site)
    return [replace(one, obstacle=obstacle) if one.verdict == "not supported" else one for one in contrasts]


def _product_found(scan: Scan, number: int) -> float:
    """The share that is found of a product of two directions, in as much noise as the linear probe leaves."""
    seed = task_of(scan).dataset.seed
    generator = generator_for(seed, "planted product", number)
    product = _readings_as_strong(scan, 2, generator).prod(dim=1, keepdim=True)
    code = _standardised(product.clamp(-4, 4), fit_at(scan).masks["train"])
    share = _NONLINEAR_SHARE / max(1 - scan.score().value, _NONLINEAR_SHARE)
    return _share_found(scan, scan.site, NonlinearSearch(seed), code, share, generator)


def _share_left_out(scan: Scan) -> float:
    """The share of the target's variance in rows that the scan neither fits nor scores.

    Classes are scored on all rows.
    """
    used = task_of(scan).used
    left_out = fit_at(scan).left_out
    if scan.target.classes or not left_out.any():
        return 0
    encoded = scan.target.encoded.double()
    squares = (encoded - encoded[used & ~left_out].mean(dim=0)).square()
    return float((squares[left_out].sum(dim=0) / squares[used].sum(dim=0)).nanmean())


@once_for_a_scan
def _products_found(scan: Scan) -> float:
    """The least share that the rival finds of several planted products. Near its limit it finds only some."""
    found = 1.0
    for number in range(_NONLINEAR_CODES):
        found = min(found, _product_found(scan, number))
        if not _NONLINEAR_FOUND <= found < _SURELY_FOUND:
            break
    return found


def _gain_in_remote_rows(scan: Scan, rival: Scan) -> float:
    """The share of the target's variance that the `rival` adds in the rows with remote states, in all splits."""
    if scan.target.classes:
        return 0
    kept = fit_at(scan).kept
    remote = state_remoteness(states_at(scan), kept) > 1
    if not remote.any():
        return 0
    encoded = scan.target.encoded.double()
    linear, bent = ((one.predict(scan.site) - encoded)[remote].square().sum(dim=0) for one in (scan, rival))
    return float(((linear - bent) / (encoded[kept] - encoded[kept].mean(dim=0)).square().sum(dim=0)).nanmean())


def _leaves_little(scan: Scan) -> bool:
    return 1 - scan.score().bounds(Contrast.tail)[0] + _share_left_out(scan) < _MAY_ADD


def _why_a_part_may_hide(scan: Scan, rival: Scan, most_added: float) -> str | None:
    """Why a non-linear part may be there, although on the test rows the `rival` has added no more than `most_added`."""
    unseen = _share_left_out(scan)
    if most_added + unseen >= _MAY_ADD:
        named = row_names(task_of(scan).dataset, fit_at(scan).left_out.nonzero()[:, 0])
        words = (
            f"{unseen:.0%} of the target's variance is in rows that were left out ({named}), and a non-linear code "
            "may lie in those. Mend or remove them"
        )
        return FailedCheck.of(words, "the variance in rows left out", unseen, "stay under", _MAY_ADD - most_added)
    if (gain := _gain_in_remote_rows(scan, rival)) >= _MAY_ADD:
        words = f"the non-linear parts add {gain:.2f} in rows with outlying activations, few of which are test rows"
        return FailedCheck.of(words, "what non-linear parts add in outlying rows", gain, "stay under", _MAY_ADD, "r2")
    if _leaves_little(scan):
        return None
    found = _products_found(scan)
    # Whatever the rival has added, it may have missed as large a share as it misses of the planted code.
    if found >= _NONLINEAR_FOUND and most_added + unseen < _MAY_ADD * found:
        return None
    words = f"on these rows the non-linear parts find only {found:.0%} of a planted code, and could miss a real one"
    needed = max(_NONLINEAR_FOUND, (most_added + unseen) / _MAY_ADD)
    return FailedCheck.of(words, "the share of a planted code that is found", found, "reach", needed)


@cpu_by_default
def against_nonlinear(scan: Scan, rival: Scan) -> Contrast:
    """At the chosen site, the `rival`, a scan with the probe "nonlinear", may add at most 0.05 to the linear `scan`.

    That is "supported" only where so much is not left to add, or the rival finds a planted product of two directions
    that are as strong in the states as the linear code. Where the rival seems to add more, and the test rows are too
    few to show it, both are scored on all rows in folds, which can refute the claim but never support it.

    Examples:
        >>> linear, rival = (wp.scan(X, data, probe=name)["position"] for name in ("ridge", "nonlinear"))
        >>> wp.against_nonlinear(linear, rival).verdict
        'supported'
    """
    contrast = Contrast("the probe with non-linear parts added", scan.score(), rival.score(scan.site), -_MAY_ADD)
    if contrast.verdict == "supported":
        return replace(contrast, obstacle=_why_a_part_may_hide(scan, rival, -contrast.bounds[0]))
    if contrast.verdict == "inconclusive" and -contrast.effect.value > _WORTH_FOLDS and can_be_folded(scan):
        linear, bent = (score_over_folds(one, scan.site) for one in (scan, rival))
        folded = Contrast(f"{contrast.comparator}, both on all rows in four folds", linear, bent, -_MAY_ADD)
        if folded.verdict == "not supported":
            return folded
    return contrast


def what_is_ruled_out(scan: Scan) -> str:
    """A sentence, with no full stop, for a `scan` whose contrast `against_nonlinear` is supported."""
    if _leaves_little(scan):
        return f"The linear probe leaves under {_MAY_ADD}, which rules out any non-linear part of that size"
    return (
        f"That rules out a product, worth {_MAY_ADD} or more, of two directions as strong in the states as the linear "
        f"code: the rival finds {_products_found(scan):.0%} of a planted one. It says nothing of weaker directions"
    )


def _are_same_states(ours: Observations, theirs: Observations, site: SiteName) -> bool:
    """Whether the two have the same states at this `site` but for rounding, in a sample of their rows."""
    rows = torch.arange(0, len(ours), max(1, len(ours) // _COMPARED_ROWS))
    one, other = (seen.activations.take(rows)[site] for seen in (ours, theirs))
    return one.shape == other.shape and bool((one - other).norm() <= _ROUNDING * (one - one.mean(dim=0)).norm())


def _why_no_twin(twin: Condition, model: Condition, site: SiteName | None) -> str | None:
    """An obstacle, if the `twin` has the `model`'s own states at `site`, or with None at every site."""
    for ours, theirs in read_by_both(model, twin):
        sites = [one for one in theirs.activations.sites if one in ours.activations.sites and site in (one, None)]
        if sites and all(_are_same_states(ours, theirs, one) for one in sites):
            return (
                f"the twin has the network's own states at {', '.join(map(site_words, sites))}, so either no weights "
                "come before that or the twin has kept them. Give a twin that has none of the training"
            )
    return None


def against_twins(
    context: Context,
    score: Estimate,
    measure: Callable[[Condition], tuple[Any, Estimate]],
    smallest: float,
    *,
    spread: float = 0.2,
    most: int = 6,
    any_draw: bool = True,
    deepest: int | None = None,
) -> Contrast:
    """The `score` must lead, by `smallest`, `any_draw` of an untrained twin that might be made, or else their mean.

    `measure` gives a twin's merit on validation rows, and its test score. Under three twins are taken to vary
    with a standard deviation of `spread`. While their spread alone leaves the verdict open, up to `most` are drawn.
    Where sites are numbered layers, those further twins are read no deeper than `deepest`.
    The contrast is inconclusive if a twin has the model's own states. With no twin, the claim that asks is not run.

    Examples:
        >>> def learned(context):
        ...     def measure(twin):
        ...         return twin.scan().merit(), twin.scan().score()
        ...
        ...     contrast = wp.against_twins(context, context.model.scan().score(), measure, smallest=0.02)
        ...     return wp.Evidence([contrast], "The model is set against its twins.")
        >>> claim = wp.Claim("Training put it there.", learned)
    """
    given = required_twins(context)
    twins = [measure(twin) for twin in given]
    obstacles = (_why_no_twin(twin, context.model, score.labels.get("site")) for twin in given)
    obstacle = next(filter(None, obstacles), None)

    def contrast(assumed: float) -> Contrast:
        draws = [estimate for _, estimate in twins]
        pick = "best" if any_draw else "mean"
        name = "the untrained network" if len(twins) == 1 else f"the {pick} of {len(twins)} untrained networks"
        control = max(twins, key=lambda twin: twin[0])[1] if any_draw or len(twins) == 1 else mean_of(draws)
        known = assumed if len(twins) < _FEWEST_TWINS else None
        return Contrast(name, score, control, smallest, draws=draws, spread=known, any_draw=any_draw, obstacle=obstacle)

    while len(twins) < most and hangs_on_draws(contrast(spread)):
        if not (twin := draw_further_twin(context, len(twins) + 1, deepest)):
            return contrast(min(spread, _SPREAD_OF_A_GIVEN_TWIN))
        twins.append(measure(twin))
        twin.subject._release()
    return contrast(spread)
