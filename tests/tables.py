"""A sample table, and activations that hold its targets or do not."""

from itertools import product

import numpy as np
import pandas as pd

from tests.space import OBJECTS

AWKWARD = [
    "<script>window.hacked=1</script>",
    "=1+1",
    "NA",
    "007",
    "1984",
    "São Tomé",
    'Say "no", twice; or not',
    "TRUE",
]


def towns(count, seed=0):
    draw = np.random.default_rng(seed)
    names = [f"{first} {second}" for second, first in product(OBJECTS[:40], OBJECTS[40:])]
    days = pd.Timestamp("1900-01-01") + pd.to_timedelta(draw.integers(0, 40_000, count), "D")
    return pd.DataFrame(
        {
            "name": [*AWKWARD, *names][:count],
            "kind": draw.choice(["Town", "Port"], count),
            "lat": draw.uniform(-60, 70, count).round(4),
            "lon": draw.uniform(-170, 170, count).round(4),
            "founded": days.strftime("%Y-%m-%d"),
            "=zone": draw.choice(["<b>wet</b>", "@dry", "NA"], count),
            "size": draw.normal(5_000, 1_000, count).round(2),
            "country": [f"Land {number}" for number in draw.integers(0, 30, count)],
        }
    )


def noise(rows, seed, width=24):
    return np.random.default_rng([seed, 7]).normal(size=(rows, width)).astype(np.float32)


def holding(values, seed=0, strength=2.0, unit=3):
    """Noise, with `values` (rows,) or (rows, k) along the units from `unit` on."""
    values = np.asarray(values, dtype=float).reshape(len(values), -1)
    states = noise(len(values), seed)
    states[:, unit : unit + values.shape[1]] += strength * (values - values.mean(0)) / values.std(0)
    return states
