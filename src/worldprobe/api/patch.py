"""Activation patching over a grid, in one call."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.report.exports import notebook_summary
from worldprobe.report.links import REPORT
from worldprobe.report.page import render
from worldprobe.report.patching import patching_contents
from worldprobe.store.activations import SiteName
from worldprobe.store.files import claim, write_whole
from worldprobe.store.records import read_versioned, require_same, write_json
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.subjects.conditioned.choosing import conditioned_network
from worldprobe.subjects.conditioned.contract import Conditioned, Query
from worldprobe.subjects.conditioned.patching import QuestionPair, align_steps, patch_questions
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.language.interventions import active_edits, interventions_key
from worldprobe.subjects.language.model import LanguageModel, checked_language_model
from worldprobe.subjects.language.pairs import AnsweredPrompts, align, encode_answered
from worldprobe.subjects.language.parts import GRIDS, grid_sites
from worldprobe.subjects.language.patching import LogitMetric, PatchedValues, Place, PromptPair, patch_grid
from worldprobe.subjects.language.requests import Prompt
from worldprobe.subjects.language.tokens import Prompts, Text, check_continuations, check_texts
from worldprobe.subjects.seq2seq.model import EncoderDecoder

FORMAT = 1
RECORD = "patching.json"
TABLE = "patching.csv"

# A grid with so many sites or steps is patched at all steps together, unless positions are named.
_PATCHED_WHOLE = ("heads", "image", "vision")


class _Asked(NamedTuple):
    """The arguments of `patch` that say what is patched and measured."""

    answers: Any
    wrong: Any
    metric: Any
    over: str
    layers: Any
    at: Any
    spans: Any
    direction: str


class _PatchPlan(NamedTuple):
    """All that is to be patched, checked and not yet run."""

    sites: list[SiteName]
    tokens: dict[Any, str | None]  # For each column, the token that the first clean prompt has there, if it is one.
    metric: str
    example: list[str]
    pairs: list[tuple[Any, Any, Any]]  # What tells each pair's base, source and places from any other's.
    compute: Callable[[], PatchedValues]


class Patching:
    """What `patch` found. In a notebook it shows its heatmap.

    Attributes:
        table: A row for each site and position that was patched. `effect` is the mean change in the metric, and `share`
            is that change as a share of the gap between the clean and the corrupt prompts. Both have 95% intervals.
        values: Each pair's metric under each patch, with shape (pairs, rows of the table).
        clean: The metric of each clean prompt with no patch, with shape (pairs,).
        corrupt: The same for each corrupt prompt.
        report: The path of the HTML report, or None if no `out` was given.

    Examples:
        >>> found = wp.patch(lm, texts[:1], texts[1:], " above", layers=[1, 2], at="last")
        >>> found.values.shape
        torch.Size([1, 2])
    """

    def __init__(
        self, table: pd.DataFrame, values: Tensor, clean: Tensor, corrupt: Tensor, record: dict, report: Path | None
    ) -> None:
        self.table = table
        self.values = values
        self.clean = clean
        self.corrupt = corrupt
        self.report = report
        self._record = record

    def __repr__(self) -> str:
        largest = self.table.loc[self.table["effect"].abs().nlargest(5).index]
        shown = largest[["site", "position", "effect", "low", "high", "share"]].to_string(index=False)
        unpatched = f"{self.clean.mean():.3g} when clean and {self.corrupt.mean():.3g} when corrupt"
        report = f"\n\nReport: {self.report}" if self.report else ""
        return f"The {self._record['metric']} is {unpatched}. The largest effects:\n{shown}{report}"

    def _repr_html_(self) -> str:
        contents, overview = patching_contents(self._record, self.table)
        view = contents.sections[0].panels[0].views[0]
        return notebook_summary(overview, view.figure, view.tables, self.report)


@cpu_by_default
def patch(
    lm: LanguageModel | EncoderDecoder,
    clean: Prompts,
    corrupt: Prompts,
    answers: Sequence[str] | str | None = None,
    wrong: Sequence[str] | str | None = None,
    *,
    metric: Callable[[Tensor, Tensor], Tensor] | None = None,
    over: str = "layers",
    layers: Iterable[int] | int | None = None,
    at: str | int | Sequence[int] | None = None,
    spans: Mapping[str, tuple[Sequence[tuple[int, int]], Sequence[tuple[int, int]]]] | None = None,
    direction: str = "denoise",
    chat: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> Patching:
    """Find which activations carry the difference between two prompts, by activation patching.

    The prompts come in pairs of a clean and a corrupt one. The activations at one site and position are copied from one
    prompt into the run of the other, and the change in a metric is measured. Each site and position has its turn.

    Args:
        lm: A model from `load_model`.
        clean: The prompts on which the model gives the answer.
        corrupt: For each of those, a prompt on which it does not.
        answers: Each pair's answer, or one for all. Alone, the metric is its log-probability.
        wrong: Each pair's wrong answer, or one for all. The metric is then the answer's logit minus the wrong one's.
        metric: In place of `answers` and `wrong`, a function that returns a metric (m,). It gets the next token's
            logits (m, vocabulary), and the number of the pair (m,) that each row belongs to.
        over: Which sites are patched: "layers", "attention", "mlp" or "heads". With pictures it may be "image" or
            "vision", which are patched whole by default. For an encoder-decoder it is "encoder" or "decoder".
        layers: The layers or blocks to patch. By default all are.
        at: Positions, "last", or "all" tokens together. By default each token is patched alone, and a head at all
            tokens together.
        spans: Characters to patch together, as {name: (clean_spans, corrupt_spans)}. They also align prompts of unequal
            length.
        direction: "denoise" runs the corrupt prompt with states of the clean one, and "noise" does the reverse.
        chat: Whether each plain text is wrapped in the model's chat template, as a user's turn.
        out: A folder for the table and a report.

    Returns:
        A `Patching`, with the effect of each patch and its interval.

    Examples:
        >>> wp.patch(lm, texts[:1], texts[1:], " above", over="mlp", at="last").values.shape == (1, lm.depth)
        True
    """
    require_known("direction", direction, ("denoise", "noise"))
    if (metric is None) == (answers is None) or (metric is not None and (wrong is not None or not callable(metric))):
        raise InputError(
            "Give answers for their log-probability, answers and wrong for a logit difference, or else a function as "
            "metric."
        )
    at = "all" if over in _PATCHED_WHOLE and at is None and spans is None else at
    asked = _Asked(answers, wrong, metric, over, layers, at, spans, direction)
    if (network := conditioned_network(lm, clean, chat=chat)) is not None:
        grid = _grid_of_questions(network, network.as_inputs(clean), network.as_inputs(corrupt), asked)
    else:
        grid = _grid_of_texts(checked_language_model(lm), check_texts(clean), check_texts(corrupt), asked, chat)
    steering = interventions_key(lm._steering)
    key = content_key([grid.pairs, grid.sites, list(grid.tokens), answers, wrong, metric, steering])
    identity = {"model": lm.name, "over": over, "direction": direction, "metric": grid.metric, "key": key}

    folder = None if out is None else Path(out)
    with claim(folder, RECORD) if folder else nullcontext():
        if folder and (folder / RECORD).exists():
            require_same(folder, read_versioned(folder / RECORD, FORMAT), identity)
        values = grid.compute()
        # A pair that is given twice, or also the other way round, is no new evidence.
        jackknife = Jackknife.over([repr(sorted([base, source])) for base, source, _ in grid.pairs])
        table = _table(values, jackknife, grid.sites, grid.tokens)
        on_clean, on_corrupt = (values.source, values.base) if direction == "denoise" else (values.base, values.source)
        record: dict[str, Any] = {"format": FORMAT, **identity, "revision": lm.revision, "pairs": len(grid.pairs)}
        record |= {"example": grid.example, "interventions": len(lm._steering)}
        record |= {"clean": _stated(jackknife.mean(on_clean)), "corrupt": _stated(jackknife.mean(on_corrupt))}
        if folder:
            write_json(folder / RECORD, record)
            write_whole(folder / TABLE, csv_bytes(table))
            write_whole(folder / REPORT, render(*patching_contents(record, table)).encode())
    return Patching(table, values.patched.flatten(1), on_clean, on_corrupt, record, folder and folder / REPORT)


def _grid_of_texts(
    lm: LanguageModel, clean: Sequence[Text], corrupt: Sequence[Text], asked: _Asked, chat: bool
) -> _PatchPlan:
    _require_pairs(clean, corrupt)
    require_known("grid", asked.over, GRIDS)
    sites = grid_sites(lm, asked.over, asked.layers)
    sides = [encode_answered(lm, prompts, asked.answers, chat) for prompts in (clean, corrupt)]
    _require_same_tokens(sides[0].answers, sides[1].answers)
    wrong = None if asked.wrong is None else encode_answered(lm, clean, asked.wrong, chat)
    name, measure = _metric(lm.tokenizer, sides[0], wrong, asked.metric)
    columns = align(sides[0].texts, sides[1].texts, asked.at, asked.spans)
    paired = zip(_paired([_prompts(lm, side) for side in sides], columns, asked), sides[0].answers, strict=True)
    pairs = [PromptPair(*pair, len(answer) or 1) for pair, answer in paired]
    return _PatchPlan(
        sites,
        _column_labels(lm.tokenizer, sides[0].texts[0].tokens, columns),
        name,
        [side.texts[0].text for side in sides],
        [(pair.base.tokens, pair.source.tokens, pair.places) for pair in pairs],
        partial(patch_grid, lm, pairs, sites, measure),
    )


def _grid_of_questions(
    network: Conditioned, clean: Sequence[Text], corrupt: Sequence[Text], asked: _Asked
) -> _PatchPlan:
    def questions(prompts: Sequence[Text], answers: Any) -> list[Query]:
        answers = [answers] * len(prompts) if isinstance(answers, str) else answers
        return network.questions(prompts, None if answers is None else check_continuations(answers, len(prompts)))

    def answered(side: Sequence[Query]) -> AnsweredPrompts:
        return AnsweredPrompts([question.text for question in side], [question.answer for question in side])

    def told_apart(question: Query) -> tuple[Any, str]:
        return question.text.tokens, content_key(question.context)

    _require_pairs(clean, corrupt)
    require_known("grid", asked.over, network.grids)
    sites = network.grid(asked.over, asked.layers)
    sides = [questions(prompts, asked.answers) for prompts in (clean, corrupt)]
    _require_same_tokens(*(answered(side).answers for side in sides))
    wrong = None if asked.wrong is None else answered(questions(clean, asked.wrong))
    name, measure = _metric(network.tokenizer, answered(sides[0]), wrong, asked.metric)
    columns = align_steps(network, sites[0], sides, asked.at, asked.spans)
    pairs = [QuestionPair(*pair) for pair in _paired(sides, columns, asked)]
    has_words = network.info(sites[0]).stream == STEPS
    return _PatchPlan(
        sites,
        _column_labels(network.tokenizer, sides[0][0].text.tokens, columns) if has_words else dict.fromkeys(columns),
        name,
        [side[0].text.text for side in sides],
        [(told_apart(pair.base), told_apart(pair.source), pair.places) for pair in pairs],
        partial(patch_questions, network, pairs, sites, measure),
    )


def _require_pairs(clean: Sequence[Text], corrupt: Sequence[Text]) -> None:
    if len(clean) != len(corrupt):
        raise InputError(f"There are {len(clean)} clean prompts and {len(corrupt)} corrupt ones. Give them in pairs.")


def _paired(
    sides: Sequence[Sequence[Any]], columns: Mapping[Any, Sequence[Place]], asked: _Asked
) -> Iterator[tuple[Any, Any, list[Place]]]:
    """Yields for each pair the prompt that is run, the prompt whose states are copied, and the places to patch."""
    for number, (clean, corrupt) in enumerate(zip(*sides, strict=True)):
        places = [column[number] for column in columns.values()]
        if asked.direction == "denoise":
            yield corrupt, clean, [[token[::-1] for token in place] for place in places]
        else:
            yield clean, corrupt, places


def _prompts(lm: LanguageModel, side: AnsweredPrompts) -> list[Prompt]:
    """An answer's tokens but the last follow its prompt, since the later ones are predicted from them."""
    prompts = []
    for number, (text, answer) in enumerate(zip(*side, strict=True)):
        tokens = text.tokens + answer[:-1]
        length = len(text.tokens)
        edits = active_edits(lm, text, length, number, len(side.texts), lm.depth, range(length - 1, len(tokens)))
        prompts.append(Prompt(tokens, edits))
    return prompts


def _require_same_tokens(ones: Sequence[tuple[int, ...]], others: Sequence[tuple[int, ...]]) -> None:
    for number, (one, other) in enumerate(zip(ones, others, strict=True)):
        if one != other:
            raise InputError(
                f"In pair {number}, the end of a prompt merges with an answer, so that they are not compared alike. "
                "End the prompts on a whole word, and start each answer with its space."
            )


def _metric(tokenizer: Any, right: AnsweredPrompts, other: AnsweredPrompts | None, own: Any) -> tuple[str, LogitMetric]:
    """Returns the metric's name and function. `other` has the wrong answers, and `own` is a user's function."""
    if own is not None:
        return "metric", LogitMetric(lambda logits, pairs, _: _checked_values(own(logits, pairs), len(logits)))
    if other is None:
        targets = torch.nn.utils.rnn.pad_sequence([torch.tensor(answer) for answer in right.answers], batch_first=True)
        return "log-probability", LogitMetric(
            lambda logits, pairs, steps: logits.log_softmax(1).gather(1, targets[pairs, steps, None])[:, 0]
        )
    _require_same_tokens(*([text.tokens for text in side.texts] for side in (right, other)))
    for answer in [*right.answers, *other.answers]:
        if len(answer) > 1:
            raise InputError(
                f"A logit difference needs answers of one token, and {tokenizer.decode(answer)!r} has "
                f"{len(answer)}. Choose other words, or leave `wrong` out for the log-probability."
            )
    tokens, columns = torch.tensor([right.answers, other.answers]).unique(return_inverse=True)

    def difference(logits: Tensor, pairs: Tensor, _: Tensor) -> Tensor:
        return (logits.gather(1, columns[0, pairs]) - logits.gather(1, columns[1, pairs]))[:, 0]

    return "logit difference", LogitMetric(difference, tokens)


def _checked_values(values: Any, rows: int) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != (rows,):
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"`metric` got {rows} rows of logits and returned {found}. Return a tensor of shape ({rows},)."
        )
    if not values.isfinite().all():
        raise InputError("`metric` returned inf or NaN. Return finite numbers.")
    return values.detach().cpu()


def _column_labels(tokenizer: Any, tokens: Sequence[int], columns: Mapping[Any, Any]) -> dict[Any, str | None]:
    return {column: None if isinstance(column, str) else tokenizer.decode(tokens[column]) for column in columns}


def _stated(estimate: Estimate) -> list[float | None]:
    """Returns the value and the ends of its 95% interval, with None for any that is not finite."""
    return [number if math.isfinite(number) else None for number in (estimate.value, *estimate.bounds())]


def _layer_of(site: SiteName) -> int:
    """Returns the first number in a site's name, such as the 3 of "3.head.0" or of "vision.3"."""
    return int(next(filter(str.isdigit, str(site).split("."))))


def _table(
    values: PatchedValues, jackknife: Jackknife, sites: Sequence[SiteName], tokens: Mapping[Any, str | None]
) -> pd.DataFrame:
    effects = jackknife.average(values.patched.flatten(1) - values.base[:, None])
    shares = effects / jackknife.average((values.source - values.base)[:, None])
    labels = [
        (site, _layer_of(site), int(str(site).split(".")[2]) if ".head." in str(site) else None, position, token)
        for site in sites
        for position, token in tokens.items()
    ]
    table = pd.DataFrame(labels, columns=["site", "layer", "head", "position", "token"]).astype({"head": "Int64"})
    table["value"] = values.patched.flatten(1).double().mean(dim=0).numpy()
    for replicates, names in ((effects, ["effect", "low", "high"]), (shares, ["share", "share_low", "share_high"])):
        stated = [_stated(Estimate(one, len(values.base))) for one in replicates.T]
        table[names] = pd.DataFrame(stated, dtype=float)
    return table
