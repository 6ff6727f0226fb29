"""Holds each study to the measurements and verdicts that are recorded in tests/recorded.

    python -m benchmarks.recorded                  compares every case, and fails if anything differs or is missing
    python -m benchmarks.recorded table module     compares those cases
    python -m benchmarks.recorded --write table    records that case again

Every subject has seeded or stored weights, and every study is run through its public call.
"""

import argparse
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import transformers
from torch.nn.functional import cross_entropy

import worldprobe as wp
from tests.tiny import save_tiny, tiny_tokenizer
from tests.walkers import examination, stored_walker

TESTS = Path(__file__).parents[1] / "tests"
FIGURES = ["value", "low", "high", "n"]
THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map", "ball", "coin", "drum", "fork"]
SIDES = ["above", "below", "behind"]


def spatial(folder: Path) -> wp.Results:
    return wp.spatial(save_tiny(folder / "tiny"), out=folder / "run", preset="smoke", experiments="all")


def table(folder: Path) -> wp.Results:
    """A place, a date, a class and a number, of which the last two follow from the words of the name."""
    first, second = np.array(list(product(range(len(THINGS)), repeat=2))).T
    draw = np.random.default_rng(0)
    days = pd.Timestamp("1900-01-01") + pd.to_timedelta(draw.integers(0, 40_000, len(first)), "D")
    towns = pd.DataFrame(
        {
            "name": [f"{THINGS[one]} {THINGS[other]}" for one, other in zip(first, second, strict=True)],
            "lat": draw.uniform(-60, 70, len(first)),
            "lon": draw.uniform(-170, 170, len(first)),
            "founded": days.strftime("%Y-%m-%d"),
            "zone": np.array(["wet", "dry", "cold"])[second % 3],
            "size": first + 2 * second + draw.normal(size=len(first)),
        }
    )
    options = {"text": "name", "template": "The {name} is", "target": ["lat", "lon", "founded", "zone", "size"]}
    return wp.probe(towns, model=save_tiny(folder / "tiny"), layers=[0, 2, 4], out=folder / "run", **options)


def agent(folder: Path) -> wp.Results:
    """The tiny agent that the official DreamerV3 code trained."""
    return wp.probe_dreamer(TESTS / "dreamer" / "reference" / "run", out=folder / "run", preset="smoke", device="cpu")


def module(folder: Path) -> wp.Results:
    """A GRU that has learned its position, and uses it."""
    return wp.examine(**examination("walls", stored_walker("walls"), 300), twins=1, out=folder / "run")


def _statements() -> tuple[list[str], dict[str, object]]:
    """Texts of two lengths, with a class for each text and a number for each token."""
    cases = list(product(THINGS[:8], THINGS[4:], range(len(SIDES))))
    texts = [f"The {one} is {SIDES[side]} the {other}" + "." * (side == 0) for one, other, side in cases]
    parities = [[token % 2 for token in tokens] for tokens in tiny_tokenizer()(texts)["input_ids"]]
    side = wp.Target([side for *_, side in cases], kind="class")
    return texts, {"side": side, "parity": wp.Target(parities, per_step=True)}


def language(folder: Path) -> wp.Results:
    def loss(logits, truth):
        return (logits[..., 0] - truth["parity"]).square()

    return wp.examine(save_tiny(folder / "tiny"), *_statements(), loss=loss, twins=1, out=folder / "run")


def encoder(folder: Path) -> wp.Results:
    """A BERT that classifies texts."""
    tokenizer = tiny_tokenizer()
    blocks = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_labels=len(SIDES), initializer_range=0.3, **blocks)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "bert")
    tokenizer.save_pretrained(folder / "bert")

    def loss(outputs, truth):
        return cross_entropy(getattr(outputs, "logits", outputs), truth["side"], reduction="none")

    return wp.examine(folder / "bert", *_statements(), loss=loss, twins=1, out=folder / "run")


CASES = {case.__name__: case for case in (spatial, table, agent, module, language, encoder)}


def run_case(name: str, folder: Path) -> wp.Results:
    torch.manual_seed(0)
    return CASES[name](folder)


def figures_of(results: wp.Results) -> pd.DataFrame:
    """Returns a row for each measurement and each verdict, with the columns `FIGURES` and `verdict`.

    A row is named by the labels that it has, so a new column of labels does not rename the rows that leave it empty.
    """
    rows = {}
    for row in results.measurements.to_dict("records"):
        figures = {column: row.pop(column) for column in FIGURES}
        name = " ".join(f"{key}={label}" for key, label in sorted(row.items()) if pd.notna(label) and label != "")
        if name in rows:
            raise ValueError(f"Two measurements have the labels {name}.")
        rows[name] = figures | {"verdict": ""}
    for claim, found in results.verdicts.items():
        verdict = found["verdict"] if found.get("site") is None else f"{found['verdict']} at {found['site']}"
        figures = {"value": found.get("effect"), "low": found.get("low"), "high": found.get("high")}
        rows[f"claim={claim}"] = figures | {"verdict": verdict}
    found = pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")
    return found.astype(dict.fromkeys(FIGURES, float)).sort_index()


def _file(name: str) -> Path:
    return TESTS / "recorded" / f"{name}.csv.gz"


def write_record(name: str, figures: pd.DataFrame) -> None:
    figures.to_csv(_file(name), float_format="%.6g", compression={"method": "gzip", "mtime": 0})


def read_record(name: str) -> pd.DataFrame:
    return pd.read_csv(_file(name), index_col="name", dtype={"verdict": str}).fillna({"verdict": ""})


@dataclass(frozen=True)
class Changes:
    """Each list has a line of text for each row."""

    different: list[str]
    missing: list[str]
    new: list[str]


def changes(recorded: pd.DataFrame, found: pd.DataFrame, tolerance: float) -> Changes:
    """A figure is the same if |found - recorded| <= tolerance * (1 + |recorded|). Counts and verdicts must be equal."""
    shared = recorded.index.intersection(found.index)
    different = {}
    for column in [*FIGURES, "verdict"]:
        before = recorded.loc[shared, column]
        after = found.loc[shared, column]
        if column == "verdict":
            is_same = (before == after).to_numpy()
        else:
            allowed = 0 if column == "n" else tolerance
            is_same = np.isclose(after, before, rtol=allowed, atol=allowed, equal_nan=True)
        for name in shared[~is_same]:
            different.setdefault(name, []).append(f"{column} was {before[name]} and is {after[name]}")
    return Changes(
        different=[f"{name}: {', '.join(parts)}" for name, parts in sorted(different.items())],
        missing=recorded.index.difference(found.index).tolist(),
        new=found.index.difference(recorded.index).tolist(),
    )


def _print_changes(name: str, count: int, found: Changes, most: int) -> None:
    counts = f"{len(found.different)} differ, {len(found.missing)} are missing and {len(found.new)} are new"
    print(f"{name}: of {count} recorded rows, {counts}.")
    for kind, lines in vars(found).items():
        for line in lines[:most]:
            print(f"    {kind}: {line}")
        if len(lines) > most:
            print(f"    {kind}: {len(lines) - most} more, which a larger --most shows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--write", action="store_true", help="record the cases, in place of comparing them")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="the absolute and relative difference allowed")
    parser.add_argument("--most", type=int, default=20, help="the most rows to print of each kind of change")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")

    torch.set_num_threads(1)  # The number of threads changes the order of sums.
    print(f"Measuring the worldprobe in {Path(wp.__file__).parent}")
    has_changed = False
    for name in options.cases or CASES:
        with TemporaryDirectory() as folder:
            figures = figures_of(run_case(name, Path(folder)))
        if options.write:
            write_record(name, figures)
            print(f"{name}: recorded {len(figures)} rows.")
        else:
            recorded = read_record(name)
            found = changes(recorded, figures, options.tolerance)
            _print_changes(name, len(recorded), found, options.most)
            has_changed |= bool(found.different or found.missing)
    sys.exit(int(has_changed))


if __name__ == "__main__":
    main()
