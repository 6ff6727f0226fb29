"""Colours can be seen, and told apart, on a light page and on a dark one."""

from itertools import combinations, product

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from worldprobe.papers.spatial.figures.view import SIDE_STYLES
from worldprobe.report import planes
from worldprobe.report.styles import ON_DARK, PALETTE, WHITE

_SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def xyz(colour):
    parts = np.array(to_rgb(colour))
    return _SRGB_TO_XYZ @ np.where(parts > 0.04045, ((parts + 0.055) / 1.055) ** 2.4, parts / 12.92)


def contrast(one, other):
    """As WCAG defines it, which asks 3 of a graphic."""
    darker, lighter = sorted(xyz(colour)[1] + 0.05 for colour in (one, other))
    return lighter / darker


def difference(one, other):
    """In CIELAB, where about 2 is just noticeable."""
    x, y, z = np.cbrt(xyz(one) / xyz(WHITE)) - np.cbrt(xyz(other) / xyz(WHITE))
    return np.linalg.norm([116 * y, 500 * (x - y), 200 * (y - z)])


def test_the_colours_of_places_stand_out_on_both_pages():
    places = planes.colours_by_place(list(product(range(5), repeat=2)))
    for colours in (places, planes.colours_by_hue(np.arange(12) / 12)):
        assert min(contrast(colour, page) for colour in colours for page in (WHITE, ON_DARK[WHITE])) >= 3
        assert min(difference(*pair) for pair in combinations(colours, 2)) > 8


@pytest.mark.parametrize("palette", [PALETTE, [colour for colour, _ in SIDE_STYLES]])
def test_a_palette_stays_apart_on_a_dark_page(palette):
    dark = [ON_DARK.get(colour, colour) for colour in palette]
    assert min(contrast(colour, ON_DARK[WHITE]) for colour in dark) >= 3
    assert min(difference(*pair) for pair in combinations(dark, 2)) > 20
