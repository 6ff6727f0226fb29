"""Distances between places."""

import torch
from torch import Tensor

_EARTH_RADIUS_KM = 6371.0088


def kilometres(one: Tensor, other: Tensor) -> Tensor:
    """The surface distances (n,) between latitudes and longitudes (n, 2) in degrees.

    A latitude past a pole counts as the pole.

    Examples:
        >>> round(float(analysis.kilometres(torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, 1.0]]))))
        111
    """
    latitude, other_latitude = (places[:, 0].clamp(-90, 90).deg2rad() for places in (one, other))
    north = (latitude - other_latitude) / 2
    east = (one[:, 1] - other[:, 1]).deg2rad() / 2
    haversine = north.sin().square() + latitude.cos() * other_latitude.cos() * east.sin().square()
    return 2 * _EARTH_RADIUS_KM * torch.asin(haversine.clamp(0, 1).sqrt())
