"""SheepRL's DreamerV3 at size 1M, the same architecture as ours. Runs in its own environment.

Its own command trains on its stand-in environment, and only its `train` function is timed: no sampling, no metrics.
The last line of output is the median seconds of an update.
"""

import contextlib
import statistics
import sys
import tempfile
import time

import torch
from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5 as algorithm
from sheeprl.cli import run

ROUNDS = 3
OPTIONS = f"""
    exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=dummy env.num_envs=1 env.sync_env=True env.capture_video=False
    algo.per_rank_batch_size=16 algo.per_rank_sequence_length=64 algo.learning_starts=128 algo.replay_ratio=1
    algo.cnn_keys.encoder=[rgb] algo.mlp_keys.encoder=[] buffer.size=2000 buffer.memmap=False metric.log_level=0
    fabric.accelerator=cpu fabric.precision=32-true num_threads={torch.get_num_threads()}
"""


def main() -> None:
    train, times = algorithm.train, []

    def timed(*arguments: object, **options: object) -> object:
        start = time.perf_counter()
        result = train(*arguments, **options)
        times.append(time.perf_counter() - start)
        if len(times) > ROUNDS:
            print(statistics.median(times[1:]))
            sys.exit()
        return result

    algorithm.train = timed
    sys.argv[1:] = OPTIONS.split()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run()


if __name__ == "__main__":
    main()
