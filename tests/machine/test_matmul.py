"""Linear layers give the same through either library."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from worldprobe.machine import matmul
from worldprobe.subjects.passes import faster_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch has no oneDNN.")

SIZES = {"vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = [
    lambda: GPT2LMHeadModel(GPT2Config(**SIZES)),
    lambda: LlamaForCausalLM(LlamaConfig(**SIZES, intermediate_size=300)),
]


@pytest.mark.parametrize("build", MODELS)
def test_logits_and_gradients_are_those_of_the_models_own_layers(build, monkeypatch):
    monkeypatch.setattr(matmul, "_has_idle_units", lambda: True)
    torch.manual_seed(0)
    model, states = build().eval(), torch.randn(2, 9, 256, requires_grad=True)

    def logits_and_gradient():
        logits = model(inputs_embeds=states).logits
        return logits, torch.autograd.grad(logits.square().mean(), states)[0]

    with faster_linear_layers(model), torch.profiler.profile() as profile:
        found = logits_and_gradient()
    assert "aten::mkldnn_linear" in {event.name for event in profile.events()}
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(found, logits_and_gradient(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_layer_that_was_pruned_by_slicing_gives_its_own_outputs(has_gradient, monkeypatch):
    monkeypatch.setattr(matmul, "_has_idle_units", lambda: True)
    inputs = torch.randn(9, 2, 400)[..., :256].transpose(0, 1)
    weight = torch.randn(600, 400)[::2, :256]
    bias = torch.randn(600)[::2]
    with torch.set_grad_enabled(has_gradient), torch.profiler.profile() as profile:
        found = matmul.linear(inputs, weight, bias)
    assert any("mkldnn" in event.name for event in profile.events())
    torch.testing.assert_close(found.double(), inputs.double() @ weight.double().T + bias, atol=1e-3, rtol=0)
