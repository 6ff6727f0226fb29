"""An untrained SmolLM2, saved to a folder and studied like any model, must earn no claim that takes learning."""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import worldprobe as wp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 7
CLAIMS = ("learned", "beyond_inputs", "bound", "relational", "causal")


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("worldprobe").setLevel(logging.INFO)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary, "untrained")
        torch.manual_seed(SEED)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL), dtype=torch.float32).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        experiments = ["decode", "inverse", "binding", "scenes", "edit"]
        results = wp.spatial(folder, out=Path(temporary, "run"), experiments=experiments)
    for claim, record in results.verdicts.items():
        print(f"{claim}: {record['verdict']}. {record['sentence']}")
    if earned := [claim for claim in CLAIMS if results.verdicts[claim]["verdict"] == "supported"]:
        sys.exit(f"The untrained network earned: {', '.join(earned)}.")


if __name__ == "__main__":
    main()
