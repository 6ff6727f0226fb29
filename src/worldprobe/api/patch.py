"""Activation patching over a grid, in one call."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError, require_known
from worldprobe.report.exports import notebook_summary
from worldprobe.report.links import REPORT
from worldprobe.report.page import render
from worldprobe.report.patching import patching_contents
from worldprobe.store.activations import SiteName
from worldprobe.store.files import claim, write_whole
from worldprobe.store.records import read_versioned, require_same, write_json
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.subjects.language.interventions import active_edits, interventions_key
from worldprobe.subjects.language.model import LanguageModel, checked_layers, require_language_model
from worldprobe.subjects.language.pairs import Answered, align, encode_answered
from worldprobe.subjects.language.parts import block_of, locate, names_of
from worldprobe.subjects.language.patching import LogitMetric, PatchedValues, PromptPair, patch_grid
from worldprobe.subjects.language.requests import Prompt
from worldprobe.subjects.language.tokens import Text, check_texts

FORMAT = 1
RECORD, TABLE = "patching.json", "patching.csv"

_KINDS = {"layers": None, "attention": "attention", "mlp": "mlp", "heads": "head"}


class Patching:
    """What `patch` found. In a notebook it shows its heatmap.

    `table` has a row for each site and position. `values` (pairs, rows of the table) is each pair's metric under that
    patch, and `clean` and `corrupt` (pairs,) are its metric without one. `report` is the page, if `out` was given.

    Examples:
        >>> found = wp.patch(lm, texts[:1], texts[1:], " above", layers=[1, 2], at="last")
        >>> found.values.shape
        torch.Size([1, 2])
    """

    def __init__(
        self, table: pd.DataFrame, values: Tensor, clean: Tensor, corrupt: Tensor, record: dict, report: Path | None
    ) -> None:
        self.table, self.values, self.clean, self.corrupt, self.report = table, values, clean, corrupt, report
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


def patch(
    lm: LanguageModel,
    clean: Sequence[Text],
    corrupt: Sequence[Text],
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
    """Copy states from one prompt of each pair into the other, a site and position at a time, and measure the effect.

    "denoise" runs the `corrupt` prompt with states of the `clean` one, and "noise" does the reverse.
    The metric is the log-probability of each pair's answer; with `wrong`, the answer's logit less the wrong one's; or
    `metric(logits, pairs)`, from the next token's logits (m, vocabulary) and their pairs' numbers (m,) to (m,).
    `over` is "layers", "attention", "mlp" or "heads", in all `layers` by default.
    By default each token is patched alone, and a head at all tokens together. `at` is "all", "last" or positions.
    `spans` names characters to patch together, as {name: (clean_spans, corrupt_spans)}, and aligns unequal prompts.
    With `out`, that folder gets the table and a report.

    Examples:
        >>> wp.patch(lm, texts[:1], texts[1:], " above", over="mlp", at="last").values.shape == (1, lm.depth)
        True
    """
    require_language_model(lm)
    require_known("direction", direction, ("denoise", "noise"))
    clean, corrupt = check_texts(clean), check_texts(corrupt)
    if len(clean) != len(corrupt):
        raise InputError(f"There are {len(clean)} clean prompts and {len(corrupt)} corrupt ones. Give them in pairs.")
    if (metric is None) == (answers is None) or (metric is not None and (wrong is not None or not callable(metric))):
        raise InputError(
            "Give answers for their log-probability, answers and wrong for a logit difference, or else a function as "
            "metric."
        )
    sites = _sites(lm, over, layers)
    sides = [encode_answered(lm, prompts, answers, chat) for prompts in (clean, corrupt)]
    _require_same_tokens(sides[0].answers, sides[1].answers)
    name, measure = _metric(lm, clean, sides[0], wrong, metric, chat)
    at = "all" if over == "heads" and at is None and spans is None else at
    columns = align(sides[0].texts, sides[1].texts, at, spans)

    prompts = [_prompts(lm, side) for side in sides]
    pairs = []
    for number, (one, other) in enumerate(zip(*prompts, strict=True)):
        places, scored = [column[number] for column in columns.values()], len(sides[0].answers[number]) or 1
        if direction == "denoise":
            one, other, places = other, one, [[token[::-1] for token in place] for place in places]
        pairs.append(PromptPair(one, other, places, scored))
    asked = [(pair.base.tokens, pair.source.tokens, pair.places) for pair in pairs]
    key = content_key([asked, sites, list(columns), answers, wrong, metric, interventions_key(lm)])
    identity = {"model": lm.name, "over": over, "direction": direction, "metric": name, "key": key}

    folder = None if out is None else Path(out)
    with claim(folder, RECORD) if folder else nullcontext():
        if folder and (folder / RECORD).exists():
            require_same(folder, read_versioned(folder / RECORD, FORMAT), identity)
        values = patch_grid(lm, pairs, sites, measure)
        # A pair that is given twice, or also the other way round, is no new evidence.
        jackknife = Jackknife.over([repr(sorted([pair.base.tokens, pair.source.tokens])) for pair in pairs])
        table = _table(values, jackknife, sites, _column_labels(lm, sides, columns))
        on_clean, on_corrupt = (values.source, values.base) if direction == "denoise" else (values.base, values.source)
        record: dict[str, Any] = {"format": FORMAT, **identity, "revision": lm.revision, "pairs": len(pairs)}
        record |= {"example": [side.texts[0].text for side in sides], "interventions": len(lm._steering)}
        record |= {"clean": _stated(jackknife.mean(on_clean)), "corrupt": _stated(jackknife.mean(on_corrupt))}
        if folder:
            write_json(folder / RECORD, record)
            write_whole(folder / TABLE, csv_bytes(table))
            write_whole(folder / REPORT, render(*patching_contents(record, table)).encode())
    return Patching(table, values.patched.flatten(1), on_clean, on_corrupt, record, folder and folder / REPORT)


def _sites(lm: LanguageModel, over: str, layers: Any) -> list[SiteName]:
    require_known("grid", over, _KINDS)
    chosen = checked_layers(range(lm.depth + 1) if layers is None else layers, lm.depth)
    if (kind := _KINDS[over]) is None:
        return list(chosen)
    sites = names_of(lm, kind, chosen)
    # A hybrid model has such parts in some blocks only. A block that was asked for must have one.
    if layers is not None or not sites:
        blocks = range(1, lm.depth + 1) if layers is None else chosen
        locate(lm, [f"{block}.head.0" if kind == "head" else f"{block}.{kind}" for block in blocks])
    return sites


def _prompts(lm: LanguageModel, side: Answered) -> list[Prompt]:
    """An answer's tokens but the last follow its prompt, since the later ones are predicted from them."""
    prompts = []
    for number, (text, answer) in enumerate(zip(*side, strict=True)):
        tokens, length = text.tokens + answer[:-1], len(text.tokens)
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


def _metric(
    lm: LanguageModel, clean: Sequence[Text], right: Answered, wrong: Any, own: Any, chat: bool
) -> tuple[str, LogitMetric]:
    if own is not None:
        return "metric", LogitMetric(lambda logits, pairs, _: _checked_values(own(logits, pairs), len(logits)))
    if wrong is None:
        targets = torch.nn.utils.rnn.pad_sequence([torch.tensor(answer) for answer in right.answers], batch_first=True)
        return "log-probability", LogitMetric(
            lambda logits, pairs, steps: logits.log_softmax(1).gather(1, targets[pairs, steps, None])[:, 0]
        )
    other = encode_answered(lm, clean, wrong, chat)
    _require_same_tokens(*([text.tokens for text in side.texts] for side in (right, other)))
    for answer in [*right.answers, *other.answers]:
        if len(answer) > 1:
            raise InputError(
                f"A logit difference needs answers of one token, and {lm.tokenizer.decode(answer)!r} has "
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


def _column_labels(lm: LanguageModel, sides: Sequence[Answered], columns: Mapping[Any, Any]) -> dict[Any, str | None]:
    """For a position, the token that the first clean prompt has there."""
    tokens = sides[0].texts[0].tokens
    return {column: None if isinstance(column, str) else lm.tokenizer.decode(tokens[column]) for column in columns}


def _stated(estimate: Estimate) -> list[float | None]:
    """The value and its 95% interval, with None for what is not finite."""
    return [number if math.isfinite(number) else None for number in (estimate.value, *estimate.bounds())]


def _table(
    values: PatchedValues, jackknife: Jackknife, sites: Sequence[SiteName], tokens: Mapping[Any, str | None]
) -> pd.DataFrame:
    effects = jackknife.average(values.patched.flatten(1) - values.base[:, None])
    shares = effects / jackknife.average((values.source - values.base)[:, None])
    labels = [
        (site, block_of(site), int(str(site).split(".")[2]) if ".head." in str(site) else None, position, token)
        for site in sites
        for position, token in tokens.items()
    ]
    table = pd.DataFrame(labels, columns=["site", "layer", "head", "position", "token"]).astype({"head": "Int64"})
    table["value"] = values.patched.flatten(1).double().mean(dim=0).numpy()
    for replicates, names in ((effects, ["effect", "low", "high"]), (shares, ["share", "share_low", "share_high"])):
        stated = [_stated(Estimate(one, len(values.base))) for one in replicates.T]
        table[names] = pd.DataFrame(stated, dtype=float)
    return table
