"""The published transformers for Mess3 and RRXOR, whose answers are known. The argument is a folder of their weights.

They are those of github.com/adamimos/epsilon-transformers, saved as safetensors under TransformerLens's names:
rrxor.safetensors, and mess3-N.safetensors after N tokens of training.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file

import worldprobe as wp
from examples.beliefs import STEPS, examine, mess3, rrxor, sample
from examples.transformer import Transformer
from worldprobe.analysis import Jackknife


def loaded(path: Path) -> Transformer:
    theirs = load_file(path)
    heads, width, head_width = theirs["blocks.0.attn.W_Q"].shape
    ours = {"embedding.weight": theirs["embed.W_E"], "positions.weight": theirs["pos_embed.W_pos"]}
    layers = {
        "norm": (theirs["ln_final.w"], theirs["ln_final.b"]),
        "head": (theirs["unembed.W_U"].T, theirs["unembed.b_U"]),
    }
    for block in (f"blocks.{number}." for number in range(4)):
        own = {name.removeprefix(block): tensor for name, tensor in theirs.items() if name.startswith(block)}
        layers |= {
            f"{block}attention_norm": (own["ln1.w"], own["ln1.b"]),
            f"{block}queries_keys_values": (
                torch.cat([own[f"attn.W_{part}"].mT.flatten(0, 1) for part in "QKV"]),
                torch.cat([own[f"attn.b_{part}"].flatten() for part in "QKV"]),
            ),
            f"{block}projection": (own["attn.W_O"].flatten(0, 1).T, own["attn.b_O"]),
            f"{block}mlp_norm": (own["ln2.w"], own["ln2.b"]),
            f"{block}mlp.0": (own["mlp.W_in"].T, own["mlp.b_in"]),
            f"{block}mlp.2": (own["mlp.W_out"].T, own["mlp.b_out"]),
        }
    for name, (weight, bias) in layers.items():
        ours |= {f"{name}.weight": weight, f"{name}.bias": bias}
    network = Transformer(len(theirs["embed.W_E"]), STEPS, width, heads, head_width)
    network.load_state_dict(ours)
    return network.eval()


def scores(results: wp.Results) -> str:
    table = results.measurements.query("metric == 'r2' and item == 'belief'")
    last = table.query("experiment == 'decode' and probe == 'ridge' and site in ['blocks.3', 'inputs', 'outputs']")
    rows = [
        *last.assign(place="").itertuples(),
        *table.query("variant == 'together'").assign(place=", all").itertuples(),
    ]
    return "; ".join(f"{row.condition}{row.place} {row.value:.4f}" for row in rows if row.condition != "shuffled")


class Pooled(wp.Target):
    """One R² for the whole belief, where the default is the mean of each state's."""

    def scores(self, output: torch.Tensor, test: torch.Tensor, jackknife: Jackknife) -> dict:
        return {(None, "r2"): jackknife.r2(output[test], self.encoded[test])}


def on_further_sequences(network: Transformer, process: torch.Tensor, out: str) -> wp.Results:
    """Drawn afresh, so that they may repeat those that the probe was fitted on."""
    tokens, beliefs = sample(process, 3_000)
    split = np.repeat(["train", "validation", "test"], [1_800, 450, 750])
    truth = {"belief": Pooled(beliefs, per_step=True)}
    return wp.examine(
        network,
        tokens,
        truth,
        sites="blocks.?",
        split=split,
        groups=range(3_000),
        experiments=["decode", "locate"],
        out=out,
    )


def main() -> None:
    folder = Path(sys.argv[1])
    stages = sorted(folder.glob("mess3-*.safetensors"), key=lambda path: int(path.stem.split("-")[1]))
    found = {}
    for path in [*stages, folder / "rrxor.safetensors"]:
        torch.manual_seed(0)
        network, process = loaded(path), mess3() if path in stages else rrxor()
        with TemporaryDirectory() as out:
            results = examine(network, process, experiments=["decode", "locate"], out=f"{out}/distinct")
            verdicts = {name.removeprefix("belief_"): one["verdict"] for name, one in results.verdicts.items()}
            found[path] = verdicts["learned"], verdicts["beyond_output"]
            print(f"{path.stem}: {verdicts}\n    R² on sequences that the probe never saw: {scores(results)}")
            if path not in stages[1:-1]:
                further = on_further_sequences(network, process, f"{out}/further")
                print(f"    Pooled R² on 750 further sequences: {scores(further)}")
    is_right = found[stages[0]][0] == "not supported" and found[stages[-1]] == ("supported", "not supported")
    sys.exit(int(not is_right or found[path] != ("supported", "supported")))


if __name__ == "__main__":
    main()
