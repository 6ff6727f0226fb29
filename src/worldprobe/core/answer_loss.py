"""Ready-made losses for a language model. Each finds the right answer from the truth, so that it can score a swap."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.core.targets import Target, plain_values
from worldprobe.core.templates import Template, slot_text
from worldprobe.errors import InputError, as_list, listed

Answer = str | Callable[[Mapping[str, Any]], str | Sequence[str]]
"""A template over the targets, or a function of one example's truth that gives a text or several."""

_MOST_TRUTHS = 2_000_000


@runtime_checkable
class ScoresAnswers(Protocol):
    """A subject that continues a text."""

    def answer_scorer(self, examples: Dataset, answers: Sequence[str]) -> Callable[[Any], Tensor]:
        """A function from the outputs of `run` to the log-probabilities (b, len(answers)) of these continuations."""


class _Truth(Mapping[str, Any]):
    """One example's truth as plain values. It adds each target that is asked for to those that are `read`."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        self._values = values
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _plain_rows(targets: Mapping[str, Target], truth: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    columns = [plain_values(target, truth[name]) for name, target in targets.items()]
    return [dict(zip(targets, row, strict=True)) for row in zip(*columns, strict=True)]


def _filled(template: Template, truth: Mapping[str, Any]) -> str:
    return template.fill({slot: slot_text(slot, truth, "target") for slot in template.slots})


class _AnswersByTruth:
    """The texts that an `answer` gives for any truth that a swap among the `rows` can make."""

    def __init__(self, answer: Answer, rows: Sequence[Mapping[str, Any]]) -> None:
        self._function = partial(_filled, Template.of(answer)) if isinstance(answer, str) else answer
        read: set[str] = set()
        for row in rows:
            self._texts_for(_Truth(row, read))
        self._names = [name for name in rows[0] if name in read]
        self._texts = {self._key(rows[0]): self._texts_for(rows[0])}
        for swapped in self._names:
            others = {tuple(row[name] for name in self._names if name != swapped): row for row in rows}
            values = dict.fromkeys(row[swapped] for row in rows)
            if len(others) * len(values) > _MOST_TRUTHS:
                raise InputError(
                    f"The answer depends on {listed(self._names)}, whose values can be swapped in more than "
                    f"{_MOST_TRUTHS:,} ways. Round them, or give fewer examples."
                )
            for row, value in product(others.values(), values):
                truth = {**row, swapped: value}
                self._texts[self._key(truth)] = self._texts_for(truth)

    def _key(self, truth: Mapping[str, Any]) -> tuple:
        return tuple(truth[name] for name in self._names)

    def _texts_for(self, truth: Mapping[str, Any]) -> tuple[str, ...]:
        try:
            texts = as_list(self._function(truth))
        except InputError:
            raise
        except Exception as error:  # The user's code can fail in any way.
            raise InputError(
                f"The answer fails for the truth {dict(truth)} ({type(error).__name__}: {error}). It must also serve "
                "a truth in which one target has another example's value."
            ) from error
        if not texts or not all(isinstance(text, str) and text for text in texts):
            raise InputError(
                f'For the truth {dict(truth)}, the answer is {texts!r}. Return a text such as " Paris", or a list of '
                "one or more."
            )
        return tuple(dict.fromkeys(texts))

    @property
    def every(self) -> list[str]:
        return [text for texts in dict.fromkeys(self._texts.values()) for text in texts]

    def of(self, truth: Mapping[str, Any], example: int) -> tuple[str, ...]:
        return self._texts[self._key(truth)]


class _OwnAnswers:
    """Answers in which each example keeps its own text, whatever the truth."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.every = list(texts)

    def of(self, truth: Mapping[str, Any], example: int) -> tuple[str, ...]:
        return (self.every[example],)


def _listed_answers(
    texts: Sequence[str], rows: Sequence[Mapping[str, Any]], used: Tensor
) -> _AnswersByTruth | _OwnAnswers:
    """The `texts` follow the target with the fewest values among those that settle them in the `used` (n,) rows."""
    lookups = {}
    for name in rows[0]:
        pairs = {(rows[at][name], texts[at]) for at in used.nonzero()[:, 0].tolist()}
        if len(dict(pairs)) == len(pairs):
            lookups[name] = dict(pairs)
    log = logging.getLogger("worldprobe")
    if not lookups:
        log.warning("No one target settles the answer, so a swap has no right answer. Only erasure tests use.")
        return _OwnAnswers(texts)
    name = min(lookups, key=lambda name: len(lookups[name]))
    log.info("The answer is taken to follow %s.", name)
    lookup = {row[name]: text for row, text in zip(rows, texts, strict=True)} | lookups[name]
    return _AnswersByTruth(lambda truth: lookup[truth[name]], rows)


@dataclass(frozen=True)
class AnswerLoss:
    """-log p(`right`), or with `wrong`, log p(wrong) - log p(right). `right` may also list each example's text."""

    right: Answer | tuple[str, ...]
    wrong: Answer | None = None


class BoundAnswerLoss:
    """An `AnswerLoss` for these `examples`, as this `subject` continues them."""

    def __init__(self, loss: AnswerLoss, subject: Subject, examples: Dataset) -> None:
        if not isinstance(subject, ScoresAnswers):
            raise InputError(f"{subject.name} does not continue a text. Give a loss of (outputs, truth) of your own.")
        if stepped := [name for name, target in examples.truth.items() if target.per_step]:
            raise InputError(
                f"An answer follows a whole text, and {stepped[0]} is given for each step. Give a loss of "
                "(logits, truth) of your own."
            )
        self._targets = examples.truth
        rows = _plain_rows(examples.truth, {name: target.values for name, target in examples.truth.items()})
        used = examples.train | examples.validation | examples.test
        self._right = (
            _listed_answers(loss.right, rows, used)
            if isinstance(loss.right, tuple)
            else _AnswersByTruth(loss.right, rows)
        )
        self._wrong = None if loss.wrong is None else _AnswersByTruth(loss.wrong, rows)
        texts = list(dict.fromkeys([*self._right.every, *(self._wrong.every if self._wrong else [])]))
        self._columns = {text: column for column, text in enumerate(texts)}
        self._scorer = subject.answer_scorer(examples, texts)
        self._masks: dict[tuple[str, ...], Tensor] = {}
        self._scored: tuple[weakref.ref[Tensor], Tensor] | None = None

    def _mask_of(self, texts: tuple[str, ...]) -> Tensor:
        """A mask that marks these `texts` among all that are scored."""
        if texts not in self._masks:
            columns = torch.tensor([self._columns[text] for text in texts])
            self._masks[texts] = torch.zeros(len(self._columns), dtype=torch.bool).index_fill_(0, columns, True)
        return self._masks[texts]

    def _scores(self, outputs: Any) -> Tensor:
        """The log-probabilities (b, all texts).

        The last are kept, since a swap holds the same logits against nine truths.
        """
        if not isinstance(outputs, Tensor):
            return self._scorer(outputs)
        if self._scored is None or self._scored[0]() is not outputs:
            self._scored = weakref.ref(outputs), self._scorer(outputs)
        return self._scored[1]

    def __call__(self, outputs: Any, truth: Mapping[str, Tensor], examples: Tensor) -> Tensor:
        """Returns the loss (b,) of the `outputs` for these `examples` (b,), if the `truth` were theirs."""
        scores = self._scores(outputs)
        rows = list(zip(_plain_rows(self._targets, truth), examples.tolist(), strict=True))

        def log_probability(answers: _AnswersByTruth | _OwnAnswers) -> Tensor:
            chosen = torch.stack([self._mask_of(answers.of(row, example)) for row, example in rows])
            return scores.where(chosen.to(scores.device), -torch.inf).logsumexp(dim=1)

        return (log_probability(self._wrong) if self._wrong else 0) - log_probability(self._right)


def _checked_answer(name: str, answer: Any) -> Answer:
    if not (callable(answer) or isinstance(answer, str)):
        raise InputError(
            f'`{name}` is a {type(answer).__name__}. Give a template such as " {{city}}", or a function of the truth.'
        )
    return answer


def answer_loss(answer: Answer) -> AnswerLoss:
    """A `loss` for a language model: minus the log-probability of the right answer, over all of its tokens.

    `answer` is a template over the targets, such as " {capital}", or a function of one example's truth. That may
    return several texts, whose probabilities are added. An answer follows the prompt as it is, so mind its first space.

    Examples:
        >>> later = wp.answer_loss(lambda truth: [f"{year:02}" for year in range(truth["year"] + 1, 100)])
    """
    return AnswerLoss(_checked_answer("answer", answer))


def answer_difference(right: Answer, wrong: Answer) -> AnswerLoss:
    """A `loss` for a language model: the log-probability of the `wrong` answer, less that of the `right` one.

    Each is given as for `answer_loss`. For answers of one token, this is the difference of their logits.

    Examples:
        >>> other = {"left": " right", "right": " left"}
        >>> sides = wp.answer_difference(" {side}", lambda truth: other[truth["side"]])
    """
    return AnswerLoss(_checked_answer("right", right), _checked_answer("wrong", wrong))
