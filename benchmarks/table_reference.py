"""Does a table run's R² at one layer agree with plain transformers and RidgeCV? None of our code is used here."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from transformers import AutoModel, AutoTokenizer

ALLOWED = 0.01


def last_states(name: str, texts: list[str], layer: int) -> np.ndarray:
    tokens, model = (
        AutoTokenizer.from_pretrained(name)(texts)["input_ids"],
        AutoModel.from_pretrained(name, dtype=torch.float32),
    )
    model.layers, model.norm = model.layers[:layer], torch.nn.Identity()
    states = np.empty((len(texts), model.config.hidden_size))
    for length, rows in pd.Series(map(len, tokens)).groupby(lambda row: len(tokens[row])).indices.items():
        for batch in np.array_split(rows, -(-len(rows) * length // 1024)):
            with torch.no_grad():
                output = model(torch.tensor([tokens[row] for row in batch]), use_cache=False)
            states[batch] = output.last_hidden_state[:, -1].numpy()
    return states


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="A CSV file, split by a column of true and false.")
    parser.add_argument("run", type=Path, help="A run on it of a Llama-like model, whose prompt ends with the name.")
    parser.add_argument("layer", type=int)
    options = parser.parse_args()
    record, table = (
        json.loads((options.run / "run.json").read_text()),
        pd.read_csv(options.table, keep_default_na=False),
    )
    settings, (target,) = record["settings"], record["table"]["targets"]
    template = settings["template"] or f"{{{settings['text']}}}"
    X = last_states(settings["model"], [template.format(**row) for row in table.to_dict("records")], options.layer)
    Y, test = table[target["columns"]], table[settings["split"]].to_numpy()
    if target["kind"] == "date":
        Y = pd.to_datetime(Y.iloc[:, 0]).astype("int64")
    theirs = RidgeCV(np.logspace(-1, 8, 19)).fit(X[~test], Y[~test]).score(X[test], Y[test])
    found = pd.read_csv(options.run / "measurements.csv").query(
        "condition == 'model' and probe == 'ridge' and metric == 'r2'"
    )
    (ours,) = found.loc[(found["site"] == options.layer) & (found["item"] == target["name"]), "value"]
    print(f"R² at layer {options.layer}: worldprobe {ours:.4f}, transformers and RidgeCV {theirs:.4f}")
    sys.exit(int(abs(ours - theirs) > ALLOWED))


if __name__ == "__main__":
    main()
