"""The log-probabilities of a fixed set of answers after each question."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError, quoted
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.language.answers import AnswerOutputs, LongAnswers
from worldprobe.subjects.language.tokens import Text, Tokens


def answer_tokens(network: Conditioned, prompt: Text, answers: Sequence[str]) -> list[Tokens]:
    """Returns the tokens of each answer, as it continues the `prompt`."""
    (alone,) = network.questions([prompt])
    answered = network.questions([prompt] * len(answers), answers)
    for answer, question in zip(answers, answered, strict=True):
        if question.text.tokens != alone.text.tokens or content_key(question.context) != content_key(alone.context):
            raise InputError(
                f"The answer {quoted(answer)} merges with what comes before it. End that with a whole word, and begin "
                "each answer with its space."
            )
    return [question.answer for question in answered]


class AnswersByPass(LongAnswers):
    """Each beginning of an answer takes a pass of its own."""

    def after_each(self, logits_after: Callable[[Tokens], Tensor]) -> AnswerOutputs:
        """`logits_after` gives (n, vocabulary), for the questions continued by these tokens."""
        return self._answered(torch.stack(list(map(logits_after, self._beginnings)), dim=1).flatten(0, 1))
