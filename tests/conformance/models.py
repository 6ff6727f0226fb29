"""Every model that the conformance suite holds to its checks. A new family is a line in `tests.tiny.FAMILIES`."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn.utils import prune

import worldprobe as wp
from tests.tiny import FAMILIES, tiny_network, tiny_tokenizer


def adapted(method: str, family: str = "llama", **settings) -> nn.Module:
    import peft

    network = tiny_network(family)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        model = peft.get_peft_model(network, getattr(peft, method)(task_type="CAUSAL_LM", **settings))
        # A new adapter changes nothing, so a reading that left it out would pass.
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def with_blocks(choose: Callable[[nn.ModuleList], list[nn.Module]], family: str = "llama") -> nn.Module:
    """The config is left as it was."""
    network = tiny_network(family)
    network.model.layers = nn.ModuleList(choose(network.model.layers))
    return network


def narrowed() -> nn.Module:
    network = tiny_network()
    mlp = network.model.layers[1].mlp
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight = nn.Parameter(layer.weight[:40])
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight[:, :40])
    return network


def masked() -> nn.Module:
    network = tiny_network()
    for block in network.model.layers:
        prune.l1_unstructured(block.mlp.up_proj, "weight", amount=0.5)
    return network


def compiled() -> nn.Module:
    network = torch.compile(tiny_network(), backend="eager")
    tokens = torch.arange(3)[None]
    with torch.no_grad():  # Code that is compiled already ignores new hooks.
        network(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return network


class Sharpened(nn.Module):
    """A user's own wrapper, which changes the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = tiny_network()

    def forward(self, **inputs):
        output = self.inner(**inputs)
        output.logits = 2 * output.logits
        return output


MODELS: dict[str, Callable[[], nn.Module]] = {family: partial(tiny_network, family) for family in FAMILIES} | {
    "lora": partial(adapted, "LoraConfig", r=4, target_modules="all-linear"),
    "lora_on_tables": partial(adapted, "LoraConfig", r=4, target_modules=["embed_tokens", "lm_head"]),
    "lora_with_saved_head": partial(adapted, "LoraConfig", r=4, modules_to_save=["embed_tokens", "lm_head"]),
    "lora_on_gpt2": partial(adapted, "LoraConfig", "gpt2", r=4, target_modules="all-linear", fan_in_fan_out=True),
    "dora": partial(adapted, "LoraConfig", r=4, use_dora=True),
    "ia3": partial(adapted, "IA3Config"),
    "prompt_tuning": partial(adapted, "PromptTuningConfig", num_virtual_tokens=3),
    "prefix_tuning": partial(adapted, "PrefixTuningConfig", num_virtual_tokens=3),
    "compiled": compiled,
    "data_parallel": lambda: nn.DataParallel(tiny_network()),
    "own_wrapper": Sharpened,
    "last_block_removed": partial(with_blocks, lambda blocks: blocks[:3]),
    "inner_block_removed": partial(with_blocks, lambda blocks: [blocks[0], *blocks[2:]]),
    "block_copied": partial(with_blocks, lambda blocks: [blocks[0], blocks[1], copy.deepcopy(blocks[1]), blocks[3]]),
    "neurons_removed": narrowed,
    "weights_masked": masked,
    "bfloat16": tiny_network,
    "float16": tiny_network,
}
HALF = {"bfloat16", "float16"}
PLAIN = {"gpt_neo", "bloom", "mamba", "lfm2", "prompt_tuning", "prefix_tuning", "block_copied"}


def load(name: str) -> wp.LanguageModel:
    return wp.load_model(MODELS[name](), tiny_tokenizer(), dtype=name if name in HALF else None)
