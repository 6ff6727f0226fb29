"""Tiny language models whose weights are set by hand, so that what they hold and use at each word is known.

Each is a GPT-2 with two blocks and no position embeddings. A number word `n7` has its value in one unit of the
stream. A head of the second block may copy a unit from one kind of word to the last token, where the head of the
model turns it into the answers `a0` to `a3`: the quarter of the range that the value lies in.
"""

import pandas as pd
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import worldprobe as wp

VALUES = 40
FILLERS = [f"f{number}" for number in range(12)]
# `n` and `m` words state two numbers. An `e` word repeats its number in a unit that no head reads.
WORDS = ["?", *FILLERS, *(f"a{quarter}" for quarter in range(4))]
WORDS += [f"{kind}{value}" for kind in "nme" for value in range(VALUES)]
WIDTH = 32
# The units of the stream. Two large opposed ones fix the norm, so that layer norm is nearly linear.
BIG, MINUS_BIG, VALUE, ECHO, IS_N, IS_M, COPIED, FIRST_NOISE = range(8)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def _scaled(value):
    return (value - (VALUES - 1) / 2) / (VALUES / 4)


def _embeddings():
    table = torch.zeros(len(WORDS), WIDTH)
    table[:, FIRST_NOISE:-1] = torch.randn(
        len(WORDS), WIDTH - FIRST_NOISE - 1, generator=torch.Generator().manual_seed(0)
    )
    table[:, FIRST_NOISE:] *= 0.3
    table[:, BIG], table[:, MINUS_BIG] = 100, -100
    for value in range(VALUES):
        table[WORDS.index(f"n{value}"), [VALUE, IS_N]] = torch.tensor([_scaled(value), 1])
        table[WORDS.index(f"m{value}"), [VALUE, IS_M]] = torch.tensor([_scaled(value), 1])
        table[WORDS.index(f"e{value}"), ECHO] = _scaled(value)
    return table


def copier(reads):
    """It answers from the word of the kind that it `reads`, "n" or "m"."""
    untied = {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=len(WORDS), n_embd=WIDTH, n_layer=2, n_head=2, n_positions=32, n_inner=8, **untied)
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        # With this gain, layer norm leaves the stream about as it is, less its mean.
        parameter.fill_(100 * (2 / WIDTH) ** 0.5 if "ln_" in name and name.endswith("weight") else 0)
    model.transformer.wte.weight.copy_(_embeddings())

    def reading(unit):
        """The last unit is always empty, so the difference from it takes layer norm's mean out."""
        return torch.eye(WIDTH)[unit] - torch.eye(WIDTH)[-1]

    attention = model.transformer.h[1].attn
    attention.c_attn.bias[0] = 80  # The query of head 0, whose key marks the word and whose value is its number.
    attention.c_attn.weight[:, WIDTH] = reading({"n": IS_N, "m": IS_M}[reads])
    attention.c_attn.weight[:, 2 * WIDTH] = reading(VALUE)
    attention.c_proj.weight[0, COPIED] = 1

    # The logit of a quarter is -3 (copied - middle)², less a term that all quarters share.
    constant = reading(BIG) / 100
    for quarter, middle in enumerate([-1.5, -0.5, 0.5, 1.5]):
        model.lm_head.weight[WORDS.index(f"a{quarter}")] = (
            6 * middle * reading(COPIED) + (20 - 3 * middle**2) * constant
        )
    return wp.load_model(model.requires_grad_(True), tokenizer=tokenizer())


def quarter(value):
    return f" a{4 * value // VALUES}"


def prompts(count=400, seed=0):
    """Two unrelated numbers, with fillers of unequal length around them. `phrase` has `n` first and its echo last."""
    generator = torch.Generator().manual_seed(seed)

    def draw(high):
        return int(torch.randint(high, (), generator=generator))

    def fillers(least, most):
        return [FILLERS[draw(len(FILLERS))] for _ in range(least + draw(most - least + 1))]

    rows = []
    for _ in range(count):
        n, m = draw(VALUES), draw(VALUES)
        opening, middle = " ".join(fillers(1, 3)), " ".join(fillers(1, 2))
        phrase = " ".join([f"n{n}", *fillers(0, 2), f"e{n}"])
        rows.append({"n": n, "m": m, "opening": opening, "middle": middle, "phrase": phrase, "answer": quarter(n)[1:]})
    table = pd.DataFrame(rows)
    table["text"] = [f"{row.opening} n{row.n} {row.middle} m{row.m} ?" for row in table.itertuples()]
    table["long_text"] = [f"{row.opening} {row.phrase} {row.middle} m{row.m} ?" for row in table.itertuples()]
    return table
