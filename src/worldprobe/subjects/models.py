"""From a model's name, or a loaded one, to the subject of its kind."""

import os
from typing import Any

from worldprobe.errors import InputError
from worldprobe.subjects.encoders.loading import holds_encoder
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.subject import EncoderSubject
from worldprobe.subjects.language.loading import load_model
from worldprobe.subjects.language.sources import find_source
from worldprobe.subjects.language.subject import LanguageSubject, language_subject


def model_subject(model: Any, scheduler: str | None = None, **loading: Any) -> LanguageSubject | EncoderSubject:
    """`loading` is as for `load_model`. A causal model is loaded only when it is first needed."""
    if isinstance(model, str | os.PathLike):
        source = find_source(os.fspath(model), loading.get("revision"), loading.get("trust_remote_code", False))
        model, loading = (load_model(model, **loading), {}) if holds_encoder(source) else (model, loading)
    if not isinstance(model, Encoder):
        return language_subject(model, scheduler=scheduler, **loading)
    if any(loading.get(name) for name in ("device", "device_map", "dtype", "revision")):
        raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
    if scheduler:
        raise InputError(
            f"{model.name} is an encoder, whose capture is not split over a cluster. Leave out --scheduler."
        )
    return EncoderSubject(model)
