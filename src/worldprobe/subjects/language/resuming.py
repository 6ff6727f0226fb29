"""Running a language model on from an edit, with the gradient, so that the edit can be trained.

What comes before the edit is computed once, as a prefix tree: the layers below it, and the tokens before it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_rows
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.network import by_step
from worldprobe.subjects.language.stage import ROOT, Node, Stage

_HELD_BYTES = 2**30


class Resumption:
    """Runs prompts whose `tokens` are changed at the `edited` positions of `layer`. The model must be `borrowed`.

    A call gives the logits after each prompt (b, vocabulary), or with `steps` after each token (b, steps, vocabulary).
    """

    def __init__(
        self,
        lm: LanguageModel,
        tokens: Sequence[tuple[int, ...]],
        edited: Sequence[range],
        layer: int,
        steps: int | None,
    ) -> None:
        self._lm = lm
        self._tokens = tokens
        self._edited = edited
        self._layer = layer
        self._steps = steps
        self._most_nodes = _HELD_BYTES // (2 * lm.depth * lm.width * lm.dtype.itemsize)
        self._forget()

    def _forget(self) -> None:
        self._lower = Stage(self._lm, 0, self._layer, {self._layer}, {}, None)
        self._upper = Stage(self._lm, self._layer, self._lm.depth, {self._lm.depth}, {}, self._lower)
        self._paths: dict[int, tuple[list[int], list[int]]] = {}

    def _path(self, row: int) -> tuple[list[int], list[int]]:
        """The prompt's nodes below the edit, and above it those of the tokens before the edit."""
        if row not in self._paths:
            lower = [ROOT]
            upper = [ROOT]
            for position, token in enumerate(self._tokens[row]):
                lower.append(self._lower.add(Node(lower[-1], token, position, ROOT, ())))
                if position < self._edited[row].start:
                    upper.append(self._upper.add(Node(upper[-1], token, position, lower[-1], ())))
            self._paths[row] = lower[1:], upper[1:]
        return self._paths[row]

    def __call__(self, rows: Tensor, change: Sequence[Change]) -> Tensor:
        states = self._last_layer(rows.tolist(), change)
        wanted = torch.cat(states) if self._steps else torch.stack([own[-1] for own in states])
        with self._lm._blocks.with_gradient():
            logits = self._lm._blocks.logits(wanted, skip_blocks=True).float()
        return logits if self._steps is None else by_step(logits, [len(own) for own in states], self._steps)

    def _changed(self, states: Tensor, owners: Sequence[int], change: Sequence[Change]) -> Tensor:
        """`states` (m, d), each of which belongs to the change of its owner, or with -1 to none."""
        rows = torch.tensor(owners)
        places = (rows >= 0).nonzero()[:, 0]
        changed = changed_rows(change, states[places].float(), rows[places])
        return states.index_copy(0, places.to(states.device), changed.to(states))

    def _last_layer(self, rows: list[int], change: Sequence[Change]) -> list[Tensor]:
        """The last layer (tokens, d) of each prompt. Without `steps`, only from its edit on."""
        if len(self._lower.nodes) > self._most_nodes:
            self._forget()
        paths = [self._path(row) for row in rows]
        self._lower.compute()
        self._upper.compute()
        nodes = list[Node]()
        owners = []
        counts = []
        for owner, (row, (lower, upper)) in enumerate(zip(rows, paths, strict=True)):
            parent = upper[-1] if upper else ROOT
            for position in range(len(upper), len(lower)):
                nodes.append(Node(parent, self._tokens[row][position], position, lower[position], ()))
                parent = len(self._upper.nodes) + len(nodes) - 1
                owners.append(owner if position in self._edited[row] else -1)
            counts.append(len(lower) - len(upper))
        with self._lm._blocks.with_gradient():
            after = self._upper.try_out(nodes, lambda states: self._changed(states, owners, change)).split(counts)
        if self._steps is None:
            return list(after)
        held = self._upper.states[self._lm.depth]
        return [
            torch.cat([held.take(torch.tensor(upper)), own]) if upper else own
            for (_, upper), own in zip(paths, after, strict=True)
        ]
