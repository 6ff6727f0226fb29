"""From places in texts, as a user gives them, to a dataset's spans and steps."""

import copy
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import torch

from worldprobe.core.dataset import WAYS_TO_READ, Dataset
from worldprobe.errors import InputError, as_list, quoted
from worldprobe.subjects.language.tokens import checked_spans, own_text
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.positions import Span

_MOST_SPANS = 32


def texts_of(examples: Dataset) -> list[str]:
    """Returns the texts in whose characters a span is counted."""
    inputs = examples.inputs.get("text") if isinstance(examples.inputs, Mapping) else examples.inputs
    if not isinstance(inputs, Sequence) or not all(isinstance(text, str | list) for text in inputs):
        raise InputError("Spans and places lie in texts, and these inputs have none. Leave them out.")
    return [own_text(text) for text in inputs]


def _span_of(word: str, text: str, name: str) -> Span:
    """Finds the one place of `word` in `text`. It is sought as a whole word first, and then inside other words."""
    pattern = re.escape(word)
    found = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", text)) or list(re.finditer(pattern, text))
    if len(found) != 1 or not word:
        raise InputError(
            f"The span {name} is {quoted(word)}, which {quoted(text)} has {len(found) if word else 0} times. Give "
            "words that it has once, or their characters as (start, end)."
        )
    return found[0].span()


def with_spans(examples: Dataset, spans: Mapping[str, Any]) -> Dataset:
    """Each span is a word or its characters (start, end): one for all texts, or one for each."""
    if len(spans) > _MOST_SPANS:
        raise InputError(f"There are {len(spans)} spans, each of which is scanned. Give at most {_MOST_SPANS}.")
    if all(target.per_step for target in examples.truth.values()):
        raise InputError("Spans are scanned for truth about a whole text. For truth at chosen places, give `places`.")
    texts = texts_of(examples)
    found = {}
    for name, given in spans.items():
        if name in WAYS_TO_READ:
            raise InputError(f"{name!r} is a way to read a whole text. Give the span another name.")
        each = as_list(given)
        if isinstance(given, str) or (len(each) == 2 and all(isinstance(end, Integral) for end in each)):
            each = [given] * len(texts)
        if len(each) != len(texts):
            raise InputError(
                f"The span {name} has {len(each):,} entries, for {len(texts):,} texts. Give each text a word, or a "
                "pair (start, end)."
            )
        pairs = [
            _span_of(one, text, name) if isinstance(one, str) else one for one, text in zip(each, texts, strict=True)
        ]
        found[str(name)] = checked_spans(pairs)
        for (start, end), text in zip(found[str(name)], texts, strict=True):
            if not 0 <= start < (len(text) if end == -1 else end) <= len(text):
                raise InputError(
                    f"The span {name} is {(start, end)}, which is empty or outside {quoted(text)}. Count the "
                    "characters from 0, with the end one past the last of them."
                )
    return examples.replace(spans=examples.spans | found)


def places_in(texts: Sequence[str], places: Any) -> list[list[Span]]:
    if isinstance(places, str | re.Pattern):
        try:
            return [[match.span() for match in re.finditer(places, text)] for text in texts]
        except re.error as error:
            raise InputError(f"`places` is no regular expression ({error}). Write a full stop as r'\\.'.") from None
    if len(each := as_list(places)) != len(texts):
        raise InputError(
            f"`places` has {len(each):,} entries, for {len(texts):,} texts. Give a list of pairs for each."
        )
    return [checked_spans(own) for own in each]


def with_places(subject: NetworkSubject, examples: Dataset, places: Any) -> Dataset:
    """Turns truth for each place into truth for each token. A place's value goes to its last token.

    The mask then marks those tokens alone.
    """
    targets = {name: target for name, target in examples.truth.items() if target.per_step}
    if not targets or examples.mask is None:
        raise InputError("`places` needs truth for each of them. Give Target(values, per_step=True).")
    texts = texts_of(examples)
    spans = places_in(texts, places)
    for name, target in targets.items():
        counts = [target.values.shape[1]] * len(texts) if target._lengths is None else target._lengths.tolist()
        for text, own, count in zip(texts, spans, counts, strict=True):
            if len(own) != count:
                raise InputError(
                    f"{quoted(text)} has {len(own)} places, and {name} has {count} values for it. Give one for each."
                )
    encoded = [text for rows in subject.batches(examples) for text in subject.encode(examples.take(rows)).texts]
    # For each token, the index of the place that ends there, or -1.
    place = torch.full((len(texts), max(len(text.tokens) for text in encoded)), -1)
    for row, (tokenized, own) in enumerate(zip(encoded, spans, strict=True)):
        tokens = [tokenized.positions(span)[-1] for span in own]
        if len(set(tokens)) < len(tokens):
            raise InputError(f"Two places of {quoted(texts[row])} end in one token. Give places further apart.")
        place[row, tokens] = torch.arange(len(tokens))
    every = torch.arange(len(texts))[:, None]
    truth = dict(examples.truth)
    for name, target in targets.items():
        truth[name] = copy.copy(target)
        truth[name].values = target.values[every, place.clamp_min(0)]
        truth[name]._lengths = None
    return examples.replace(truth=truth, mask=(place >= 0) & examples.mask[every, place.clamp_min(0)])


def matching_sites(subject: NetworkSubject, sites: Any) -> list[Any]:
    """A pattern such as "*.mlp" or "3.head.*" stands for all the sites that it matches."""
    found = []
    for site in as_list(sites):
        if not isinstance(site, str) or not set(site) & set("*?["):
            found.append(site)
        elif matches := [name for name in subject.network.sites() if fnmatchcase(str(name), site)]:
            found += matches
        else:
            known = ", ".join(map(repr, list(subject.network.sites())[:4]))
            raise InputError(f"No site of {subject.name} matches {site!r}. Its first sites are {known}.")
    return found


def with_matching_sites(subject: NetworkSubject, dataset: Dataset) -> Dataset:
    if dataset.sites is None or (sites := matching_sites(subject, dataset.sites)) == as_list(dataset.sites):
        return dataset
    return dataset.replace(sites=sites)
