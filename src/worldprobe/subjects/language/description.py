"""A model's size, for the checks and estimates that come before it is loaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from worldprobe.errors import InputError
from worldprobe.subjects.language.model import LanguageModel, vocabulary_size
from worldprobe.subjects.language.refusals import explained
from worldprobe.subjects.language.sources import ModelSource

# For methods whose settings do not say. Any other is taken to have 4, so that no model is refused that might fit.
_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8}
# About one token each: a common word, three letters of a name or of a long word, two digits, or any other sign.
_PIECE = re.compile(r"(?<![A-Za-z])[a-z]{1,7}|[A-Za-z]{1,3}|\d{1,2}|\S")
_SAMPLED_TEXTS = 200


@dataclass(frozen=True)
class Description:
    """What a model's config tells before its weights are fetched."""

    weights: int
    block_weights: int  # Those outside the embeddings, which every token is multiplied by.
    depth: int
    width: int
    vocabulary: int
    quantised_bits: int | None = None  # Of each of the block weights.

    def size(self, dtype: torch.dtype) -> int:
        """Returns the size of the weights in bytes."""
        block_bits = self.quantised_bits or 8 * dtype.itemsize
        return self.block_weights * block_bits // 8 + (self.weights - self.block_weights) * dtype.itemsize


def describe(source: ModelSource) -> Description:
    source = source.base or source
    with explained(source.name):
        shell = source.shell()
    text = shell.config.get_text_config()
    # Cross-attention blocks run only on images.
    depth = text.num_hidden_layers - len(getattr(text, "cross_attention_layers", None) or ())
    return Description(*_count_weights(shell), depth, text.hidden_size, text.vocab_size, _quantised_bits(source))


def description_of(lm: LanguageModel) -> Description:
    """Describes the blocks that run, since the config of a pruned model is out of date."""
    return Description(*_count_weights(lm._blocks.base), lm.depth, lm.width, vocabulary_size(lm))


def tokens_a_character(texts: Sequence[str]) -> float:
    """Estimates the ratio with no tokenizer. Names and numbers take more tokens than prose of the same length."""
    sample = " ".join(texts[:: 1 + len(texts) // _SAMPLED_TEXTS])
    return len(_PIECE.findall(sample)) / max(len(sample), 1)


def _count_weights(model: Any) -> tuple[int, int]:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    in_tables = {weight for table in tables if table is not None for weight in table.parameters()}
    return model.num_parameters(), model.num_parameters() - sum(weight.numel() for weight in in_tables)


def _quantised_bits(source: ModelSource) -> int | None:
    configs = (source.config, source.config.get_text_config())
    settings = next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)
    if settings is None:
        return None
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return 8 if settings.get("load_in_8bit") else 4
    # transformers would only warn of an unknown method, and read the packed numbers as weights.
    if (method := settings.get("quant_method")) not in AUTO_QUANTIZER_MAPPING:
        raise InputError(
            f"{source.name} is quantised by {method or 'an unnamed method'}, which transformers cannot load. "
            "Choose the model that it was made from."
        )
    return settings.get("bits") or _BITS.get(method, 4)
