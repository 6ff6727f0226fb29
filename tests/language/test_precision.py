"""Half precision, coarse matmuls and quantised models."""

import pytest
import torch

import worldprobe as wp
from tests.language.hub import edit_json
from tests.language.reference import SENTENCES, assert_same, last_states, stacked
from tests.tables import towns
from tests.tiny import save_tiny, tiny_network, tiny_tokenizer
from worldprobe.subjects.language.description import describe
from worldprobe.subjects.language.sources import find_source


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_casting_a_loaded_model_equals_loading_it_in_that_dtype(tiny_folder, dtype, caplog):
    long = ["The cup is above the book. " * 60]
    cast, loaded = wp.load_model(tiny_network(), tiny_tokenizer(), dtype=dtype), wp.load_model(tiny_folder, dtype=dtype)
    assert torch.equal(wp.capture(cast, long)[4], wp.capture(loaded, long)[4])
    assert "rotary" not in caplog.text
    rounded = wp.load_model(tiny_network().to(getattr(torch, dtype)), tiny_tokenizer())
    assert not torch.equal(wp.capture(rounded, long)[4], wp.capture(loaded, long)[4])
    assert "rotary frequencies" in caplog.text


def test_a_probe_fitted_on_a_float16_model_loads_it_again(tiny_folder, tmp_path):
    lm, table = wp.load_model(tiny_folder, dtype=torch.float16), towns(80)
    results = wp.probe(table, text="name", target="size", model=lm, layers=2, controls=False, out=tmp_path)
    predicted = wp.load_probe(tmp_path).predict(table["name"])["predicted_size"]
    assert predicted.tolist() == pytest.approx(results.predictions["predicted_size"].tolist(), rel=1e-4)


def test_coarse_float32_matmuls_keep_the_tree(lm):
    wanted = last_states(lm, SENTENCES)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(stacked(wp.capture(wp.load_model(lm.model, lm.tokenizer), SENTENCES, method="tree")), wanted, 0.1)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")  # What turns on TF32 on a GPU.
    try:
        assert_same(stacked(wp.capture(wp.load_model(lm.model, lm.tokenizer), SENTENCES, method="tree")), wanted, 0.1)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("settings", "bits", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4, "pip install.*bitsandbytes"),
        ({"load_in_8bit": True}, 8, "pip install.*bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, 3, "pip install"),
    ],
)
def test_a_quantised_model_is_sized_as_such_and_names_what_to_install(settings, bits, message, tmp_path):
    dense = describe(find_source(str(save_tiny(tmp_path)), None, False))
    edit_json(tmp_path / "config.json", quantization_config=settings)
    saving = dense.size(torch.float32) - describe(find_source(str(tmp_path), None, False)).size(torch.float32)
    assert saving == dense.block_weights * (32 - bits) // 8
    with pytest.raises(wp.InputError, match=message) as refusal:
        wp.load_model(tmp_path)
    assert "\n" not in str(refusal.value)


def test_an_unknown_quantiser_is_refused(tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", quantization_config={"quant_method": "exl2"})
    with pytest.raises(wp.InputError, match="quantised by exl2, which transformers cannot load"):
        wp.load_model(tmp_path)
