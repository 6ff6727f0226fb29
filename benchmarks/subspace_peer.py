"""pyvene, used well. Runs in the peers' environment, and answers `benchmarks.subspace`.

The donors' states are computed once, the weights need no gradient, and only the last token gets logits.
"""

import time
from functools import partial

import pyvene
import torch
from peer import serve
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer


class Pyvene:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.model.forward = partial(self.model.forward, logits_to_keep=1)

    def train(
        self,
        texts: list[str],
        answers: list[int],
        tokens: list[int],
        layer: int,
        rank: int,
        steps: int,
        batch_size: int,
        out: str,
    ) -> float:
        start = time.perf_counter()
        torch.manual_seed(0)
        inputs, labels = self.tokenizer(texts, return_tensors="pt")["input_ids"], torch.tensor(answers)
        # pyvene takes away the hooks on which `output_hidden_states` relies.
        kept, block = [], self.model.model.layers[layer - 1]
        with torch.no_grad(), block.register_forward_hook(lambda _, __, output: kept.append(output[:, -1:])):
            for batch in inputs.split(64):
                self.model(batch, use_cache=False)
        states = torch.cat(kept)
        site = {"layer": layer - 1, "component": "block_output", "low_rank_dimension": rank}
        config = pyvene.IntervenableConfig([site], pyvene.LowRankRotatedSpaceIntervention)
        intervened = pyvene.IntervenableModel(config, self.model)
        (swap,) = intervened.interventions.values()
        optimiser = torch.optim.Adam(swap.parameters(), lr=0.5 / states.shape[-1] ** 0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
        for _ in range(steps):
            rows, donors = torch.randperm(len(texts))[:batch_size], torch.randint(len(texts), (batch_size,))
            _, outputs = intervened(
                {"input_ids": inputs[rows]},
                source_representations=[states[donors]],
                unit_locations={"base": inputs.shape[1] - 1},
                use_cache=False,
            )
            optimiser.zero_grad()
            cross_entropy(outputs.logits[:, -1, tokens], labels[donors]).backward()
            optimiser.step()
            schedule.step()
        elapsed = time.perf_counter() - start
        save_file({"basis": swap.rotate_layer.weight.detach().contiguous()}, out)
        return elapsed


if __name__ == "__main__":
    serve(lambda name: Pyvene(name).train)
