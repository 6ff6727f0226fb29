"""What large models need: half precision, sharding, and smaller packs when memory runs out."""

from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import torch

import worldprobe as wp
from tests.language.reference import SENTENCES
from tests.marks import thorough_except
from tests.tiny import FAMILIES, tiny_model
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.language.weights import fingerprint
from worldprobe.subjects.twins import deferred

# With no second device here, the disk stands in for one: its weights too arrive through accelerate's hooks.
SHARDED = {"model.embed_tokens": "disk", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "disk"}
SHARDED |= {f"model.layers.{block}": "disk" if block % 2 else "cpu" for block in range(4)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sharded_model_is_captured_stored_and_steered_like_a_whole_one(tiny_folder, tmp_path, dtype):
    whole, sharded = (wp.load_model(tiny_folder, dtype=dtype, device_map=places) for places in (None, SHARDED))
    assert sharded.model.model.layers[1].mlp.up_proj.weight.is_meta
    assert fingerprint(sharded) == fingerprint(whole)
    assert fingerprint(untrained_twin(sharded, 1)) == fingerprint(untrained_twin(whole, 1))
    results = []
    for number, lm in enumerate((whole, sharded)):
        with wp.steer(lm, layer=2, vector=torch.ones(32), at="last"), wp.intervene(lm, "2.head.1", scale=0):
            captured = wp.capture(lm, SENTENCES, out=tmp_path / str(number), method="tree")
            results.append((captured[4], wp.generate(lm, SENTENCES[:4], 3)))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert not torch.equal(results[1][0], wp.capture(sharded, SENTENCES)[4])


def short_of_memory(lm, most):
    """Its third block fails on more than `most` tokens, after two blocks have done their work."""

    def allocate(_, inputs):
        if inputs[0].shape[:2].numel() > most:
            raise torch.OutOfMemoryError

    lm.model.model.layers[2].mlp.register_forward_pre_hook(allocate)


@pytest.mark.parametrize("method", ["tree", "plain"])
def test_packs_shrink_until_they_fit(lm, method, caplog):
    wanted, texts = wp.capture(lm, SENTENCES, method=method)[4], wp.generate(lm, SENTENCES, 2)
    short_of_memory(lm, 20)
    torch.testing.assert_close(wp.capture(lm, SENTENCES, method=method)[4], wanted, atol=1e-4, rtol=1e-4)
    assert wp.generate(lm, SENTENCES, 2) == texts
    assert "half as many tokens" in caplog.text


def test_a_model_that_never_fits_says_so(lm, tmp_path):
    short_of_memory(lm, 0)
    with pytest.raises(wp.InputError, match=r"out of memory.*bfloat16"):
        wp.spatial(lm, preset="smoke", out=tmp_path)


@pytest.fixture
def small_weights_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "_FEWEST_ENTRIES", 512)


@pytest.mark.parametrize("family", ["llama3.2", "mixtral"])
def test_a_twin_that_does_not_fit_is_the_same_one_drawn_as_it_runs(family, small_weights_deferred, monkeypatch):
    lm = tiny_model(family)
    held = untrained_twin(lm, 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    drawn = untrained_twin(lm, 1)
    assert fingerprint(drawn) == fingerprint(held) != fingerprint(untrained_twin(lm, 2))
    torch.testing.assert_close(wp.capture(drawn, SENTENCES)[4], wp.capture(held, SENTENCES)[4])
    torch.testing.assert_close(*(wp.score(one, SENTENCES[:1], [" left"]) for one in (drawn, held)))
    assert all(weight.is_meta for weight in drawn.model.parameters())


@pytest.mark.parametrize("family", thorough_except(list(FAMILIES), "gpt2", "llama3.2", "mamba"))
def test_deferred_weights_are_distributed_as_the_models_own_initialisers_make_them(family, monkeypatch):
    lm = tiny_model(family)
    eager = dict(untrained_twin(lm, 1).model.named_parameters())
    monkeypatch.setattr(deferred, "_FEWEST_ENTRIES", 512)
    late = dict(untrained_twin(lm, 1).model.named_parameters())
    assert late.keys() == eager.keys()  # So the same weights are tied.
    large = [name for name, weight in eager.items() if weight.numel() >= 512]
    for name in large:
        assert late[name].std().item() == pytest.approx(eager[name].std().item(), rel=0.2), name
        assert torch.equal(late[name] == 0, eager[name] == 0), name
    drawn = [late[name].flatten()[-8:] for name in large if not torch.equal(late[name], eager[name])]
    assert len(torch.stack(drawn).unique(dim=0)) == len(drawn) > 4


@pytest.mark.thorough
def test_a_study_asks_for_the_memory_of_one_model(tiny_folder, tmp_path, monkeypatch):
    size = 4 * wp.load_model(tiny_folder).model.num_parameters()
    options = {"preset": "smoke", "experiments": "objects", "layers": 2}
    roomy = wp.spatial(tiny_folder, out=tmp_path / "roomy", **options)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**29 + size))
    tight = wp.spatial(tiny_folder, out=tmp_path / "tight", **options)
    pd.testing.assert_frame_equal(tight.measurements, roomy.measurements, atol=1e-4)
