"""A small causal transformer and its training, for the examples on belief states and on Othello."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention


class Block(nn.Module):
    def __init__(self, width, heads, head_width):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * heads * head_width)
        self.projection = nn.Linear(heads * head_width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))

    def forward(self, states):
        parts = self.queries_keys_values(self.attention_norm(states)).unflatten(2, (3, self.heads, -1))
        attended = scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(self.mlp_norm(states))


class Transformer(nn.Module):
    """From tokens (n, steps) to the logits (n, steps, vocabulary) of the next one."""

    def __init__(self, vocabulary, context, width, heads, head_width, depth=4):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, head_width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        self.reset_parameters()

    def reset_parameters(self):
        """Embeddings of PyTorch's own size would drown what the blocks add."""
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=table.embedding_dim**-0.5)

    def forward(self, tokens):
        states = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(states)))


def surprise(logits, probabilities):
    """(n, steps): the cross-entropy of the next token, if it is drawn with these `probabilities`."""
    return cross_entropy(logits.mT, probabilities.mT, reduction="none")


def train(network, batches, updates, learning_rate):
    """Each of the `batches` is tokens (n, steps), with the true probabilities (n, steps, vocabulary) of the next ones.

    That is next-token prediction: its gradient is the mean of those that sampled tokens give, without their noise.
    """
    optimiser = torch.optim.AdamW(network.parameters(), learning_rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: min(done / 100, 1, 3 * (1 - done / updates)))
    for update, (tokens, probabilities) in zip(range(1, updates + 1), batches, strict=False):
        loss = surprise(network(tokens), probabilities).mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
        if update % 500 == 0:
            print(f"Update {update:,} of {updates:,}: loss {loss.item():.4f}", flush=True)
    return network.eval()
