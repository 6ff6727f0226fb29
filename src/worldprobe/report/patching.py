"""The page of a patching grid, from its record and its table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from worldprobe.report.blocks import Cell, Contents, Line, Overview, Panel, Section, Table, View
from worldprobe.report.charts import Plot
from worldprobe.report.pictures import cells, coloured, named_axis
from worldprobe.report.rows import Mark, Record, Rows
from worldprobe.report.styles import BLUE, PERCENT, RED, WHITE, Scale
from worldprobe.store.spreadsheets import csv_bytes

_EFFECT = Scale(3)
_DIVERGING = [[0, RED], [0.5, WHITE], [1, BLUE]]
_LARGEST = 12
# So many positions are drawn before the first that has an effect. Worked examples would otherwise fill the figure.
_CONTEXT = 12
_STATES = {
    "layers": "a layer's state",
    "attention": "a block's attention output",
    "mlp": "a block's MLP output",
    "heads": "a head's output",
    "image": "a layer's state at the picture's tokens",
    "vision": "the vision tower's state",
    "encoder": "the encoder's state",
    "decoder": "the decoder's state",
}
_MOST_TICKS = 16
_PARTS = ("attention", "mlp", "heads")
_TOKENS = {"all": "all tokens", "last": "the last token"}


def _marks(row: Record) -> tuple[Mark, Mark | None]:
    """Returns the effect, and its share of the gap. There is no share where the prompts give the same metric."""
    share = None if row["share"] is None else Mark(row["share"], row["share_low"], row["share_high"])
    return Mark(row["effect"], row["low"], row["high"]), share


def _text(mark: Mark | None, scale: Scale) -> str:
    if mark is None:
        return ""
    interval = scale.interval(mark)
    return f"{scale.number(mark.value)}{scale.unit}" + (f" ({interval})" if interval else "")


def _position(row: Record) -> str:
    if row["position"] in _TOKENS:
        return _TOKENS[row["position"]]
    return str(row["position"]) if row["token"] is None else f"position {row['position']} {row['token']!r}"


def _site(row: Record) -> str:
    return f"layer {row['site']}" if str(row["site"]) == str(row["layer"]) else str(row["site"])


def _where(row: Record) -> str:
    return f"{_site(row)}, at {_position(row)}"


def _grid(title: str, lines: Mapping[str, Sequence[Record]], across: str) -> Plot:
    """A line of cells for each label, with a cell for each layer."""
    layers = sorted({row["layer"] for line in lines.values() for row in line})
    rows = [[{row["layer"]: row for row in line}.get(layer) for layer in layers] for line in lines.values()]
    hover = [[row and f"{_where(row)}\n{_text(_marks(row)[0], _EFFECT)}" for row in line] for line in rows]
    values = [[row["effect"] if row else None for row in line] for line in rows]
    trace = cells(list(range(len(layers))), list(range(len(lines))), values, hovertext=hover, xgap=1, ygap=1)
    stride = math.ceil(len(layers) / _MOST_TICKS)
    ticks: dict[float, str] = {place: str(layers[place]) for place in range(0, len(layers), stride)}
    xaxis = named_axis(ticks, -0.5, len(layers) - 0.5) | {"title": {"text": across}, "tickangle": 0}
    yaxis = named_axis(dict(enumerate(lines)), len(lines) - 0.5, -0.5)
    return {"title": title, "traces": [trace], "xaxis": xaxis, "yaxis": yaxis, "height": 22 * len(lines)}


def _heatmap(over: str, metric: str, rows: Sequence[Record]) -> View:
    by_position: dict[str, list[Record]] = {}
    for row in rows:
        by_position.setdefault(_position(row), []).append(row)
    note = ""
    plots = []
    if over == "heads":
        for position, own in by_position.items():
            heads = Rows(own).along("head")
            plots.append(_grid(f"At {position}", {f"head {h}": list(line) for h, line in heads.items()}, "Block"))
    else:
        first = next((at for at, line in enumerate(by_position.values()) if any(row["effect"] for row in line)), 0)
        if (hidden := first - _CONTEXT) > 0:
            by_position = dict(list(by_position.items())[hidden:])
            note = f"The first {hidden} positions have no effect, and are not drawn."
        plots.append(_grid("Effect of each patch", by_position, "Block" if over in _PARTS else "Layer"))
    reach = max(abs(row["effect"]) for row in rows) or 1
    shown = coloured(plots, -reach, reach, 300, 2, f"Change in the {metric}")
    figure = shown and shown | {"colours": shown["colours"] | {"colorscale": _DIVERGING}}
    return View(figure, [_largest(rows)], note)


def _cell(mark: Mark | None, scale: Scale) -> Cell:
    return Cell(scale.number(mark.value) + scale.unit, scale.interval(mark)) if mark else Cell("")


def _largest(rows: Sequence[Record]) -> Table:
    chosen = sorted(rows, key=lambda row: -abs(row["effect"]))[:_LARGEST]
    lines = [Line(_where(row), list(map(_cell, _marks(row), (_EFFECT, PERCENT)))) for row in chosen]
    return Table("The largest effects", ["Effect", "Share of the gap"], {"": lines}, "Patch")


def _carriers(rows: Sequence[Record]) -> list[str]:
    """Lists each position, with the layers at which one patch closes half of the gap or more.

    Among layers the largest effect says little, since the first holds the token itself, and the last the output.
    """
    found: dict[str, list[int]] = {}
    for row in rows:
        if (row["share"] or 0) >= 0.5:
            found.setdefault(_position(row), []).append(row["layer"])
    return [f"{position}, in {_runs(layers)}" for position, layers in found.items()]


def _runs(layers: Sequence[int]) -> str:
    """Writes layers as ranges, as in "layers 2 to 4, 7"."""
    firsts, lasts = ([layer for layer in layers if layer + step not in layers] for step in (-1, 1))
    runs = [str(first) if first == last else f"{first} to {last}" for first, last in zip(firsts, lasts, strict=True)]
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(runs)}"


def _summary(record: Mapping[str, Any], rows: Sequence[Record]) -> list[str]:
    clean, corrupt = (_text(Mark(*record[side]), _EFFECT) for side in ("clean", "corrupt"))
    sentences = [f"The {record['metric']} is {clean} on the clean prompts, and {corrupt} on the corrupt ones."]
    if record["over"] not in _PARTS and (carriers := _carriers(rows)):
        return [*sentences, f"One patch closes half of that gap or more at {'; at '.join(carriers)}."]
    largest = max(rows, key=lambda row: abs(row["effect"]))
    effect, share = _marks(largest)
    if not effect.value:
        return [*sentences, "No patch changes it."]
    of_gap = f", which is {_text(share, PERCENT)} of the gap between the two" if share else ""
    return [*sentences, f"The largest effect is that of {_where(largest)}: {_text(effect, _EFFECT)}{of_gap}."]


def patching_contents(record: Mapping[str, Any], table: pd.DataFrame) -> tuple[Contents, Overview]:
    rows = list(Rows.of(table))
    over = record["over"]
    base, source = ("corrupt", "clean") if record["direction"] == "denoise" else ("clean", "corrupt")
    opening = f"The {base} prompt runs with {_STATES[over]} taken from the {source} prompt, for one cell at a time."
    reading = "A cell's colour is its effect, and the middle of the scale is no change."
    if any(row["token"] is not None for row in rows):
        reading += " Positions are labelled with the tokens of the first clean prompt."
    if over in _PARTS:
        reading += " Blocks count from 1, and heads from 0." if over == "heads" else " Blocks count from 1."
    panel = Panel("heatmap", f"Change in the {record['metric']}", reading, [_heatmap(over, record["metric"], rows)])
    method = {
        "Model": " at ".join(filter(None, [record["model"], record["revision"]])),
        "Pairs": f"{record['pairs']:,}",
        "First clean prompt": record["example"][0],
        "First corrupt prompt": record["example"][1],
    }
    if record["interventions"]:
        method["Other interventions that were on"] = str(record["interventions"])
    contents = Contents(
        record["model"],
        [],
        [Section(["patching"], "Activation patching", opening, [panel])],
        method,
        question=f"Which {'heads' if over == 'heads' else 'states'} carry the difference between the prompts?",
        key_note=f"An effect is the patched {record['metric']} less the unpatched one, averaged over the pairs. Its "
        "share is that of the gap between the clean and the corrupt prompts. Intervals are 95%, over pairs, and need "
        "three pairs or more. They are for each cell alone, so among many cells a few exclude zero by chance.",
        files={"patching.csv": csv_bytes(table)},
    )
    return contents, Overview(_summary(record, rows))
