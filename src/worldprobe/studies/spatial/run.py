"""Running the study into a folder: checks first, then whichever experiments are not finished."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError
from worldprobe.language.loading import untrained_twin
from worldprobe.language.model import LanguageModel, fingerprint
from worldprobe.language.tokens import encode
from worldprobe.runs.files import digest, require_disk
from worldprobe.runs.folder import RunFolder
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.experiments import CLAIMS, EXPERIMENTS, run_experiment
from worldprobe.studies.spatial.presets import PRESETS
from worldprobe.studies.spatial.study import EVERY_LAYER, Study, controls
from worldprobe.studies.spatial.subjects import ANSWER_TOKENS, BagOfEmbeddings, LanguageSubject
from worldprobe.worlds.relations import ANTONYMS, SPACE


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

    def command(self, experiment: str, out: Path | None, controls: bool) -> str:
        words = ["worldprobe", "spatial", "--model", self.model, "--preset", self.preset, "--seed", str(self.seed)]
        words += ["--layers", ",".join(map(str, self.layers)), "--experiments", experiment]
        words += ["--revision", self.revision] if self.revision else []
        words += ["--dtype", self.dtype] if self.dtype != "float32" else []
        words += [] if controls else ["--no-controls"]
        return shlex.join(words + (["--out", os.fspath(out)] if out else []))


def _tables(experiments: Sequence[str]) -> set[str]:
    return {table for name in experiments for table in EXPERIMENTS[name].tables}


def require_room(folder: RunFolder, settings: Settings, experiments: Sequence[str], depth: int, width: int) -> None:
    """Refuse, before any weights are loaded, if the activations will not fit on the disk."""
    corpus = Corpus(SPACE, PRESETS[settings.preset], settings.seed)
    states = sum(
        len(getattr(corpus, table)) * (depth + 1 if table in EVERY_LAYER else len(settings.layers))
        for table in _tables(experiments)
        if not any(folder.activations.glob(f"model-{table}-*"))
    )
    needed = 4 * width * states * (3 if settings.controls else 1)
    require_disk(folder.path, needed, "Free some, or choose another --out or a smaller --preset.")


def _require_context(lm: LanguageModel, corpus: Corpus, experiments: Sequence[str]) -> None:
    for table in sorted(_tables(experiments)):
        longest = max(getattr(corpus, table)["text"], key=len)
        try:
            list(encode(lm, [longest], room=ANSWER_TOKENS))
        except InputError as error:
            others = [name for name in experiments if table in EXPERIMENTS[name].tables]
            raise InputError(
                f"The context of {lm.name} is too short for the prompts of: {', '.join(others)}. "
                "Leave those out with --experiments, or choose a model with a longer context."
            ) from error


def _study(lm: LanguageModel, weights: str, settings: Settings, store: Path) -> Study:
    preset = PRESETS[settings.preset]
    subject, space = LanguageSubject(lambda: lm, lm.depth, store, weights), Corpus(SPACE, preset, settings.seed)
    if not settings.controls:
        return Study(subject, space, [], settings.layers)
    # Derived, since a user's own untrained model is likely to have been drawn from a small seed.
    own_seed = int(digest("untrained", settings.seed)[:8], 16)
    untrained = LanguageSubject(lambda: untrained_twin(lm, own_seed), lm.depth, store)
    others = controls(subject, untrained, BagOfEmbeddings(lm), space, Corpus(ANTONYMS, preset, settings.seed))
    return Study(subject, space, others, settings.layers)


def _not_run(settings: Settings, out: Path) -> dict[str, dict[str, Any]]:
    verdicts = {}
    for title, claim in CLAIMS.items():
        lacking = claim.needs_controls and not settings.controls
        verdicts[title] = {
            "verdict": "not run",
            "claim": claim.statement,
            "experiment": claim.experiment,
            "sentence": "This needs the controls." if lacking else f"This needs the experiment {claim.experiment}.",
            "command": settings.command(claim.experiment, None if lacking else out, settings.controls or lacking),
        }
    return verdicts


def run_study(lm: LanguageModel, settings: Settings, experiments: Sequence[str], folder: RunFolder) -> None:
    weights = fingerprint(lm)
    model = {"name": lm.name, "revision": lm.revision, "depth": lm.depth, "width": lm.width}
    identity = {"weights": weights, "vocabulary": digest(sorted(lm.tokenizer.get_vocab().items()))}
    folder.require_same("model", identity)
    study = _study(lm, weights, settings, folder.activations)
    _require_context(lm, study.corpus, experiments)
    folder.begin(
        study="spatial",
        settings=asdict(settings),
        seed=settings.seed,
        model=model | identity,
        device=lm.device.type,
        objects=study.corpus.objects,
        phrases={
            name: {relation.name: relation.phrase for relation in relations}
            for name, relations in {"space": SPACE.relations, "antonyms": ANTONYMS.relations, **SPACE.wordings}.items()
        },
    )
    key = digest(asdict(settings), identity, code_key("analysis", "language", "studies", "worlds"))
    run_unfinished(folder, experiments, key, lambda name: run_experiment(study, name))
    folder.finish(list(EXPERIMENTS), _not_run(settings, folder.path))
