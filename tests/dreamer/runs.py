"""Reading and comparing the folders of training runs."""

import json

import torch
from safetensors.torch import load_file

from worldprobe.dreamer.checkpoints import checkpoint_steps


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(one, other):
    assert [line | {"update_seconds": 0} for line in lines(one)] == [
        line | {"update_seconds": 0} for line in lines(other)
    ]
    assert checkpoint_steps(one) == checkpoint_steps(other)
    for name in ("resume/state.safetensors", "probing.safetensors"):
        ours, theirs = load_file(one / name), load_file(other / name)
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs), name
