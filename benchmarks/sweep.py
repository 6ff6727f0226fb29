"""Do two single-thread workers finish a sweep of equal jobs sooner than one?"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Client, LocalCluster

import worldprobe as wp
from benchmarks.timing import seconds
from tests.tiny import save_tiny

JOBS, LEAST_GAIN = 4, 1.7
FILE = (
    'study = "spatial"\nmodels = ["tiny"]\nseeds = {}\nthreads = 1\n[options]\npreset = "smoke"\nexperiments = "paper"'
)


def main() -> None:
    times = {}
    with TemporaryDirectory() as scratch:
        file = save_tiny(Path(scratch, "tiny")).with_name("sweep.toml")
        file.write_text(FILE.format(list(range(JOBS))))
        for count in (1, 2):
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with LocalCluster(n_workers=count, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
                client.run(lambda: wp.sweep and None)  # A worker imports once, however many jobs it runs.
                out = Path(scratch, str(count))
                times[count] = seconds(partial(wp.sweep, file, scheduler=cluster.scheduler_address, out=out))
                finished = len(list(out.glob("tiny-*/report.html")))
                print(f"{count} worker(s): {finished} of {JOBS} jobs in {times[count]:.1f} s")
                if finished < JOBS:
                    sys.exit(1)
    print(f"Two workers are {times[1] / times[2]:.2f} times as fast.")
    sys.exit(int(times[1] / times[2] < LEAST_GAIN))


if __name__ == "__main__":
    main()
