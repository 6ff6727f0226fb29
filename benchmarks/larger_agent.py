"""Train size 12m on Crafter for as long as the time allows. Does it beat the agent in the package?"""

import argparse
import logging
import signal
from contextlib import suppress
from pathlib import Path

import pandas as pd

import worldprobe as wp
from worldprobe.dreamer.checkpoints import list_checkpoints

# What is learned after the last checkpoint is saved for resuming, but is not evaluated.
CHECKPOINT_EVERY = 20_000


def train_for(seconds: float, **options) -> None:
    """When the time is up, the run stops as it does at Ctrl-C: between two steps, with its state saved.

    Ctrl-C itself ends the training early, and the evaluation still follows.
    """
    # A process that was started in the background ignores that signal, unless it has a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with suppress(KeyboardInterrupt):
            wp.train_dreamer(**options)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def play(checkpoint: Path | None, episodes: int, device: str) -> pd.DataFrame:
    """The score and the return, with their intervals. Every agent meets the same maps."""
    table = wp.evaluate_dreamer(checkpoint, episodes=episodes, device=device)
    return table.query("condition == 'model' and metric in ('score', 'return')").set_index("metric")


def beats(new: pd.DataFrame, packaged: pd.DataFrame) -> bool:
    """Both of its intervals must lie wholly above the other's."""
    return bool((new["low"] > packaged["high"]).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, required=True, help="Of training. The same command trains on.")
    parser.add_argument("--out", type=Path, default=Path("runs/crafter-12m"))
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--episodes", type=int, default=100, help="For each agent's evaluation.")
    given = parser.parse_args()
    if not given.hours > 0:
        parser.error("Give --hours above 0.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("worldprobe").setLevel(logging.INFO)

    options = {"out": given.out, "preset": given.preset, "device": given.device}
    train_for(3600 * given.hours, size="12m", checkpoint_every=CHECKPOINT_EVERY, **options)
    newest = list_checkpoints(given.out)[-1]
    new, packaged = (play(checkpoint, given.episodes, given.device) for checkpoint in (newest, None))
    for name, table in (("size 12m", new), ("packaged", packaged)):
        figures = (f"{row.Index} {row.value:.2f} [{row.low:.2f}, {row.high:.2f}]" for row in table.itertuples())
        print(f"{name}: {', '.join(figures)}")
    if beats(new, packaged):
        print(f"Keep {newest}. It beats the agent in the package.")
    else:
        print(f"{newest} is not shown to beat the agent in the package.")


if __name__ == "__main__":
    main()
