"""Which calls go to an adapter of this kind."""

from typing import Any

from worldprobe.core.sites import is_picture_site
from worldprobe.errors import InputError
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.pictures.network import PictureNetwork
from worldprobe.subjects.pictures.prompts import has_pictures
from worldprobe.subjects.seq2seq.model import EncoderDecoder
from worldprobe.subjects.seq2seq.network import EncoderDecoderNetwork


def conditioned_network(model: Any, inputs: Any = None, site: Any = None, chat: bool = False) -> Conditioned | None:
    """Returns the adapter for an encoder-decoder, or for `inputs` or a `site` that need a picture, or else None."""
    if isinstance(model, EncoderDecoder):
        if chat:
            raise InputError(f"{model.name} is an encoder-decoder, and has no chat template. Leave out chat=True.")
        return EncoderDecoderNetwork(model)
    if isinstance(model, LanguageModel) and (has_pictures(inputs) or is_picture_site(site)):
        return PictureNetwork(model)
    return None
