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
    "learned": "such axes are more than an untrained network or the words alone give",
    "specific": "the directions are about space and not about any opposites",
    "bound": "the model tracks which object is on which side",
    "relational": "the model places objects that were never mentioned together",
    "causal": "the model's answers can follow an edit to the scene",
}
_OPENINGS = {
    "supported": ("shows", "that", "and"),
    "not supported": ("finds too little sign", "that", "or"),
    "inconclusive": ("cannot tell", "whether", "or"),
    "not run": ("did not test", "whether", "or"),
}
_UNANIMOUS = {
    "supported": "All {} claims are supported.",
    "not supported": "None of the {} claims is supported.",
    "inconclusive": "All {} claims are inconclusive.",
    "not run": "None of the {} claims was tested.",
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
    if supported <= _EASY and not refused:
        return "The model passes tests that need no model of space, and the others are still open."
    if supported <= _EASY:
        return "The model passes only tests that need no model of space."
    if refused:
        return "The model has parts of a linear model of space, but not the whole."
    return "The model has parts of a linear model of space, and the rest is still open."


def _tally(claims: dict[str, list[str]]) -> str:
    total = sum(map(len, claims.values()))
    counts = [(len(names), verdict) for verdict, names in claims.items() if names]
    if len(counts) == 1:
        return _UNANIMOUS[counts[0][1]].format(total)
    parts = []
    for count, verdict in counts:
        verbs = ("was", "were") if verdict == "not run" else ("is", "are")
        parts.append(f"{count} {verbs[count > 1]} {verdict}")
    return f"Of {total} claims, {_listed(parts, 'and')}."


def _findings(claims: dict[str, list[str]]) -> str:
    sentences: list[str] = []
    for verdict, (verb, link, conjunction) in _OPENINGS.items():
        if clauses := [f"{link} {_CLAUSES[name]}" for name in claims[verdict] if name in _CLAUSES]:
            sentences.append(f"{'It' if sentences else 'The run'} {verb} {_listed(clauses, conjunction)}.")
    # Where all claims fared alike, the tally has said so.
    return " ".join(sentences) if len(sentences) > 1 else ""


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
            f"{random.value:.0%} for a random push and {word.value:.0%} for a push on the answer word itself, both at "
            f"the same layer and strength. The paper's protocol reaches {paper.value:.0%} here, and "
            f"{STEERING['all'].value:.0%} as published for {LLAMA_3B.name}."
        )
    return " ".join(sentences)


def spatial_summary(run: Run) -> list[str]:
    verdicts = run.record["verdicts"]
    claims = {verdict: [name for name in verdicts if verdicts[name]["verdict"] == verdict] for verdict in VERDICTS}
    paragraphs = [f"{_answer(claims)} {_tally(claims)}", _findings(claims), _behaviour(run)]
    return [paragraph for paragraph in paragraphs if paragraph]
