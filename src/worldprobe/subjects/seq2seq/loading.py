"""Loading an encoder-decoder."""

from typing import Any

import torch
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, AutoModelForSeq2SeqLM

from worldprobe.errors import InputError
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.subjects.language.refusals import explained
from worldprobe.subjects.language.sources import ModelSource
from worldprobe.subjects.seq2seq.model import EncoderDecoder

_AS_A_MODULE = "Load it with transformers, and give the model itself to `examine`, with its inputs as tensors."


def holds_encoder_decoder(source: ModelSource) -> bool:
    with explained(source.name):
        return bool((source.base or source).config.is_encoder_decoder)


def require_text_to_text(config: Any, head: str, name: str) -> None:
    """`head` is the name of the class that it was saved as."""
    if type(config) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is an encoder-decoder that does not turn text into text. {_AS_A_MODULE}")
    if head.endswith(("Classification", "QuestionAnswering")):
        raise InputError(f"{name} is a {head}, which writes no text. {_AS_A_MODULE}")


def load_encoder_decoder(
    source: ModelSource, tokenizer: Any, device: Any, device_map: Any, dtype: torch.dtype
) -> EncoderDecoder:
    name = source.name
    place = choose_device(device)
    if source.base is not None:
        raise InputError(
            f"{name} is a PEFT adapter of an encoder-decoder. Load it with PEFT, and give its merge_and_unload() and "
            "its tokenizer to load_model."
        )
    if device_map is not None:
        raise InputError(f"{name} is an encoder-decoder, which runs on one device. Give a device, and no device map.")
    require_text_to_text(source.config, next(iter(source.config.architectures or ()), ""), name)
    with explained(name):
        with torch.device("meta"):
            size = AutoModelForSeq2SeqLM.from_config(source.config).num_parameters() * dtype.itemsize
        require_memory(size, name, "Use --dtype=bfloat16, a smaller model or another device.", place)
        tokenizer = source.tokenizer() if tokenizer is None else tokenizer
        model, loading = AutoModelForSeq2SeqLM.from_pretrained(
            name, config=source.config, revision=source.commit, dtype=dtype, output_loading_info=True
        )
    if missing := loading["missing_keys"]:
        raise InputError(f"{name} lacks weights, such as {min(missing)}, which would be left random. Save it whole.")
    return EncoderDecoder(model.to(place).eval(), tokenizer, name, source.commit)
