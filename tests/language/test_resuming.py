"""A stored capture survives being cut short, and is never stale."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import worldprobe as wp
from tests.language.reference import SENTENCES, counting_work, stacked, vector
from tests.space import SPACE
from tests.tiny import save_tiny, tiny_model
from worldprobe.papers.spatial.inputs.questions import questions
from worldprobe.store.activations import MANIFEST
from worldprobe.store.files import claim
from worldprobe.subjects.language import capture

TEXTS = questions(SPACE, {"test": [("cup", "book"), ("pen", "lamp")]})["text"].tolist()
SHARD_BYTES = 4 * 4 * 32 * 5  # Four rows.
KILLED_WHILE_WRITING = f"""
import json, os, signal, sys
import torch
import worldprobe as wp
from worldprobe.subjects.language import capture

model, out, texts = sys.argv[1:]
torch.set_num_threads(1)
capture._SHARD_BYTES = {SHARD_BYTES}

def die_in_the_third_shard(file):
    if os.path.exists(os.path.join(out, "shard-00001.safetensors")):
        os.ftruncate(file, 100)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die_in_the_third_shard
wp.capture(wp.load_model(model, device="cpu"), json.loads(texts), out=out)
"""


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(capture, "_SHARD_BYTES", SHARD_BYTES)


def assert_resumes(lm, out, method="auto"):
    finished = {path: path.stat().st_ino for path in out.glob("shard-*")}
    assert len(finished) == 2
    with pytest.raises(wp.InputError, match="unfinished"):
        wp.load_activations(out)
    resumed = wp.capture(lm, TEXTS, out=out, method=method)
    assert torch.equal(stacked(resumed), stacked(wp.capture(lm, TEXTS, method=method)))
    assert resumed.rows["text"].tolist() == TEXTS
    assert finished == {path: path.stat().st_ino for path in finished}
    assert not list(out.glob("*.partial"))


@pytest.mark.thorough
def test_resuming_after_a_kill_gives_the_same_rows(tmp_path):
    model, out = save_tiny(tmp_path / "model"), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, model, out, json.dumps(TEXTS)])
    assert killed.returncode == -signal.SIGKILL
    assert_resumes(wp.load_model(model, device="cpu"), out)


@pytest.mark.parametrize("method", ["tree", "plain"])
def test_resuming_after_a_full_disk_gives_the_same_rows(lm, method, tmp_path, monkeypatch):
    def fill_up(_):
        if (tmp_path / "shard-00001.safetensors").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(wp.InputError, match=r"No space left.*same command again"):
        patch.setattr(os, "fsync", fill_up)
        wp.capture(lm, TEXTS, out=tmp_path, method=method)
    assert_resumes(lm, tmp_path, method)


def test_of_a_finished_capture_only_a_few_rows_are_computed_again(lm, tmp_path):
    first = stacked(wp.capture(lm, TEXTS, out=tmp_path))
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("shard-*")}
    with counting_work(lm) as work:
        assert torch.equal(stacked(wp.capture(lm, TEXTS, out=tmp_path)), first)
    assert 0 < work[1] <= 8 * max(map(len, lm.tokenizer(TEXTS)["input_ids"]))
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.glob("shard-*")}


def test_too_little_disk_is_known_at_once_and_fewer_layers_then_fit(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * 32 * len(TEXTS)))
    with counting_work(lm) as work, pytest.raises(wp.InputError, match="read fewer layers"):
        wp.capture(lm, TEXTS, out=tmp_path, method="plain")
    assert not work
    assert wp.capture(lm, TEXTS, [2], out=tmp_path).sites == (2,)


def test_stored_work_is_tied_to_all_that_determines_it(lm, tmp_path):
    def refused(lm, **changes):
        with pytest.raises(wp.InputError, match="holds another capture"):
            wp.capture(lm, **{"texts": SENTENCES, "out": tmp_path} | changes)

    with wp.steer(lm, 1, vector()):
        stored = stacked(wp.capture(lm, SENTENCES, out=tmp_path))
        for changes in [{"texts": SENTENCES[::-1]}, {"layers": [1]}, {"at": "mean"}, {"chat": True}]:
            refused(lm, **changes)
    refused(lm)
    half = wp.load_model(tiny_model().model, lm.tokenizer, dtype="bfloat16")
    for model, changes in [
        *[(lm, change) for change in [{"layer": 2}, {"strength": 2}, {"at": "last"}]],
        *[(model, {}) for model in [tiny_model(seed=1), half]],
    ]:
        with wp.steer(model, **{"layer": 1, "vector": vector()} | changes):
            refused(model)
    assert torch.equal(stacked(wp.load_activations(tmp_path)), stored)


def test_a_folder_in_use_is_refused(lm, tmp_path):
    with claim(tmp_path, MANIFEST), pytest.raises(wp.InputError, match="in use"):
        wp.capture(lm, SENTENCES, out=tmp_path)
