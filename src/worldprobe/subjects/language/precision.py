"""The dtypes that a model may compute in, and how much it then rounds."""

import logging
from typing import Any

import torch

from worldprobe.errors import require_known
from worldprobe.machine.devices import rounds_products
from worldprobe.subjects.language.model import LanguageModel, text_setting

log = logging.getLogger("worldprobe")

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    require_known("dtype", name, DTYPES)
    return DTYPES[name]


def cast_weights(model: Any, base: Any, dtype: torch.dtype) -> None:
    """Casts as `from_pretrained` would. `model.to(dtype)` also rounds buffers, such as rotary frequencies."""
    kept_whole = set(base._keep_in_fp32_modules_strict or ()) if dtype.itemsize < 4 else set()
    if dtype == torch.float16:
        kept_whole |= set(base._keep_in_fp32_modules or ())
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if any(part in name for part in kept_whole) else dtype)


def warn_of_rounded_positions(lm: LanguageModel) -> None:
    if any(name.endswith("inv_freq") and buffer.dtype.itemsize < 4 for name, buffer in lm.model.named_buffers()):
        log.warning(
            "The rotary frequencies of %s were rounded by model.to() or model.half(), so it is not quite the model "
            "that was trained, above all on long texts. To keep them whole, give dtype to from_pretrained or "
            "load_model instead.",
            lm.name,
        )


def arithmetic(lm: LanguageModel) -> tuple:
    """What a self-check holds for. If any of it changes, the check runs again."""
    return lm.dtype, lm.device, is_coarse(lm), text_setting(lm, "_attn_implementation")


def is_coarse(lm: LanguageModel) -> bool:
    """Whether it rounds more than float32 does: in half precision, quantised, under autocast, or with TF32."""
    is_quantised = getattr(lm._blocks.base.config, "quantization_config", None) is not None
    return lm.dtype.itemsize < 4 or is_quantised or rounds_products(lm.device)
