from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
import transformers
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

import worldprobe as wp
from tests.language.hub import edit_json, httpx
from tests.language.reference import SENTENCES, assert_same, blocks, last_states, stacked
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from worldprobe.subjects.language.description import describe
from worldprobe.subjects.language.sources import find_source
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.language.weights import fingerprint

SMALL = {"vocab_size": 1200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_multimodal", "mamba", "qwen2_5_vl", "smolvlm", "mistral3"])
def test_a_saved_model_loads_as_it_was(family, tmp_path):
    original, lm = tiny_model(family), wp.load_model(save_tiny(tmp_path, family), device="cpu")
    assert_same(stacked(wp.capture(lm, SENTENCES[:4])), last_states(original, SENTENCES[:4]))
    shape = describe(find_source(str(tmp_path), None, False))
    assert (shape.weights, shape.depth, shape.width) == (original.model.num_parameters(), 4, 32)
    assert sum(weight.numel() for weight in blocks(original).parameters()) < shape.block_weights < shape.weights


def test_the_default_is_float32_however_the_model_was_saved(lm, folder):
    lm.model.bfloat16().save_pretrained(folder)
    assert wp.load_model(folder).dtype == torch.float32
    assert wp.load_model(folder, dtype="bfloat16").dtype == torch.bfloat16
    assert wp.load_model(lm.model, lm.tokenizer).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "no model or folder named someone/model"),
        (401, "GatedRepo", "is gated. Accept its licence"),
        (403, "GatedRepo", "is gated. Accept its licence"),
        (404, "RevisionNotFound", "Check the name and revision"),
        (403, "", "HTTP 403"),
        (503, "", "Could not reach"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, status, code, message):
    hub(lambda _: httpx.Response(status, headers={"X-Error-Code": code}))
    with pytest.raises(wp.InputError, match=message):
        wp.load_model("someone/model")


@pytest.mark.parametrize("offline", [False, True])
def test_no_network_is_explained(hub, offline, monkeypatch):
    def unplugged(_):
        raise _http.OfflineModeIsEnabled if offline else httpx.ConnectError("no route")

    hub(unplugged)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(wp.InputError, match=r"Could not reach .* not in the local cache"):
        wp.load_model("someone/model")


def test_a_bidirectional_model_behind_a_causal_head_is_refused(tmp_path):
    model = transformers.BertLMHeadModel(transformers.BertConfig(**SMALL, intermediate_size=32))
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(wp.InputError, match="not a causal language model"):
            wp.load_model(given, tiny_tokenizer())


def test_a_models_own_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(ran)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(wp.load_model(folder).model) is transformers.LlamaForCausalLM
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(wp.InputError, match="needs its own code"):
        wp.load_model(folder)
    assert not ran.exists()
    assert type(wp.load_model(folder, trust_remote_code=True).model).__name__ == "Model"
    assert ran.exists()


def test_too_little_memory_is_known_before_the_weights_are_read(folder, monkeypatch):
    weights = describe(find_source(str(folder), None, False)).weights
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3 * weights))
    assert wp.load_model(folder, device="cpu", dtype="bfloat16").depth == 4
    (folder / "model.safetensors").unlink()
    with pytest.raises(wp.InputError, match=r"needs about .* GiB of memory on cpu.*bfloat16"):
        wp.load_model(folder, device="cpu")


def drop_the_head(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: w.clone() for name, w in weights.items() if "lm_head" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "Could not load"),
        (lambda folder: (folder / "config.json").write_text("{"), "Could not load"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=48), "do not fit its config"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers="four"), "Could not load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Could not load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "Could not load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (drop_the_head, "lacks weights, such as lm_head"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(wp.InputError, match=message):
        wp.load_model(folder)


def test_bad_arguments_are_refused(lm, folder):
    for arguments, message in [
        ({"model": folder / "absent"}, "no folder"),
        ({"model": folder, "device": "cuda:99"}, "no device"),
        ({"model": folder, "dtype": "int8"}, "no dtype 'int8'"),
        ({"model": lm.model}, "needs its tokenizer"),
        ({"model": lm.model.model, "tokenizer": lm.tokenizer}, "no language-model head"),
    ]:
        with pytest.raises(wp.InputError, match=message):
            wp.load_model(**arguments)


def test_a_token_that_the_model_lacks_is_refused(lm):
    lm.tokenizer.add_tokens(["wug"])
    with pytest.raises(wp.InputError, match="no embedding"):
        wp.capture(lm, ["The wug"])


@pytest.mark.parametrize("family", ["llama", "gemma3_multimodal"])
def test_an_untrained_twin_depends_on_its_seed_alone(family):
    lm = tiny_model(family)
    before, state = fingerprint(lm), torch.get_rng_state()
    one, again, other = (fingerprint(untrained_twin(lm, seed)) for seed in (1, 1, 2))
    assert one == again
    assert len({one, other, before}) == 3
    assert fingerprint(lm) == before
    assert torch.equal(torch.get_rng_state(), state)


def test_the_fingerprint_follows_weights_and_settings_but_not_the_path(folder, tmp_path):
    lm = wp.load_model(folder)
    original = fingerprint(lm)
    assert fingerprint(wp.load_model(save_tiny(tmp_path / "copy"))) == original
    assert fingerprint(wp.load_model(save_tiny(tmp_path / "other", rms_norm_eps=0.1))) != original
    lm.model.model.layers[3].mlp.up_proj.weight.data[-1, -1] += 1e-3
    assert fingerprint(lm) != original
