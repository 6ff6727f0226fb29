"""Activation patching with nnsight and TransformerLens, each used well. It answers two of the benchmarks.

For a grid, both get all the patches of a layer in even batches with no padding, no gradients, no cache, and logits for
the last token only. Neither patches a position before the prompts differ. nnsight skips the blocks below the patch.
TransformerLens cannot: with `start_at_layer` it runs them and discards the result.
"""

import time

import torch
from peer import Peers, serve
from safetensors.torch import save_file
from torch import Tensor
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos


class PatchingPeers(Peers):
    def nnsight_layers(self, tokens: Tensor) -> list[Tensor]:
        states, blocks = [], self.traced.model.layers
        with self.traced.trace(input_ids=tokens, use_cache=False, logits_to_keep=1):
            states.append(blocks[0].input)
            for block in blocks:
                states.append(block.output)
        return states

    def nnsight_patched(self, tokens: Tensor, layer: int, states: Tensor) -> Tensor:
        logits, blocks = [], self.traced.model.layers
        with self.traced.trace(input_ids=tokens, use_cache=False, logits_to_keep=1):
            if layer == 0:
                blocks[0].input = states
            for below in range(layer):
                blocks[below].skip(states)
            logits.append(self.traced.lm_head.output[:, -1])
        return logits[0]

    def _hook_names(self) -> list[str]:
        return ["blocks.0.hook_in", *(f"blocks.{block}.hook_out" for block in range(self.bridge.cfg.n_layers))]

    def transformer_lens_layers(self, tokens: Tensor) -> list[Tensor]:
        names = self._hook_names()
        _, cache = self.bridge.run_with_cache(tokens, names_filter=names, use_cache=False, logits_to_keep=1)
        return [cache[name] for name in names]

    def transformer_lens_patched(self, tokens: Tensor, layer: int, states: Tensor) -> Tensor:
        hooks = [(self._hook_names()[layer], lambda _, hook: states)]
        return self.bridge.run_with_hooks(tokens, fwd_hooks=hooks, use_cache=False, logits_to_keep=1)[:, -1]

    def _tokens(self, pairs: list[list[str]]) -> list[Tensor]:
        return [self.tokenizer(list(side), return_tensors="pt")["input_ids"] for side in zip(*pairs, strict=True)]

    @torch.no_grad()
    def heads(self, pairs: list[list[str]], out: str) -> float:
        """Saves the mean effects (blocks, heads), from TransformerLens's own function."""
        start = time.perf_counter()
        clean, corrupt, right, wrong = self._tokens(pairs)

        def difference(logits: Tensor) -> Tensor:
            return (logits[:, -1].gather(1, right) - logits[:, -1].gather(1, wrong)).mean()

        _, cache = self.bridge.run_with_cache(clean)
        patched = get_act_patch_attn_head_out_all_pos(self.bridge, corrupt, cache, difference)
        save_file({"effects": patched - difference(self.bridge(corrupt))}, out)
        return time.perf_counter() - start

    @torch.no_grad()
    def grid(self, tool: str, pairs: list[list[str]], layers: list[int], batch_tokens: int, out: str) -> float:
        """Saves the logit differences (pairs, layers, positions), with NaN where the prompts do not yet differ."""
        start = time.perf_counter()
        clean, corrupt, right, wrong = self._tokens(pairs)
        donors, own = map(getattr(self, f"{tool}_layers"), (clean, corrupt))
        patched = getattr(self, f"{tool}_patched")
        cells = ((clean != corrupt).cumsum(dim=1) > 0).nonzero()
        values = torch.full((len(pairs), len(layers), clean.shape[1]), torch.nan)
        for row, layer in enumerate(layers):
            for batch in cells.tensor_split(min(len(cells), -(-len(cells) * clean.shape[1] // batch_tokens))):
                pair, position = batch.T
                states = own[layer][pair]
                states[range(len(batch)), position] = donors[layer][pair, position]
                logits = patched(corrupt[pair], layer, states)
                values[pair, row, position] = (logits.gather(1, right[pair]) - logits.gather(1, wrong[pair]))[:, 0]
        elapsed = time.perf_counter() - start
        save_file({"values": values}, out)
        return elapsed


if __name__ == "__main__":
    serve(lambda name, task: getattr(PatchingPeers(name, []), task))
