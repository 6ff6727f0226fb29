"""Reading a language model at the tokens that a dataset's rows stand for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.checking import make_runner, tree_fault
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.network import by_step
from worldprobe.subjects.language.requests import Prompt, Request, Runner
from worldprobe.subjects.language.unedited import UneditedPasses


def read_prompts(
    lm: LanguageModel,
    prompts: Sequence[Prompt],
    reads: Sequence[tuple[int, range]],
    sites: Sequence[SiteName],
    may_use_tree: bool = True,
    unedited: UneditedPasses | None = None,
) -> tuple[Runner, dict[SiteName, Tensor]]:
    """Returns the runner that was used, and each site's states (len(reads), d).

    A read is a prompt's number and its tokens.
    """
    rows: dict[int, list[int]] = {}
    for row, (number, _) in enumerate(reads):
        rows.setdefault(number, []).append(row)
    order = sorted(rows, key=lambda number: prompts[number].tokens)
    requests = [
        Request(prompts[number].tokens, tuple(reads[row][1] for row in rows[number]), prompts[number].edits)
        for number in order
    ]
    tree = may_use_tree and tree_fault(lm, max(len(prompt.tokens) for prompt in prompts)) is None
    runner = make_runner(lm, sites, {edit.layer for prompt in prompts for edit in prompt.edits}, tree)
    if unedited is not None:
        unedited.lend(runner, [request.tokens for request in requests])
    back = torch.tensor([row for number in order for row in rows[number]]).argsort()
    return runner, {site: states[back] for site, states in runner.read(requests).items()}


def every_logit(lm: LanguageModel, prompts: Sequence[Prompt], steps: int, unedited: UneditedPasses | None) -> Tensor:
    """Returns the logits after each token, with shape (len(prompts), steps, vocabulary) and zeros at padding."""
    lengths = [len(prompt.tokens) for prompt in prompts]
    reads = [(number, range(at, at + 1)) for number, length in enumerate(lengths) for at in range(length)]
    runner, states = read_prompts(lm, prompts, reads, [lm.depth], unedited=unedited)
    return by_step(runner.logits(states[lm.depth]).float(), lengths, steps)
