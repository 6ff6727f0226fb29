"""From a model's name, or a loaded one, to the subject of its kind."""

import os
from typing import Any

from worldprobe.errors import InputError
from worldprobe.subjects.conditioned.choosing import conditioned_network
from worldprobe.subjects.conditioned.subject import ConditionedSubject
from worldprobe.subjects.encoders.loading import holds_encoder
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.subject import EncoderSubject
from worldprobe.subjects.language.loading import load_model
from worldprobe.subjects.language.sources import find_source
from worldprobe.subjects.language.subject import LanguageSubject, language_subject, require_unsteered
from worldprobe.subjects.pictures.prompts import has_pictures
from worldprobe.subjects.seq2seq.loading import holds_encoder_decoder


def model_subject(
    model: Any, scheduler: str | None = None, inputs: Any = None, **loading: Any
) -> LanguageSubject | EncoderSubject | ConditionedSubject:
    """`loading` is as for `load_model`. The `inputs` tell whether there are pictures.

    A causal model on plain texts is loaded only when it is first needed.
    """
    if isinstance(model, str | os.PathLike):
        source = find_source(os.fspath(model), loading.get("revision"), loading.get("trust_remote_code", False))
        if holds_encoder(source) or holds_encoder_decoder(source) or has_pictures(inputs):
            model = load_model(model, **loading)
            loading = {}
    network = conditioned_network(model, inputs)
    if network is None and not isinstance(model, Encoder):
        return language_subject(model, scheduler=scheduler, **loading)
    if any(loading.get(name) for name in ("device", "device_map", "dtype", "revision")):
        raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
    if scheduler:
        raise InputError(
            f"The capture of {model.name} is not split over a cluster, as only a causal model's on plain texts is. "
            "Leave out --scheduler."
        )
    if network is None:
        return EncoderSubject(model)
    require_unsteered(network.active)
    return ConditionedSubject(network)
