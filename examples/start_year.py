"""Does distilgpt2 hold the year in "The war lasted from 1732 to 17", at which token, and does it use it?

python examples/start_year.py
"""

from itertools import product

import pandas as pd

import worldprobe as wp

MODEL = "distilbert/distilgpt2"
TEMPLATE = "The {event} lasted from 17{year:02} to 17"
EVENTS = ["war", "reign", "voyage", "famine"]
WARS = pd.DataFrame(product(EVENTS, range(2, 99)), columns=["event", "year"])


def later_years(truth):
    """The right answers: the end comes after the start."""
    return [f"{year:02}" for year in range(truth["year"] + 1, 100)]


def investigate(lm, out):
    # Each year stays in one split, so a probe is tested on years that it has never seen.
    loss = wp.answer_loss(later_years)
    return wp.examine(lm, WARS, "year", template=TEMPLATE, groups="year", loss=loss, out=out)


if __name__ == "__main__":
    results = investigate(wp.load_model(MODEL), "runs/start-year")
    print(results)
    results.plot("map-1").savefig("runs/start-year/map.png", dpi=200)
