"""The study's experiments, and the claims that each one settles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from worldprobe.errors import InputError
from worldprobe.runs.findings import Findings
from worldprobe.studies.notes import Notes
from worldprobe.studies.running import choose
from worldprobe.studies.spatial import (
    axes,
    binding,
    compose,
    decode,
    edits,
    erasure,
    objects,
    scenes,
    steering,
    wording,
)
from worldprobe.studies.spatial.study import Study
from worldprobe.studies.verdicts import Evidence, judge
from worldprobe.worlds.relations import World


@dataclass(frozen=True)
class Experiment:
    run: Callable[[Study, Notes], None]
    tables: tuple[str, ...]  # Of the corpus, for the checks that come before the long work.
    # For the estimate: the tokens that it generates or reads again, for each pair of objects in a test question.
    asking: int = 0


EXPERIMENTS = {
    "decode": Experiment(decode.run, ("statements", "continued")),
    "inverse": Experiment(axes.run_inverse, ("statements",)),
    "orthogonal": Experiment(axes.run_orthogonal, ("statements",)),
    "compose": Experiment(compose.run, ("statements", "composed")),
    "objects": Experiment(objects.run, ("statements", "mentions")),
    "wording": Experiment(wording.run, ("statements", "reworded")),
    "binding": Experiment(binding.run, ("questions", "retold"), 120),
    "steer": Experiment(steering.run, ("statements", "questions"), 250),
    "edit": Experiment(edits.run, ("told",), 300),
    "erase": Experiment(erasure.run, ("questions", "told"), 150),
    "scenes": Experiment(scenes.run, ("scenes",)),
    "dose": Experiment(steering.run_dose, ("statements", "questions"), 300),
    "steer100": Experiment(steering.run_hundred_cases, ("statements", "questions"), 400),
}
_ON_REQUEST = ("scenes", "dose", "steer100")
_GROUPS = {
    "default": [name for name in EXPERIMENTS if name not in _ON_REQUEST],
    "paper": ["decode", "inverse", "orthogonal", "compose", "objects", "steer"],
    "all": list(EXPERIMENTS),
}


@dataclass(frozen=True)
class Claim:
    statement: str
    experiment: str
    evidence: Callable[[Study], Evidence]
    needs_controls: bool = True


CLAIMS = {
    "decodable": Claim("The relation is read on unseen objects.", "decode", decode.decodable),
    "geometric": Claim("Opposites are opposed, and the axes are orthogonal.", "inverse", axes.geometric, False),
    "learned": Claim("That geometry beats an untrained network and a bag of words.", "inverse", axes.learned),
    "specific": Claim("The axes carry over to other words for them, and only to those.", "wording", wording.specific),
    "bound": Claim("The side of the named object is read on unseen objects.", "binding", binding.bound),
    "relational": Claim("Offsets of two or more hops beat the one-hop baseline.", "scenes", scenes.relational, False),
    "causal": Claim("Editing the scene flips the answers about both objects.", "edit", edits.causal, False),
}


def tables_of(experiments: Sequence[str]) -> list[str]:
    return sorted({table for name in experiments for table in EXPERIMENTS[name].tables})


def lack(world: World, name: str) -> str | None:
    """What an experiment or a claim needs, that the world does not have."""
    name, wants_antonyms = CLAIMS[name].experiment if name in CLAIMS else name, name == "specific"
    if name in ("inverse", "orthogonal", "compose") and world.axes < 2:
        return "two axes or more, since a probe for just two classes opposes them whatever the states are"
    if name == "compose" and not (world.phrasing.composition or world.diagonals):
        return "a composition template or diagonals in the relations file"
    if name == "wording" and not world.wordings:
        return "paraphrases in the relations file"
    return "antonyms in the relations file" if wants_antonyms and not world.antonyms else None


def choose_experiments(names: Sequence[str], world: World) -> list[str]:
    """A group leaves out those that the world cannot give."""
    chosen = choose(names, list(EXPERIMENTS), _GROUPS)
    for name in names:
        if needed := lack(world, name):
            raise InputError(f"The experiment {name} needs {needed}. Add to the file, or leave it out.")
    return [name for name in chosen if not lack(world, name)]


def run_experiment(study: Study, name: str) -> Findings:
    findings = Findings()
    EXPERIMENTS[name].run(study, Notes(findings, {"experiment": name}))
    for title, claim in CLAIMS.items():
        can_judge = (study.controls or not claim.needs_controls) and not lack(study.model.world, title)
        if claim.experiment == name and can_judge:
            findings.verdicts[title] = judge(claim.evidence(study)) | {"claim": claim.statement, "experiment": name}
    return findings
