"""A user's inputs and loss in words, for the methods of a run's report."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from worldprobe.core.answer_loss import AnswerLoss
from worldprobe.errors import listed


def _input_in_words(inputs: Any) -> str:
    """Describes the input of one example."""
    if isinstance(inputs, Mapping):
        # The members of a tuple have numbers for names.
        labels = (f" as {name}" if isinstance(name, str) else "" for name in inputs)
        return listed([_input_in_words(part) + label for part, label in zip(inputs.values(), labels, strict=True)])
    if isinstance(inputs, torch.Tensor | np.ndarray):
        kind = str(inputs.dtype).removeprefix("torch.")
        return f"an array of {kind} with shape {tuple(inputs.shape[1:])}" if inputs.ndim > 1 else f"one {kind}"
    first = inputs[0] if isinstance(inputs, Sequence) and inputs else inputs
    return "a text" if isinstance(first, str) else f"an object of the type {type(first).__name__}"


def _loss_in_words(loss: Any) -> str:
    if isinstance(loss, AnswerLoss):
        if loss.wrong is None:
            return "the negative log-probability of the right answer"
        return "the log-probability of the wrong answer, less that of the right one"
    if isinstance(loss, partial):
        return _loss_in_words(loss.func)
    name = getattr(loss, "__name__", type(loss).__name__)
    words = "an unnamed function of the outputs and the truth" if name == "<lambda>" else f"the function `{name}`"
    summary = " ".join((inspect.getdoc(loss) or "").partition("\n\n")[0].split()).rstrip(".")
    return f"{words}, which is documented as “{summary}”" if summary and inspect.isroutine(loss) else words


def loss_record(loss: Any) -> dict[str, str]:
    return {} if loss is None else {"loss": _loss_in_words(loss)}


def inputs_and_loss(inputs: Any, loss: Any) -> dict[str, str]:
    return {"inputs": _input_in_words(inputs)} | loss_record(loss)
