"""What a spatial run found, in plain words."""

from worldprobe.report.prose import by_verdict, findings, tally
from worldprobe.report.rows import Rows
from worldprobe.report.spatial.published import LLAMA_3B, STEERING
from worldprobe.store.folder import Run

_CLAUSES = {
    "decodable": "the stated relation can be read from the model's states",
    "geometric": "the relations form axes at right angles",
    "learned": "such axes beat both an untrained network and a bag of words",
    "specific": "the directions are about these relations and not about any opposites",
    "bound": "the model tracks which object is on which side",
    "relational": "the model places objects that were never mentioned together",
    "causal": "the model's answers can follow an edit to the scene",
}
_CONTROLS = {"random": "a random push", "answer_word": "a push on the answer word itself"}
# What a network can pass by carrying words forward, with no model of the world.
_EASY = {"decodable", "geometric"}


def _answer(claims: dict[str, list[str]]) -> str:
    supported, refused = set(claims["supported"]), claims["not supported"]
    unsettled = claims["inconclusive"] + claims["not run"]
    if not supported and not refused:
        return "This run does not settle whether the model holds a linear model of {}."
    if not supported:
        return "This run finds no evidence that the model holds a linear model of {}."
    if not refused and not unsettled:
        return "The model passes every test here for a linear model of {}."
    if supported <= _EASY and not refused:
        return "The model passes tests that need no model of {}, and the others are still open."
    if supported <= _EASY:
        return "The model passes only tests that need no model of {}."
    if refused:
        return "The model has parts of a linear model of {}, but not the whole."
    return "The model has parts of a linear model of {}, and the rest is still open."


def _behaviour(run: Run) -> str:
    table, sentences = run.measurements, []
    rows = Rows.of(table[table["experiment"].isin(["binding", "steer", "steer100"]) & (table["item"] == "all")])
    if answers := rows.where(experiment="binding", probe="answers").mark():
        sentences.append(f"Asked which side an object is on, the model is right {answers.value:.0%} of the time.")
    steered = (rows.where(experiment="steer100") or rows.where(experiment="steer")).where(metric="success")
    for variant, name in {"tuned": "Tuned steering", "paper": "The paper's protocol"}.items():
        own, controls = steered.where(variant=variant, condition="model").mark(), steered.where(variant=variant)
        marks = {words: mark for kind, words in _CONTROLS.items() if (mark := controls.where(condition=kind).mark())}
        if own and marks:
            strongest = max(marks, key=lambda words: marks[words].value)
            sentences.append(
                f"{name} makes it name a chosen relation in {own.value:.0%} of cases, against "
                f"{marks[strongest].value:.0%} for the strongest control, {strongest}."
            )
    if steered and run.record["world"]["is_papers"]:
        sentences.append(f"The paper reports {STEERING['all'].value:.0%} for {LLAMA_3B.name}.")
    return " ".join(sentences)


def spatial_summary(run: Run) -> list[str]:
    claims = by_verdict(run.record["verdicts"])
    # Where all claims fared alike, the tally says so.
    mixed = sum(map(bool, claims.values())) > 1
    answer = _answer(claims).format(run.record["world"]["topic"])
    paragraphs = [f"{answer} {tally(claims)}", findings(claims, _CLAUSES) * mixed, _behaviour(run)]
    return [paragraph for paragraph in paragraphs if paragraph]
