"""The processor time of the default spatial study against the first release's, and the widths of their intervals.

Both run at once, each on one thread, so that they meet the same machine. It needs the repository's history.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import worldprobe as wp

MODEL, RELEASE, TARGET_SHARE = "HuggingFaceTB/SmolLM2-135M-Instruct", "23b6ebb", 0.5
STUDY = """
import sys, torch, worldprobe
torch.backends.mkldnn.enabled = {}
worldprobe.spatial(sys.argv[1], out=sys.argv[2])
"""


def started(source: Path, out: Path, with_onednn: bool = True) -> subprocess.Popen:
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", STUDY.format(with_onednn), MODEL, out], env=environment)


def processor_seconds(process: subprocess.Popen) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A study failed.")
    return usage.ru_utime + usage.ru_stime


def compare_intervals(old: pd.DataFrame, new: pd.DataFrame) -> None:
    """Of the test measurements that both have. A search's validation scores are no results."""
    labels = [name for name in old if name not in ("value", "low", "high", "n")]
    both = pd.merge(
        *(table.astype(dict.fromkeys(labels, str)).query("split != 'validation'") for table in (old, new)), on=labels
    )
    ratios = ((both["high_y"] - both["low_y"]) / (both["high_x"] - both["low_x"])).dropna()
    print(f"Of {len(both):,} test measurements in both, {(both['n_y'] < both['n_x']).sum()} have fewer rows.")
    print(f"Intervals are {ratios.median():.2f} times as wide at the median. {(ratios > 1.05).mean():.1%} grew by 5%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also-without-onednn", action="store_true")
    options, root = parser.parse_args(), Path(__file__).parents[1]
    with TemporaryDirectory() as name:
        scratch, archive = Path(name), subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=root)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        released = started(scratch / "src", scratch / "released")
        seconds = {"now": processor_seconds(started(root / "src", scratch / "now"))}
        if options.also_without_onednn:
            seconds["now, without oneDNN"] = processor_seconds(started(root / "src", scratch / "plain", False))
        before = processor_seconds(released)
        for title, taken in seconds.items():
            print(f"{title}: {taken:.0f} s, which is {taken / before:.0%} of the {before:.0f} s of {RELEASE}")
        compare_intervals(*(wp.load_run(scratch / run).measurements for run in ("released", "now")))
    sys.exit(int(seconds["now"] > TARGET_SHARE * before))


if __name__ == "__main__":
    main()
