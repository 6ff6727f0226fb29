"""The agent study's experiments, and the claims that each one settles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worldprobe.runs.findings import Findings
from worldprobe.studies.agent import claims, erasure, history, moves, neurons, paper, steering
from worldprobe.studies.agent.study import MAIN, Study
from worldprobe.studies.notes import Notes
from worldprobe.studies.verdicts import Evidence, judge

EXPERIMENTS: dict[str, Callable[[Study, Notes], Any]] = {
    "paper": paper.run,
    "history": history.run,
    "protocols": history.run_protocols,
    "neurons": neurons.run,
    "moves": moves.run,
    "steer": steering.run,
    "erase": erasure.run,
}


@dataclass(frozen=True)
class Claim:
    statement: str
    experiment: str
    evidence: Callable[[Study, Any], Evidence]  # also given what the experiment returned


def _claims_about(target: str) -> dict[str, Claim]:
    def read(statement: str, evidence: Callable[[Study, str], Evidence]) -> Claim:
        return Claim(statement, "history", lambda study, _: evidence(study, target))

    name, is_position = target.capitalize(), target == "position"
    rivals = "an untrained agent" + ", or from the actions" * is_position
    return {
        "decodable": read(f"{name} is read on unseen episodes.", claims.decodable),
        "linear": read(f"{name} is held linearly: an MLP adds little.", claims.linear),
        "learned": read(f"{name} is read better than from {rivals}.", claims.learned),
        "beyond_screen": read(f"The agent holds more of {target} than the screen shows.", claims.beyond_screen),
        "causal": Claim("The agent's predictions rely on position.", "erase", claims.position_causal)
        if is_position
        else Claim("A push along the time of day makes night fall in a dream.", "steer", claims.time_causal),
    }


CLAIMS = {f"{target}_{kind}": claim for target in MAIN for kind, claim in _claims_about(target).items()}


def run_experiment(study: Study, name: str) -> Findings:
    findings = Findings()
    outcome = EXPERIMENTS[name](study, Notes(findings, {"experiment": name}))
    for title, claim in CLAIMS.items():
        if claim.experiment == name:
            about = {"claim": claim.statement, "experiment": name, "checkpoint": study.model.checkpoint}
            findings.verdicts[title] = judge(claim.evidence(study, outcome), "episodes") | about
    return findings
