"""Does a transformer hold the Bayesian belief over the hidden states of the process that it predicts?

python -m examples.beliefs mess3
python -m examples.beliefs rrxor

The processes are those of Shai and others, "Transformers Represent Belief State Geometry in their Residual Stream".
"""

import sys

import torch

import worldprobe as wp
from examples.transformer import Transformer, surprise, train

STEPS = 10


def mess3():
    """(token, state, next state): the chance of moving there and giving that token."""
    moves, tokens = 0.05 + 0.85 * torch.eye(3), 0.075 + 0.775 * torch.eye(3)
    return moves[None] * tokens[:, None]


def rrxor():
    """Two random bits, then their XOR. The states are the start, after a 0, after a 1, owing a 0, and owing a 1."""
    process = torch.zeros(2, 5, 5)
    for bit in (0, 1):
        process[bit, 0, 1 + bit] = process[bit, 1, 3 + bit] = process[bit, 2, 4 - bit] = 0.5
        process[bit, 3 + bit, 0] = 1
    return process


def next_token(beliefs, process):
    return beliefs @ process.sum(dim=2).T


def sample(process, count):
    """Tokens (count, STEPS), and the belief (count, STEPS, states) after each, starting from the stationary one."""
    lazy = (process.sum(dim=0) + torch.eye(process.shape[1])) / 2
    belief, record = lazy.matrix_power(200)[0].expand(count, -1), []
    for _ in range(STEPS):
        token = next_token(belief, process).multinomial(1)[:, 0]
        belief = (belief[:, None] @ process[token])[:, 0]
        belief = belief / belief.sum(dim=1, keepdim=True)
        record.append((token, belief))
    return [torch.stack(part, dim=1) for part in zip(*record, strict=True)]


def examine(network, process, **options):
    def loss(logits, truth):
        return surprise(logits, next_token(truth["belief"], process))

    tokens, beliefs = sample(process, 3_000)
    return wp.examine(network, tokens, {"belief": wp.Target(beliefs, per_step=True)}, loss=loss, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    name = sys.argv[1]
    process = {"mess3": mess3, "rrxor": rrxor}[name]()
    samples = iter(lambda: sample(process, 64), None)
    batches = ((tokens, next_token(beliefs, process)) for tokens, beliefs in samples)
    network = train(Transformer(len(process), STEPS, width=64, heads=4, head_width=16), batches, 2_000, 2e-3)
    print(examine(network, process, out=f"runs/beliefs-{name}"))
