"""What a spatial run found, in plain words."""

from worldprobe.papers.spatial.figures.published import LLAMA_3B, STEERING
from worldprobe.papers.spatial.figures.scenes import PLACES
from worldprobe.report.answers import HOLDS, PROBE, USES, WHERE, RunFacts, nowhere
from worldprobe.report.blocks import Answer, Overview
from worldprobe.report.cards import Card
from worldprobe.report.metrics import in_words
from worldprobe.report.prose import by_verdict, tally
from worldprobe.report.rows import Rows
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

# What each of the harder claims says, if it is supported and if it is not.
_BEYOND_READING = {
    "learned": (
        "Opposite relations form straight axes, more than in an untrained network.",
        "Opposite relations form no better axes than in an untrained network.",
    ),
    "beyond_inputs": (
        "The axes are better than those of the input words alone.",
        "The axes are no better than those of the input words alone.",
    ),
    "specific": (
        "Other words for the same relations lie along the same directions.",
        "Other words for the same relations do not lie along the same directions.",
    ),
}
_MAP = "A map of the scene"
_SCENES = {
    "supported": "It places objects that were never mentioned together.",
    "not supported": "It is not found to hold more of a scene than what was said of each object.",
    "inconclusive": "Whether it holds a map of a whole scene is not settled.",
}
# A stored run with no `beyond_inputs` has set `learned` against the input words as well.
_AGAINST_BOTH = (
    "Opposite relations form straight axes, more than in the controls.",
    "Opposite relations form no better axes than in the controls.",
)
_READ = {
    "decodable": ("decode", "the relation that a sentence states"),
    "bound": ("binding", "which object is on which side"),
}
_CONTROLS = {
    "random": "a random direction",
    "random_matched": "a random direction of that strength",
    "answer_word": "the answer word's own direction",
}
# What a network can pass by carrying words forward, with no model of the world.
_EASY = {"decodable", "geometric"}


def _headline(claims: dict[str, list[str]], easy: set[str]) -> tuple[str, str]:
    """A verdict for its colour, and a few words."""
    supported = set(claims["supported"])
    refused = claims["not supported"]
    unsettled = claims["inconclusive"] + claims["not run"]
    if not (supported or refused or claims["inconclusive"]):
        return "not run", "Not tested"
    if not supported:
        return ("not supported", "No sign of it") if refused else ("inconclusive", "Not settled")
    if not refused and not unsettled:
        return "supported", "Yes, by every test here"
    if supported <= easy:
        return "not supported" if refused else "inconclusive", "So far, only what the words give away"
    return "inconclusive", "Parts of it, but not the whole" if refused else "Parts of it, and the rest is open"


def _behaviour(run: Run) -> str:
    table = run.measurements
    sentences = []
    experiments = ["binding", "steer", "steer100", "steer_every", "scenes"]
    rows = Rows.of(table[table["experiment"].isin(experiments) & (table["item"] == "all")])
    if answers := rows.where(experiment="binding", probe="answers").mark():
        sentences.append(f"Asked which side an object is on, the model is right {answers.value:.0%} of the time.")
    asked = rows.where(experiment="scenes", variant="answers", tokens="examples", hops="2+")
    answers = asked.where(probe="answers").mark()
    baseline, guess = (asked.where(condition=name).mark() for name in ("one_hop", "guess"))
    if answers and baseline and guess:
        sentences.append(
            f"Asked about two objects that no sentence names together, it is right {answers.value:.0%} of the time. "
            f"Adding up what was said of each object gives {baseline.value:.0%}, and guessing {guess.value:.0%}."
        )
    steered = (rows.where(experiment="steer100") or rows.where(experiment="steer")).where(metric="success")
    everywhere = rows.where(experiment="steer_every", metric="success", split="test", match="answer")
    for name, tested in {
        "Adding a tuned direction": steered.where(variant="tuned"),
        "Adding the direction of Tehenan and others": steered.where(variant="paper"),
        "Adding the direction of Tehenan and others at every token": everywhere,
    }.items():
        own = tested.where(condition="model").mark()
        marks = {words: mark for kind, words in _CONTROLS.items() if (mark := tested.where(condition=kind).mark())}
        if own and marks:
            strongest = max(marks, key=lambda words: marks[words].value)
            sentences.append(
                f"{name} makes it name a chosen relation in {own.value:.0%} of cases. "
                f"The strongest control, {strongest}, does so in {marks[strongest].value:.0%}."
            )
    if (steered or everywhere) and run.record["world"]["is_papers"]:
        sentences.append(f"They report {STEERING['all'].value:.0%} for {LLAMA_3B.name}.")
    return " ".join(sentences)


def _scene(facts: RunFacts, card: Card) -> tuple[str, Answer]:
    """What the verdict on `relational` adds to the reasons, and where it puts the map."""
    own, baseline = (in_words("r2", number.value) for number in card.numbers[:2])
    reason = (
        f"{_SCENES[card.verdict]} A probe reads offsets that no sentence states with an R² of {own}. "
        f"Adding up what was said of each object gives {baseline}."
    )
    if card.verdict != "supported":
        return reason, nowhere(_MAP, card)
    best = facts.view.exhibit("scene_places", hops="2+", is_best=True).one()
    place = f"Validation scenes chose this place: {PLACES[best['tokens']].name.lower()}." if best else ""
    return reason, Answer(_MAP, "supported", f"At layer {card.site}", place, card.name)


def spatial_overview(run: Run) -> Overview:
    facts = RunFacts(RunView(run))
    verdicts = run.record["verdicts"]
    topic = run.record["world"]["topic"]
    cards = facts.cards
    reasons = []
    places = []
    for claim, (experiment, what) in _READ.items():
        for scan in (one for one in facts.view.scans() if one.rows.where(experiment=experiment)):
            reasons.append(facts.reading(scan, what, [cards[claim]]))
            places.append(facts.where(scan, scan.title, cards[claim]))
    is_split = "beyond_inputs" in cards
    for claim, (if_so, if_not) in (_BEYOND_READING | ({} if is_split else {"learned": _AGAINST_BOTH})).items():
        if claim in cards:
            reasons.append({"supported": if_so, "not supported": if_not}.get(cards[claim].verdict, ""))
    if "relational" in cards and cards["relational"].verdict in _SCENES and len(cards["relational"].numbers) > 1:
        reason, place = _scene(facts, cards["relational"])
        reasons.append(reason)
        places.append(place)
    # Trained embeddings alone can lead a twin.
    easy = _EASY | {"learned"} if is_split else _EASY
    held = by_verdict({name: verdict for name, verdict in verdicts.items() if name != "causal"})
    weakest = [*held["not supported"], *held["inconclusive"], *held["supported"], *held["not run"]][0]
    answers = {
        HOLDS: [Answer(topic, *_headline(held, easy), " ".join(filter(None, reasons)), weakest)],
        WHERE: places or [Answer(topic, "not run", "Not tested", "", "decodable")],
        USES: [facts.uses(topic, [cards["causal"]])],
    }
    return Overview(list(filter(None, [_behaviour(run), tally(by_verdict(verdicts))])), PROBE, answers)
