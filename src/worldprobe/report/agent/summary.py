"""What an agent run found, in plain words."""

from collections import defaultdict

from worldprobe.report.agent.paper import constant_sites
from worldprobe.report.agent.view import TARGETS
from worldprobe.report.prose import by_verdict, findings, tally
from worldprobe.report.view import RunView, at_step
from worldprobe.store.folder import Run

_CLAUSES = {
    "decodable": "{} can be read from the agent's states",
    "linear": "{} is held linearly",
    "learned": "{} is read better than with no learning",
    "beyond_screen": "the agent holds more of {} than the screen shows",
    "causal": "the agent's predictions depend on {}",
}


def _answer(claims: dict[str, list[str]]) -> str:
    """A sentence about {both} or {either} of some targets."""
    supported = set(claims["supported"])
    if "decodable" in claims["not supported"]:
        return "There is too little sign of {either} in the agent's states."
    if "decodable" not in supported:
        return "This run does not settle whether the agent holds {either}."
    if len(supported) == len(_CLAUSES):
        return "The agent passes every test here for a linear model of {both}."
    if {"learned", "beyond_screen"} <= supported:
        return "The agent has parts of a linear model of {both}."
    return "A probe reads {both} from the agent, but not clearly better than from every baseline."


def _protocols(source: RunView) -> str:
    rows = at_step(source.measured("decode", condition="model", site="deter", probe="ridge"), source.steps[-1])
    marks = [rows.where(variant="history", item=item, metric="r2").mark() for item in TARGETS]
    sentences = [constant_sites(source)]
    if marks[0] and marks[1]:
        sentences.append(
            f"With its history, on new episodes, deter gives R² {marks[0].value:z.2f} for position and "
            f"{marks[1].value:z.2f} for time."
        )
    return " ".join(sentences).strip()


def agent_summary(run: Run) -> list[str]:
    verdicts, details = run.record["verdicts"], []
    about = defaultdict(list)
    for target in TARGETS:
        claims = by_verdict({kind: verdicts[f"{target}_{kind}"] for kind in _CLAUSES})
        about[_answer(claims)].append(target)
        # The other claims presume this one.
        if "decodable" in claims["supported"]:
            clauses = {kind: clause.format(target) for kind, clause in _CLAUSES.items()}
            details.append(findings(claims, clauses))
    answers = [answer.format(both=" and ".join(names), either=" or ".join(names)) for answer, names in about.items()]
    paragraphs = [" ".join([*answers, tally(by_verdict(verdicts))]), *details, _protocols(RunView(run))]
    return [paragraph for paragraph in paragraphs if paragraph]
