"""Running the study into a folder: checks first, then whichever experiments are not finished."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError
from worldprobe.language.loading import Description
from worldprobe.language.tokens import encode
from worldprobe.runs.files import digest
from worldprobe.runs.folder import RunFolder
from worldprobe.studies.costs import Costs, distinct_words
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.experiments import CLAIMS, EXPERIMENTS, lack, run_experiment
from worldprobe.studies.spatial.study import EVERY_LAYER, Study, controls
from worldprobe.studies.spatial.subjects import BagOfEmbeddings, LanguageSubject
from worldprobe.studies.verdicts import not_run
from worldprobe.worlds.relation_files import load_world
from worldprobe.worlds.relations import World

_SHOWN = ("cup", "book")
# For the estimate. A probe's cost is in matmul operations that would take as long.
_TOKENS_A_WORD, _RIDGE_COST = 1.15, 12


@dataclass(frozen=True)
class Settings:
    """What makes one run another. The experiments are not among them: more can be added to a run later."""

    model: str
    revision: str | None
    preset: str
    seed: int
    layers: list[int]
    dtype: str
    controls: bool
    relations: str

    def command(self, experiment: str, out: Path | None, controls: bool) -> str:
        words = ["worldprobe", "spatial", "--model", self.model, "--preset", self.preset, "--seed", str(self.seed)]
        words += ["--layers", ",".join(map(str, self.layers)), "--experiments", experiment]
        words += ["--relations", self.relations] if self.relations != "space" else []
        words += ["--revision", self.revision] if self.revision else []
        words += ["--dtype", self.dtype] if self.dtype != "float32" else []
        words += [] if controls else ["--no-controls"]
        return shlex.join(words + (["--out", os.fspath(out)] if out else []))


def _tables(experiments: Sequence[str]) -> set[str]:
    return {table for name in experiments for table in EXPERIMENTS[name].tables}


def spatial_costs(
    corpus: Corpus, settings: Settings, experiments: Sequence[str], shape: Description, memory: int
) -> Costs:
    copies, states, tokens = 1 + settings.controls * (1 + bool(corpus.world.antonyms)), 0, 0.0
    for table in _tables(experiments):
        rows, layers = getattr(corpus, table), range(shape.depth + 1) if table in EVERY_LAYER else settings.layers
        states += copies * len(rows) * len(layers)
        tokens += copies * _TOKENS_A_WORD * distinct_words(rows["text"]) * max(layers) / shape.depth
    tokens += (
        sum(EXPERIMENTS[name].asking for name in experiments)
        * len(corpus.question_pairs["test"])
        * corpus.world.axes
        / 3
    )
    probing = _RIDGE_COST * states * shape.width**2
    return Costs(2 * shape.block_weights * tokens + probing, memory + 2**29, 4 * shape.width * states)


def _require_context(subject: LanguageSubject, corpus: Corpus, experiments: Sequence[str]) -> None:
    for table in sorted(_tables(experiments)):
        longest = max(getattr(corpus, table)["text"], key=len)
        try:
            list(encode(subject.lm, [longest], room=subject.answer_tokens(corpus.world.relations)))
        except InputError as error:
            others = [name for name in experiments if table in EXPERIMENTS[name].tables]
            raise InputError(
                f"The context of {subject.lm.name} is too short for the prompts of: {', '.join(others)}. "
                "Leave those out with --experiments, or choose a model with a longer context."
            ) from error


def _not_run(settings: Settings, world: World, out: Path) -> dict[str, dict[str, Any]]:
    verdicts = {}
    for title, claim in CLAIMS.items():
        lacking = claim.needs_controls and not settings.controls
        needed = lack(world, title) or ("the controls" if lacking else f"the experiment {claim.experiment}")
        command = settings.command(claim.experiment, None if lacking else out, settings.controls or lacking)
        verdicts[title] = not_run(claim.statement, claim.experiment, needed, None if lack(world, title) else command)
    return verdicts


def world_record(world: World) -> dict[str, Any]:
    """What the report says of the world."""
    phrasing, pair, relation = (
        world.phrasing,
        _SHOWN if {*_SHOWN} <= {*world.objects} else world.objects[:2],
        world.relations[0],
    )
    first, second = pair
    return {
        "relations_key": digest(asdict(world)),
        "topic": world.topic,
        "is_papers": world == load_world(),
        "examples": len(world.examples),
        "statement": phrasing.state((first, second), relation.phrase),
        "question": phrasing.until("phrase", (second, first), template=phrasing.question).rstrip(),
        "converse": phrasing.state((second, first), world.opposite(relation).phrase),
        "swapped": phrasing.state((second, first), relation.phrase),
        "shapes": {
            name: phrasing.state((first, second), relation.phrase, one) for name, one in phrasing.shapes.items()
        },
        "composite": next((composite.phrase for composite in world.composites()), ""),
        "diagonals": world.diagonals,
        "diagonal_parts": world.diagonal_parts,
    }


def run_study(
    subject: LanguageSubject, corpus: Corpus, settings: Settings, experiments: Sequence[str], folder: RunFolder
) -> None:
    folder.require_same("model", subject.identity)
    _require_context(subject, corpus, experiments)
    others = controls(subject, subject.untrained(settings.seed), BagOfEmbeddings(subject.lm), corpus)
    study, world = Study(subject, corpus, others if settings.controls else [], settings.layers), corpus.world
    wordings = {"space": world.relations} | ({"antonyms": world.antonyms.relations} if world.antonyms else {})
    folder.begin(
        study="spatial",
        settings=asdict(settings),
        seed=settings.seed,
        model=subject.record,
        device=subject.lm.device.type,
        world=world_record(world),
        objects=corpus.objects,
        phrases={name: {one.name: one.phrase for one in each} for name, each in (wordings | world.wordings).items()},
    )
    key = digest(
        asdict(settings), asdict(world), subject.identity, code_key("analysis", "language", "studies", "worlds")
    )
    run_unfinished(folder, experiments, key, lambda name: run_experiment(study, name))
    folder.finish(list(EXPERIMENTS), _not_run(settings, world, folder.path))
