"""Running the study into a folder: checks first, then whichever experiments are not finished."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError
from worldprobe.language.exactness import require_exact_head
from worldprobe.language.tokens import encode
from worldprobe.runs.files import digest
from worldprobe.runs.folder import RunFolder
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.experiments import CLAIMS, EXPERIMENTS, lack, run_experiment, tables_of
from worldprobe.studies.spatial.presets import Settings
from worldprobe.studies.spatial.record import phrases_record, world_record
from worldprobe.studies.spatial.study import Study, controls
from worldprobe.studies.spatial.subjects import BagOfEmbeddings, LanguageSubject
from worldprobe.studies.verdicts import not_run
from worldprobe.worlds.relations import World


def _require_context(subject: LanguageSubject, corpus: Corpus, experiments: Sequence[str]) -> None:
    for table in tables_of(experiments):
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


def run_study(
    subject: LanguageSubject, corpus: Corpus, settings: Settings, experiments: Sequence[str], folder: RunFolder
) -> None:
    folder.require_same("model", subject.identity)
    _require_context(subject, corpus, experiments)
    if asking := [name for name in experiments if EXPERIMENTS[name].asking]:
        require_exact_head(subject.lm, f"Leave these out with --experiments: {', '.join(asking)}.")
    others = controls(subject, subject.untrained(settings.seed), BagOfEmbeddings(subject.lm), corpus)
    study, world = Study(subject, corpus, others if settings.controls else [], settings.layers), corpus.world
    folder.begin(
        study="spatial",
        settings=asdict(settings),
        seed=settings.seed,
        model=subject.record,
        device=subject.lm.device.type,
        world=world_record(world),
        objects=corpus.objects,
        phrases=phrases_record(world),
    )
    key = digest(
        asdict(settings), asdict(world), subject.identity, code_key("analysis", "language", "studies", "worlds")
    )
    run_unfinished(folder, experiments, key, lambda name: run_experiment(study, name))
    folder.finish(list(EXPERIMENTS), _not_run(settings, world, folder.path))
