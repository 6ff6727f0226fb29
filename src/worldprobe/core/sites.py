"""Where states are read or changed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.changes import Change, RowChanges
from worldprobe.errors import InputError

_POSITIONS = {
    "all": "the mean of all tokens, special ones too",
    "last": "the last token",
    "first": "the first token",
    "mean": "the mean of all tokens",
    "read": "the span that is read",
}


class Site(NamedTuple):
    """A `layer` or submodule. `position` is a token's index, the name of a dataset's span, or None for all.

    Examples:
        >>> wp.Site("3.mlp", position=-1)
        Site(layer='3.mlp', position=-1)
    """

    layer: int | str
    position: int | str | None = None


class Intervention(NamedTuple):
    """A `change` to the states (n, d) at a `site`: one function for all rows of the dataset, or one for each.

    Examples:
        >>> push = wp.Intervention(wp.Site(2, -1), analysis.Add(torch.ones(lm.width)))
        >>> with wp.intervene(lm, *push):
        ...     continuations = wp.generate(lm, texts, max_new_tokens=2)
    """

    site: Site
    change: Change | Sequence[Change]

    def change_for(self, row: int) -> Change:
        """The function that changes this row of the dataset."""
        return self.change if callable(self.change) else self.change[row]


def site_words(site: int | str) -> str:
    return f"layer {site}" if isinstance(site, int) else site


def position_words(position: int | str) -> str:
    """Words for a step's number, or for one of a dataset's `positions`."""
    if not isinstance(position, str):
        return f"step {position}"
    return _POSITIONS.get(position, f"the span {position}")


def is_picture_site(site: Any) -> bool:
    """Whether it is one of a vision-language model's sites that have none of the text's tokens."""
    return isinstance(site, str) and site.partition(".")[0] in ("vision", "image")


def place_words(site: int | str, position: str | None) -> str:
    if position is None or is_picture_site(site):
        return site_words(site)
    return f"{site_words(site)} of {position_words(position)}"


def position_label(position: str | None) -> dict[str, str]:
    """The label of a measurement at this `position`. A run without spans has no such column."""
    return {} if position is None else {"position": position}


def checked_positions(at: Any) -> str | tuple[int, ...]:
    if isinstance(at, str) and at in ("all", "last"):
        return at
    given = np.array(at.tolist() if isinstance(at, Tensor) else at, dtype=object)
    if given.ndim > 1 and given.shape[-1] == 2:
        raise InputError(
            f"`at` takes token positions, and {at!r} holds pairs. For characters from start to end, give "
            "spans=[(start, end)] in its place."
        )
    if not given.size or not all(hasattr(one, "__index__") and not isinstance(one, bool) for one in given.flat):
        raise InputError(f'Cannot intervene at {at!r}. Give "all", "last", or a list of token positions.')
    return tuple(map(int, given.flat))


def require_change_for_each(change: Change | Sequence[Change], rows: int) -> None:
    if not callable(change) and len(change) != rows:
        raise InputError(f"The intervention has {len(change)} changes, for {rows} rows. Give one for all, or one each.")


def changed_states(change: Change, states: Tensor) -> Tensor:
    """Applies a `change` to `states` (m, d). A result of another shape is refused, since it could be broadcast."""
    changed = change(states)
    if not isinstance(changed, Tensor) or changed.shape != states.shape:
        found = f"shape {tuple(changed.shape)}" if isinstance(changed, Tensor) else type(changed).__name__
        raise InputError(f"`change` got states {tuple(states.shape)} and returned {found}. Return their like.")
    return changed


def changed_rows(change: Change | Sequence[Change], states: Tensor, rows: Tensor) -> Tensor:
    """An intervention's `change`, made to `states` (m, d) that belong to the `rows` (m,) of its dataset."""
    if callable(change):
        return changed_states(change, states)
    if isinstance(change, RowChanges):
        return change.apply(states, rows)
    changed = torch.empty_like(states)
    for row in rows.unique().tolist():
        changed[rows == row] = changed_states(change[row], states[rows == row])
    return changed
