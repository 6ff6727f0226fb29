"""The agent study's probes at the default DreamerV3's width, streamed from a store of planted states."""

import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import worldprobe as wp
from tests.simulated_agent import Episodes, study_of, truth_of, wander
from worldprobe.dreamer.episodes import PER_SHARD
from worldprobe.store.activations import Store, load_activations

WIDTH, EPISODES, LONGEST = 8_192, 600, 205
ALLOWED_GIB = 8


class Stored(wp.Subject):
    sites = ("deter",)

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def capture(self, dataset: wp.Dataset, prefix: Path) -> wp.Activations:
        return load_activations(self.folder)


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    rows, generator = wander(EPISODES, seed=0, longest=LONGEST), torch.Generator().manual_seed(0)
    truth, basis = truth_of(rows), torch.randn(4, WIDTH, generator=generator) / 20
    shards = torch.arange(len(rows)).split(rows.groupby(rows["episode"] // PER_SHARD).size().tolist())
    with TemporaryDirectory() as folder:
        store = Store(Path(folder), "planted")
        store.begin(rows, ["deter"], len(shards), "history")
        for shard, numbers in enumerate(shards):
            states = torch.randn(len(numbers), WIDTH, generator=generator).addmm_(truth[numbers], basis)
            store.write(shard, numbers, {"deter": states})
        print(f"{len(rows):,} steps x {WIDTH:,} units: {len(rows) * WIDTH * 4 / 2**30:.1f} GiB on disk")

        study, context = study_of(Stored(folder), Episodes(rows, truth), seed=0)
        study.controls = {}
        for name, probe in {"ridge, all targets": "ridge", "MLP, four decays": "mlp"}.items():
            start, score = time.perf_counter(), context.model.scan("position", probe=probe).score().value
            print(f"{name}: {time.perf_counter() - start:.0f} s, position R² {score:.3f}, peak {peak_gib():.2f} GiB")
    sys.exit(int(peak_gib() > ALLOWED_GIB))


if __name__ == "__main__":
    main()
