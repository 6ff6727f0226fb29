"""A language model as a subject, against hooks on the plain model."""

import pytest
import torch

import worldprobe as wp
from tests.tiny import tiny_model
from worldprobe.analysis import Add
from worldprobe.subjects.language.subject import language_subject

TEXTS = ["The cup is above the book", "The lamp is below it"]


@pytest.mark.parametrize(("position", "tokens"), [(-1, slice(-1, None)), (1, slice(1, 2)), (None, slice(None))])
def test_each_row_gets_its_own_change_at_the_site(position, tokens):
    lm, vectors = tiny_model(), torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    intervention = wp.Intervention(wp.Site(2, position), [Add(vector) for vector in vectors])
    ours = language_subject(lm).run(wp.Dataset(TEXTS), [intervention])
    for text, vector, logits in zip(TEXTS, vectors, ours, strict=True):

        def add(module, inputs, output, vector=vector):
            output[0, tokens] += vector

        with lm.model.base_model.layers[1].register_forward_hook(add), torch.no_grad():
            expected = lm.model(**lm.tokenizer(text, return_tensors="pt")).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, language_subject(lm).run(wp.Dataset(TEXTS)), atol=1e-3)


def test_a_position_that_is_not_there_is_refused():
    subject = language_subject(tiny_model())
    for position, message in [(99, "no position 99"), ("noun", "no span 'noun'")]:
        with pytest.raises(wp.InputError, match=message):
            subject.run(wp.Dataset(TEXTS), [wp.Intervention(wp.Site(1, position), torch.neg)])
