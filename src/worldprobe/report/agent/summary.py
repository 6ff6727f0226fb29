"""What an agent run found, in plain words."""

from worldprobe.report.agent.paper import constant_sites
from worldprobe.report.agent.source import TARGETS, Source, at_step
from worldprobe.report.prose import by_verdict, findings, tally
from worldprobe.runs.folder import Run

_CLAUSES = {
    "decodable": "{} can be read from the agent's states",
    "linear": "{} is held linearly",
    "learned": "{} is read better than with no learning",
    "beyond_screen": "the agent holds more of {} than the screen shows",
    "causal": "the agent's predictions depend on {}",
}


def _answer(target: str, claims: dict[str, list[str]]) -> str:
    supported = set(claims["supported"])
    if "decodable" in claims["not supported"]:
        return f"There is too little sign of {target} in the agent's states."
    if "decodable" not in supported:
        return f"This run does not settle whether the agent holds {target}."
    if len(supported) == len(_CLAUSES):
        return f"The agent passes every test here for a linear model of {target}."
    if {"learned", "beyond_screen"} <= supported:
        return f"The agent has parts of a linear model of {target}."
    return f"{target.capitalize()} can be read from the agent, but not clearly better than from every baseline."


def _protocols(source: Source) -> str:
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
    verdicts, answers, details = run.record["verdicts"], [], []
    for target in TARGETS:
        claims = by_verdict({kind: verdicts[f"{target}_{kind}"] for kind in _CLAUSES})
        answers.append(_answer(target, claims))
        # The other claims presume this one.
        if "decodable" in claims["supported"]:
            clauses = {kind: clause.format(target) for kind, clause in _CLAUSES.items()}
            details.append(findings(claims, clauses))
    if all("does not settle" in answer for answer in answers):
        answers = ["This run does not settle whether the agent holds position or time."]
    paragraphs = [" ".join([*answers, tally(by_verdict(verdicts))]), *details, _protocols(Source(run))]
    return [paragraph for paragraph in paragraphs if paragraph]
