"""Answers that go on from a capture of the same prompts."""

import pytest
import torch

import worldprobe as wp
from tests.language.reference import counting_work, distinct_prefixes, greedy, ids
from tests.space import SPACE
from worldprobe.papers.spatial.inputs.questions import questions
from worldprobe.subjects.language import capture, unedited
from worldprobe.subjects.language.subject import language_subject

TEXTS = questions(SPACE, {"test": [("cup", "book"), ("lamp", "chair")]})["text"].tolist()
ASKED = TEXTS[1::3]


@pytest.fixture
def subject(lm, monkeypatch):
    """Its captures have several batches, and its prefix tree has been checked."""
    monkeypatch.setattr(capture, "pack_tokens", lambda _: 40)
    wp.generate(lm, TEXTS[:1], 30)
    return language_subject(lm)


def answers(subject, texts, tokens):
    return subject.generate(wp.Dataset(texts), [[]], tokens)[0]


def tokens_run(subject, texts):
    with counting_work(subject.lm) as work:
        answers(subject, texts, 1)
    return work[1]


@pytest.mark.parametrize(
    ("sites", "held_bytes", "saved"), [(None, 2**30, "all"), (None, 1, "some"), ([1, 4], 2**30, "none")]
)
def test_answers_go_on_from_a_capture_of_every_layer(subject, sites, held_bytes, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(unedited, "HELD_BYTES", held_bytes)
    lm = subject.lm
    with subject.about_to_continue(ASKED):
        subject.capture(wp.Dataset(TEXTS, sites=sites), tmp_path / "texts")
        run = tokens_run(subject, ASKED)
        assert answers(subject, ASKED, 4) == [greedy(lm, ids(lm, text), 4) for text in ASKED]
    whole = distinct_prefixes([ids(lm, text) for text in ASKED])
    assert {0: "all", whole: "none"}.get(run, "some") == saved
    assert run <= whole


def test_a_capture_is_the_same_whether_or_not_its_work_is_kept(subject, tmp_path):
    alone = subject.capture(wp.Dataset(TEXTS), tmp_path / "alone")
    assert tokens_run(subject, ASKED) == distinct_prefixes([ids(subject.lm, text) for text in ASKED])
    with subject.about_to_continue(ASKED):
        kept = subject.capture(wp.Dataset(TEXTS), tmp_path / "kept")
    assert all(torch.equal(kept[layer], alone[layer]) for layer in alone.sites)


def test_what_a_capture_left_makes_room_for_later_prompts(subject, tmp_path, monkeypatch):
    monkeypatch.setattr(unedited, "HELD_BYTES", 1)
    with subject.about_to_continue(ASKED):
        subject.capture(wp.Dataset(TEXTS), tmp_path / "texts")
    later = ["The lamp is behind the cup. So the cup is"]
    assert tokens_run(subject, later) > 0
    assert tokens_run(subject, later) == 0
