"""Adapters' folders, weights as they act, and the models that cannot be read exactly."""

import pytest
import torch
import transformers
from torch import nn

import worldprobe as wp
from tests.conformance.models import adapted, load, with_blocks
from tests.language.hub import edit_json
from tests.language.reference import SENTENCES, assert_same, blocks, last_states, stacked, vector
from tests.tiny import save_tiny, tiny_model, tiny_network, tiny_tokenizer
from worldprobe.subjects.language import sources
from worldprobe.subjects.language.neurons import neuron_weights
from worldprobe.subjects.language.weights import fingerprint, input_embeddings, logit_directions


def save_adapter(model, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(save_tiny(tmp_path / "base")))
    return tmp_path / "adapter"


@pytest.mark.parametrize("name", ["lora", "prompt_tuning"])
def test_an_adapters_folder_is_the_model_that_was_saved(name, tmp_path):
    saved = load(name)
    lm = wp.load_model(save_adapter(saved.model, tmp_path))
    assert_same(stacked(wp.capture(lm, SENTENCES)), last_states(saved, SENTENCES))
    assert fingerprint(lm) != fingerprint(wp.load_model(tmp_path / "base"))


def test_an_adapter_that_cannot_open_says_why(tmp_path, monkeypatch):
    folder = save_adapter(load("lora").model, tmp_path)
    for changes in ({"num_hidden_layers": 5}, {"intermediate_size": 48}):
        save_tiny(tmp_path / "base", **changes)
        with pytest.raises(wp.InputError, match="does not fit"):
            wp.load_model(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./moved")
    with pytest.raises(wp.InputError, match=r"no folder \./moved.*base_model_name_or_path"):
        wp.load_model(folder)
    monkeypatch.setattr(sources, "is_peft_available", lambda: False)
    with pytest.raises(wp.InputError, match=r"PEFT adapter\. Run: pip install 'worldprobe\[peft\]'"):
        wp.load_model(folder)


@pytest.mark.parametrize("name", ["lora", "lora_on_tables"])
def test_an_adapted_model_has_the_weights_of_the_merged_one(name):
    lm, merged = load(name), wp.load_model(load(name).model.merge_and_unload(), tiny_tokenizer())
    for ours, theirs in zip(neuron_weights(lm), neuron_weights(merged), strict=True):
        assert ours.place == theirs.place
        assert_same(ours.weights, theirs.weights)
    assert_same(input_embeddings(lm)[1:], merged.model.model.embed_tokens.weight[1:])
    assert_same(logit_directions(lm, [5, 6]), logit_directions(merged, [5, 6]))


def test_each_expert_has_its_own_neurons():
    lm = tiny_model("mixtral")
    found, experts = dict(neuron_weights(lm)), blocks(lm)[1].mlp.experts
    assert torch.equal(found["block 2, mlp.experts.gate_up_proj, expert 3"], experts.gate_up_proj[3])
    assert torch.equal(found["block 2, mlp.experts.down_proj, expert 0"], experts.down_proj[0].T)
    assert len(found) == 4 * 4 * 2


def test_a_narrow_head_gives_the_direction_that_raises_a_logit():
    lm = tiny_model("opt_narrow_head")
    head = lm.model.lm_head.weight @ lm.model.model.decoder.project_out.weight
    assert_same(logit_directions(lm, [5, 6]), (head - head.mean(dim=0))[[5, 6]].detach())


def gemma3n():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8, "laurel_rank": 4}
    tables = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
    shared = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    return transformers.Gemma3nForCausalLM(transformers.Gemma3nTextConfig(**sizes, **tables, **shared))


def with_a_path_around_the_blocks():
    network, embedded = tiny_network(), []
    network.model.embed_tokens.register_forward_hook(lambda _, __, output: embedded.append(output))
    network.model.norm.register_forward_pre_hook(lambda _, args: (args[0] + 10 * embedded[-1],))
    return network


def with_a_hook_on_the_last_token():
    def push(_, __, output):
        output[:, -1] += vector()

    network = tiny_network()
    network.model.layers[1].register_forward_hook(push)
    return network


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (gemma3n, r"do not pass on one state for each token.*\(4, 1, 3, 32\)"),
        (lambda: with_blocks(lambda blocks: [*blocks[:3], blocks[1]]), "runs one block 2 times"),
        (lambda: adapted("LoraConfig", alora_invocation_tokens=[5, 6]), "activated LoRA"),
        (with_a_hook_on_the_last_token, "cannot be read exactly"),
        (lambda: nn.Sequential(tiny_network()), "fails on text alone.*input_ids"),
        (lambda: nn.Linear(2, 2), "not a transformers model"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_with_its_reason(build, message):
    with pytest.raises(wp.InputError, match=message):
        wp.load_model(build(), tiny_tokenizer())


def test_a_head_that_sees_more_than_the_last_layer_is_captured_and_not_scored(tmp_path):
    lm = wp.load_model(with_a_path_around_the_blocks(), tiny_tokenizer())
    assert_same(stacked(wp.capture(lm, SENTENCES)), last_states(lm, SENTENCES))
    with pytest.raises(wp.InputError, match="more than a token's last layer reaches its head"):
        wp.score(lm, ["The cup"], [" is"])
    with pytest.raises(wp.InputError, match=r"Leave these out.*binding, steer, edit, erase"):
        wp.spatial(lm, preset="smoke", out=tmp_path)


def test_the_blocks_are_those_that_run_in_their_order():
    network = with_blocks(lambda blocks: [blocks[2], blocks[0], blocks[3], blocks[1]])
    network.config.num_hidden_layers = 3
    lm = wp.load_model(network, tiny_tokenizer())
    assert lm.depth == 3
    assert_same(stacked(wp.capture(lm, SENTENCES, method="tree")), last_states(lm, SENTENCES))


def test_blocks_that_change_after_loading_are_noticed(lm):
    del lm.model.model.layers[1]
    with pytest.raises(wp.InputError, match="pass it to load_model again"):
        wp.capture(lm, SENTENCES)
    assert wp.load_model(lm.model, lm.tokenizer).depth == 3


@pytest.mark.thorough
def test_compiling_changes_no_key_and_direct_calls_are_steered():
    lm, tokens = load("compiled"), torch.arange(3)[None]
    plain = tiny_model()
    assert fingerprint(lm) == fingerprint(plain)
    with wp.steer(lm, 2, vector()), wp.steer(plain, 2, vector()), torch.no_grad():
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        assert_same(lm.model(**inputs).logits, plain.model(**inputs).logits)
