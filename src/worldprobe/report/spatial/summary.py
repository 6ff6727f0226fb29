"""What a spatial run found, in plain words."""

from collections.abc import Sequence

from worldprobe.report.claims import VERDICTS
from worldprobe.report.rows import Rows
from worldprobe.report.spatial.published import LLAMA_3B, STEERING
from worldprobe.runs.folder import Run

# Each stands on its own, and reads after "that" and after "whether".
_CLAUSES = {
    "decodable": "the stated relation can be read from the model's states",
    "geometric": "the relations form three axes at right angles",
    "learned": "training gave it such axes",
    "specific": "its directions are about space and not about any opposites",
    "bound": "it tracks which object is on which side",
    "relational": "it places objects that were never mentioned together",
    "causal": "its answers follow an edit to the scene",
}
_OPENINGS = {
    "supported": ("The run shows", "that", "and"),
    "not supported": ("It finds too little sign", "that", "or"),
    "inconclusive": ("It cannot tell", "whether", "or"),
    "not run": ("It did not test", "whether", "or"),
}
# What a network can pass by carrying words forward, with no model of space.
_EASY = {"decodable", "geometric"}


def _listed(parts: Sequence[str], conjunction: str) -> str:
    if len(parts) < 3:
        return f" {conjunction} ".join(parts)
    return f"{', '.join(parts[:-1])}, {conjunction} {parts[-1]}"


def _answer(claims: dict[str, list[str]]) -> str:
    supported, refused = set(claims["supported"]), claims["not supported"]
    unsettled = claims["inconclusive"] + claims["not run"]
    if not supported and not refused:
        return "This run does not settle whether the model holds a linear model of space."
    if not supported:
        return "This run finds no evidence that the model holds a linear model of space."
    if not refused and not unsettled:
        return "The model passes every test here for a linear model of space."
    if supported <= _EASY:
        return "The model passes only tests that need no model of space."
    if refused:
        return "The model has parts of a linear model of space, but not the whole."
    return "The model has parts of a linear model of space, and the rest is still open."


def _tally(claims: dict[str, list[str]]) -> str:
    total = sum(map(len, claims.values()))
    counts = [(len(names), verdict) for verdict, names in claims.items() if names]
    if len(counts) == 1:
        return (
            f"All {total} claims are {counts[0][1]}."
            if claims["supported"] or claims["inconclusive"]
            else (f"None of the {total} claims {'was tested' if claims['not run'] else 'is supported'}.")
        )
    parts = []
    for count, verdict in counts:
        verbs = ("was", "were") if verdict == "not run" else ("is", "are")
        parts.append(f"{count} {verbs[count > 1]} {verdict}")
    return f"Of {total} claims, {_listed(parts, 'and')}."


def _findings(claims: dict[str, list[str]]) -> str:
    sentences: list[str] = []
    for verdict, (opening, link, conjunction) in _OPENINGS.items():
        if clauses := [f"{link} {_CLAUSES[name]}" for name in claims[verdict] if name in _CLAUSES]:
            sentences.append(
                f"{opening if sentences else opening.replace('It', 'The run')} {_listed(clauses, conjunction)}."
            )
    return " ".join(sentences)


def _behaviour(run: Run) -> str:
    table, sentences = run.measurements, []
    rows = Rows.of(table[table["experiment"].isin(["binding", "steer", "steer100"]) & (table["item"] == "all")])
    if answers := rows.where(experiment="binding", probe="answers").mark():
        sentences.append(f"Asked which side an object is on, the model is right {answers.value:.0%} of the time.")
    steered = (rows.where(experiment="steer100") or rows.where(experiment="steer")).where(metric="success")
    tuned, random, word = (
        steered.where(variant="tuned", condition=name).mark() for name in ("model", "random", "answer_word")
    )
    paper = steered.where(variant="paper", condition="model").mark()
    if tuned and random and word and paper:
        sentences.append(
            f"Tuned steering makes it name a chosen relation in {tuned.value:.0%} of cases, against "
            f"{random.value:.0%} for a random push and {word.value:.0%} for a push on the answer word itself. "
            f"The paper's protocol reaches {paper.value:.0%} here, and {STEERING['all'].value:.0%} as published "
            f"for {LLAMA_3B.name}."
        )
    return " ".join(sentences)


def spatial_summary(run: Run) -> list[str]:
    verdicts = run.record["verdicts"]
    claims = {verdict: [name for name in verdicts if verdicts[name]["verdict"] == verdict] for verdict in VERDICTS}
    paragraphs = [f"{_answer(claims)} {_tally(claims)}", _findings(claims), _behaviour(run)]
    return [paragraph for paragraph in paragraphs if paragraph]
