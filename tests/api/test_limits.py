"""An absurd argument is refused at once, with the limit that the manual states."""

import pytest
import torch
from torch import nn

import worldprobe as wp

X = torch.randn(1_200, 3, generator=torch.Generator().manual_seed(0))
LONG = "y" * 10**6


def error(outputs, truth):
    return (outputs[:, 0] - truth["y"]).square()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"twins": 101}, "from 1 to 100"),
        ({"twins": 10**5_000}, "too large"),
        ({"checkpoint": 10**30}, "checkpoint"),
        ({"truth": {LONG: X[:, 0]}}, "at most 200"),
        ({"truth": {f"y{number}": X[:, 0] for number in range(1_001)}}, "at most 1,000"),
        ({"truth": {"y": [f"id{row}" for row in range(len(X))]}}, "1,200 classes"),
        ({"baselines": {LONG: X}}, "at most 200"),
        ({"further": {LONG: print}}, "at most 200"),
        ({"claims": {LONG: wp.Claim("It holds.", print)}}, "at most 250"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_examine_refuses_before_it_writes_anything(arguments, words, tmp_path):
    with pytest.raises(wp.InputError, match=words) as refusal:
        wp.examine(nn.Sequential(nn.Linear(3, 2)), X, **{"truth": {"y": X[:, 0]}} | arguments, out=tmp_path / "run")
    assert len(str(refusal.value)) < 300
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda: wp.fit_subspace(nn.Sequential(nn.Linear(3, 2)), X, {"y": X[:, 0]}, error, steps=10**9),
        lambda: wp.fit_mlp(X, X[:, 0] > 0, hidden=10**9),
        lambda: wp.fit_mlp(X, X[:, 0] > 0, seed=2**64),
        lambda: wp.Target(X[:, :1], columns=[LONG]),
        lambda: wp.Target(torch.arange(1_001), kind="class"),
    ],
)
def test_the_parts_have_limits_too(call):
    with pytest.raises(wp.InputError, match=r"from \d to|at most"):
        call()


def test_what_is_at_a_limit_is_taken():
    assert len(wp.Target(torch.arange(1_000), kind="class").classes) == 1_000
    assert "untrained 100" in wp.standard_controls(twins=100)
    assert wp.Study("s" * 200, wp.Dataset(X, {"y" * 200: X[:, 0]})).claims
