"""Greedy generation and scoring, for many prompts and edits at once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.errors import checked_count
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.progress import progress
from worldprobe.subjects.conditioned import calls
from worldprobe.subjects.conditioned.choosing import conditioned_network
from worldprobe.subjects.language.cached import cache_padding, continue_with_cache
from worldprobe.subjects.language.checking import make_runner, tree_fault
from worldprobe.subjects.language.exactness import require_exact_head
from worldprobe.subjects.language.grouping import prompt_groups
from worldprobe.subjects.language.interventions import active_edits
from worldprobe.subjects.language.model import LanguageModel, checked_language_model, end_tokens
from worldprobe.subjects.language.requests import Prompt, Request, Runner, shared_length
from worldprobe.subjects.language.tokens import Prompts, check_texts, decode_continuation, encode, encode_continued
from worldprobe.subjects.language.unedited import UneditedPasses
from worldprobe.subjects.positions import ONWARD
from worldprobe.subjects.seq2seq.model import EncoderDecoder

_HEAD_ROWS = 256


@cpu_by_default
def generate(
    lm: LanguageModel | EncoderDecoder, prompts: Prompts, max_new_tokens: int = 20, *, chat: bool = False
) -> list[str]:
    """Continue each prompt greedily, up to an end token.

    Args:
        lm: A model from `load_model`.
        prompts: Texts or lists of messages. A vision-language model also takes {"images": images, "text": questions},
            whose texts are always a user's turns.
        max_new_tokens: The most tokens in a continuation.
        chat: Whether a plain text is a user's turn in the model's chat template.

    Returns:
        The text that follows each prompt.

    Examples:
        >>> first, second = wp.generate(lm, texts, max_new_tokens=3)
    """
    max_new_tokens = checked_count("max_new_tokens", max_new_tokens)
    if (network := conditioned_network(lm, prompts, chat=chat)) is not None:
        return calls.generate(network, prompts, max_new_tokens)
    lm = checked_language_model(lm)
    prompts = check_texts(prompts)
    edited = []
    for number, text in enumerate(encode(lm, prompts, chat, room=max_new_tokens)):
        length = len(text.tokens)
        edits = active_edits(lm, text, length, number, len(prompts), lm.depth, range(length - 1, ONWARD))
        edited.append(Prompt(text.tokens, edits))
    return continue_prompts(lm, edited, max_new_tokens)


@cpu_by_default
def score(
    lm: LanguageModel | EncoderDecoder, prompts: Prompts, continuations: Sequence[str], *, chat: bool = False
) -> Tensor:
    """How likely is each prompt's continuation?

    Args:
        lm: A model from `load_model`.
        prompts: Texts or lists of messages. A vision-language model also takes {"images": images, "text": questions},
            whose texts are always a user's turns.
        continuations: A text for each prompt, such as " left".
        chat: Whether a plain text is a user's turn in the model's chat template.

    Returns:
        The log-probabilities (len(prompts),), each summed over its continuation's tokens.

    Examples:
        >>> wp.score(lm, texts, [" above", " below"]).shape
        torch.Size([2])
    """
    if (network := conditioned_network(lm, prompts, chat=chat)) is not None:
        return calls.score(network, prompts, continuations)
    lm = checked_language_model(lm)
    edited = []
    starts = []
    texts = encode_continued(lm, prompts, continuations, chat)
    for number, (text, start) in enumerate(texts):
        scored = range(start - 1, len(text.tokens) - 1)
        edited.append(Prompt(text.tokens, active_edits(lm, text, start, number, len(texts), lm.depth, scored)))
        starts.append(start)
    return log_probabilities(lm, edited, starts)


def _groups(lm: LanguageModel, prompts: Sequence[Prompt], room: int, label: str) -> Iterator[tuple[Runner, list[int]]]:
    """Yields groups of prompts that share the most, each with a runner that still holds their common prefix."""
    if not prompts:
        return
    require_exact_head(lm)
    tree = tree_fault(lm, max(len(prompt.tokens) for prompt in prompts) + room) is None
    runner = make_runner(lm, [lm.depth], {edit.layer for prompt in prompts for edit in prompt.edits}, tree)
    groups = prompt_groups(lm, prompts, room)
    with progress(label, len(prompts)) as advance:
        for group in groups:
            yield runner, group
            if group is not groups[-1]:
                start = prompts[group[-1]].unedited_start
                runner.keep_only(Request(start, ()) if start else None)
            advance(len(group))


def logits_of(head: Callable[[Tensor], Tensor], states: Tensor) -> Iterator[Tensor]:
    """Yields the float32 logits (rows, vocabulary) of last-layer `states` (n, d), a few hundred rows at a time."""
    for some in states.split(_HEAD_ROWS):
        yield head(some).float()


def continue_prompts(
    lm: LanguageModel,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    is_complete: Callable[[str], bool] | None = None,
    label: str = "Generating",
    unedited: UneditedPasses | None = None,
) -> list[str]:
    """Greedy continuations. One stops early at an end token, or once `is_complete` says so of its text."""
    ends = end_tokens(lm)
    new: list[tuple[int, ...]] = [()] * len(prompts)

    def text_of(number: int) -> str:
        return decode_continuation(lm, prompts[number].tokens, new[number])

    def goes_on(number: int, token: int) -> bool:
        if token in ends:
            return False
        new[number] += (token,)
        return len(new[number]) < max_new_tokens and not (is_complete and is_complete(text_of(number)))

    if not prompts:
        return []
    require_exact_head(lm)
    longest = max(len(prompt.tokens) for prompt in prompts) + max_new_tokens
    if tree_fault(lm, longest) and (padding := cache_padding(lm)):
        continue_with_cache(lm, prompts, max_new_tokens, padding, goes_on, label)
    else:
        for runner, active in _groups(lm, prompts, max_new_tokens, label):
            if unedited is not None:
                group = [prompts[number] for number in active]
                unedited.lend(runner, [prompt.unedited_start for prompt in group], _worth_keeping(group))
            while active:
                asked = [Prompt(prompts[number].tokens + new[number], prompts[number].edits) for number in active]
                every = logits_of(runner.logits, _last_states(lm, runner, asked))
                chosen = torch.cat([logits.argmax(dim=1) for logits in every]).tolist()
                active = [number for number, token in zip(active, chosen, strict=True) if goes_on(number, token)]
    return [text_of(number) for number in range(len(prompts))]


def _worth_keeping(prompts: Sequence[Prompt]) -> list[tuple[int, ...]]:
    """Returns the unedited starts that a later call is likely to need.

    A search goes round the same prompts with other edits. Prompts with no edit are asked once, but others may start as
    they all do, for example with worked examples.
    """
    if any(prompt.edits for prompt in prompts):
        return [prompt.unedited_start for prompt in prompts]
    first = min(prompt.tokens for prompt in prompts)
    return [first[: shared_length(first, max(prompt.tokens for prompt in prompts))]]


def _last_states(lm: LanguageModel, runner: Runner, prompts: Sequence[Prompt]) -> Tensor:
    requests = [Request(tokens, (range(len(tokens) - 1, len(tokens)),), edits) for tokens, edits in prompts]
    return runner.read(requests)[lm.depth]


def next_logits(
    lm: LanguageModel, prompts: Sequence[Prompt], parts: int = 1, unedited: UneditedPasses | None = None
) -> Iterator[Tensor]:
    """Yields the logits of the token after each prompt, in so many equal `parts`.

    Each part is float32 (len(prompts) / parts, vocabulary), on the model's device. Logits are far larger than states,
    so few are made before they are asked for.
    """
    found = []
    order = []
    for runner, group in _groups(lm, prompts, 0, "Running"):
        if unedited is not None:
            unedited.lend(runner, [prompts[number].tokens for number in group])
        found.append(_last_states(lm, runner, [prompts[number] for number in group]))
        order += group
    runner.keep_only(None)
    states = torch.cat(found)[torch.tensor(order).argsort()].unflatten(0, (parts, -1))
    for some in states.split(max(1, _HEAD_ROWS // states.shape[1])):
        yield from runner.logits(some.flatten(0, 1)).float().unflatten(0, some.shape[:2])


def log_probabilities(lm: LanguageModel, prompts: Sequence[Prompt], starts: Sequence[int]) -> Tensor:
    """Returns the summed log-probability of each prompt's tokens from its `start` on, with shape (len(prompts),)."""
    totals = torch.zeros(len(prompts))
    for runner, group in _groups(lm, prompts, 0, "Scoring"):
        requests = []
        owners = []
        targets: list[int] = []
        for number in group:
            tokens, edits = prompts[number]
            scored = range(starts[number], len(tokens))
            requests.append(Request(tokens[:-1], tuple(range(at - 1, at) for at in scored), edits))
            owners += [number] * len(scored)
            targets += tokens[scored.start :]
        states = runner.read(requests)[lm.depth]
        chunks = zip(logits_of(runner.logits, states), torch.tensor(targets).split(_HEAD_ROWS), strict=True)
        picked = [logits.log_softmax(1).gather(1, ids[:, None].to(logits.device))[:, 0].cpu() for logits, ids in chunks]
        totals.index_add_(0, torch.tensor(owners), torch.cat(picked))
    return totals
