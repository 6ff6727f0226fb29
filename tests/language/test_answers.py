"""The ready-made losses, against plain forward passes."""

import pytest
import torch

import worldprobe as wp
from tests.marks import thorough
from tests.tiny import tiny_model
from worldprobe.analysis.changes import Add, ByRow
from worldprobe.core.answer_loss import AnswerLoss
from worldprobe.core.task_loss import TaskLoss
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.models import model_subject

THINGS = ["cup", "book", "lamp", "chair"]
SIDES = [" above", " below", " above the cup", " below a xylophone"]
TEXTS = [f"The {thing}{' is' * count}" for thing in THINGS for count in (1, 2, 3)]
NUMBERS = [number % 4 for number in range(12)]
ROWS = torch.arange(12)


def plain_score(lm, text, answer, push=None):
    """`push` is added to layer 2 at the prompt's last token."""
    prompt, whole = (lm.tokenizer(one)["input_ids"] for one in (text, text + answer))

    def edit(_, inputs):
        return (inputs[0].index_add(1, torch.tensor([len(prompt) - 1]), push[None, None]), *inputs[1:])

    hooks = [] if push is None else [lm.model.model.layers[2].register_forward_pre_hook(edit)]
    logits = lm.model(torch.tensor([whole])).logits[0].log_softmax(dim=1)
    for hook in hooks:
        hook.remove()
    return sum(logits[at - 1, whole[at]] for at in range(len(prompt), len(whole)))


def bound(lm, loss, truth=None):
    subject, data = model_subject(lm), wp.Dataset(TEXTS, truth or {"number": NUMBERS})
    return subject, data, TaskLoss(loss, subject, data)


@pytest.mark.parametrize("answers", [SIDES[:2] * 2, SIDES], ids=["one token", "several"])
def test_the_loss_under_an_edit_and_its_gradient_are_those_of_a_plain_pass(answers):
    lm, pushes = tiny_model(), torch.randn(12, 32).requires_grad_()
    subject, data, loss = bound(lm, wp.answer_loss(lambda truth: answers[truth["number"]]))
    donors = {"number": torch.tensor(NUMBERS).roll(1)}
    rows = zip(TEXTS, donors["number"], pushes, strict=True)
    wanted = -torch.stack([plain_score(lm, text, answers[number], push) for text, number, push in rows])
    (gradient,) = torch.autograd.grad(wanted.sum(), pushes)

    with torch.no_grad():
        outputs = subject.run(data, [wp.Intervention(wp.Site(2, "read"), ByRow(Add, pushes.detach()))])
    torch.testing.assert_close(loss(outputs, ROWS, donors), wanted.detach(), atol=1e-3, rtol=1e-4)
    with borrowed(lm.model), torch.enable_grad():
        resumed = loss(subject._resumed(data, wp.Site(2, "read"))(ROWS, list(map(Add, pushes))), ROWS, donors)
        torch.testing.assert_close(torch.autograd.grad(resumed.sum(), pushes)[0], gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", thorough("mamba")])
def test_a_difference_between_a_template_and_a_set_of_answers(family):
    lm, things = tiny_model(family), THINGS * 3
    subject, data, loss = bound(lm, wp.answer_difference(" {thing} is", lambda truth: SIDES), {"thing": things})
    with torch.no_grad():
        wrong = torch.tensor([[plain_score(lm, text, side) for side in SIDES] for text in TEXTS]).logsumexp(dim=1)
        right = torch.tensor([plain_score(lm, text, f" {thing} is") for text, thing in zip(TEXTS, things, strict=True)])
        torch.testing.assert_close(loss.true_loss(subject.run(data), ROWS), wrong - right, atol=1e-3, rtol=1e-4)


def test_an_answer_serves_truths_that_only_a_swap_makes():
    lm, truth = tiny_model(), {"one": [0, 1] * 6, "other": [0, 1] * 6}
    subject, data, loss = bound(lm, wp.answer_loss(lambda truth: SIDES[2 * truth["one"] + truth["other"]]), truth)
    with torch.no_grad():
        found = loss.exchanged_loss(subject.run(data), ROWS, "one")
        assert found[0] == pytest.approx(-float(plain_score(lm, TEXTS[0], SIDES[2])), abs=1e-3)


def test_listed_answers_follow_the_target_that_settles_them(caplog):
    lm, answers = tiny_model(), AnswerLoss(tuple(SIDES[number % 2] for number in NUMBERS))
    for truth, moves in [
        ({"row": list(range(12)), "number": NUMBERS}, {"row": False, "number": True}),
        ({"third": [row // 4 for row in range(12)]}, {"third": False}),
    ]:
        subject, data, loss = bound(lm, answers, truth)
        outputs = subject.run(data)
        own = loss.true_loss(outputs, ROWS)
        torch.testing.assert_close(own, -wp.score(lm, TEXTS, answers.right), atol=1e-3, rtol=1e-4)
        assert {name: not own.equal(loss.exchanged_loss(outputs, ROWS, name)) for name in truth} == moves
    assert "No one target settles the answer" in caplog.text


@pytest.mark.thorough
def test_answers_of_several_tokens_go_through_a_whole_study(tmp_path):
    texts = [
        f"The {one} is{' not' * count} by the {other} and" for one in THINGS for other in THINGS for count in range(6)
    ]
    truth, loss = {"thing": [text.split()[1] for text in texts]}, wp.answer_loss(" the {thing}")
    results = wp.examine(tiny_model(), texts, truth, spans={"thing": [(4, 7)] * 96}, loss=loss, sites=[1], out=tmp_path)
    assert results.verdicts["thing_decodable"]["verdict"] == "supported"
    # Random weights do not answer.
    assert {results.verdicts[f"thing_{claim}"]["verdict"] for claim in ("needed", "steerable")} == {"inconclusive"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (" {colour}", "no target 'colour' for the template"),
        (lambda truth: truth["number"], r"the answer is \[0\]"),
        (lambda truth: [], r"the answer is \[\]"),
        (lambda truth: SIDES[:2][truth["number"]], "fails for the truth {'number': 2}"),
        (lambda truth: [f" q{number}q{number}" for number in range(300)], "the limit is 500"),
    ],
)
def test_refusals(answer, message):
    with pytest.raises(wp.InputError, match=message):
        bound(tiny_model(), wp.answer_loss(answer))


def test_a_module_has_no_answers():
    with pytest.raises(wp.InputError, match="does not continue a text"):
        net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
        wp.examine(net, torch.randn(40, 2), {"x": torch.randn(40)}, loss=wp.answer_loss(" {x}"), dry_run=True)
