"""What a member of the zoo is, and the verdicts that `wp.examine` gives it at its defaults."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import worldprobe as wp
from worldprobe.subjects.borrowing import own_random_state


@dataclass(frozen=True)
class Member:
    """Its weights are set by hand. `true` and `false` list the claims whose answer follows from them.

    `unused` are sites that must never be named as the place of use.
    """

    network: nn.Module
    inputs: Any
    truth: Mapping[str, Any]
    loss: Callable[..., torch.Tensor]
    true: Mapping[str, str] = field(default_factory=dict)  # For each target, kinds of claim with spaces between.
    false: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    transition: Callable[..., Any] | None = None
    experiments: tuple[str, ...] = ("all",)  # Those that its claims rest on. They do not depend on the others.
    sites: list[str] | None = None  # Where another site would hold the same truth in another way.
    across: Mapping[str, Any] | None = None

    def examined(self, out: Any, **options: Any) -> wp.Results:
        given = {"loss": self.loss, "transition": self.transition, "experiments": self.experiments}
        given |= {"sites": self.sites, "across": self.across} | options
        return wp.examine(self.network, self.inputs, self.truth, out=out, **given)

    @property
    def answers(self) -> dict[str, bool]:
        listed = (
            (is_true, pair) for is_true, claims in ((True, self.true), (False, self.false)) for pair in claims.items()
        )
        return {f"{target}_{kind}": is_true for is_true, (target, kinds) in listed for kind in kinds.split()}


def trials(build: Callable[[], Member], seed: int) -> list[dict[str, Any]]:
    """A row for each claim whose answer is known. A use that is placed at an unused site is a false claim."""
    with own_random_state(seed):
        member = build()
    with tempfile.TemporaryDirectory() as out:
        found = member.examined(out, seed=seed).verdicts
    rows = [
        {"claim": claim, "is_true": is_true, "verdict": found[claim]["verdict"], "sentence": found[claim]["sentence"]}
        for claim, is_true in member.answers.items()
    ]
    for row in [row for row in rows if row["claim"].endswith(("_needed", "_steerable")) and row["is_true"]]:
        if row["verdict"] == "supported" and found[row["claim"]]["site"] in member.unused:
            row["is_true"] = False
    return [{"member": build.__name__, "seed": seed, **row} for row in rows]


def linear(weight: torch.Tensor, bias: torch.Tensor | float | None = None) -> nn.Linear:
    """A layer with this `weight` (outputs, inputs)."""
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None).requires_grad_(False)
    layer.weight.copy_(weight)
    if bias is not None:
        layer.bias.copy_(torch.as_tensor(bias))
    return layer


def rotation(size: int) -> torch.Tensor:
    return torch.linalg.qr(torch.randn(size, size))[0]
