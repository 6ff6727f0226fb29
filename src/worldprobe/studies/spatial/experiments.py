"""The study's experiments, and the claims that each one settles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Experiment:
    run: Callable[[Study, Notes], None]
    tables: tuple[str, ...]  # Of the corpus, for the checks that come before the long work.


EXPERIMENTS = {
    "decode": Experiment(decode.run, ("statements", "continued")),
    "inverse": Experiment(axes.run_inverse, ("statements",)),
    "orthogonal": Experiment(axes.run_orthogonal, ("statements",)),
    "compose": Experiment(compose.run, ("statements", "composed")),
    "objects": Experiment(objects.run, ("statements", "mentions")),
    "wording": Experiment(wording.run, ("statements", "reworded")),
    "binding": Experiment(binding.run, ("questions", "retold")),
    "steer": Experiment(steering.run, ("statements", "questions")),
    "edit": Experiment(edits.run, ("told",)),
    "erase": Experiment(erasure.run, ("questions", "told")),
    "scenes": Experiment(scenes.run, ("scenes",)),
    "dose": Experiment(steering.run_dose, ("statements", "questions")),
    "steer100": Experiment(steering.run_hundred_cases, ("statements", "questions")),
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
    "specific": Claim("The axes carry over to other words for space, and only to those.", "wording", wording.specific),
    "bound": Claim("The side of the named object is read on unseen objects.", "binding", binding.bound),
    "relational": Claim("Offsets of two or more hops beat the one-hop baseline.", "scenes", scenes.relational, False),
    "causal": Claim("Editing the scene flips the answers about both objects.", "edit", edits.causal, False),
}


def choose_experiments(names: Sequence[str]) -> list[str]:
    return choose(names, list(EXPERIMENTS), _GROUPS)


def run_experiment(study: Study, name: str) -> Findings:
    findings = Findings()
    EXPERIMENTS[name].run(study, Notes(findings, {"experiment": name}))
    for title, claim in CLAIMS.items():
        if claim.experiment == name and (study.controls or not claim.needs_controls):
            findings.verdicts[title] = judge(claim.evidence(study)) | {"claim": claim.statement, "experiment": name}
    return findings
