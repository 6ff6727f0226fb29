"""nnsight and TransformerLens, each used well. Runs in their own environment, and answers `benchmarks.capture`.

Both get batches of equal length with no padding, no gradients, no cache, and a stop after the deepest layer read.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout

import torch
from nnsight import NNsight
from safetensors.torch import save_file
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer


class Peers:
    def __init__(self, name: str, layers: list[int]) -> None:
        self.layers = layers
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.traced = NNsight(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        self.bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    def batches(self, texts: list[str], size: int) -> Iterator[tuple[list[int], torch.Tensor]]:
        tokens = self.tokenizer(texts)["input_ids"]
        by_length = defaultdict(list)
        for row, ids in enumerate(tokens):
            by_length[len(ids)].append(row)
        for length, rows in by_length.items():
            for batch in torch.tensor(rows).tensor_split(-(-len(rows) * length // size)):
                yield batch.tolist(), torch.tensor([tokens[row] for row in batch])

    def nnsight(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        states = []
        with self.traced.trace(input_ids=tokens, use_cache=False) as tracer:
            for layer in self.layers:
                states.append(self.traced.model.layers[layer - 1].output[:, -1].clone())
            tracer.stop()
        return states

    def transformer_lens(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        names = [f"blocks.{layer - 1}.hook_out" for layer in self.layers]
        _, cache = self.bridge.run_with_cache(
            tokens, names_filter=names, stop_at_layer=max(self.layers), use_cache=False
        )
        return [cache[name][:, -1] for name in names]

    @torch.no_grad()
    def capture(self, tool: str, texts: list[str], batch_tokens: int, out: str) -> float:
        start = time.perf_counter()
        result = torch.empty(len(self.layers), len(texts), self.bridge.cfg.d_model)
        for rows, tokens in self.batches(texts, batch_tokens):
            result[:, rows] = torch.stack(getattr(self, tool)(tokens))
        elapsed = time.perf_counter() - start
        save_file({"states": result}, out)
        return elapsed


def serve(make: Callable[..., Callable[..., float]]) -> None:
    """The first line holds the arguments of `make`. Each later one is a job, whose seconds are the answer."""
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        work = make(**json.loads(input()))
        for line in sys.stdin:
            print(work(**json.loads(line)), file=answers, flush=True)


if __name__ == "__main__":
    serve(lambda **settings: Peers(**settings).capture)
