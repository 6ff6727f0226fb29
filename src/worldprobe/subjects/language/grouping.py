"""Which prompts run together. A group shares its work in the prefix tree, and must fit in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import layer_before
from worldprobe.subjects.language.requests import Edit, Prompt, shared_length
from worldprobe.subjects.language.sizes import pack_tokens, shrunk

# The keys and values of this many packs are held at once.
_GROUP_PACKS = 4


class _CostedGroups(NamedTuple):
    groups: list[list[int]]
    cost: float  # In tokens that pass through the whole model.


def group_tokens(lm: LanguageModel) -> int:
    """How many tokens a group holds, counted as if each passed through the whole model."""
    return _GROUP_PACKS * shrunk(lm, pack_tokens(lm))


def prompt_groups(lm: LanguageModel, prompts: Sequence[Prompt], room: int) -> list[list[int]]:
    """Returns the numbers of the `prompts` in each group, where each prompt may grow by `room` tokens.

    Prompts that start alike share the layers below their edits. Those with the same edits also share the layers
    above, which matters if a long common start is itself edited. The cheaper of those two orders is taken.
    """
    by_text = sorted(range(len(prompts)), key=lambda number: prompts[number].tokens)
    kinds = {edits: kind for kind, edits in enumerate(dict.fromkeys(prompt.edits for prompt in prompts))}
    by_edits = sorted(by_text, key=lambda number: kinds[prompts[number].edits])
    orders = [by_text] if by_edits == by_text else [by_text, by_edits]
    options = (_cut(lm, prompts, order, room) for order in orders)
    return min(options, key=lambda option: option.cost).groups


def _cut(lm: LanguageModel, prompts: Sequence[Prompt], order: Sequence[int], room: int) -> _CostedGroups:
    """Cuts the prompts, in this `order`, into groups."""
    most = group_tokens(lm)
    groups: list[list[int]] = []
    costs: list[float] = []
    before = Prompt(())
    latest: dict[tuple[Edit, ...], tuple[int, ...]] = {}  # The tokens of the group's last prompt with these edits.
    for number in order:
        if not groups or costs[-1] >= most:
            groups.append([])
            costs.append(0)
            before = Prompt(before.unedited_start)  # Only that is kept from one group to the next.
            latest = {}
        prompt = prompts[number]
        shared_below = shared_length(before.tokens, prompt.tokens)
        shared_above = max(len(prompt.unedited_start), shared_length(latest.get(prompt.edits, ()), prompt.tokens))
        share_above = 1 - min((layer_before(edit.layer) for edit in prompt.edits), default=0) / (lm.depth + 1)
        # New tokens count in full: edits can make them differ, and then no layer shares them.
        costs[-1] += len(prompt.tokens) - shared_below + max(0, shared_below - shared_above) * share_above + room
        groups[-1].append(number)
        before = prompt
        latest[prompt.edits] = prompt.tokens
    return _CostedGroups(groups, sum(costs))
