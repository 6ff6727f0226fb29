"""What share of the machine's matmul rate does the study of `make demo` reach? A new folder may be named to keep it."""

import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from torch import nn

import worldprobe as wp
from benchmarks.timing import matmul_rate, seconds


class LinearLayers:
    """Adds up the work of the model's matmuls. Attention's own and the probes' are not counted as work."""

    def __init__(self) -> None:
        self.gflop = self.seconds = 0.0

    def forward(self, layer: nn.Linear, rows: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        result = nn.functional.linear(rows, layer.weight, layer.bias)
        self.seconds += time.perf_counter() - start
        self.gflop += 2 * rows.numel() * layer.out_features / 1e9
        return result


def main() -> None:
    work, rate = LinearLayers(), matmul_rate()
    with TemporaryDirectory() as scratch, patch.object(nn.Linear, "forward", lambda *call: work.forward(*call)):
        out = Path(sys.argv[1] if sys.argv[1:] else scratch)
        taken = seconds(lambda: wp.spatial("HuggingFaceTB/SmolLM2-360M-Instruct", out=out))
    rate = max(rate, matmul_rate())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"The study took {taken:.0f} s and {peak:.1f} GiB. The machine's matmul rate is {rate:.0f} GFLOP/s.")
    print(
        f"Linear layers: {work.gflop:,.0f} GFLOP in {work.seconds:.0f} s, at {work.gflop / work.seconds:.0f} GFLOP/s."
    )
    print(f"The whole run reaches {work.gflop / taken:.0f} GFLOP/s, which is {work.gflop / taken / rate:.0%} of it.")


if __name__ == "__main__":
    main()
