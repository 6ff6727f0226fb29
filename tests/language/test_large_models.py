"""What large models need: half precision, sharding, and smaller packs when memory runs out."""

import pytest
import torch

import worldprobe as wp
from tests.language.reference import SENTENCES
from worldprobe.language.model import fingerprint
from worldprobe.language.untrained import untrained_twin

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
        with wp.steer(lm, layer=2, vector=torch.ones(32), at="last"):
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
