"""A table's probes on new rows: the run's prompt, its columns and their spelling."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.api.frames import GivenTable
from worldprobe.api.probe.forms import NO_TRUTH
from worldprobe.api.probe.probe import Probe
from worldprobe.api.probe.reading import NewExamples, ProbeOutputs
from worldprobe.api.probe.terms import class_shares, decoded
from worldprobe.core.targets import Scores, Target
from worldprobe.errors import InputError, require_known
from worldprobe.store.files import write_whole
from worldprobe.store.probes import ProbeFile, StoredProbe
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.tables.inputs.encoder import TargetEncoder
from worldprobe.tables.inputs.longitudes import degrees_east, wrapped
from worldprobe.tables.inputs.prompts import Prompting
from worldprobe.tables.inputs.sheet import Sheet, as_text, from_frame
from worldprobe.tables.inputs.sources import TableSource, open_sheet
from worldprobe.tables.inputs.targets import Spelling, TargetColumns, read_column
from worldprobe.tables.targets import TableTarget


class TableForm:
    """New examples are rows like the table's, or a list of names. Predictions come back as columns."""

    def __init__(self, file: ProbeFile) -> None:
        self.prompting = Prompting(file.source.text, file.source.template)
        self._spelling = Spelling(**file.source.spelling)

    def _sheet(self, given: Any) -> Sheet:
        if isinstance(given, Sheet):
            return given
        if isinstance(given, str | os.PathLike):
            raise InputError("Give a list of texts, [text], or a DataFrame.")
        if hasattr(given, "column_names"):  # A Hugging Face dataset.
            given = GivenTable.of(given).as_frame()
        if isinstance(given, pd.DataFrame):
            return from_frame(given)
        return from_frame(pd.DataFrame({next(iter(self.prompting.columns), "text"): list(given)}), "the texts")

    def examples(self, probes: Sequence[StoredProbe], inputs: Any, truth: Any, **options: Any) -> NewExamples:
        """A row with no text is left out."""
        groups = options.pop("groups", None)
        if given := [name for name, option in options.items() if option is not None]:
            raise InputError(f"A table's probe makes the run's own prompts. Leave out `{given[0]}`.")
        sheet = self._sheet(inputs)
        prompts = self.prompting.prompts(sheet)
        rows = prompts[prompts["text"] != ""]
        if rows.empty:
            raise InputError(f"No row of {sheet.name} has a text. Give at least one.")
        examples = NewExamples(
            rows["text"].tolist(),
            characters={"read": rows[["start", "end"]]},
            rows=pd.DataFrame({"row": rows.index, "rows": len(sheet)}),
            folder=sheet.folder,
        )
        if truth is NO_TRUTH:
            return examples
        targets = self.truth(probes, sheet if truth is None else truth)
        if groups is None:
            groups = prompts["name"]
        groups = np.asarray(sheet.texts(groups) if isinstance(groups, str) else groups)
        for name, part in (targets | {"groups": groups}).items():
            if len(part) != len(sheet):
                raise InputError(f"{name} has {len(part):,} values, for {len(sheet):,} rows. Give one for each.")
        kept = torch.tensor(rows.index)
        return replace(
            examples, truth={name: one.take(kept) for name, one in targets.items()}, groups=groups[rows.index]
        )

    def truth(self, probes: Sequence[StoredProbe], truth: Any) -> dict[str, Target]:
        """Returns the targets, from a table that has their columns, or from the values of one target."""
        if isinstance(truth, Mapping):
            truth = pd.DataFrame(truth)
        elif not isinstance(truth, Sheet | pd.DataFrame) and not hasattr(truth, "column_names"):
            truth = _as_columns([column for probe in probes for column in probe.columns], truth)
        sheet = self._sheet(truth)
        return {
            probe.name: TableTarget(self._columns(probe, sheet), _encoder(probe), probe.metric == "skill")
            for probe in probes
        }

    def _columns(self, probe: StoredProbe, sheet: Sheet) -> TargetColumns:
        if probe.classes:
            codes = {label: code for code, label in enumerate(probe.classes)}
            texts = sheet.texts(probe.columns[0])
            for text in set(texts) - {"", *codes}:
                require_known("class", text, codes, f" of {probe.name} in the run")
            values = np.array([[codes.get(text, np.nan)] for text in texts], dtype=float)
        else:
            kinds = ["latitude", "longitude"] if probe.kind == "place" else [probe.axis or probe.kind]
            if probe.crosses_180:
                kinds[-1] = "longitude"
            pairs = zip(probe.columns, kinds, strict=True)
            values = np.hstack([read_column(sheet, column, kind, self._spelling).values for column, kind in pairs])
            if kinds[-1] == "longitude":  # The circle is cut where the run cut it.
                west = (probe.middle or probe.mean)[-1] - 180
                values[:, -1] = (
                    west + degrees_east(values[:, -1], west) if probe.crosses_180 else wrapped(values[:, -1])
                )
        return TargetColumns(probe.name, probe.kind, tuple(probe.columns), values, tuple(probe.classes))

    def value(self, probe: StoredProbe, value: Any) -> Any:
        frame = _as_columns(probe.columns, value)
        if probe.classes:
            return [as_text(label) or None for label in frame.iloc[:, 0]]
        is_year = probe.kind == "date" and pd.api.types.is_float_dtype(frame.iloc[:, 0])
        return frame.to_numpy() if is_year else self._columns(probe, from_frame(frame, "the value")).values

    def predictions(self, found: Sequence[tuple[StoredProbe, ProbeOutputs]], inputs: Any, balanced: bool) -> Any:
        columns: dict[str, Any] = {}
        for probe, read in found:
            values = decoded(probe, read.outputs, balanced)
            columns |= _encoder(probe).cells(values.reshape(len(values), -1), "predicted_")
        predicted = pd.DataFrame(columns)
        if inputs is None:
            return predicted
        rows = found[0][1].rows.rows
        predicted = predicted.set_axis(rows["row"].tolist()).reindex(range(rows["rows"][0]))
        return predicted.set_axis(inputs.index) if isinstance(inputs, pd.DataFrame) else predicted

    def scores(self, probe: StoredProbe, target: Target, outputs: Tensor, jackknife: Jackknife) -> Scores:
        if probe.classes:
            target._class_shares = class_shares(probe).numpy()
        return target.scores(outputs, target.known, jackknife)


def _as_columns(columns: Sequence[str], values: Any) -> pd.DataFrame:
    cells = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    if not cells.size or (len(columns) > 1 and cells.shape[-1:] != (len(columns),)) or cells.ndim > 2:
        raise InputError(f"The values have shape {cells.shape}. Give a column for each of: {', '.join(columns)}.")
    return pd.DataFrame(cells.reshape(-1, len(columns)), columns=list(columns)).infer_objects()


def _encoder(probe: StoredProbe) -> TargetEncoder:
    return TargetEncoder(
        probe.name, probe.kind, probe.columns, probe.classes, probe.mean, probe.scale, probe.crosses_180
    )


def predict_table(
    saved: Probe,
    table: TableSource | None,
    activations: Path | None,
    out: Path | None,
    *,
    sheet: str | None,
    encoding: str | None,
) -> str:
    """Returns the predictions as CSV. If they are written to `out`, it returns a line that says so."""
    if not isinstance(form := saved._form, TableForm):
        raise InputError("This probe is not of a table. Apply it in Python, with worldprobe.load_probe.")
    if (table is None) == (activations is None):
        raise InputError("Give a table of new texts or --activations, and not both.")
    if out is not None and os.path.lexists(out):
        raise InputError(f"{out} exists already. Choose another --out.")
    if table is None:
        predicted = saved.predict_activations(activations)
    else:
        cells = open_sheet(table, form.prompting.columns, sheet, encoding)
        predicted = saved.predict(cells)
        predicted.insert(0, "text", form.prompting.prompts(cells)["name"])
    predicted.insert(0, "row", range(1, len(predicted) + 1))
    content = csv_bytes(predicted, digits=10)
    if out is None:
        return content.decode().rstrip("\n")
    write_whole(out, content)
    return f"Wrote {len(predicted):,} predictions to {out}"
