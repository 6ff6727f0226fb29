"""Distances between places."""

import torch
from torch import Tensor

_EARTH_RADIUS_KM = 6371.0088


def kilometres(one: Tensor, other: Tensor) -> Tensor:
    """(n,) along the surface, between (n, 2) latitudes and longitudes in degrees. Past a pole counts as the pole."""
    (lat, other_lat), lon = (places[:, 0].clamp(-90, 90).deg2rad() for places in (one, other)), one[:, 1] - other[:, 1]
    haversine = ((lat - other_lat) / 2).sin().square() + lat.cos() * other_lat.cos() * (
        lon.deg2rad() / 2
    ).sin().square()
    return 2 * _EARTH_RADIUS_KM * torch.asin(haversine.clamp(0, 1).sqrt())
