from collections import Counter

import pytest

from tests.relation_files import CHINESE, FIVE_AXES, SHORT, saved
from worldprobe import Contrast, InputError
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.inputs.questions import named_relation, worked_examples
from worldprobe.papers.spatial.inputs.relation_files import load_world, shipped_worlds
from worldprobe.papers.spatial.presets import PRESETS


@pytest.mark.parametrize("name", ["compass", "space", "time"])
def test_a_shipped_world_has_enough_unseen_objects_for_verdicts(name):
    corpus = Corpus(load_world(name), PRESETS["quick"], seed=0)
    assert name in shipped_worlds()
    for rows in (corpus.statements, corpus.questions):
        tested = {*rows.query("split == 'test'")[["first", "second"]].to_numpy().ravel()}
        assert len(tested) >= Contrast.fewest_clusters
        assert not tested & {name for example in corpus.world.examples for name in example.pair}


def test_a_phrase_is_named_by_what_sets_it_apart(tmp_path):
    world = load_world(saved(tmp_path, FIVE_AXES))
    assert world.names[:6] == ["left", "right", "above", "below", "older", "newer"]
    assert [relation.vector for relation in world.relations[6:9]] == [
        (0, 0, 0, 1, 0),
        (0, 0, 0, -1, 0),
        (0, 0, 0, 0, 1),
    ]
    assert len({composite.vector for composite in world.composites()}) == 40
    assert Counter((one.relation // 2, one.asks_second) for one in world.examples) == Counter(
        (axis, second) for axis in range(5) for second in (False, True)
    )


def test_a_language_with_no_spaces_and_another_word_order(tmp_path):
    world = load_world(saved(tmp_path, CHINESE))
    corpus, opposite = (
        Corpus(world, PRESETS["smoke"], 0),
        {"左边": "右边", "右边": "左边", "=上面": "NA", "NA": "=上面"},
    )
    for row in corpus.questions.itertuples():
        a, b = (row.first, row.second) if row.asked == "first" else (row.second, row.first)
        assert row.text.splitlines()[-1] == f"{row.first}在{row.second}的{row.relation}。所以{a}在{b}的"
        assert row.text[row.word_start : row.word_end] == row.relation
        assert row.side == (row.relation if row.asked == "first" else opposite[row.relation])
    for row in corpus.scenes.query("read != 'end'").itertuples():
        assert row.text[row.start : row.end] == row.object
    assert " " not in worked_examples(world) + "".join(corpus.scenes["text"]) + "".join(corpus.mentions["text"])
    assert [named_relation(text, world.relations) for text in ("最右边的", "里。左边")] == ["右边", None]


def test_a_file_as_windows_saves_it_is_the_same_world(tmp_path):
    clean = load_world(saved(tmp_path, SHORT))
    typed = SHORT.replace("objects", "Objects").replace('"above"', '" above "').replace("\n", "\r\n")
    (tmp_path / "mine.toml").write_bytes(typed.encode("utf-8-sig"))
    assert load_world(tmp_path / "mine.toml") == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHORT.replace("objects", "objets"), "no key 'objets' in mine.toml. Did you mean objects?"),
        (SHORT.replace("phrases", "phrase", 1), r"in axes\[1\] of mine.toml. Did you mean phrases?"),
        (SHORT.replace('"above", ', ""), r"axes\[2\].phrases has 1 entries. Give 2"),
        (SHORT.replace('"above"', "“above”"), "line 8.* straight quotes"),
        (SHORT.replace('"above"', '"on the *left* side of"'), "second relation 'left'"),
        (SHORT.replace('"above"', '"*above"'), "one pair of stars"),
        (SHORT.replace('"arrow"', '"Anchor"'), "'anchor' twice"),
        (SHORT.replace('"arrow"', "7"), r"objects\[2\] is 7. Give text"),
        (SHORT.replace('"anchor", "arrow", "axe", ', ""), "has 9 entries"),
        (SHORT + 'antonyms = ["older than", "newer than"]', "antonyms on 1 of its 2"),
        (SHORT + 'coordinate = "w"', "Choose from: x, y, z"),
        (SHORT + '[templates]\nstatement = "{frist} is {phrase} {second}."', "Did you mean first?"),
        (SHORT + '[templates]\nstatement = "{first} is {phrase}."', "each of"),
        (SHORT + '[templates]\nstatement = "{first} is {phrase} {second}"', "full stop"),
        (SHORT + '[templates]\nstatement = "{phrase} {second} is {first}."', "under shapes"),
        (SHORT.split("[[")[0], "has no axes"),
    ],
    ids=lambda value: value[:30] if len(value) < 80 else "",
)
def test_a_slip_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_world(saved(tmp_path, content))
