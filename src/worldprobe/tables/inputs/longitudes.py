"""Longitudes lie on a circle and a linear probe reads a line, so the circle has to be cut somewhere.

The cut depends only on the places, and not on whether they are written from 0 to 360 or from -180 to 180.
"""

import numpy as np

_DECIMALS = 9  # A tenth of a millimetre. Rounding makes 350.1 - 360 the very same number as -9.9.
_CLEARLY_NARROWER = 90


def wrapped(longitudes: np.ndarray) -> np.ndarray:
    """Returns the same longitudes in the range from above -180 up to 180."""
    return (180 - (180 - longitudes.round(_DECIMALS)) % 360).round(_DECIMALS)


def degrees_east(longitudes: np.ndarray, origin: float) -> np.ndarray:
    """How far east of `origin` each lies, from 0 to below 360."""
    return (wrapped(longitudes - origin) % 360).round(_DECIMALS)


def unwrapped(longitudes: np.ndarray) -> np.ndarray:
    """Returns the longitudes (rows,) as numbers on one line.

    The circle is cut at 180°, as maps are, unless another cut brings the places clearly closer together.
    """
    usual = wrapped(longitudes)
    ordered = np.sort(usual[np.isfinite(usual)])
    count = len(ordered)
    if count < 2:
        return usual
    # Cut number k moves the k westernmost places a full turn to the east.
    moved = np.arange(count)
    moved_sums = ordered.cumsum() - ordered
    means = (ordered.sum() + 360 * moved) / count
    variances = (np.square(ordered).sum() + 720 * moved_sums + 360**2 * moved) / count - means**2
    best = int(variances.argmin())
    gaps = np.diff(ordered, prepend=ordered[-1] - 360)
    # Among places all round the globe, some cut lowers the variance by up to this share through chance alone.
    by_chance = np.clip(4 / count**0.5, 0.1, 0.5)
    if variances[best] >= (1 - by_chance) * variances[0] and gaps[best] - gaps[0] < _CLEARLY_NARROWER:
        return usual
    line = np.where(usual < ordered[best], usual + 360, usual)
    return line - 360 if np.nanmax(line) > 360 else line
