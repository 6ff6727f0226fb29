"""The log-probabilities of a fixed set of answers after each prompt, under that prompt's edits."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change, RowChanges
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError, quoted
from worldprobe.subjects.language.generation import next_logits
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Prompt
from worldprobe.subjects.language.resuming import Resumption
from worldprobe.subjects.language.tokens import Text, Tokens, decode_continuation, encode, encode_rendered, render
from worldprobe.subjects.language.unedited import UneditedPasses

# Every prompt is continued by each beginning of an answer, so these bound the work and the memory.
_MOST_BEGINNINGS = 500
_MOST_WITH_A_GRADIENT = 16
_LOGITS_AT_ONCE = 1_024


class AnswerOutputs(NamedTuple):
    """The next token's `logits` (n, vocabulary), and the log-probabilities (n, 1 + answers) of whole `answers`.

    Their first column is that of giving none of them. So a row is a distribution, and can be averaged like logits.
    """

    logits: Tensor
    answers: Tensor


@dataclass(frozen=True, eq=False)
class _Repeated(RowChanges):
    """Each of the `changes`, so many `times` in turn."""

    changes: Sequence[Change]
    times: int

    def __len__(self) -> int:
        return len(self.changes) * self.times

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        return changed_rows(self.changes, states, rows // self.times)


def _warn_of_missing_space(prompt: Text, answers: Sequence[str]) -> None:
    """A missing space is no error, since an answer may be meant as the ending of the prompt's last word."""
    if isinstance(prompt, str) and all((prompt[-1] + answer[0]).encode().isalpha() for answer in answers):
        logging.getLogger("worldprobe").warning(
            "The answers are scored as the end of the prompt's last word, as in %s. For a new word, begin each with a "
            "space.",
            quoted(prompt.split()[-1] + answers[0]),
        )


def answer_tokens(lm: LanguageModel, prompt: Text, answers: Sequence[str]) -> list[Tokens]:
    """Returns each answer's tokens after the `prompt`, whose own tokens stay even where the two would merge."""
    _warn_of_missing_space(prompt, answers)
    (before,) = encode(lm, [prompt])
    rendered = render(lm, prompt, False)
    joined = encode_rendered(lm, [rendered._replace(whole=rendered.whole + answer) for answer in answers])
    found = []
    for answer, whole in zip(answers, joined, strict=True):
        tokens = whole.tokens[len(before.tokens) :]
        if whole.tokens[: len(before.tokens)] != before.tokens or not tokens:
            tokens = tuple(lm.tokenizer(answer, add_special_tokens=False)["input_ids"])
            if not tokens or decode_continuation(lm, before.tokens, tokens) != answer:
                raise InputError(
                    f"The answer {quoted(answer)} merges with the end of {quoted(before.text)}. End the prompts with "
                    "a whole word, and begin each answer with its space."
                )
        found.append(tokens)
    return found


def _next_token_scores(tokens: Tensor, outputs: Tensor | AnswerOutputs) -> Tensor:
    logits = outputs.logits if isinstance(outputs, AnswerOutputs) else outputs
    return logits[:, tokens] - logits.logsumexp(dim=1, keepdim=True)


class LongAnswers:
    """Sets of answers in which some have several tokens. While it holds any, a model's outputs are `AnswerOutputs`."""

    def __init__(self) -> None:
        self._answers: list[Tokens] = []
        self._beginnings: dict[Tokens, int] = {(): 0}

    def __bool__(self) -> bool:
        return bool(self._answers)

    @property
    def key(self) -> list[Tokens]:
        return self._answers

    @property
    def beginnings(self) -> int:
        """The number of ways in which each prompt is continued, the empty one too."""
        return len(self._beginnings)

    @property
    def room(self) -> int:
        """The most tokens that are put after a prompt."""
        return max(map(len, self._beginnings))

    def scorer(self, answers: Sequence[Tokens]) -> Callable[[Tensor | AnswerOutputs], Tensor]:
        """Returns a function from the outputs to the log-probabilities (b, len(answers)).

        Answers of one token need only the logits.
        """
        if all(len(tokens) == 1 for tokens in answers):
            return partial(_next_token_scores, torch.tensor(answers)[:, 0])
        beginnings = dict.fromkeys([*self._beginnings, *(one[:end] for one in answers for end in range(len(one)))])
        if len(beginnings) > _MOST_BEGINNINGS:
            raise InputError(
                f"To score all {len(answers):,} answers, each prompt would be continued in {len(beginnings):,} ways, "
                f"and the limit is {_MOST_BEGINNINGS}. Give fewer distinct answers, or only the first word of each."
            )
        self._beginnings = {tokens: number for number, tokens in enumerate(beginnings)}
        columns = slice(1 + len(self._answers), 1 + len(self._answers) + len(answers))
        self._answers += answers
        return lambda outputs: outputs.answers[:, columns]  # type: ignore[union-attr]

    def _answered(self, logits: Tensor) -> AnswerOutputs:
        """Scores the answers, given the `logits` (b * beginnings, vocabulary) after each beginning of each prompt.

        An answer's log-probability is the sum, over its tokens, of log softmax(logits after the tokens before)[token].
        """
        logits = logits.unflatten(0, (-1, len(self._beginnings)))
        parts = [
            (number, self._beginnings[tokens[:at]], token)
            for number, tokens in enumerate(self._answers)
            for at, token in enumerate(tokens)
        ]
        answer, beginning, token = torch.tensor(parts, device=logits.device).T
        each = logits[:, beginning, token] - logits.logsumexp(dim=2)[:, beginning]
        scores = each.new_zeros(len(logits), len(self._answers)).index_add(1, answer, each)
        rest = (1 - scores.exp().sum(dim=1, keepdim=True)).clamp_min(1e-7).log()
        return AnswerOutputs(logits[:, 0].clone(), torch.cat([rest, scores], dim=1))

    def after(
        self, lm: LanguageModel, prompts: Sequence[Prompt], unedited: UneditedPasses | None = None
    ) -> AnswerOutputs:
        together = max(1, _LOGITS_AT_ONCE // len(self._beginnings))
        parts = []
        for start in range(0, len(prompts), together):
            some = prompts[start : start + together]
            continued = [Prompt(tokens + beginning, edits) for tokens, edits in some for beginning in self._beginnings]
            parts.append(self._answered(*next_logits(lm, continued, unedited=unedited)))
        return AnswerOutputs(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def are_few(self) -> bool:
        """Whether the gradient of all of them fits in memory."""
        return len(self._beginnings) <= _MOST_WITH_A_GRADIENT

    def resumed(
        self, lm: LanguageModel, prompts: Sequence[Prompt], layer: int
    ) -> Callable[[Tensor, Sequence[Change]], AnswerOutputs]:
        """Returns a function that runs on, with the gradient, from each prompt's one edit in this `layer`."""
        count = len(self._beginnings)
        tokens = [prompt.tokens + beginning for prompt in prompts for beginning in self._beginnings]
        edited = [prompt.edits[0].positions for prompt in prompts for _ in range(count)]
        resumption = Resumption(lm, tokens, edited, layer, None)

        def resume(rows: Tensor, change: Sequence[Change]) -> AnswerOutputs:
            continued = (rows[:, None] * count + torch.arange(count)).flatten()
            return self._answered(resumption(continued, _Repeated(change, count)))

        return resume
