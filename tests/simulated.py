"""Subjects whose truth is known: a planted world model, and four impostors. They go through the real study.

Each is a stack of layers whose states are a signal, plus a vector for each object, plus fresh noise.
"""

import zlib
from collections import namedtuple
from contextlib import nullcontext
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer

import worldprobe as wp
from tests.space import ANTONYMS, SPACE
from worldprobe.core.claims import judge
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.presets import PRESETS, SpatialSettings
from worldprobe.papers.spatial.study import CLAIMS, spatial_study
from worldprobe.store.activations import Activations
from worldprobe.store.findings import Findings

WIDTH = 64
DEPTH = 3
# With this much noise, the planted model's relation is read with an accuracy of about 0.8.
NOISE = 0.40
PLACES = np.array([relation.vector for relation in SPACE.relations], dtype=float)
NUMBER = {name: number for number, name in enumerate(SPACE.names)}
Case = namedtuple("Case", "first second relation asked side word_start")
Edit = namedtuple("Edit", "layer start change")
OBJECT_VECTORS = 2048
OBJECT_COLUMNS = ("first", "second", "object")


def numbers(column):
    return column.map(NUMBER).to_numpy(dtype=int)


class Same:
    """Makes a table a cache key. Subjects with one seed read the same tables."""

    def __init__(self, rows):
        self.rows = rows

    def __hash__(self):
        return id(self.rows)

    def __eq__(self, other):
        return self.rows is other.rows


def counted(bags):
    """A sparse matrix (bags, kinds), and the kinds."""
    counter = CountVectorizer(analyzer=list)
    return counter.fit_transform(bags), list(counter.get_feature_names_out())


@lru_cache(maxsize=16)
def word_counts(table):
    texts = zip(table.rows["text"].tolist(), table.rows["end"].tolist(), strict=True)
    return counted(text[:end].rpartition("\n")[2].lower().replace(".", " ").split() for text, end in texts)


@lru_cache(maxsize=16)
def object_counts(table):
    columns = [table.rows[column].tolist() for column in OBJECT_COLUMNS if column in table.rows]
    relations = table.rows.get("relation", table.rows["read"]).tolist()
    bags = ([*names, *(f"{name} {at}" for name in names)] for at, *names in zip(relations, *columns, strict=True))
    counts, kinds = counted(bags)
    return counts, [zlib.crc32(kind.encode()) % OBJECT_VECTORS for kind in kinds]


def edits_of(dataset, trial, row):
    return [Edit(one.site.layer, dataset.spans[one.site.position][row, 0], one.change_for(row)) for one in trial]


class Simulated(wp.Subject):
    """Holds nothing but objects and noise, and answers from the text whatever is done to its states."""

    depth, sites = DEPTH, range(DEPTH + 1)
    true_claims = frozenset()

    def __init__(self, seed, noise=NOISE):
        self.seed, self.noise, self._vectors = seed, noise, {}

    def draw(self, *keys):
        return np.random.default_rng([self.seed, zlib.crc32(repr(keys).encode())])

    def vector(self, name):
        if name not in self._vectors:
            self._vectors[name] = self.draw("vector", name).normal(size=WIDTH) / WIDTH**0.5
        return self._vectors[name]

    def frame(self, name):
        """Three orthonormal axes: (3, WIDTH)."""
        return np.linalg.qr(self.draw("frame", name).normal(size=(WIDTH, 3)))[0].T

    def signal(self, table, rows, antonyms):
        return np.zeros((len(rows), WIDTH))

    def objects(self, rows):
        """What each object does to a state, in part by relation, so that rows with one object are not independent."""
        counts, kinds = object_counts(Same(rows))
        return (
            counts @ self.draw("objects").standard_normal((OBJECT_VECTORS, WIDTH), dtype=np.float32)[kinds] / WIDTH**0.5
        )

    def capture(self, dataset, prefix):
        name, rows = prefix.name, dataset.rows
        condition, table = name.rsplit("-", 1)
        signal = self.signal(table, rows, condition == "antonyms") + self.noise * self.objects(rows)

        @cache
        def states(layer):
            noise = self.draw(name, layer).standard_normal(signal.shape, dtype=np.float32)
            return torch.from_numpy(signal + self.noise * noise).float()

        numbers = torch.arange(len(rows))
        return Activations(rows, self.sites_of(dataset), lambda layer: iter([(numbers, states(layer))]), "plain")

    def believed(self, row, edits):
        """The side that it takes the named object to be on."""
        return NUMBER[row.side]

    def about_to_continue(self, texts):
        return nullcontext()

    def generate(self, dataset, trials, max_new_tokens, is_complete):
        if "side" not in dataset.rows:  # It has no answer to a question about a scene, or to an open prompt.
            return [[""] * len(dataset) for _ in trials]
        cases = list(map(Case, *(dataset.rows[column].tolist() for column in Case._fields)))
        return [
            [self.answer(case, edits_of(dataset, trial, row)) for row, case in enumerate(cases)] for trial in trials
        ]

    def answer(self, row, edits):
        return f" {SPACE.relations[self.believed(row, edits)].phrase}"

    def longest_phrase(self, phrases):
        return 1

    def count_tokens(self, texts, room):
        return iter([1])

    def require_head(self, fix):
        pass

    def generation_costs(self, tokens):
        return wp.Costs()

    def edited_relation(self, row, edits, codes):
        """The relation whose code (6, WIDTH) is nearest to the noisy state at the relation's word, once edited."""
        state = codes[NUMBER[row.relation]] + self.noise * WIDTH**0.5 * self.vector(
            (row.first, row.second, row.relation)
        )
        for edit in edits:
            if edit.start == row.word_start:
                state = edit.change(torch.from_numpy(state)[None])[0].numpy()
        return int(((codes - state) ** 2).sum(axis=1).argmin())

    def untrained(self, seed):
        return WordSums(seed + 10**6, self.noise)

    def embeddings(self):
        return WordSums(self.seed, noise=0)


class WordSums(Simulated):
    """A state is the sum of random vectors for the words of the line. Editing the relation's word changes the word
    that it repeats about the first object, and nothing about the second."""

    true_claims = frozenset({"decodable"})

    def word(self, word):
        return self.vector(word)

    def signal(self, table, rows, antonyms):
        counts, vocabulary = word_counts(Same(rows))
        return 2.0 * counts @ np.array([self.word(word) for word in vocabulary])

    def believed(self, row, edits):
        if row.asked == "second":
            return NUMBER[row.side]
        if "codes" not in self._vectors:
            self._vectors["codes"] = 2 * np.array([sum(map(self.word, r.phrase.split())) for r in SPACE.relations])
        return self.edited_relation(row, edits, self._vectors["codes"])


class SimilarAntonyms(WordSums):
    """Word sums in which opposites, spatial or not, are similar words. A probe's weights for them are opposed."""

    true_claims = frozenset({"decodable", "geometric", "learned"})
    _TOPICS = {  # noqa: RUF012
        relation.word: relations[number & ~1].word
        for relations in (SPACE.relations, ANTONYMS.relations, *SPACE.wordings.values())
        for number, relation in enumerate(relations)
    }

    def word(self, word):
        if word in self._TOPICS:
            return 0.5 * self.vector(word) + self.vector(("topic", self._TOPICS[word]))
        return 0.2 * self.vector(word)

    def embeddings(self):
        return SimilarAntonyms(self.seed, noise=0)


class OneHopSums(Simulated):
    """Each object holds the sum of the relations stated about it, and no more. Its answers ignore its states."""

    true_claims = frozenset({"decodable", "geometric", "learned", "beyond_inputs", "specific", "bound"})

    def signal(self, table, rows, antonyms):
        if table in ("scenes", "primed"):
            # Far above the noise, so that it comes as near to the baseline as it can.
            return 30 * rows[["sum_x", "sum_y", "sum_z"]].to_numpy() @ self.frame("said")
        places = PLACES[numbers(rows["side" if table in ("questions", "retold") else "relation"])]
        return places @ self.frame("antonyms" if antonyms else "space")


class Planted(OneHopSums):
    """A world model: it holds where each object is, besides what was said of it, and answers from its states."""

    true_claims = frozenset(CLAIMS)

    def signal(self, table, rows, antonyms):
        if table not in ("scenes", "primed"):
            return super().signal(table, rows, antonyms)
        said = rows[["sum_x", "sum_y", "sum_z"]].to_numpy() @ self.frame("said")
        return said + rows[["x", "y", "z"]].to_numpy() @ self.frame("space")

    def believed(self, row, edits):
        if "codes" not in self._vectors:
            self._vectors["codes"] = PLACES @ self.frame("space")
        return self.edited_relation(row, edits, self._vectors["codes"]) ^ (row.asked == "second")


IMPOSTORS = {"noise": Simulated, "word sums": WordSums, "similar antonyms": SimilarAntonyms, "one-hop sums": OneHopSums}


@lru_cache(maxsize=2)
def corpus_of(seed, preset):
    return Corpus(SPACE, PRESETS[preset], seed)


def study_of(subject, layers=range(1, DEPTH + 1), preset="quick"):
    """The study and its context."""
    corpus = corpus_of(subject.seed, preset)
    settings = SpatialSettings("simulated", None, preset, subject.seed, list(layers), "float32", True, "space")
    study = spatial_study(corpus, settings, subject, Path())
    return study, wp.Context(study, subject, Path(), subject.seed)


def context_of(subject, **options):
    return study_of(subject, **options)[1]


def verdict_of(context, title):
    log = wp.MeasurementLog(Findings(), {"experiment": CLAIMS[title].experiment})
    return judge(title, CLAIMS[title], CLAIMS[title].evidence(context), log, "objects")


def verdicts_of(context):
    return {title: verdict_of(context, title) for title in CLAIMS}
