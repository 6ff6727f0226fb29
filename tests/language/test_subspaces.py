"""Training a swap on a language model, from its cached prefix, against plain hooks and autograd."""

import pytest
import torch
from torch.testing import assert_close

import worldprobe as wp
from worldprobe.analysis.changes import Swap
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.language import subject as language

TEXTS = ["The cup is above the pen", "The cup is left of the book", "A key", "The cup is above the lamp and the box"]


@pytest.mark.parametrize("uses_tree", [True, False])
@pytest.mark.parametrize("steps", [None, 40])
@pytest.mark.parametrize("layer", [0, 1, -1])
def test_outputs_and_gradient_equal_those_of_plain_hooks(tiny_folder, uses_tree, steps, layer, monkeypatch):
    lm = wp.load_model(tiny_folder)
    layer, tokens = layer % (lm.depth + 1), [tuple(lm.tokenizer(text)["input_ids"]) for text in TEXTS]
    edited = [
        range(len(own) - back, len(own) - back + 1) for own, back in zip(tokens, (1, 3, len(tokens[2]), 2), strict=True)
    ]
    words = [
        lm.tokenizer(text, return_offsets_mapping=True)["offset_mapping"][at.start]
        for text, at in zip(TEXTS, edited, strict=True)
    ]
    subject = language.language_subject(lm)
    subject.network.steps = steps
    if not uses_tree:
        monkeypatch.setattr(language, "tree_fault", lambda *_: "this test asks for plain passes")
    basis, donors = torch.randn(lm.width, 2).div(8).requires_grad_(), torch.randn(3, lm.width)
    rows = torch.tensor([0, 2, 3])
    with borrowed(lm.model):
        resume = subject._resumed(wp.Dataset(TEXTS, spans={"word": words}), wp.Site(layer, "word"))
        resume(torch.tensor([1, 2]), Swap(basis, donors[:2]))
        with torch.enable_grad():
            found = resume(rows, Swap(basis, donors))
    for row, donor, logits in zip(rows, donors, found, strict=True):

        def swap(_, states, donor=donor, at=edited[row].start):
            return states + (torch.arange(states.shape[1]) == at)[:, None] * ((donor - states) @ basis @ basis.T)

        with lm._blocks.visiting(swap, [layer]):
            wanted = lm.model(torch.tensor([tokens[row]])).logits[0]
        logits, wanted = (logits[: len(wanted)], wanted) if steps else (logits, wanted[-1])
        assert_close(logits, wanted, atol=1e-4, rtol=1e-4)
        gradients = [torch.autograd.grad(one[..., 5].sum(), basis, retain_graph=True)[0] for one in (logits, wanted)]
        assert_close(*gradients, atol=1e-4, rtol=1e-3)
