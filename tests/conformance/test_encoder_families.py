"""Encoders of many builds, each tiny from its config, against its own `hidden_states`."""

import json
from functools import partial

import pytest
import torch
import transformers

import worldprobe as wp
from tests.marks import thorough_except
from tests.test_encoders import BLOCKS, PATCHES, TEXTS, tokenizer
from worldprobe.subjects.encoders.subject import EncoderSubject

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)

_WORDS = BLOCKS | {"vocab_size": 12, "pad_token_id": 0, "num_hidden_layers": 3, "initializer_range": 0.3}
_SPECIAL = {f"{name}_token_id": 1 for name in ("bos", "eos", "cls", "sep")}
TEXT_MODELS = {
    "AlbertModel": _WORDS | {"embedding_size": 8},  # One block runs three times.
    "XLMModel": {"vocab_size": 12, "emb_dim": 16, "n_layers": 3, "n_heads": 2, "pad_index": 0},  # It has no blocks.
    "DistilBertModel": {"vocab_size": 12, "dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 16},
    "ElectraModel": _WORDS | {"embedding_size": 8},
    "MPNetModel": _WORDS,
    "DebertaV2Model": _WORDS,
    "ModernBertModel": _WORDS | _SPECIAL,
    "LongformerModel": _WORDS | {"attention_window": 4},  # It pads for itself.
    "T5EncoderModel": {"vocab_size": 12, "d_model": 16, "num_layers": 3, "num_heads": 2, "d_kv": 8, "d_ff": 16},
}
# For each, its settings and the tokens that are its patches.
IMAGE_MODELS = {
    "ViTMAEModel": (PATCHES | {"mask_ratio": 0.75}, slice(1, None)),
    "YolosModel": (PATCHES | {"image_size": [16, 16], "num_detection_tokens": 5}, slice(1, 17)),
    "DeiTModel": (PATCHES, slice(2, None)),
    "Dinov2WithRegistersModel": (PATCHES | {"num_register_tokens": 3}, slice(4, None)),
    "CLIPVisionModel": (PATCHES, slice(1, None)),
    "SiglipVisionModel": (PATCHES, slice(None)),
    "SwinModel": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2]},
        slice(None),
    ),
    "ConvNextModel": ({"image_size": 16, "num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}, None),
    "MobileNetV2Model": ({"image_size": 16, "depth_multiplier": 0.25, "initializer_range": 0.4}, None),
}


def built(name, settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


@pytest.mark.parametrize("name", thorough_except(TEXT_MODELS, "AlbertModel", "XLMModel"))
@torch.no_grad()
def test_a_text_encoders_layers_are_its_hidden_states(name):
    model, words = built(name, TEXT_MODELS[name]), tokenizer()
    encoder = wp.load_model(model, words)
    read = wp.capture(encoder, TEXTS, at="mean")
    assert (encoder.depth, encoder.width) == (3, 16)
    # A layer is read before any final norm.
    final_norm = {"ModernBertModel": "final_norm", "T5EncoderModel": "encoder.final_layer_norm"}.get(name)
    if final_norm:
        model.set_submodule(final_norm, torch.nn.Identity())
    for row, text in enumerate(TEXTS):
        hidden = model(words(text, return_tensors="pt")["input_ids"], output_hidden_states=True).hidden_states
        assert_close([read[layer][row] for layer in read], [states[0, 1:-1].mean(dim=0) for states in hidden])


@pytest.mark.parametrize("name", thorough_except(IMAGE_MODELS, "ViTMAEModel", "YolosModel", "MobileNetV2Model"))
@torch.no_grad()
def test_a_vision_models_mean_is_over_all_of_its_patches_and_nothing_else(name):
    settings, patches = IMAGE_MODELS[name]
    settings = settings | ({"window_size": 2} if name == "SwinModel" else {})
    model, pixels = built(name, settings), torch.randn(2, 3, 16, 16)
    encoder = wp.load_model(model, processor=transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    read = wp.capture(encoder, pixels, at="mean")
    if name == "ViTMAEModel":
        assert model.config.mask_ratio == 0.75
        model.config.mask_ratio = 0.0
    hidden = model(pixels, output_hidden_states=True).hidden_states
    # MobileNet leaves the input of its first block out, and the last state of others has passed a final norm.
    layers = range(1, len(hidden) + 1) if name == "MobileNetV2Model" else range(len(hidden) - 1)
    assert encoder.depth == len(hidden) - (name != "MobileNetV2Model")
    assert encoder.width == read[encoder.depth].shape[1]
    for layer, states in zip(layers, hidden, strict=False):
        assert_close(read[layer], states.mean(dim=(2, 3)) if patches is None else states[:, patches].mean(dim=1))


def test_a_masked_autoencoders_patches_stay_in_their_order():
    model = built("ViTMAEModel", IMAGE_MODELS["ViTMAEModel"][0])
    encoder = wp.load_model(model, processor=transformers.ViTImageProcessorPil())
    pixels = torch.zeros(2, 3, 16, 16)
    pixels[1, :, 4:8, 8:12] = 1
    patches = wp.Dataset(pixels, mask=torch.ones(2, 16), split=["unused"] * 2).by_step()
    blank, marked = EncoderSubject(encoder).read(patches)[0].view(2, 16, -1)
    assert (blank != marked).any(dim=1).nonzero().tolist() == [[6]]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, lambda states: states.mean(dim=0)),
        ({"pooling_mode": "cls", "include_prompt": True}, lambda states: states[0]),
    ],
)
def test_a_sentence_transformer_is_read_as_it_pools(pooling, pool, tmp_path):
    model, words = built("BertModel", _WORDS), tokenizer()
    model.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    encoder = wp.load_model(tmp_path)
    states = [model(**words(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    assert_close(wp.capture(encoder, TEXTS, 3)[3], torch.stack([pool(own) for own in states]))
    assert_close(wp.capture(encoder, TEXTS, 3, at="last")[3], torch.stack([own[-2] for own in states]))


def test_a_model_that_is_random_in_evaluation_mode_is_refused():
    model = built("BertModel", _WORDS)
    model.embeddings.register_forward_hook(lambda _, __, states: states + torch.randn_like(states))
    with pytest.raises(wp.InputError, match="other states for the same input"):
        wp.load_model(model, tokenizer())
