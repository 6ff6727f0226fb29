"""How the tokens of unequal texts are matched."""

import pytest
import torch

import worldprobe as wp
from tests import handset
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.span_parts import aligned_groups
from worldprobe.core.context import Context
from worldprobe.core.span_swaps import SpanInterchange
from worldprobe.core.task_loss import task_loss
from worldprobe.subjects.models import model_subject


def masks(rows, marks):
    return torch.tensor([[mark in marks for mark in row] for row in rows])


def test_tokens_are_matched_by_their_place_in_or_after_a_span():
    rows = ["..AA.B..", ".B..A.__"] * 20
    first, second = aligned_groups(masks(rows, ".AB"), [masks(rows, "A"), masks(rows, "B")], torch.ones(40).bool())[:2]
    matched = {0: 0, 3: 4, 5: 1, 6: 2, 7: 5}
    assert {(one, other) for one in range(8) for other in range(6) if first[one] == second[other]} == {*matched.items()}
    assert second[6:].tolist() == [-1, -1]


def test_a_place_that_few_texts_have_joins_its_neighbour():
    rows = [".AA.__"] * 30 + [".AAAA."]
    groups = aligned_groups(masks(rows, ".A"), [masks(rows, "A")], torch.ones(31).bool())
    assert groups[-1, 1:4].tolist() == [groups[0, 1]] * 3 and groups[-1, 4] == groups[0, 2]


def test_a_whole_span_is_swapped_with_a_donor_of_another_length(tmp_path):
    """At layer 0 of a model with no position embeddings, that is the same as writing the donor's words."""
    lm, table = handset.copier("n"), handset.prompts(80)
    texts = (table["phrase"] + " ?").tolist()
    data = wp.Dataset(texts, {"n": table["n"]}, spans={"phrase": [(0, len(text) - 2) for text in texts]})
    context = Context(wp.Study("swap", data, controls={}), model_subject(lm), tmp_path, 0)
    loss = task_loss(context, wp.answer_loss(lambda truth: handset.quarter(truth["n"])))
    swaps = SpanInterchange(context.model, "n", loss, OwnPart.of(context, "n"), "phrase")
    written, answers = [], []
    for row, donor in zip(swaps.pairs["test"].rows.tolist(), swaps.pairs["test"].donors[:, 0].tolist(), strict=True):
        own, theirs = (table["phrase"][at].split() for at in (row, donor))
        written.append(" ".join([*(theirs[:1] * len(own) + theirs)[-len(own) :], "?"]))
        answers.append(handset.quarter(table["n"][donor]))
    with torch.no_grad():
        found = swaps.whole_site_losses("test", 0).donor
    assert found.tolist() == pytest.approx((-wp.score(lm, written, answers)).tolist(), abs=1e-3)
