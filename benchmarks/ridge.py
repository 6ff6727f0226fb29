"""`fit_ridge` against scikit-learn's `RidgeCV`: the same data, penalties and leave-one-out rule."""

import numpy as np
from sklearn.linear_model import RidgeCV

import worldprobe as wp
from benchmarks.timing import print_machine, seconds, take_turns

ROWS, HELD_OUT, WIDTH, TARGETS = 20_000, 2_000, 2_048, 3
ALPHAS = np.logspace(0.8, 4.1, 12)  # as in Nonaka, Imadate and Ogawa


def states_and_targets(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """float32 data with what makes activations awkward: a power-law spectrum, an offset and a few huge dimensions."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((rows, WIDTH), dtype=np.float32)
    sizes = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.75
    rotation = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH), dtype=np.float32)).Q
    X = (factors * sizes) @ rotation
    X = X / X.std() + 5 * rng.standard_normal(WIDTH, dtype=np.float32)
    X[:, :4] *= 100
    signal = factors @ (sizes[:, None] * rng.standard_normal((WIDTH, TARGETS), dtype=np.float32))
    return X, signal / signal.std(0) + rng.standard_normal((rows, TARGETS), dtype=np.float32) / 2


def main() -> None:
    print_machine()
    X, Y = states_and_targets(ROWS + HELD_OUT)
    (X, unseen), Y = np.split(X, [ROWS]), Y[:ROWS]
    probes, peer = [], RidgeCV(alphas=ALPHAS)
    times = take_turns(
        {
            "fit_ridge": lambda: seconds(lambda: probes.append(wp.fit_ridge(X, Y, ALPHAS))),
            "RidgeCV": lambda: seconds(lambda: peer.fit(X, Y)),
        },
        rounds=3,
    )
    gap = np.abs(probes[-1].predict(unseen) - peer.predict(unseen)).max() / Y.std()

    print(f"{ROWS:,} x {WIDTH:,} float32, {TARGETS} targets, {len(ALPHAS)} penalties; median of 3")
    print(f"fit_ridge  {times['fit_ridge']:6.2f} s  penalty {probes[-1].alpha:.6g}")
    print(f"RidgeCV    {times['RidgeCV']:6.2f} s  penalty {peer.alpha_:.6g}")
    print(f"fit_ridge is {times['RidgeCV'] / times['fit_ridge']:.1f} times as fast")
    print(f"predictions for {HELD_OUT:,} new rows differ by at most {gap:.1e} of the targets' standard deviation")


if __name__ == "__main__":
    main()
