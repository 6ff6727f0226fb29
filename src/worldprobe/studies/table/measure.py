"""The table study's one experiment: every probe at every site, and then what the chosen ones show."""

import logging
import time
from dataclasses import dataclass

from torch import Tensor

from worldprobe.runs.activations import Activations
from worldprobe.runs.findings import Findings
from worldprobe.studies.notes import Notes
from worldprobe.studies.table.claims import verdicts
from worldprobe.studies.table.decode import read_sites, stream_of
from worldprobe.studies.table.neurons import note_neurons
from worldprobe.studies.table.predictions import exhibit_predictions
from worldprobe.studies.table.presets import PRESETS, Settings
from worldprobe.studies.table.questions import Question
from worldprobe.studies.table.saved import Chosen
from worldprobe.studies.table.subjects import Subject
from worldprobe.worlds.table.dataset import Dataset

log = logging.getLogger("worldprobe")


@dataclass(frozen=True)
class Measured:
    findings: Findings
    predicted: dict[Question, tuple[Chosen, Tensor]]  # Each target's probe, and its values (rows, columns).


def _read(subject: Subject, questions: list[Question], settings: Settings) -> Activations:
    """Fills in each question's readings, and returns the model's activations."""
    states = {}
    for condition, capture in subject.conditions.items():
        start, is_model = time.monotonic(), condition == "model"
        states[condition] = capture()
        middle, decays = time.monotonic(), PRESETS[settings.preset].decays * is_model
        read_sites(condition, states[condition], questions, decays, settings.seed, is_model and settings.controls)
        log.info("%s: read in %.0f s, probed in %.0f s", condition, middle - start, time.monotonic() - middle)
    return states["model"]


def _note_scores(question: Question, notes: Notes) -> None:
    for (condition, kind), readings in question.readings.items():
        here = notes.under(condition=condition, probe=kind)
        here.exhibit("chosen", target=question.name, site=str(question.best(condition, kind).site))
        for site, reading in readings.items():
            for (item, metric), estimate in reading.scores.items():
                here.add(metric, estimate, item, site=site)
            if reading.ridge:
                here.under(site=site).keep(question.name, reading.ridge.weights.T * question.coding.scale)


def measure(dataset: Dataset, subject: Subject, settings: Settings) -> Measured:
    """`dataset` has only the readable rows."""
    questions = [Question(dataset, target, settings.seed, bool(settings.hold_out)) for target in dataset.targets]
    states, measured, rows = _read(subject, questions, settings), Measured(Findings(), {}), dataset.rows
    notes = Notes(measured.findings, {"experiment": "decode", "variant": settings.at or "given"})
    names = rows["text"].tolist() if "text" in rows else [f"row {row}" for row in rows["row"]]
    units = "groups" if settings.group else "texts" if "text" in rows else "rows"
    lacking = "an untrained network's activations, as --untrained" if settings.controls else "the controls"
    for question in questions:
        _note_scores(question, notes)
        measured.findings.verdicts |= verdicts(question, units, lacking)
        best = question.best()
        chosen, here = Chosen(question.coding, best.site, best.probe), notes.under(condition="model", site=best.site)
        values = chosen.predict(states)
        measured.predicted[question] = (chosen, values)
        exhibit_predictions(question, values, names, settings.seed, here.under(target=question.name))
        note_neurons(question, stream_of(states, best.site), subject.neurons(), here.under(experiment="neurons"))
    return measured
