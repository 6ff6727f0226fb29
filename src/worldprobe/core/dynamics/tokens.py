"""Compression and distinction, for a model that predicts tokens (Vafa and others, 2024).

The model *accepts* a continuation if it gives each of its tokens a probability above 0.01. A continuation is *valid*
if the world allows each of its moves. Two states are told apart by their *boundary*: the shortest
continuations that are valid from the first, and not from the second.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dynamics.histories import SplicedRows
from worldprobe.core.dynamics.rule import Rule
from worldprobe.core.dynamics.splicing import SplicedHistories
from worldprobe.core.dynamics.values import first_of_each, hashes
from worldprobe.core.log import MeasurementLog

_ACCEPTED = 0.01
_SAMPLES = 30
_PAIRS = 40
_MOST_PATHS = 2_000

Tokens = tuple[int, ...]


def _edges_by_rule(histories: SplicedHistories, rule: Rule) -> Tensor:
    """Edges (e, 3): a recorded state, a token that the `rule` allows after it, and the next state, or -1 if new."""
    (name,) = histories.inputs.axes
    states = first_of_each(histories.states)
    tokens = histories.inputs_into(histories.moves[:, 1])[0].unique()
    rows = states.repeat_interleave(len(tokens))
    tokens = tokens.repeat(len(states))
    outcome = rule.apply(rule.truth_at(rows), {name: tokens}, histories.example[rows])
    label_of = dict(zip(rule.keys(rule.truth_at(states)).tolist(), histories.states[states].tolist(), strict=True))
    following = torch.tensor([label_of.get(key, -1) for key in rule.keys(outcome.truth).tolist()])
    edges = torch.stack([histories.states[rows], tokens.long(), following.masked_fill(outcome.is_unknown, -1)], dim=1)
    return edges[~outcome.is_impossible]


def _recorded_edges(histories: SplicedHistories) -> Tensor | None:
    """The edges (e, 3) that the data has.

    It is None if some edge comes only once, since the data may then lack others.
    """
    before, after = histories.moves.T
    edges = torch.stack([histories.states[before], histories.inputs_into(after)[0].long(), histories.states[after]], 1)
    keys = hashes([edges], len(edges))
    return edges[first_of_each(keys)] if keys.unique(return_counts=True)[1].min() > 1 else None


class Automaton:
    """For each state, the tokens that are valid after it, and the state that each leads to."""

    def __init__(self, edges: Tensor) -> None:
        self._next: dict[int, dict[int, int]] = {}
        for state, token, following in edges.tolist():
            self._next.setdefault(state, {})[token] = following

    def is_valid(self, state: int, tokens: Sequence[int]) -> bool:
        for token in tokens:
            if token not in self._next.get(state, {}):
                return False
            state = self._next[state][token]
        return True

    def boundary(self, first: int, second: int, longest: int) -> list[Tokens]:
        found: list[Tokens] = []
        paths: list[tuple[Tokens, int, int]] = [((), first, second)]
        for _ in range(longest):
            longer = []
            for tokens, one, other in paths[:_MOST_PATHS]:
                for token, following in self._next.get(one, {}).items():
                    if token not in self._next.get(other, {}):
                        found.append((*tokens, token))
                    elif following != self._next[other][token]:
                        longer.append(((*tokens, token), following, self._next[other][token]))
            paths = longer
        return found


class _TokenModel:
    """The model's probabilities for tokens that follow recorded rows."""

    def __init__(self, histories: SplicedHistories) -> None:
        self._histories = histories
        self.generator = generator_for(histories.data.seed, "continuations")

    def _probabilities(self, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """The next token's chances (m, len(places), vocabulary), after the `rows` (m,) and so many `tokens`."""
        histories = self._histories
        found = []
        (name,) = histories.inputs.axes
        keys = hashes([rows, tokens], len(rows))
        distinct = first_of_each(keys)
        for batch in histories.batches(len(distinct)):
            own = rows[distinct[batch]]
            examples = histories.example[own]
            steps = histories.step[own, None]
            inputs = histories.inputs.of(examples)
            given = tokens[distinct[batch]].to(inputs[name].dtype)
            inputs[name].scatter_(1, steps + 1 + torch.arange(tokens.shape[1]), given)
            outputs = histories.model.subject.run(
                histories.steps_of(inputs, examples, torch.arange(len(own)), steps[:, 0])
            )
            assert histories.forms.next_token is not None
            found.append(histories.forms.at(outputs, steps + places)[histories.forms.next_token])
        return torch.cat(found)[keys.unique(return_inverse=True)[1]]

    def sampled(self, rows: Tensor) -> Tensor:
        """Draws a continuation (m, horizon) of each of the `rows` (m,), from among the accepted tokens."""
        tokens = torch.zeros(len(rows), 0, dtype=torch.long)
        for place in range(self._histories.horizon):
            chances = self._probabilities(rows, tokens, torch.tensor([place]))[:, 0]
            is_open = (chances > _ACCEPTED) | (chances == chances.amax(dim=1, keepdim=True))
            tokens = torch.cat([tokens, (chances * is_open).multinomial(1, generator=self.generator)], dim=1)
        return tokens

    def accepted_lengths(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Returns how many (m,) of the `tokens` (m, horizon) the model accepts after each of the `rows` (m,)."""
        chances = self._probabilities(rows, tokens, torch.arange(tokens.shape[1])).gather(2, tokens[:, :, None])
        return (chances[:, :, 0] > _ACCEPTED).cumprod(dim=1).sum(dim=1)


def _precisions(known: Automaton, states: Tensor, samples: Tensor, accepted: Tensor) -> Tensor:
    """The share (m,) of the model's own boundary that is right for each pair of `states` (m, 2), or NaN if it has none.

    `accepted` (m, samples) says how many tokens of each of the `samples` (m, samples, horizon) the model accepts from
    the second state.
    """
    shares = []
    for (first, second), drawn, lengths in zip(states.tolist(), samples.tolist(), accepted.tolist(), strict=True):
        own = {tuple(one[: length + 1]) for one, length in zip(drawn, lengths, strict=True) if length < len(one)}
        right = [known.is_valid(first, one) and not known.is_valid(second, one) for one in own]
        shares.append(sum(right) / len(right) if right else torch.nan)
    return torch.tensor(shares)


def _recalls(model: _TokenModel, known: Automaton, states: Tensor, pairs: SplicedRows, horizon: int) -> Tensor:
    """The share (m,) that the model finds of a sample of each pair's true boundary, or NaN where that is empty."""
    cases: list[tuple[int, Tokens]] = []
    for pair, (first, second) in enumerate(states.tolist()):
        boundary = known.boundary(first, second, horizon)
        cases += [(pair, boundary[at]) for at in torch.randperm(len(boundary), generator=model.generator)[:_SAMPLES]]
    if not cases:
        return torch.full((len(states),), torch.nan)
    owner, lengths = torch.tensor([(pair, len(tokens)) for pair, tokens in cases]).T
    tokens = torch.tensor([one + one[-1:] * (horizon - len(one)) for _, one in cases])
    after_first, after_second = (model.accepted_lengths(rows[owner], tokens) for rows in (pairs.later, pairs.earlier))
    is_found = (after_first >= lengths) & (after_second < lengths)
    return owner.bincount(is_found.float(), len(states)) / owner.bincount(minlength=len(states))


def token_scores(
    histories: SplicedHistories,
    rule: Rule | None,
    alike: SplicedRows,
    unlike: SplicedRows,
    target: str,
    log: MeasurementLog,
) -> tuple[dict[str, Estimate], list[str]]:
    """The scores by name, and sentences that give them. The two sets of pairs have the same later rows."""
    if histories.forms.next_token is None or not all(one.are_few for one in histories.values.values()):
        return {}, []
    chosen = (histories.states[unlike.earlier] != histories.states[unlike.later]).nonzero()[:_PAIRS, 0]
    if not len(chosen):
        return {}, []
    alike = alike.take(chosen)
    unlike = unlike.take(chosen)
    model = _TokenModel(histories)
    edges = _edges_by_rule(histories, rule) if rule and rule.says_what_is_impossible else _recorded_edges(histories)
    samples = model.sampled(alike.later.repeat_interleave(_SAMPLES))

    def accepted_after(rows: Tensor) -> Tensor:
        return model.accepted_lengths(rows.repeat_interleave(_SAMPLES), samples).view(len(rows), _SAMPLES)

    is_compressed = (accepted_after(alike.earlier) == histories.horizon).all(dim=1)
    scores = {"compression": histories.jackknife(*alike).rate(is_compressed)}
    if edges is not None:
        known = Automaton(edges)
        states = histories.states[torch.stack([unlike.later, unlike.earlier], dim=1)]
        drawn = samples.view(len(states), _SAMPLES, -1)
        shares = {
            "distinction precision": _precisions(known, states, drawn, accepted_after(unlike.earlier)),
            "distinction recall": _recalls(model, known, states, unlike, histories.horizon),
        }
        jackknife = histories.jackknife(*unlike)
        for name, each in shares.items():
            if each.isfinite().any():
                scores[name] = jackknife.only(each.isfinite()).mean(each.nan_to_num(0))
    scores = {name: log.add(name.replace(" ", "_"), score, target) for name, score in scores.items()}
    given = ", ".join(f"{name} {score.value:.2f}" for name, score in scores.items())
    lacking = ["Distinction needs a `transition`, since the data may lack some valid moves"] if edges is None else []
    return scores, [f"The scores of Vafa and others, on {len(chosen)} pairs, are: {given}", *lacking]
