"""Do two single-thread workers finish a sweep of equal jobs sooner than one?"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Client, LocalCluster

import worldprobe as wp
from benchmarks.timing import seconds, take_turns
from tests.tiny import save_tiny

JOBS, ROUNDS, LEAST_GAIN = 4, 3, 1.7
FILE = (
    'study = "spatial"\nmodels = ["tiny"]\nseeds = {}\nthreads = 1\n[options]\npreset = "smoke"\nexperiments = "paper"'
)


def sweep_seconds(file: Path, workers: int) -> float:
    """On a new cluster. The final comparison counts, and the workers' start does not."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        TemporaryDirectory() as out,
        LocalCluster(n_workers=workers, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: wp.sweep and None)
        taken = seconds(partial(wp.sweep, file, scheduler=cluster.scheduler_address, out=out))
        finished = len(list(Path(out).glob("tiny-*/report.html")))
    print(f"{workers} worker(s): {finished} of {JOBS} jobs in {taken:.1f} s", flush=True)
    if finished < JOBS:
        sys.exit(1)
    return taken


def main() -> None:
    with TemporaryDirectory() as scratch:
        file = save_tiny(Path(scratch, "tiny")).with_name("sweep.toml")
        file.write_text(FILE.format(list(range(JOBS))))
        times = take_turns({"one": partial(sweep_seconds, file, 1), "two": partial(sweep_seconds, file, 2)}, ROUNDS)
    gain = times["one"] / times["two"]
    print(f"Medians: {times['one']:.1f} s and {times['two']:.1f} s. Two workers are {gain:.2f} times as fast.")
    sys.exit(int(gain < LEAST_GAIN))


if __name__ == "__main__":
    main()
