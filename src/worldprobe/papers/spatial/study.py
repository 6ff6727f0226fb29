"""The spatial study: its experiments, and the claims that each one settles."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from worldprobe.core.claims import Claim
from worldprobe.core.context import Context
from worldprobe.core.experiment import Experiment
from worldprobe.core.log import MeasurementLog
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError
from worldprobe.papers.spatial.experiments import axes, binding, compose, decode, objects, scene_search, scenes, wording
from worldprobe.papers.spatial.experiments.answers import fits
from worldprobe.papers.spatial.experiments.conditions import (
    RIDGE,
    Sentences,
    Setup,
    SpatialContext,
    controls,
    language_model,
)
from worldprobe.papers.spatial.experiments.folds import cross_validated
from worldprobe.papers.spatial.experiments.use import edits, erasure, learned_edits, paper_readings, steering, tracing
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.inputs.relations import World
from worldprobe.papers.spatial.presets import SpatialSettings
from worldprobe.papers.spatial.record import phrases_record, world_record
from worldprobe.subjects.abilities import GeneratesText


class _Plan(NamedTuple):
    run: Callable[[SpatialContext, MeasurementLog], None]
    tables: tuple[str, ...]
    # For the estimate: the tokens that it generates or reads again, for each pair of objects in a test question.
    asking: int = 0


def _further_controls(context: SpatialContext, log: MeasurementLog) -> None:
    """The controls on which no verdict rests. Each row goes under the experiment that it belongs to."""
    runs = {"compose": compose.run, "objects": objects.run, "wording": wording.run, "binding": binding.run_probes}
    for name, run in (runs | {"scenes": scenes.run}).items():
        if not lack(context.shared.corpus.world, name):
            run(context, log.under(experiment=name), further=True)


EXPERIMENTS = {
    "decode": _Plan(decode.run, ("statements", "continued")),
    "inverse": _Plan(axes.run_inverse, ("statements",)),
    "orthogonal": _Plan(axes.run_orthogonal, ("statements",)),
    "compose": _Plan(compose.run, ("statements", "composed")),
    "objects": _Plan(objects.run, ("statements", "mentions")),
    "wording": _Plan(wording.run, ("statements", "reworded")),
    "binding": _Plan(binding.run, ("questions", "retold"), 120),
    "steer": _Plan(steering.run, ("statements", "questions"), 250),
    "edit": _Plan(edits.run, ("told",), 380),
    "erase": _Plan(erasure.run, ("questions", "told"), 190),
    "scenes": _Plan(scenes.run, ("scenes", "primed")),
    "trace": _Plan(tracing.run, ("questions",), 300),
    "align": _Plan(learned_edits.run, ("told", "questions"), 680),
    "readings": _Plan(paper_readings.run, ("statements", "questions"), 2_500),
    "steer_every": _Plan(paper_readings.run_every_token, ("statements", "questions"), 700),
    "dose": _Plan(steering.run_coefficients, ("statements", "questions"), 300),
    "steer100": _Plan(steering.run_hundred_cases, ("statements", "questions"), 400),
    "further": _Plan(
        _further_controls, ("statements", "composed", "mentions", "reworded", "questions", "retold", "scenes")
    ),
}
_ON_REQUEST = ("scenes", "trace", "align", "readings", "steer_every", "dose", "steer100", "further")
_GROUPS = {
    "default": [name for name in EXPERIMENTS if name not in _ON_REQUEST],
    "paper": ["decode", "inverse", "orthogonal", "compose", "objects", "steer"],
}
CLAIMS = {
    "decodable": Claim("The relation is read on unseen objects.", decode.decodable, "decode", rule=2),
    "geometric": Claim("Opposites are opposed, and the axes are orthogonal.", axes.geometric, "inverse", rule=2),
    "learned": Claim("That geometry beats an untrained network.", axes.learned, "inverse", rule=3),
    "beyond_inputs": Claim("That geometry beats a bag of the input words.", axes.beyond_inputs, "inverse"),
    "specific": Claim(
        "The axes carry over to other words for them, and only to those.", wording.specific, "wording", rule=2
    ),
    "bound": Claim("The side of the named object is read on unseen objects.", binding.bound, "binding", rule=2),
    "relational": Claim(
        "Offsets of two or more hops beat the one-hop baseline.", scene_search.relational, "scenes", rule=2
    ),
    "causal": Claim("Editing the scene flips the answers about both objects.", edits.causal, "edit", rule=3),
}
_NEED_CONTROLS = ("decodable", "learned", "beyond_inputs", "specific", "bound")


def spatial_study(corpus: Corpus, settings: SpatialSettings, subject: GeneratesText, out: Path) -> Study:
    world = corpus.world
    experiments = {}
    claims = {}
    for name, plan in EXPERIMENTS.items():
        costs = subject.generation_costs(plan.asking * len(corpus.question_pairs["test"]) * world.axes / 3)
        experiments[name] = Experiment(plan.run, _tables(world, plan), costs, partial(_require_fit, plan))
    for name, claim in CLAIMS.items():
        if corpus.preset.cross_validates:
            claim = replace(claim, evidence=partial(cross_validated, claim.evidence))
        if lacks := lack(world, name):
            claims[name] = replace(claim, lacks=lacks)
        elif name in _NEED_CONTROLS and not settings.controls:
            claims[name] = replace(claim, lacks="the controls", command=settings.command(claim.experiment, None, True))
        else:
            claims[name] = replace(claim, command=settings.command(claim.experiment, out, settings.controls))
    tables = [table for plan in EXPERIMENTS.values() for table in _tables(world, plan)]
    # Only further twins read this table, and no estimate counts on those.
    tables.append("last_words")

    def folds(studied: Subject) -> list[SpatialContext]:
        studies = (spatial_study(half, settings, subject, out) for half in corpus.halves())
        return [Context(study, studied, out / "activations", corpus.seed) for study in studies]

    return Study(
        "spatial",
        {table: partial(Sentences, corpus, table, settings.layers) for table in tables},
        question=f"Does it hold a linear model of {world.topic}?",
        controls=controls(corpus, settings.layers) if settings.controls else {},
        experiments=experiments,
        claims=claims,
        probes={"ridge": RIDGE},
        clusters="objects",
        shared=Setup(corpus, settings.layers, folds),
        settings=asdict(settings),
        identity={"world": {"relations_key": world.key}},
        describe=lambda _: {"world": world_record(world), "objects": corpus.objects, "phrases": phrases_record(world)},
    )


def _tables(world: World, plan: _Plan) -> list[str]:
    """Returns those of the experiment's tables that the world can give."""
    lacking = {
        "primed": not world.phrasing.comparison,
        "composed": lack(world, "compose"),
        "reworded": not world.wordings,
    }
    return [table for table in plan.tables if not lacking.get(table)]


def _require_fit(plan: _Plan, context: SpatialContext) -> None:
    subject = language_model(context)
    for table in _tables(context.shared.corpus.world, plan):
        # Without room for worked examples, scenes are read at the other places.
        if table != "primed" and not fits(context, table):
            names = ", ".join(name for name, other in EXPERIMENTS.items() if table in other.tables)
            raise InputError(
                f"The context of {subject.name} is too short for the prompts of: {names}. "
                "Leave those out with --experiments, or choose a model with a longer context."
            )
    if plan.asking:
        names = ", ".join(name for name, other in EXPERIMENTS.items() if other.asking)
        subject.require_head(f"Leave these out with --experiments: {names}.")


def lack(world: World, name: str) -> str | None:
    """Says what the experiment or the claim of this `name` needs and the world lacks, if anything."""
    experiment = CLAIMS[name].experiment if name in CLAIMS else name
    if experiment in ("inverse", "orthogonal", "compose") and world.axes < 2:
        return "two axes or more, since a probe for just two classes opposes them whatever the states are"
    if experiment == "compose" and not (world.phrasing.composition or world.diagonals):
        return "a composition template or diagonals in the relations file"
    if experiment == "wording" and not world.wordings:
        return "paraphrases in the relations file"
    return "antonyms in the relations file" if name == "specific" and not world.antonyms else None


def choose_experiments(study: Study, names: Iterable[str] | str) -> list[str]:
    """A group leaves out those that the world cannot give."""
    world = study.shared.corpus.world
    names = [names] if isinstance(names, str) else list(names)
    chosen = study.choose(names, _GROUPS)
    for name in names:
        if needed := lack(world, name):
            raise InputError(f"The experiment {name} needs {needed}. Add to the file, or leave it out.")
    return [name for name in chosen if not lack(world, name)]
