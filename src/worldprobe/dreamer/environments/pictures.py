"""From an observation, in whatever way an environment lays it out, to the 64 x 64 frame that an agent is shown.

A shape does not tell three colours from a stack of three frames, nor a dark picture from a grid of codes. So the layout
is measured on the observations of a short trial.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from PIL import Image

Place = tuple[Any, ...]
"""The way to an array inside mappings and tuples."""

SIDE = 64
_COLOUR_CHANNELS = (1, 3, 4)
# A smaller table of unbounded floats lists features, and is no picture.
_SMALLEST_SIDE = 3
_USUAL_SIDE = 16
_GREATEST_CODE = 20
# It is odd, so different codes get different levels, and large, so that neighbouring codes look unlike.
_LEVELS_A_CODE = 67
_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


@dataclass(frozen=True)
class PictureLayout:
    """The picture is at this `place`, and is the last along any `stack_axis`.

    Its values run from black to white over the `levels`. With None they are codes, and each gets a level of its own.
    """

    place: Place
    stack_axis: int | None
    has_channels_first: bool
    levels: tuple[float, float] | None

    @classmethod
    def of(cls, space: Any, trial: Sequence[Any]) -> Self | None:
        """Measures the layout on the observations of consecutive steps. A full-sized picture wins over a small grid."""
        measured = (cls._of_part(space, trial, place) for place in _places(trial[0]))
        found = [layout for layout in measured if layout is not None]
        return min(found, key=lambda one: min(one._planes(trial[0]).shape[:2]) < _USUAL_SIDE, default=None)

    @classmethod
    def _of_part(cls, space: Any, trial: Sequence[Any], place: Place) -> Self | None:
        arrays = np.stack([np.asarray(_at(observation, place)) for observation in trial])
        if arrays.dtype.kind not in "biuf" or not 3 <= arrays.ndim <= 5:
            return None
        stack_axis = _stack_axis(arrays)
        shape = tuple(size for axis, size in enumerate(arrays.shape[1:]) if axis != stack_axis)
        has_channels_first = len(shape) == 3 and _has_channels_first(shape)
        sides = shape[1:] if has_channels_first else shape[:2]
        if len(sides) < 2 or min(sides) < _SMALLEST_SIDE:
            return None
        bounds = _bounds(_at(space, place))
        if len(shape) == 2 and arrays.dtype.kind == "f" and bounds is None and min(sides) < _USUAL_SIDE:
            return None
        return cls(place, stack_axis, has_channels_first, _levels(arrays, bounds, max(sides)))

    def _planes(self, observation: Any) -> np.ndarray:
        """Returns the observation's picture, with shape (height, width, channels)."""
        array = np.asarray(_at(observation, self.place))
        array = array if self.stack_axis is None else array.take(-1, self.stack_axis)
        return np.moveaxis(array, 0, -1) if self.has_channels_first else np.atleast_3d(array)

    def frame(self, observation: Any) -> np.ndarray:
        """Returns the observation as a uint8 frame (64, 64, 3)."""
        planes = self._planes(observation)
        if self.levels is None:
            planes = planes.astype(np.int64) * _LEVELS_A_CODE % 256
        elif planes.dtype != np.uint8 or self.levels != (0, 255):
            black, white = self.levels
            planes = np.nan_to_num((planes - black) / (white - black)).clip(0, 1) * 255
        return scaled_frame(_in_colour(planes))


def scaled_frame(image: np.ndarray) -> np.ndarray:
    """Scales a uint8 `image` (height, width, 3) to a frame (64, 64, 3)."""
    return np.array(Image.fromarray(image).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BOX))


def _places(observation: Any, place: Place = ()) -> Iterator[Place]:
    if not isinstance(observation, Mapping | tuple):
        yield place
        return
    for key in observation if isinstance(observation, Mapping) else range(len(observation)):
        yield from _places(observation[key], (*place, key))


def _at(nested: Any, place: Place) -> Any:
    for key in place:
        nested = nested[key]
    return nested


def _stack_axis(arrays: np.ndarray) -> int | None:
    """For `arrays` (steps, ...), returns the axis of one step's array along which earlier frames are kept, if any."""
    if arrays.ndim == 5:
        return 0
    for axis in (0, arrays.ndim - 2):
        stacks = np.moveaxis(arrays, axis + 1, 1)
        # The rows of a picture that scrolls would pass too, but they are more than any stack.
        is_short = 1 < stacks.shape[1] < _USUAL_SIDE and (arrays.ndim == 4 or arrays.dtype.kind == "f")
        has_moved = (stacks[1:, -1] != stacks[:-1, -1]).any()
        if is_short and has_moved and all(np.array_equal(now[1:], then[:-1]) for now, then in pairwise(stacks)):
            return axis
    # In a trial in which nothing moves, a stack is the same picture several times over, or follows blank ones.
    is_repeated = arrays.ndim == 4 and (arrays[-1, 1:] == arrays[-1, :1]).all()
    return 0 if is_repeated and arrays.shape[1] < min(arrays.shape[2:]) else None


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    """Without a usual number of channels at either end, they are the axis beside a square, or else the shorter end."""
    first, middle, last = shape
    if (first == middle) != (middle == last):
        return middle == last if min(first, last) >= _SMALLEST_SIDE else first < last
    return last not in _COLOUR_CHANNELS and first < last


def _bounds(space: Any) -> tuple[float, float] | None:
    """The range that the space declares for all of its entries alike, if it does."""
    low, high = (np.unique(getattr(space, name, np.inf)) for name in ("low", "high"))
    is_shared = len(low) == len(high) == 1 and -(2**16) < low[0] < high[0] < 2**16
    return (float(low[0]), float(high[0])) if is_shared else None


def _levels(arrays: np.ndarray, bounds: tuple[float, float] | None, side: int) -> tuple[float, float] | None:
    """Spaces often declare 0 to 255 for what are small codes, or for floats that a wrapper has scaled to 1."""
    least = float(np.nanmin(arrays))
    most = float(np.nanmax(arrays))
    are_whole = np.array_equal(arrays, np.round(arrays.astype(float)))
    is_declared_wide = bounds is None or bounds[1] > _GREATEST_CODE
    if are_whole and is_declared_wide and side < SIDE and least >= 0 and 0 < most <= _GREATEST_CODE:
        return None
    if bounds and bounds[0] <= least and most <= bounds[1] and (are_whole or most > 1 or not is_declared_wide):
        return bounds
    if arrays.dtype == np.uint8:
        return 0.0, 255.0
    return next(
        ((low, high) for low, high in _USUAL_RANGES if low <= least and most <= high), (least, max(most, least + 1))
    )


def _in_colour(planes: np.ndarray) -> np.ndarray:
    """Turns `planes` (height, width, channels) from 0 to 255 into a uint8 image (height, width, 3).

    A fourth channel that is full everywhere is opacity. Any other number of channels are layers, each of its own hue.
    """
    channels = planes.shape[2]
    if channels == 4 and (planes[..., 3] == 255).all():
        planes = planes[..., :3]
    elif channels == 1:
        planes = planes.repeat(3, axis=2)
    elif channels != 3:
        angles = 2 * np.pi * (np.arange(channels)[:, None] / channels - np.arange(3) / 3)
        planes = (planes @ (1 + np.cos(angles)) / 2 / min(2, channels - 1)).clip(0, 255)
    return planes if planes.dtype == np.uint8 else planes.round().astype(np.uint8)
