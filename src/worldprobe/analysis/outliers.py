"""The few rows that lie so far from the rest that they would decide a least-squares fit, or its score."""

import torch
from torch import Tensor

from worldprobe.analysis.streaming import Stream, collect, in_order, only, thinned

_SAMPLED_ROWS = 400
# Times what nine rows in ten stay within: for a row's overall size, and for its farthest unit.
_FAR_OVERALL, _FAR_IN_A_UNIT = 2.5, 5
# In lengths of the range that holds the middle 90%. For normal values, that is 8 standard deviations from the mean.
_FENCE = 2


def _middle_range(values: Tensor) -> Tensor:
    """(3, k): the 5th, 50th and 95th percentiles of `values` (m, k)."""
    return values.T.contiguous().sort().values[:, [round(share * (len(values) - 1)) for share in (0.05, 0.5, 0.95)]].T


def outlying_values(values: Tensor, among: Tensor) -> Tensor:
    """A mask (n,) of the rows `among` (n,) with a column of `values` (n, k) far outside the others' range."""
    low, _, high = _middle_range(values[thinned(among, 2**22 // values.shape[1])])
    reach = (_FENCE * (high - low)).where(high > low, torch.inf)
    return among & ((values < low - reach) | (values > high + reach)).any(dim=1)


def outlying_states(states: Stream, among: Tensor) -> Tensor:
    """A mask (n,) of the rows `among` (n,) that are far larger than the others, as a whole or in one unit."""
    low, middle, high = _middle_range(collect(only(states, thinned(among, _SAMPLED_ROWS))))
    ranges = high - low
    if not ranges.any():
        return torch.zeros_like(among)
    # A unit that is mostly silent is held to the range of a typical one.
    gain = ranges.clamp_min(ranges[ranges > 0].median()).reciprocal()

    def sizes(block: Tensor) -> Tensor:
        scaled = torch.addcmul(-middle * gain, block, gain).abs_()
        return torch.stack([scaled.norm(dim=1), scaled.amax(dim=1)], dim=1)

    (found,) = in_order(states, len(among), [sizes])
    usual = found[among].kthvalue(max(1, round(0.9 * int(among.sum()))), dim=0).values
    return among & (found > usual * torch.tensor([_FAR_OVERALL, _FAR_IN_A_UNIT])).any(dim=1)
