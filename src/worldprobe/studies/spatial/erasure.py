"""Remove the relations' subspace (LEACE). Do the answers suffer more than from removing a random one?"""

import pandas as pd
from torch.nn.functional import one_hot

from worldprobe.analysis.erasure import Eraser, fit_eraser, random_eraser
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.answers import sweep, unedited
from worldprobe.studies.spatial.study import Reading, Study, codes, read
from worldprobe.studies.spatial.subjects import Edits, TextEdit

# Where each kind of erasure works: the table that it is fitted on, its label, and the columns of each span.
_PLACES: dict[str, tuple[str, str, dict[str, tuple[str, str | None]]]] = {
    "answer": ("questions", "side", {"answer": ("start", None)}),
    "statement": ("told", "relation", {"word": ("word_start", "word_end"), "after": ("word_end", "question_start")}),
}


def _eraser(study: Study, reading: Reading, label: str, layer: int, random: bool) -> Eraser:
    states = reading.states(layer)
    eraser = fit_eraser(states, one_hot(codes(reading.rows[label], study.model.world.names)).float())
    return random_eraser(states, eraser.rank, study.seed) if random else eraser


def _edits(study: Study, rows: pd.DataFrame, tokens: str, layer: int, random: bool) -> list[Edits]:
    table, label, spans = _PLACES[tokens]
    train = read(study, study.model, table).where(split="train")
    erasers = {part: _eraser(study, train.where(read=part), label, layer, random) for part in spans}
    return [
        tuple(
            TextEdit(layer, row[start], row[end] if end else None, erasers[part])
            for part, (start, end) in spans.items()
        )
        for row in rows.to_dict("records")
    ]


def run(study: Study, notes: Notes) -> None:
    count = study.corpus.preset.transfer_pairs * 2 * len(study.model.world.names)
    rows = study.corpus.questions.query("split == 'test'")[:count]
    kinds = ("model", "random")
    trials: dict[tuple[str, str, int] | None, list[Edits]] = {None: unedited(rows)}
    for name in kinds:
        for tokens in _PLACES:
            trials |= {(name, tokens, at): _edits(study, rows, tokens, at, name == "random") for at in study.layers}
    accuracy = {
        key: found.jackknife.rate(found.give(rows["side"])) for key, found in sweep(study, rows, trials).items()
    }
    for tokens in _PLACES:
        for layer in study.layers:
            here = notes.under(variant="leace", site=layer, tokens=tokens)
            here.add("accuracy", accuracy[None], condition="unedited")
            for name in kinds:
                here.add("accuracy", accuracy[name, tokens, layer], condition=name)
                here.add("accuracy_lost", accuracy[None] - accuracy[name, tokens, layer], condition=name)
            excess = accuracy["random", tokens, layer] - accuracy["model", tokens, layer]
            here.add("lost_beyond_random", excess, condition="model")
