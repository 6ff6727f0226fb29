"""Each table's truth is checked against a reading of its text that shares no code with the worlds."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

from tests.space import OBJECTS, PAPER_OBJECTS, SPACE
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.inputs.questions import named_relation, worked_examples
from worldprobe.papers.spatial.inputs.scenes import object_pairs, scenes
from worldprobe.papers.spatial.presets import PRESETS

STEPS = {
    "above": (0, 1, 0),
    "below": (0, -1, 0),
    "to the left of": (-1, 0, 0),
    "to the right of": (1, 0, 0),
    "in front of": (0, 0, 1),
    "behind": (0, 0, -1),
}
PHRASE = "|".join(STEPS)
CORPUS = Corpus(SPACE, PRESETS["quick"], seed=0)


def facts(text):
    return re.findall(rf"The (\w+) is ({PHRASE}) the (\w+)\.", text)


def solve(text):
    """Each object's position, up to a shift, once any move is made."""
    stated = facts(text)
    names = sorted({name for a, _, b in stated for name in (a, b)})
    equations = np.array([[(name == a) - (name == b) for name in names] for a, _, b in stated])
    steps = np.array([STEPS[phrase] for _, phrase, _ in stated])
    solution, _, rank, _ = np.linalg.lstsq(equations, steps)
    assert rank == len(names) - 1
    np.testing.assert_allclose(equations @ solution, steps, atol=1e-9)
    places = dict(zip(names, solution, strict=True))
    for mover, phrase, anchor in re.findall(rf"the (\w+) is moved, and now it is ({PHRASE}) the (\w+)", text):
        places[mover] = places[anchor] + STEPS[phrase]
    return places


def test_the_objects_are_enough_and_no_split_shares_one():
    assert len(set(PAPER_OBJECTS)) == len(PAPER_OBJECTS) == 52
    assert len(set(OBJECTS)) == len(OBJECTS) >= 150
    assert sorted(name for names in CORPUS.objects.values() for name in names) == sorted(OBJECTS)
    assert not set(re.findall(r"\w+", worked_examples(SPACE))) & {*OBJECTS, *PAPER_OBJECTS}
    for rows in (CORPUS.statements, CORPUS.questions):
        for split, part in rows.groupby("split"):
            assert {*part["first"], *part["second"]} <= set(CORPUS.objects[split])
        assert len({*rows.query("split == 'test'")[["first", "second"]].to_numpy().ravel()}) >= 30


@pytest.mark.parametrize("table", ["statements", "continued", "mentions"])
def test_sentences_carry_their_objects_positions(table):
    for row in getattr(CORPUS, table).itertuples():
        places = solve(row.text)
        assert places[row.first] - places[row.second] == pytest.approx((row.x, row.y, row.z))
        if table != "statements":
            assert places[row.third] - places[row.second] == pytest.approx((row.third_x, row.third_y, row.third_z))
        if table == "mentions":
            assert row.text[row.start : row.end] == (row.second if row.read == "second" else row.first)
            assert ("." in row.text[: row.start]) == (row.read != "first mention")


def test_there_are_twelve_composed_relations_and_compass_words_hide_their_parts():
    composites = {composite.phrase: composite.vector for composite in SPACE.composites()}
    assert len(composites) == len(set(composites.values())) == 12
    assert composites["diagonally above and to the left of"] == (-1, 1, 0)
    assert composites["diagonally below and behind"] == (0, -1, -1)
    for row in CORPUS.composed.query("vocabulary == 'diagonals'").itertuples():
        assert (row.x, row.y) == (1 if "east of" in row.text else -1, 1 if " north" in row.text else -1)
        assert not re.search(PHRASE, row.text)


def test_questions_and_worked_examples_have_the_right_answers():
    examples = worked_examples(SPACE).splitlines()
    phrases = {relation.name: relation.phrase for relation in SPACE.relations}
    asked = [f"{row.text.splitlines()[-1]} {phrases[row.side]}" for row in CORPUS.questions.itertuples()]
    for line in examples + asked:
        places, (name, answer) = solve(line), re.search(rf"So the (\w+) is ({PHRASE})", line).groups()
        assert 2 * places[name] == pytest.approx(STEPS[answer])
    assert Counter(facts(line)[0][1] for line in examples) == Counter(list(STEPS))
    reversed_steps = [STEPS[facts(line)[0][1]] for line in examples if f"So the {facts(line)[0][2]} " in line]
    assert np.abs(reversed_steps).sum(axis=0).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (" to the left of", "left"),
        (" in front", "front"),
        (" Above, not below", "above"),
        (" upright and bright", None),
        (" red. It is above", None),
        ("\nThe cup is above", None),
    ],
)
def test_an_answer_is_its_first_whole_relation_word(answer, named):
    assert named_relation(answer, SPACE.relations) == named


@given(st.integers(0, 2**31 - 1))
@settings(max_examples=8, derandomize=True, deadline=None)
def test_scenes_say_where_their_objects_are(seed):
    rows = scenes(SPACE, {"test": OBJECTS[:12]}, {"test": 12}, seed)
    for pair in object_pairs(SPACE, rows).itertuples():
        row = rows.iloc[pair.a]
        places, stated = solve(row.text), facts(row.text)
        assert row.text[row.start :] == pair.first
        assert places[pair.first] - places[pair.second] == pytest.approx((pair.x, pair.y, pair.z))
        assert any((pair.x, pair.y, pair.z))
        assert pair.dimensions == 3 or pair.z == 0
        if pair.read == "still":
            names, together = list(places), {frozenset((a, b)) for a, _, b in stated}
            hops = shortest_path(np.array([[{a, b} in together for a in names] for b in names], dtype=float))
            assert pair.hops == hops[names.index(pair.first), names.index(pair.second)]
            said = sum(np.array(STEPS[how]) * ((a == pair.first) - (b == pair.first)) for a, how, b in stated)
            assert said.tolist() == [row.sum_x, row.sum_y, row.sum_z]


def test_scenes_come_in_every_size_with_a_distractor_in_any_place():
    still = CORPUS.scenes.query("read == 'still'").drop_duplicates("scene")
    assert set(still["size"]) == {2, 3, 4, 5, 6}
    told = [re.findall(r"[^.]+\.", text) for text in still.query("size == 6")["text"]]
    assert {next(at for at, one in enumerate(sentences) if not facts(one)) for sentences in told} == set(range(6))
