"""Images as users have them: files, Pillow's images, or arrays."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError

_ORIENTATION = 0x0112  # Its tag in EXIF.


@dataclass(frozen=True, eq=False)
class Picture:
    """A file's path or an image, with a `key` of its content, so that a changed file is read again."""

    source: Any
    key: str

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else self.key


def _pillow() -> Any:
    """Returns the package PIL, which is an optional dependency, with the modules `Image` and `ImageOps`."""
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError as error:
        raise InputError("Images need Pillow. Run: pip install 'worldprobe[vision]'") from error
    return PIL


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
    return [as_picture(number, image, folder) for number, image in enumerate(images)]


@contextmanager
def _explained(name: object) -> Iterator[None]:
    Image = _pillow().Image
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"The image {name} has over {2 * Image.MAX_IMAGE_PIXELS:,} pixels, too many to open. Scale it down."
        ) from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow reports a broken PNG as a SyntaxError.
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        if reason := "it is not an image that Pillow knows" if is_unknown else getattr(error, "strerror", None):
            raise InputError(
                f"Cannot read the image {name}: {reason}. Give a PNG or JPEG file for every row."
            ) from error
        raise InputError(f"The image {name} is damaged ({error}). Save it again, or leave it out.") from error


def as_picture(number: int, image: Any, folder: Path = Path()) -> Picture:
    """`number` names it in an error."""
    if isinstance(image, Picture):
        return image
    if isinstance(image, str | os.PathLike):
        path = folder / Path(image).expanduser()
        with _explained(path), _pillow().Image.open(path), path.open("rb") as file:
            return Picture(path, hashlib.file_digest(file, "sha256").hexdigest()[:16])
    if isinstance(image, Tensor | np.ndarray):
        array = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
        array = array.transpose(1, 2, 0) if array.ndim == 3 and array.shape[0] == 3 != array.shape[2] else array
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
            raise InputError(f"Image {number} is {array.dtype} of shape {array.shape}. Give bytes (height, width, 3).")
        image = _pillow().Image.fromarray(array)
    if not isinstance(image, _pillow().Image.Image):
        raise InputError(f"Image {number} is a {type(image).__name__}. Give a file's path, a Pillow image or an array.")
    with _explained(getattr(image, "filename", "") or number):
        content = [image.size, image.mode, image.tobytes(), image.getpalette()]
        shown = [image.info.get("transparency"), image.getexif().get(_ORIENTATION)]
    return Picture(image, content_key(content if shown == [None, None] else [*content, *shown]))


def as_shown(picture: Picture) -> Any:
    """An RGB image as a viewer shows it: upright, over the whole range of its depth, and on a white ground."""
    PIL = _pillow()
    with _explained(picture):
        image = PIL.Image.open(picture.source) if isinstance(picture.source, Path) else picture.source
        # Pillow widens a 16-bit PGM file to 32 bits.
        has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
        image = PIL.ImageOps.exif_transpose(image)
        if has_16_bits:
            image = _in_8_bits(image)
        elif image.mode in ("I", "F"):
            raise InputError(
                f"The image {picture} holds 32-bit numbers, which do not say what is black and what is white. "
                "Scale all images alike to 8 or 16 bits."
            )
        return _on_white(image.convert("RGBA"), picture) if image.has_transparency_data else image.convert("RGB")


def _in_8_bits(image: Any) -> Any:
    levels = np.asarray(image)
    grey = np.round(levels / 257).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey = np.stack([grey, np.where(levels == clear, 0, 255).astype(np.uint8)], axis=2)
    return _pillow().Image.fromarray(grey)


def _on_white(image: Any, picture: Picture) -> Any:
    Image = _pillow().Image
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    faintest, strongest = image.getchannel("A").getextrema()
    if faintest != strongest and all(darkest == 255 for darkest, _ in shown.getextrema()):
        raise InputError(
            f"The image {picture} is white on a transparent ground, so on white it is blank. Give it a background."
        )
    return shown


def pixel_values(processor: Any, pictures: Sequence[Picture] | Tensor) -> Tensor:
    """Returns the pixels (n, channels, height, width), resized, cropped and normalised as in training."""
    if isinstance(pictures, Tensor):
        return pictures
    # Each is processed alone, since some processors pad an image to the largest in its batch.
    pixels = [processor(images=[as_shown(picture)], return_tensors="pt")["pixel_values"] for picture in pictures]
    for picture, own in zip(pictures, pixels, strict=True):
        if own.shape != pixels[0].shape:
            raise InputError(
                f"The processor makes {tuple(pixels[0].shape[2:])} pixels of the image {pictures[0]}, and "
                f"{tuple(own.shape[2:])} of {picture}. Crop or pad the images to one shape."
            )
    return torch.cat(pixels)
