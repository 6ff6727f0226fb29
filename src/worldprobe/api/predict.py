"""A table run's probes, applied to new texts or activations."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from worldprobe.api.tables import Table, open_sheet
from worldprobe.errors import InputError
from worldprobe.language.capture import Capture
from worldprobe.language.loading import load_model
from worldprobe.language.model import LanguageModel
from worldprobe.language.weights import fingerprint
from worldprobe.runs.activations import Activations
from worldprobe.runs.arrays import Survey, open_arrays
from worldprobe.runs.files import write_whole
from worldprobe.runs.spreadsheets import csv_bytes
from worldprobe.studies.table.presets import READINGS
from worldprobe.studies.table.saved import FILE, Saved
from worldprobe.studies.table.subjects import PROMPT
from worldprobe.worlds.table.prompts import Prompting
from worldprobe.worlds.table.sheet import Sheet, from_frame


class TableProbe:
    """For each target of a table run, the ridge probe at its chosen site. Get one from `load_probe`."""

    def __init__(self, saved: Saved, model: Any, options: dict[str, Any]) -> None:
        self._saved, self._model, self._options = saved, model, options
        self._prompting = Prompting(saved.source["text"], saved.source["template"])
        self._lm: LanguageModel | None = None

    @property
    def sites(self) -> dict[str, int | str]:
        """For each target, the layer or site that its probe reads."""
        return {one.coding.name: one.site for one in self._saved.probes}

    @property
    def directions(self) -> dict[str, Tensor]:
        """For each target, weights (k, d) in its own units: a row for each of its columns, or each sorted class."""
        return {one.coding.name: one.ridge.weights.T * one.coding.scale for one in self._saved.probes}

    def predict(self, texts: Iterable[str] | pd.DataFrame) -> pd.DataFrame:
        """A column `predicted_NAME` for each target column. Give a DataFrame if the template has several slots."""
        if isinstance(texts, pd.DataFrame):
            return self._predict_sheet(from_frame(texts)).set_axis(texts.index)
        if isinstance(texts, str | os.PathLike):
            raise InputError("Give a list of texts, [text], or a DataFrame.")
        columns = self._prompting.columns or ["text"]
        return self._predict_sheet(from_frame(pd.DataFrame({columns[0]: list(texts)}), "the texts"))

    def predict_activations(self, activations: Any) -> pd.DataFrame:
        """The same, from activations in any form that `probe` takes. One array will do if one site is read."""
        sites = list(dict.fromkeys(self.sites.values()))
        arrays = open_arrays(activations, None)
        names = {str(site): site for site in arrays.sites}
        if list(names) == ["activations"] and len(sites) == 1:
            names = {str(sites[0]): "activations"}
        if lacking := [site for site in sites if str(site) not in names]:
            raise InputError(f"The probe reads the site {lacking[0]!r}, and the activations have: {', '.join(names)}.")
        Survey(arrays, [names[str(site)] for site in sites], None)
        return self._saved.predictions(
            Activations(arrays.rows, sites, lambda site: arrays.blocks(names[str(site)]), "given")
        )

    def _language_model(self) -> LanguageModel:
        source = self._saved.source
        if source["model"] is None:
            raise InputError("This probe was fitted on given activations, so it cannot read text. Give activations.")
        if self._lm is None:
            lm = self._model
            if not isinstance(lm, LanguageModel):
                revision = source["revision"] if lm is None else None
                lm = load_model(lm or source["model"], dtype=source["dtype"], revision=revision, **self._options)
            if fingerprint(lm) != source["weights"]:
                raise InputError(
                    f"{lm.name} has other weights than the model that the probe was fitted on. "
                    f"Give that one as --model: {source['model']} in {source['dtype']}, with any adapter or pruning "
                    "that it had."
                )
            self._lm = lm
        return self._lm

    def _predict_sheet(self, sheet: Sheet) -> pd.DataFrame:
        """A row with no text gets no prediction."""
        lm, prompts = self._language_model(), self._prompting.prompts(sheet)
        rows = prompts.loc[prompts["text"] != "", PROMPT]
        if rows.empty:
            raise InputError(f"No row of {sheet.name} has a text. Give at least one.")
        at = READINGS[self._saved.source["at"]]
        read = Capture(lm, rows.reset_index(drop=True), set(self.sites.values()), at).in_memory()
        return self._saved.predictions(read).set_axis(rows.index).reindex(prompts.index)

    def __repr__(self) -> str:
        return f"TableProbe({self.sites})"


def load_probe(
    run: str | os.PathLike[str],
    model: str | os.PathLike[str] | LanguageModel | None = None,
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> TableProbe:
    """From a table run's folder, or its `probe.safetensors`. The model is loaded by its recorded name, unless given."""
    saved = Saved.load(Path(run, FILE) if Path(run).is_dir() else Path(run))
    return TableProbe(saved, model, {"device": device, "trust_remote_code": trust_remote_code})


def predict_table(
    saved: TableProbe, table: Table | None, activations: Path | None, out: Path | None, **reading: str | None
) -> str:
    """The predictions as CSV, or if they are written to `out`, a line that says so."""
    if (table is None) == (activations is None):
        raise InputError("Give a table of new texts or --activations, and not both.")
    if out is not None and os.path.lexists(out):
        raise InputError(f"{out} exists already. Choose another --out.")
    if table is None:
        predicted = saved.predict_activations(activations)
    else:
        sheet = open_sheet(table, saved._prompting.columns, reading["sheet"], reading["encoding"])
        predicted = saved._predict_sheet(sheet)
        predicted.insert(0, "text", saved._prompting.prompts(sheet)["name"])
    predicted.insert(0, "row", range(1, len(predicted) + 1))
    content = csv_bytes(predicted, digits=10)
    if out is None:
        return content.decode().rstrip("\n")
    write_whole(out, content)
    return f"Wrote {len(predicted):,} predictions to {out}"
