"""Three claims about each target. The last two presume the first."""

from typing import Any

from worldprobe.analysis.jackknife import Estimate
from worldprobe.studies.table.questions import Question
from worldprobe.studies.verdicts import LEAD, MLP_MAY_ADD, READABLE, Comparison, Evidence, judge, not_run

_STATEMENTS = {
    "decodable": "A linear probe reads {} on held-out rows.",
    "linear": "An MLP reads {} little better than a linear probe.",
    "learned": "Reading {} takes a trained network.",
}
_RIVALS = {"untrained": "the untrained network", "embeddings": "the input embeddings alone"}
_METRICS = {"accuracy": "an accuracy of", "r2": "R²", "skill": "a skill of"}


def _site(site: int | str) -> str:
    return f"layer {site}" if isinstance(site, int) else site


def _evidence(question: Question) -> dict[str, Evidence]:
    site, score, mlp = question.best().site, question.score(), question.score(kind="mlp")
    constant = question.scores(question.constant())[question.name, question.headline]
    floors: dict[str, Estimate] = {"the commonest class" if question.coding.classes else "a constant": constant}
    if question.has("shuffled"):
        floors["shuffled labels"] = question.score("shuffled")
    rivals = {words: question.score(name) for name, words in _RIVALS.items() if question.has(name)}
    readable = [Comparison(name, score - floor, READABLE) for name, floor in floors.items()]
    if question.headline == "r2":  # Where the sides differ, the training mean scores far below 0.
        readable[0] = Comparison("an R² of 0", score, READABLE)

    def found(others: dict[str, Estimate], presumes: bool = True) -> str:
        against = " and ".join(f"{other.value:z.2f} for {name}" for name, other in others.items())
        unread = presumes and any(one.verdict != "supported" for one in readable)
        finding = f"At {_site(site)}, ridge has {_METRICS[question.headline]} {score.value:z.2f}, against {against}"
        return finding + f", and {question.name} is not shown to be readable" * unread

    evidence = {
        "decodable": Evidence(readable, found(floors, presumes=False), site),
        "linear": Evidence(
            [Comparison("the MLP", score - mlp, -MLP_MAY_ADD), *readable], found({"the MLP": mlp}), site
        ),
    }
    if rivals:
        leads = [Comparison(name, score - rival, LEAD) for name, rival in rivals.items()]
        evidence["learned"] = Evidence(leads + readable, found(rivals), site)
    return evidence


def verdicts(question: Question, units: str, lacking: str) -> dict[str, dict[str, Any]]:
    """`units` is what the intervals leave out, and `lacking` is the control that a claim may be missing."""
    evidence, judged = _evidence(question), {}
    for kind, statement in _STATEMENTS.items():
        claim = statement.format(question.name)
        judged[f"{question.name}_{kind}"] = (
            judge(evidence[kind], units) | {"claim": claim, "experiment": "decode"}
            if kind in evidence
            else not_run(claim, "decode", lacking)
        )
    return judged
