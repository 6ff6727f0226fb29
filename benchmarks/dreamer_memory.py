"""Does the agent learn a task that needs memory? It must name a colour that it saw three steps before."""

import json
import sys
import tempfile
import time

import worldprobe as wp

# With the usual bonus for entropy, the policy settles on one answer before the model has learned to remember.
SETTINGS = {"size": "tiny", "steps": 20_000, "batch_size": 4, "batch_length": 8, "train_ratio": 4}
SETTINGS |= {"learning_rate": 3e-3, "entropy_bonus": 0.1}


def main() -> None:
    print("Recall, size tiny. With no memory the expected return is 0.25, and the best is 1.")
    for seed in map(int, sys.argv[1:] or ["0", "1"]):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            run = wp.train_dreamer(out=folder, environment="recall", seed=seed, **SETTINGS)
            elapsed = time.perf_counter() - start
            last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
            print(f"seed {seed}: {last['step']:,} steps and {last['updates']:,} updates in {elapsed:.0f} s")
            for name, checkpoint in (("untrained", min((run / "checkpoints").iterdir())), ("trained", run)):
                table = wp.evaluate_dreamer(checkpoint, episodes=400)
                row = table.query("condition == 'model' and metric == 'return'").iloc[0]
                print(f"  {name:9} return {row.value:.2f} [{row.low:.2f}, {row.high:.2f}] over {row.n} fresh episodes")


if __name__ == "__main__":
    main()
