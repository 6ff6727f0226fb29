"""A table run's probes, applied to new texts or activations."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import Tensor

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.streaming import in_order
from worldprobe.api.networks import is_loaded_model
from worldprobe.errors import InputError
from worldprobe.store.activations import Activations, SiteName
from worldprobe.store.files import write_whole
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.store.tensors import open_tensors
from worldprobe.subjects.arrays import Survey, open_arrays
from worldprobe.tables.inputs.encoder import TargetEncoder
from worldprobe.tables.inputs.prompts import Prompting
from worldprobe.tables.inputs.sheet import Sheet, from_frame
from worldprobe.tables.inputs.sources import TableSource, open_sheet
from worldprobe.tables.study import PROMPT

if TYPE_CHECKING:
    from worldprobe.subjects.language.model import LanguageModel


class _SavedProbe(NamedTuple):
    encoder: TargetEncoder
    site: SiteName
    ridge: RidgeProbe


class TableProbe:
    """For each target of a table run, the ridge probe at its chosen site. Get one from `load_probe`.

    Examples:
        >>> run = wp.probe(pd.DataFrame({"x": Y[:, 0]}), target="x", activations=X, out="runs/table")
        >>> wp.load_probe(run.path).directions["x"].shape
        torch.Size([1, 16])
    """

    def __init__(self, path: Path, model: Any, options: dict[str, Any]) -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a saved probe. Give the folder of a finished `worldprobe probe`.")
        self._probes = []
        with open_tensors(path, "probe") as stored:
            self._source = stored.record["source"]  # How the activations were made: the model, prompt and tokens.
            for number, target in enumerate(stored.record["targets"]):
                site, alpha = target.pop("site"), target.pop("alpha")
                if "crosses_180" in stored.record:
                    target["crosses_180"] = stored.record["crosses_180"][number]
                ridge = RidgeProbe(stored[f"{number}/weights"], stored[f"{number}/bias"], alpha)
                self._probes.append(_SavedProbe(TargetEncoder(**target), site, ridge))
        self._model, self._options = model, options
        self._prompting = Prompting(self._source["text"], self._source["template"])
        self._lm: Any = None

    @property
    def sites(self) -> dict[str, int | str]:
        """For each target, the layer or site that its probe reads."""
        return {one.encoder.name: one.site for one in self._probes}

    @property
    def directions(self) -> dict[str, Tensor]:
        """For each target, weights (k, d) in its own units: a row for each of its columns, or each sorted class."""
        return {one.encoder.name: one.ridge.weights.T * one.encoder.scale for one in self._probes}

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
        return self._predictions(Activations(arrays.rows, sites, lambda site: arrays.blocks(names[str(site)]), "given"))

    def _predictions(self, activations: Activations) -> pd.DataFrame:
        columns: dict[str, Any] = {}
        for encoder, site, ridge in self._probes:
            (output,) = in_order(activations.stream(site), len(activations), [ridge.predict])
            columns |= encoder.cells(encoder.decode(output), "predicted_")
        return pd.DataFrame(columns)

    def _loaded_model(self) -> Any:
        # Only a language model needs transformers, which takes seconds to import.
        from worldprobe.subjects.language.loading import load_model
        from worldprobe.subjects.models import model_subject

        source = self._source
        if source["model"] is None:
            raise InputError("This probe was fitted on given activations, so it cannot read text. Give activations.")
        if self._lm is None:
            lm = self._model
            if not is_loaded_model(lm):
                revision = source["revision"] if lm is None else None
                lm = load_model(lm or source["model"], dtype=source["dtype"], revision=revision, **self._options)
            if model_subject(lm).key["weights"] != source["weights"]:
                raise InputError(
                    f"{lm.name} has other weights than the model that the probe was fitted on. "
                    f"Give that one as --model: {source['model']} in {source['dtype']}, with any adapter or pruning "
                    "that it had."
                )
            self._lm = lm
        return self._lm

    def _predict_sheet(self, sheet: Sheet, folder: Path = Path()) -> pd.DataFrame:
        """A row with no text gets no prediction. The names of image files count from `folder`."""
        from worldprobe.subjects.conditioned import calls
        from worldprobe.subjects.conditioned.choosing import conditioned_network
        from worldprobe.subjects.encoders.capture import capture_encoder
        from worldprobe.subjects.encoders.model import Encoder
        from worldprobe.subjects.language.capture import Capture

        lm, prompts = self._loaded_model(), self._prompting.prompts(sheet)
        rows = prompts.loc[prompts["text"] != "", PROMPT]
        if rows.empty:
            raise InputError(f"No row of {sheet.name} has a text. Give at least one.")
        layers, at = set(self.sites.values()), self._source["at"]
        if isinstance(lm, Encoder):
            inputs = [folder / name for name in rows["text"]] if lm.reads_images else rows["text"].tolist()
            read = capture_encoder(lm, inputs, layers, at, None, rows[["start", "end"]])
        elif network := conditioned_network(lm):
            read = calls.capture(network, rows["text"].tolist(), layers, at, None, rows[["start", "end"]])
        else:
            read = Capture(lm, rows.reset_index(drop=True), layers, at, in_spans=True).in_memory()
        return self._predictions(read).set_axis(rows.index).reindex(prompts.index)

    def __repr__(self) -> str:
        return f"TableProbe({self.sites})"


def load_probe(
    run: str | os.PathLike[str],
    model: "str | os.PathLike[str] | LanguageModel | None" = None,
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> TableProbe:
    """From a table run's folder, or its `probe.safetensors`. The model is loaded by its recorded name, unless given.

    Examples:
        >>> run = wp.probe(pd.DataFrame({"x": Y[:, 0]}), target="x", activations=X, out="runs/table")
        >>> wp.load_probe("runs/table").predict_activations(X[:3]).columns.tolist()
        ['predicted_x']
    """
    path = Path(run, "probe.safetensors") if Path(run).is_dir() else Path(run)
    return TableProbe(path, model, {"device": device, "trust_remote_code": trust_remote_code})


def predict_table(
    saved: TableProbe, table: TableSource | None, activations: Path | None, out: Path | None, **reading: str | None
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
        predicted = saved._predict_sheet(sheet, Path() if isinstance(table, pd.DataFrame) else Path(table).parent)
        predicted.insert(0, "text", saved._prompting.prompts(sheet)["name"])
    predicted.insert(0, "row", range(1, len(predicted) + 1))
    content = csv_bytes(predicted, digits=10)
    if out is None:
        return content.decode().rstrip("\n")
    write_whole(out, content)
    return f"Wrote {len(predicted):,} predictions to {out}"
