"""Images as users have them: files, Pillow's images, or arrays."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError


@dataclass(frozen=True, eq=False)
class Picture:
    """A file's path or an image, with a `key` of its content, so that a changed file is read again."""

    source: Any
    key: str

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else self.key


def _pillow() -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise InputError("Images need Pillow. Run: pip install 'worldprobe[vision]'") from error
    return Image, ImageOps


def as_pictures(images: Any, folder: Path = Path()) -> list[Picture] | Tensor:
    """Paths count from `folder`. Floats (n, channels, height, width) are the model's own input, and stay so."""
    if isinstance(images, Tensor | np.ndarray) and images.ndim == 4 and torch.as_tensor(images[:1]).is_floating_point():
        if images.shape[1] not in (1, 3):
            raise InputError(
                f"The images are floats of shape {tuple(images.shape)}. Give bytes (n, height, width, 3), or the "
                "processor's output (n, 3, height, width)."
            )
        return torch.as_tensor(images).detach().cpu()
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise InputError("Give a list of images or of their files, not one: [image].")
    return [_picture(number, image, folder) for number, image in enumerate(images)]


def _picture(number: int, image: Any, folder: Path) -> Picture:
    if isinstance(image, str | os.PathLike):
        path = folder / Path(image).expanduser()
        try:
            with _pillow()[0].open(path), path.open("rb") as file:
                return Picture(path, hashlib.file_digest(file, "sha256").hexdigest()[:16])
        except OSError as error:
            reason = error.strerror or "it is not an image that Pillow knows"
            raise InputError(
                f"Cannot read the image {path}: {reason}. Give a PNG or JPEG file for every row."
            ) from error
    if isinstance(image, Tensor | np.ndarray):
        array = np.asarray(image)
        array = array.transpose(1, 2, 0) if array.ndim == 3 and array.shape[0] == 3 != array.shape[2] else array
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
            raise InputError(f"Image {number} is {array.dtype} of shape {array.shape}. Give bytes (height, width, 3).")
        image = _pillow()[0].fromarray(array)
    if not isinstance(image, _pillow()[0].Image):
        raise InputError(f"Image {number} is a {type(image).__name__}. Give a file's path, a Pillow image or an array.")
    return Picture(image, content_key([image.size, image.mode, image.tobytes(), image.getpalette()]))


def pixel_values(processor: Any, pictures: Sequence[Picture] | Tensor) -> Tensor:
    """(n, channels, height, width), resized, cropped and normalised as the model was trained."""
    if isinstance(pictures, Tensor):
        return pictures
    Image, ImageOps = _pillow()
    images = []
    for picture in pictures:
        try:
            image = Image.open(picture.source) if isinstance(picture.source, Path) else picture.source
            images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except OSError as error:
            raise InputError(f"The image {picture} is damaged ({error}). Save it again, or leave it out.") from error
    return processor(images=images, return_tensors="pt")["pixel_values"]
