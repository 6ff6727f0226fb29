"""Learning the subspace of a swap from the loss: distributed alignment search (Geiger and others, 2024)."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.changes import Swap
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import Moments, only
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context, twin_refusal
from worldprobe.core.interchange import Interchange
from worldprobe.core.scan import readable_sites, task_of
from worldprobe.core.sites import place_words, site_words
from worldprobe.errors import InputError, checked_count
from worldprobe.machine.progress import progress
from worldprobe.store.activations import SiteName

RANDOM_CONTROLS = 20
_TRAINED_SITES = 3
_HIGHEST_RANK = 64
# A higher rank must do this much better, since it could always do as well.
_WORTH_A_RANK = 1.02
_MOST_STEPS = 100_000
# A search has converged once the mean loss of so many of the latest pairs is as low as a perfect swap's.
_RECENT_PAIRS = 384
# In units of a basis vector's typical entry.
_LEARNING_RATE = 0.5
# The share of the way to the donor's outputs beyond a random subspace's, and the lead over a twin's preference.
SMALLEST_SHARE = 0.1
_LEAD = 0.05
_MOST_OF_THE_WAY = 0.5
NO_PREFERENCE = "even without an edit the outputs do not clearly fit their own truth best, so a swap cannot be judged"


@dataclass(frozen=True)
class SubspaceSearch:
    """Adam's most `steps` and its `batch_size`, and the `ranks` to try: by default the probe's, times 1, 2 and 4."""

    ranks: Sequence[int] | None = None
    steps: int = 80
    batch_size: int = 48

    def __post_init__(self) -> None:
        checked_count("steps", self.steps, least=0, most=_MOST_STEPS)
        checked_count("batch_size", self.batch_size, least=2)
        if self.ranks is not None and not self.ranks:
            raise InputError("The list of ranks is empty. Give at least one rank, or leave it out.")
        for rank in self.ranks or ():
            checked_count("rank", rank)


class _Checks(NamedTuple):
    """What a swap's scores can be relied on for, from the test pairs."""

    full_move: Estimate
    best_donor_preference: Estimate
    whole_site: Contrast  # That the outputs follow a swap of the site's whole state.
    twin_fault: str | None  # Why it could not be set against a twin.


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """An orthonormal `basis` (d, rank) at a `site`. `scores` has those of the test pairs, by condition and metric.

    Examples:
        >>> subspace = wp.fit_subspace(net, X, {"position": Y}, loss, sites="1", ranks=2, controls=False)
        >>> with wp.intervene(net, subspace.site, replace=net[:2](X).flip(0), within=subspace):
        ...     outputs = net(X)
    """

    site: SiteName
    basis: Tensor
    scores: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    _checks: _Checks | None = None  # Known only where the controls were scored too.
    _search_fault: str | None = None  # Why it could not be trained.
    _has_converged: bool = False  # Whether it did as well in training as a perfect swap would.

    @property
    def rank(self) -> int:
        """The number of its directions."""
        return self.basis.shape[1]

    def swap(self, donors: Tensor) -> Swap:
        """The change that gives each row its own of the `donors` (n, d), within this subspace."""
        return Swap(self.basis, donors)

    @property
    def table(self) -> pd.DataFrame:
        """A table of each score with its 95% interval."""
        rows = [
            (condition, metric, estimate.value, *estimate.bounds())
            for condition, scores in self.scores.items()
            for metric, estimate in scores.items()
        ]
        return pd.DataFrame(rows, columns=["condition", "metric", "value", "low", "high"])

    def evidence(self) -> Evidence:
        """The evidence that the outputs follow the swap, further than a random one and more surely than a twin's."""
        if (checks := self._checks) is None:
            raise InputError("This subspace has no controls to be judged against. Fit it with controls=True.")
        model = self.scores["model"]
        at_random = self.scores["random"]["share_followed"]
        finding = (
            f"A swap of rank {self.rank} at {site_words(self.site)} moves the outputs "
            f"{model['share_followed'].value:z.0%} of the way to the donor's, against {at_random.value:z.0%} for the "
            f"best of {RANDOM_CONTROLS} random subspaces"
        )
        contrasts = [Contrast("the best random subspace", model["share_followed"], at_random, SMALLEST_SHARE)]
        # Where even a perfect swap has about the preference of chance, that score cannot tell a network from its twin.
        if "untrained" in self.scores and checks.best_donor_preference.bounds(Contrast.tail)[0] > 0.5 + _LEAD:
            ours = model["donor_preference"]
            theirs = self.scores["untrained"]["donor_preference"]
            contrasts.append(Contrast("the same search on an untrained network", ours, theirs, _LEAD))
            finding += (
                f". They fit the donor better than another example in {ours.value:.0%} of swaps, against "
                f"{theirs.value:.0%} for the same search on an untrained network"
            )
        obstacle = self._obstacle(checks, contrasts[0])
        return Evidence(contrasts, finding, self.site, obstacle, random_controls=RANDOM_CONTROLS)

    def _obstacle(self, checks: _Checks, over_random: Contrast) -> str | None:
        if not checks.full_move.bounds(Contrast.tail)[0] > 0:
            return NO_PREFERENCE
        if over_random.verdict == "not supported":
            if min(over_random.score.value, self.scores["random"]["share_followed"].value) > _MOST_OF_THE_WAY:
                return "the outputs follow random swaps of that rank too, so this one shows nothing"
            return None if checks.whole_site.verdict == "not supported" else self._search_fault
        if over_random.verdict == "supported" and checks.whole_site.verdict != "supported":
            return (
                f"a swap of the site's whole state moves them {checks.whole_site.score.value:z.0%} of the way, so the "
                "subspace may steer by a path that the network never uses"
            )
        return checks.twin_fault

    def __repr__(self) -> str:
        scores = pd.DataFrame({name: {key: one.value for key, one in own.items()} for name, own in self.scores.items()})
        shown = scores.T.to_string(float_format="{:.3f}".format, na_rep="")
        return f"Subspace of rank {self.rank} at {self.site}\n{shown}"


def why_a_swap_may_exist(found: Subspace, position: str | None) -> str | None:
    """An obstacle, unless the outputs ignore even the whole state of the site where a search has `found` too little."""
    if found._checks is not None and found._checks.whole_site.verdict == "not supported":
        return None
    place = place_words(found.site, position)
    return (
        found._search_fault or f"they may follow the whole state of {place}, and no subspace was found that does that"
    )


def probe_subspace(swaps: Interchange, site: SiteName) -> Tensor:
    """The directions (d, r) along which the training states move with the probe's reading, the strongest first.

    The probe's weights would not do. They favour directions with little noise, and so little to swap.
    """
    probe = swaps.scan.probe(site)
    train = task_of(swaps.scan).masks["train"]
    states = only(swaps.data.activations.stream(site), train)
    readings = torch.zeros_like(swaps.scan.target.encoded)
    for rows, block in states():
        readings[rows] = probe.predict(block).to(readings)
    covariance = Moments.of(states, readings / readings[train].std(dim=0).clamp_min(1e-30)).covariance
    return leading_directions(covariance)


def leading_directions(covariance: Tensor) -> Tensor:
    """The leading orthonormal directions (d, r) of a `covariance` (d, k) of states with a target, at most d / 2."""
    directions, sizes, _ = torch.linalg.svd(covariance, full_matrices=False)
    return directions[:, : max(1, min(int((sizes > 1e-4 * sizes[0]).sum()), len(directions) // 2))].float()


def random_subspaces(like: Tensor, count: int, seed: int) -> list[Tensor]:
    generator = generator_for(seed, "random subspaces")
    return [torch.linalg.qr(torch.randn(like.shape, generator=generator)).Q for _ in range(count)]


def _of_rank(basis: Tensor, rank: int, seed: int) -> Tensor:
    """Returns the `basis` (d, r) cut to that `rank`, or widened to it with random directions."""
    if rank > len(basis):
        raise InputError(f"The rank is {rank}, and the site has {len(basis)} units. Give a lower rank.")
    further = torch.randn(len(basis), rank, generator=generator_for(seed, "further directions"))
    return torch.linalg.qr(torch.cat([basis, further], dim=1)[:, :rank]).Q


def _trained(swaps: Interchange, site: SiteName, start: Tensor, search: SubspaceSearch) -> Subspace:
    """Trains a subspace from the basis `start` (d, r), until it converges or no finite gradient reaches the site."""
    pairs, donors = swaps.pairs["train"].donors.shape
    generator = generator_for(swaps.data.seed, "alignment search")
    loss_of = swaps.training_loss(site)
    weights = start.clone().requires_grad_()
    has_moved = not search.steps
    recent: deque[float] = deque(maxlen=math.ceil(_RECENT_PAIRS / min(search.batch_size, pairs)))
    mean = torch.zeros_like(start)
    square = torch.zeros_like(start)
    with torch.enable_grad(), progress(f"Learning a subspace at {site}", search.steps) as advance:
        for step in range(search.steps):
            batch = torch.randperm(pairs, generator=generator)[: search.batch_size].sort().values
            loss = loss_of(torch.linalg.qr(weights).Q, batch, torch.randint(donors, batch.shape, generator=generator))
            gradient = torch.autograd.grad(loss, weights, allow_unused=True)[0] if loss.requires_grad else None
            if gradient is None or not gradient.isfinite().all():
                fault = f"no finite gradient of the loss reaches {site_words(site)}, so no subspace was learned there"
                return Subspace(site, torch.linalg.qr(weights.detach()).Q, _search_fault=fault)
            has_moved |= bool(gradient.any())
            recent.append(float(loss.detach()))
            if len(recent) == recent.maxlen and fmean(recent) < swaps.attainable_loss:
                return Subspace(site, torch.linalg.qr(weights.detach()).Q, _has_converged=True)
            # This is Adam, at a rate that falls to 0. PyTorch's own imports its compiler, which takes seconds.
            mean = mean.lerp(gradient, 0.1)
            square = square.lerp(gradient.square(), 0.001)
            direction = mean / (1 - 0.9 ** (step + 1)) / ((square / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8)
            weights.data -= _LEARNING_RATE / len(start) ** 0.5 * (1 - step / search.steps) * direction
            advance(1)
    flat = f"the gradient of the loss is zero at {site_words(site)}, so no subspace was learned there"
    return Subspace(site, torch.linalg.qr(weights.detach()).Q, _search_fault=None if has_moved else flat)


def followed_sites(swaps: Interchange, least: float = SMALLEST_SHARE) -> list[SiteName]:
    """The sites that read the target well, and whose whole state the outputs follow by the `least` share of the way."""
    sites = readable_sites(swaps.scan)
    return [site for site in sites if swaps.validation_share(swaps.whole_site_losses("validation", site)) > least]


def sites_to_search(swaps: Interchange) -> list[SiteName]:
    """The sites whose own changes move the outputs, or if there is none, all that read the target well."""
    readable = readable_sites(swaps.scan)
    return (len(readable) > 1 and followed_sites(swaps)) or readable


def search_subspace(swaps: Interchange, search: SubspaceSearch, sites: Sequence[SiteName]) -> Subspace:
    """Learns a subspace. The validation pairs choose among the `sites` first, and then the rank."""
    seed = swaps.data.seed
    starts = {site: probe_subspace(swaps, site) for site in sites}

    def ranks(site: SiteName) -> list[int]:
        width, least = starts[site].shape
        higher = [rank for rank in (2 * least, 4 * least) if rank <= min(width // 4, _HIGHEST_RANK)]
        return sorted(search.ranks or [least, *higher])

    def attempt(site: SiteName, rank: int) -> tuple[float, Subspace]:
        start = _of_rank(starts[site], rank, seed)
        trained = _trained(swaps, site, start, search)
        bases = [start, trained.basis]
        *own, at_random = swaps.losses("validation", site, [*bases, *random_subspaces(start, 1, seed)])
        best = int(torch.stack([one.donor.mean() for one in own]).nan_to_num(torch.inf).argmin())
        # Not by the loss, which a wide swap also lowers by merely ruining the state.
        merit = (own[best].preference - at_random.preference).mean().nan_to_num(-torch.inf)
        return float(merit), replace(trained, basis=bases[best])

    if len(sites) > _TRAINED_SITES:
        sites = sorted(sites, key=lambda site: -swaps.merits(site, [starts[site]])[0])[:_TRAINED_SITES]
    merit, best = max((attempt(site, ranks(site)[0]) for site in sites), key=lambda found: found[0])
    for rank in ranks(best.site)[1:]:
        if best._has_converged:
            break
        wider_merit, wider = attempt(best.site, rank)
        if wider_merit > max(merit, _WORTH_A_RANK * merit):
            merit = wider_merit
            best = wider
    return best


def _twin_swaps(swaps: Interchange, context: Context) -> tuple[Interchange | None, str | None]:
    """The same swaps in the first twin, or else why a twin that the study asks for cannot serve."""
    if not (twins := context.with_role("twin")):
        refusal = twin_refusal(context)
        return None, None if refusal is None else f"no twin can be searched in the same way. {refusal}".rstrip(".")
    twin = swaps.in_another(twins[0])
    if torch.allclose(torch.stack(twin.unedited("validation")), torch.stack(swaps.unedited("validation")), atol=0):
        return None, "the twin gives the network's own outputs, so the same search on it is no control"
    return twin, None


def tested_subspace(
    swaps: Interchange, search: SubspaceSearch, sites: Sequence[SiteName], context: Context | None = None
) -> Subspace:
    """Learns a subspace, and scores it beside the best random one and the same search on the `context`'s twin."""
    twin, twin_fault = (None, None) if context is None else _twin_swaps(swaps, context)
    found = search_subspace(swaps, search, sites)
    randoms = random_subspaces(found.basis, RANDOM_CONTROLS, swaps.data.seed)
    shares = torch.tensor(list(map(swaps.validation_share, swaps.losses("validation", found.site, randoms))))
    learned, at_random = swaps.losses("test", found.site, [found.basis, randoms[int(shares.argmax())]])
    scores = {"model": swaps.scores(learned), "random": swaps.scores(at_random)}
    if twin is not None:
        theirs = search_subspace(twin, search, readable_sites(twin.scan))
        own = twin.scores(twin.losses("test", theirs.site, [theirs.basis])[0])
        # A twin's outputs hardly depend on the truth, so there is no whole to take a share of.
        scores["untrained"] = {metric: one for metric, one in own.items() if metric != "share_followed"}
    unedited = swaps.scores(swaps.unedited("test"))
    scores["unedited"] = {metric: one for metric, one in unedited.items() if metric != "share_followed"}
    whole = swaps.scores(swaps.whole_site_losses("test", found.site))["share_followed"]
    whole_site = Contrast("no swap", whole, 0, SMALLEST_SHARE)
    checks = _Checks(swaps.full_move, swaps.best_donor_preference, whole_site, twin_fault)
    return replace(found, scores=scores, _checks=checks)
