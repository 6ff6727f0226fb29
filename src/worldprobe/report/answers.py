"""The summary's questions, answered in plain words. Each number stands beside its strongest control."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from worldprobe.report.blocks import Answer, Overview
from worldprobe.report.cards import Card, read_cards
from worldprobe.report.geometry import ELSEWHERE, SHAPE, geometry_answers
from worldprobe.report.metrics import MEANINGS, in_words
from worldprobe.report.moving import KINDS, MOVES, moves
from worldprobe.report.positions import other_positions, position_after
from worldprobe.report.prose import sentence_case
from worldprobe.report.rows import Record
from worldprobe.report.view import RunView, ScanRows, site_name

HOLDS = "Does it hold it?"
WHERE = "Where?"
USES = "Does it use it?"
FURTHER = "What else was tested?"
PROBE = (
    "A probe is a linear function of the network's activations, scored on examples that it never saw. "
    "A control is the same test with something taken away, such as the training."
)
_SCORES = {"r2": "an R² of", "skill": "a skill of", "balanced_accuracy": "a balanced accuracy of"}
_UNSEEN_DIFFERENCE = 0.0005  # No figure or table shows a smaller one between two scores.
_BY_INPUTS = ("beyond_inputs", "beyond_screen")
_BY_USE = ("needed", "causal", "steerable")
_ANSWERED = ("decodable", "linear", "learned", "beyond_output", *_BY_INPUTS, *_BY_USE, *KINDS)
_BY_GEOMETRY = {SHAPE: "ordered", ELSEWHERE: "general"}
# What the control of a claim does, if it is as good as the model and if it is better.
_CONTROL_DOES = {
    "learned": ("an untrained network does about as well", "an untrained network does better"),
    "beyond_inputs": ("its inputs alone show about as much", "its inputs alone show more"),
    "beyond_screen": ("the screen alone shows about as much", "the screen alone shows more"),
    "beyond_output": ("the outputs alone show about as much", "the outputs alone show more"),
    "both": ("a control does about as well", "a control does better"),
}
_NOT_CLEARLY = {
    "learned": "not clearly better than in an untrained network",
    "beyond_inputs": "not clearly beyond its inputs",
    "beyond_screen": "not clearly beyond what the screen shows",
    "both": "not clearly beyond the controls",
}
# By the metric of a claim's score: what was done and what came of it, and the same for its control.
_USES = {
    "share_lost": "Erasing it at {site} costs {own} of the skill that could rest on it. {control} costs {other}.",
    "extra_error": "Erasing it raises the prediction error by {own}. {control} raises it by {other}.",
    "share_followed": "Swapping it moves the output {own} of the way to another example's. {control} gives {other}.",
    "darkening": "Steering towards night gives {own} of a real nightfall. {control} gives {other}.",
    "success": "Editing the scene at {site} flips both answers in {own} of cases. {control} does so in {other}.",
}
_ALL_AT_STAKE = "Erasing it at {site} costs all the skill that could rest on it. {control} costs {other} of that."
_WORSE_THAN_A_CONSTANT = (
    "Erasing it at {site} leaves the network worse than a constant guess. {control} costs {other} of the skill that "
    "could rest on it."
)


def nowhere(target: str, read: Card) -> Answer:
    """Answers where a target is held, if the claim that a probe reads it gives no place."""
    return Answer(target, "not run", "Nowhere that this run can show", "", read.name)


@dataclass(frozen=True)
class RunFacts:
    """A run's verdicts and scans, and the `sites` that its study has plain words for."""

    view: RunView
    sites: Mapping[str, str] = field(default_factory=dict)

    @property
    def cards(self) -> dict[str, Card]:
        return {card.name: card for card in read_cards(self.view.record["verdicts"])}

    def site(self, site: int | str) -> str:
        return f"{self.sites[str(site)]} ({site})" if str(site) in self.sites else site_name(site)

    def chosen(self, scan: ScanRows) -> list[Record]:
        """Returns each condition's score at its own best site, for the newest checkpoint."""
        rows = self.view.newest(scan.at_chosen_sites).where(item=scan.item, metric=scan.metric)
        return [row for row in rows if row["value"] is not None]

    def own_score(self, scan: ScanRows) -> Record | None:
        linear = (row for row in self.chosen(scan) if row["condition"] == "model" and row["probe"] in ("ridge", None))
        return next(linear, None)

    def reading(self, scan: ScanRows, what: str, cards: Sequence[Card] = ()) -> str:
        """Says how well a probe reads `what`, beside the strongest control.

        The `cards` may hold controls that the scan lacks, as when a verdict has drawn further twins.
        """
        if (own := self.own_score(scan)) is None:
            return ""
        rivals = [(row["value"], self.view.controls.rival(row["condition"])) for row in self.chosen(scan)]
        for number in (one for card in cards for one in card.numbers if one.metric == scan.metric):
            rivals.append((number.value, self.view.controls.rival(number.condition)))
        rivals = [(value, name) for value, name in rivals if name]
        score = f"{_SCORES.get(scan.metric, 'an accuracy of')} {in_words(scan.metric, own['value'])}"
        if not rivals:
            return f"A probe reads {what} with {score}. No control was run."
        value, name = max(rivals)
        return f"A probe reads {what} with {score}. The strongest control, {name}, has {in_words(scan.metric, value)}."

    def where(self, scan: ScanRows, target: str, read: Card) -> Answer:
        """Answers where the target is held. `read` is the claim that a probe reads it."""
        own = self.own_score(scan)
        if own is None or read.verdict != "supported":
            return nowhere(target, read)
        rows = self.view.newest(scan.rows).where(
            item=scan.item, metric=scan.metric, condition="model", probe=own["probe"]
        )
        others = [row for row in rows if row["site"] != own["site"] and row["value"] is not None]
        if not others:
            alone = "" if scan.rows.distinct("position") else "No other place was read."
            return Answer(target, "supported", f"At {self.site(own['site'])}", alone, read.name)
        best = max(others, key=lambda row: row["value"])
        score, rival = (in_words(scan.metric, row["value"]) for row in (own, best))
        is_best = own["value"] > best["value"] - _UNSEEN_DIFFERENCE
        reasons = []
        if len(others) > 1:
            near = sum(row["value"] >= 0.9 * own["value"] for row in others)
            kind = "layers" if isinstance(own["site"], int) else "places"
            reasons.append(f"Of {len(others)} other {kind}, {near or 'none'} reached nine tenths of its score.")
        if not is_best:
            against = f"does as well, with {rival}" if rival == score else f"has {rival}, against its {score}"
            reasons.append(f"Validation rows chose it. On the test rows, {self.site(best['site'])} {against}.")
        elif len(others) == 1:
            reasons.append(f"At {self.site(best['site'])} the score is {rival}.")
        headline = f"{'Best at' if is_best else 'At'} {self.site(own['site'])}"
        return Answer(target, "supported", headline, " ".join(reasons), read.name)

    def uses(self, target: str, cards: Sequence[Card]) -> Answer:
        tested = [card for card in cards if card.verdict != "not run"]
        verdicts = {card.verdict for card in tested}
        if not tested:
            reasons = "That takes edits of the running network, and this run has judged none."
            return Answer(target, "not run", "Not tested", reasons, cards[0].name if cards else "")
        if "supported" in verdicts:
            verdict = "supported"
            headline = "Yes" if len(verdicts) == 1 else "Yes by one test, and the rest is not settled"
            if "not supported" in verdicts:
                headline = "By one test, but not by all"
        elif verdicts == {"not supported"}:
            verdict = "not supported"
            headline = "No sign of it"
        else:
            verdict = "inconclusive"
            headline = "Not settled"
        first = next(card for card in tested if card.verdict == verdict)
        return Answer(target, verdict, headline, " ".join(map(self._use, tested)), first.name)

    def _use(self, card: Card) -> str:
        if len(card.numbers) < 2 or (metric := card.numbers[0].metric) not in _USES:
            reason = f", since {card.obstacle}" if card.obstacle else ""
            return f"“{card.statement.rstrip('.')}” is {card.verdict}{reason}."
        own, other = (in_words(metric, number.value) for number in card.numbers[:2])
        words = _USES[metric]
        if metric == "share_lost" and card.numbers[0].value > 1:
            # The stake may be only a part of the lead over a constant.
            losses = {number.condition: number.value for number in card.numbers if number.metric == "loss"}
            words = (
                _WORSE_THAN_A_CONSTANT if losses.get("model", 0) > losses.get("constant", math.inf) else _ALL_AT_STAKE
            )
        site = self.site(card.site or 0) + position_after(card.site, " of", card.record.get("position"))
        said = words.format(site=site, own=own, other=other, control=sentence_case(card.leads[0].name))
        return f"{said} But {card.obstacle}." if card.obstacle else said


def _shortfall(kind: str, card: Card) -> str:
    """Returns a clause on how the control compares with the model, for a claim that is not supported."""
    is_behind = any(lead.is_behind and not lead.presumed for lead in card.leads)
    if card.verdict == "inconclusive" and not is_behind:
        return _NOT_CLEARLY[kind]
    as_good, better = _CONTROL_DOES[kind]
    return better if is_behind else as_good


def _holds(facts: RunFacts, scan: ScanRows, cards: Mapping[str, Card]) -> Answer:
    """Answers whether the target is held. The answer is green only if it leads every control that was run."""
    tested = {kind: card for kind, card in cards.items() if card.verdict != "not run"}
    reasons = [facts.reading(scan, "it", [tested[kind] for kind in ("learned", *_BY_INPUTS) if kind in tested])]
    decodable = cards["decodable"]
    learned = tested.get("learned")
    if decodable.verdict != "supported":
        headline = {"not supported": "No sign of it", "not run": "Not tested"}.get(decodable.verdict, "Not settled")
        return Answer(scan.title, decodable.verdict, headline, reasons[0], decodable.name)
    by_inputs = [kind for kind in _BY_INPUTS if kind in tested]
    # A control that is shown to match the model counts before one that only may.
    short = [
        kind for wanted in ("not supported", "inconclusive") for kind in by_inputs if cards[kind].verdict == wanted
    ]
    if learned is None:
        verdict = "not run"
        headline = "Readable, but untested against an untrained network"
        card = decodable
    elif learned.verdict != "supported":
        # A stored run with no `beyond_inputs` has set `learned` against the twins and the inputs together.
        shortfall = _shortfall("learned" if "beyond_inputs" in cards else "both", learned)
        verdict = learned.verdict
        headline = f"Readable, but {shortfall}"
        card = learned
    elif short:
        kind = short.pop(0)
        card = cards[kind]
        verdict = "inconclusive"
        headline = f"Learned, but {_shortfall(kind, card)}"
    else:
        is_untested = "beyond_inputs" in cards and not by_inputs
        verdict = "supported"
        headline = "Yes, though untested against its inputs" if is_untested else "Yes"
        card = learned
    if card in (learned, decodable) and verdict != "supported" and by_inputs and not short:
        reasons.append("It holds more than its inputs alone show.")
    for kind in [*short, "beyond_output"]:
        if kind in tested and tested[kind].verdict == "not supported":
            reasons.append(f"{sentence_case(_shortfall(kind, tested[kind]))}.")
    if "linear" in tested and tested["linear"].verdict == "not supported":
        reasons.append("Part of the code is not linear.")
    return Answer(scan.title, verdict, headline, " ".join(filter(None, reasons)), card.name)


def _with_steps(where: Answer, decodable: Card) -> Answer:
    """Adds the step at which a target of the whole example was judged, and the steps that hold it."""
    if decodable.verdict != "supported":
        return where
    if isinstance(step := decodable.record.get("position"), int):
        where = where._replace(headline=f"{where.headline}, at step {step}")
    if span := decodable.record.get("steps"):
        first, last = span
        held = f"at step {first} alone" if first == last else f"from step {first} to step {last}"
        counting = ", counted back from the end" if first < 0 else ""
        where = where._replace(reasons=f"It is held {held}{counting}. {where.reasons}")
    return where


def _further(card: Card) -> Answer:
    """Returns the answer for a claim that none of the usual questions rests on."""
    reasons = f"The claim is “{card.statement}”"
    return Answer(card.name.replace("_", " "), card.verdict, sentence_case(card.verdict), reasons, card.name)


def standard_overview(facts: RunFacts, paragraphs: Sequence[str]) -> Overview:
    """Answers the summary's questions for each scanned target whose claims have the standard names."""
    answers: dict[str, list[Answer]] = {HOLDS: [], WHERE: [], USES: [], MOVES: []}
    every = facts.cards
    meanings = []
    answered = set[str]()
    for scan in facts.view.scans():
        names = {kind: f"{scan.item}_{kind}" for kind in (*_ANSWERED, *_BY_GEOMETRY.values())}
        cards = {kind: every[name] for kind, name in names.items() if name in every}
        if "decodable" in cards:
            answered |= {names[kind] for kind in _ANSWERED}
            answers[HOLDS].append(_holds(facts, scan, cards))
            where = facts.where(scan, scan.title, cards["decodable"])
            if (judged := scan.rows.distinct("position")) and where.verdict == "supported":
                where = where._replace(
                    headline=where.headline + position_after(cards["decodable"].site, ", at", judged[0]),
                    reasons=f"{where.reasons} {other_positions(facts.view, scan, judged[0])}".strip(),
                )
            answers[WHERE].append(_with_steps(where, cards["decodable"]))
            answers[USES].append(facts.uses(scan.title, [cards[kind] for kind in _BY_USE if kind in cards]))
            if cards.keys() & set(KINDS):
                answers[MOVES].append(moves(scan.title, cards))
            for question, answer in geometry_answers(facts.view, scan.item, cards).items():
                card = cards.get(_BY_GEOMETRY.get(question, ""), cards["decodable"])
                answers.setdefault(question, []).append(answer._replace(claim=card.name))
                answered.add(card.name)
            meanings += [MEANINGS[scan.metric]] if scan.metric in MEANINGS else []
    if not answers[HOLDS]:
        return Overview(paragraphs)
    answers[FURTHER] = [_further(card) for card in every.values() if card.name not in answered and card.leads]
    asked = {question: own for question, own in answers.items() if own}
    return Overview(paragraphs, " ".join([PROBE, *dict.fromkeys(meanings)]), asked)
