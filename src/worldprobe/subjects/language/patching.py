"""Activation patching: a base prompt runs with some of its states taken from a source prompt."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import Replace
from worldprobe.machine.progress import progress
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.checking import make_runner, tree_fault
from worldprobe.subjects.language.exactness import require_exact_head
from worldprobe.subjects.language.generation import logits_of
from worldprobe.subjects.language.grouping import group_tokens
from worldprobe.subjects.language.head import head_for
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import block_of, layer_before
from worldprobe.subjects.language.plain import rescaling_length
from worldprobe.subjects.language.requests import Edit, Prompt, Request, Runner, edits_at, shared_length

Place = Sequence[tuple[int, int]]
"""Tokens that are patched together: for each, its position in the base and its position in the source."""


class PromptPair(NamedTuple):
    """The metric is summed over the last `scored` tokens of a prompt. Every pair has as many `places`."""

    base: Prompt
    source: Prompt
    places: Sequence[Place]
    scored: int = 1


class LogitMetric(NamedTuple):
    """`of` maps logits (m, vocabulary), their pairs (m,) and which scored token each is (m,), to (m,).

    If it takes only differences among the logits of some `tokens` (k,), it gets just those columns.
    """

    of: Callable[[Tensor, Tensor, Tensor], Tensor]
    tokens: Tensor | None = None


class PatchedValues(NamedTuple):
    base: Tensor  # (pairs,)
    source: Tensor  # (pairs,)
    patched: Tensor  # (pairs, sites, places)


class _Patch(NamedTuple):
    pair: int
    site: int
    place: int
    prompt: Prompt
    cost: float  # In tokens that pass through the whole model.


def patch_grid(
    lm: LanguageModel, pairs: Sequence[PromptPair], sites: Sequence[SiteName], metric: LogitMetric
) -> PatchedValues:
    """The metric of each pair, with each of its places patched at each site in turn.

    On the prefix tree, a patch computes only the states above its site and from its first token on.
    """
    require_exact_head(lm)
    prompts = [prompt for pair in pairs for prompt in (pair.base, pair.source)]
    tree = tree_fault(lm, max(len(prompt.tokens) for prompt in prompts)) is None
    edited = {*sites, *(edit.layer for prompt in prompts for edit in prompt.edits)}
    runner = make_runner(lm, list(dict.fromkeys([*sites, lm.depth])), edited, tree)
    head = runner.logits if metric.tokens is None else head_for(lm, runner, metric.tokens)
    shape = len(pairs), len(sites), len(pairs[0].places)
    values = PatchedValues(torch.empty(len(pairs)), torch.empty(len(pairs)), torch.empty(shape))
    pairs = [_without_shared_tokens(lm, pair) for pair in pairs]

    def measure(numbers: Sequence[int], prompts: Sequence[Prompt]) -> Tensor:
        return _measure(lm, runner, head, metric, numbers, prompts, [pairs[number].scored for number in numbers])

    cells = values.patched[0].numel()
    with progress("Patching", values.patched.numel()) as advance:
        for group in _groups_of_pairs(lm, pairs, sites):
            patches = list(_patches(lm, runner, {number: pairs[number] for number in group}, sites))
            unpatched = [pairs[number].base for number in group] + [pairs[number].source for number in group]
            values.base[group], values.source[group] = measure(group + group, unpatched).view(2, -1)
            values.patched[group] = values.base[group][:, None, None]
            advance(len(group) * cells - len(patches))
            # A group with more patches than fit at once is a single pair, whose base is kept for them all.
            base = Request(pairs[group[-1]].base.tokens, (), pairs[group[-1]].base.edits)
            for some in _within_budget(lm, [patch.cost for patch in patches]):
                numbers, rows, columns, asked, _ = zip(*(patches[place] for place in some), strict=True)
                values.patched[numbers, rows, columns] = measure(numbers, asked)
                runner.keep_only(base)
                advance(len(some))
            runner.keep_only(base)
    return values


def _without_shared_tokens(lm: LanguageModel, pair: PromptPair) -> PromptPair:
    """Until the prompts first differ, their states are the same, and patching them changes nothing."""
    base, source = (
        [(token, edits_at(edits, at)) for at, token in enumerate(tokens)] for tokens, edits in (pair.base, pair.source)
    )
    shorter, longer = sorted([len(base), len(source)])
    shared = 0 if shorter <= (rescaling_length(lm) or 0) < longer else shared_length(base, source)
    places = [[(at, other) for at, other in place if at != other or at >= shared] for place in pair.places]
    return pair._replace(places=places)


def _cost(lm: LanguageModel, prompt: Prompt, site: SiteName, start: int) -> float:
    return (len(prompt.tokens) - start) * (1 - layer_before(site) / (lm.depth + 1))


def _within_budget(lm: LanguageModel, costs: Sequence[float]) -> Iterator[range]:
    """Splits the `costs` into runs whose states, keys and values can be held at once."""
    start = 0
    total = 0.0
    for place, cost in enumerate(costs):
        if place > start and total + cost > group_tokens(lm):
            yield range(start, place)
            start = place
            total = 0.0
        total += cost
    if costs:
        yield range(start, len(costs))


def _groups_of_pairs(lm: LanguageModel, pairs: Sequence[PromptPair], sites: Sequence[SiteName]) -> Iterator[list[int]]:
    """Neighbours share the most tokens. Several pairs together fill the packs that one alone would not."""
    order = sorted(range(len(pairs)), key=lambda number: pairs[number].base.tokens)
    costs = []
    before: tuple[int, ...] = ()
    for base, source, places, _ in (pairs[number] for number in order):
        new = len(base.tokens) - shared_length(before, base.tokens)
        new += len(source.tokens) - shared_length(base.tokens, source.tokens)
        costs.append(new + sum(_cost(lm, base, site, place[0][0]) for site in sites for place in places if place))
        before = base.tokens
    return (order[some.start : some.stop] for some in _within_budget(lm, costs))


def _patches(
    lm: LanguageModel, runner: Runner, pairs: dict[int, PromptPair], sites: Sequence[SiteName]
) -> Iterator[_Patch]:
    """Yields the patches that can change the metric. A state that is the same in both prompts cannot."""
    pairs = {number: pair for number, pair in pairs.items() if any(pair.places)}
    if not pairs:
        return
    requests = []
    for base, source, places, _ in pairs.values():
        own, other = zip(*(token for place in places for token in place), strict=True)
        for prompt, positions in ((base, own), (source, other)):
            requests.append(Request(prompt.tokens, tuple(range(at, at + 1) for at in positions), prompt.edits))
    sizes = [len(request.reads) for request in requests]
    read = {site: iter(states.split(sizes)) for site, states in runner.read(requests, sites).items()}
    for number, pair in pairs.items():
        base = pair.base
        for row, site in enumerate(sites):
            held = next(read[site])
            donors = next(read[site])
            for column, edits in enumerate(_edits_by_place(lm, pair, site, held, donors)):
                if edits:
                    cost = _cost(lm, base, site, edits[0].positions.start)
                    yield _Patch(number, row, column, Prompt(base.tokens, (*base.edits, *edits)), cost)


def _edits_by_place(
    lm: LanguageModel, pair: PromptPair, site: SiteName, held: Tensor, donors: Tensor
) -> Iterator[list[Edit]]:
    """`held` and `donors` (m, d) are the base's and the source's states at the tokens of all places, end to end."""
    # After the last block's attention, a token's state reaches no other token.
    first = len(pair.base.tokens) - pair.scored if block_of(site) == lm.depth else 0
    differs = (held != donors).any(dim=1).tolist()
    done = 0
    for place in pair.places:
        yield [
            Edit(site, range(at, at + 1), Replace(donors[token]))
            for token, (at, _) in enumerate(place, start=done)
            if differs[token] and at >= first
        ]
        done += len(place)


def _measure(
    lm: LanguageModel,
    runner: Runner,
    head: Callable[[Tensor], Tensor],
    metric: LogitMetric,
    numbers: Sequence[int],
    prompts: Sequence[Prompt],
    scored: Sequence[int],
) -> Tensor:
    """Returns the metric (len(prompts),) of each prompt. `numbers` says which pair each belongs to."""
    requests = [
        Request(tokens, tuple(range(at, at + 1) for at in range(len(tokens) - count, len(tokens))), edits)
        for (tokens, edits), count in zip(prompts, scored, strict=True)
    ]
    states = runner.read(requests, [lm.depth])[lm.depth]
    owners, steps = torch.tensor([(owner, step) for owner, count in enumerate(scored) for step in range(count)]).T
    pairs = torch.tensor(numbers)[owners]
    totals = torch.zeros(len(prompts))
    done = 0
    for logits in logits_of(head, states):
        rows = slice(done, done + len(logits))
        totals.index_add_(0, owners[rows], metric.of(logits.cpu(), pairs[rows], steps[rows]).float())
        done = rows.stop
    return totals
