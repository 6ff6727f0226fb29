"""The summary's questions, answered in plain words. Each number stands beside its strongest control."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from worldprobe.report.blocks import Answer, Overview
from worldprobe.report.cards import Card, read_cards
from worldprobe.report.geometry import geometry_answers
from worldprobe.report.metrics import MEANINGS, in_words
from worldprobe.report.moving import KINDS, MOVES, moves
from worldprobe.report.positions import other_positions, position_after
from worldprobe.report.rows import Record
from worldprobe.report.view import RunView, ScanRows, site_name

HOLDS, WHERE, USES = "Does it hold it?", "Where?", "Does it use it?"
PROBE = (
    "A probe is a linear function of the network's activations, scored on examples that it never saw. "
    "A control is the same test with something taken away, such as the training."
)
_SCORES = {"r2": "an R² of", "skill": "a skill of", "balanced_accuracy": "a balanced accuracy of"}
# The headline for a decodable target, by the verdict on `learned`.
_BY_TWINS = {
    "not supported": "Readable, but an untrained network does about as well",
    "inconclusive": "Readable, but not clearly better than in an untrained network",
    "not run": "Readable, but untested against an untrained network",
}
# For a learned one, the colour and the headline, by the verdict on `beyond_inputs`.
_BY_INPUTS = {
    "supported": ("supported", "Yes"),
    "not supported": ("inconclusive", "Learned, but its inputs alone show about as much"),
    "inconclusive": ("inconclusive", "Learned, but not clearly beyond its inputs"),
    "not run": ("supported", "Yes, though untested against its inputs"),
}
# A stored run with no `beyond_inputs` has set `learned` against the twins and the inputs together.
_BY_BOTH = _BY_TWINS | {
    "supported": "Yes",
    "not supported": "Readable, but a control does about as well",
    "inconclusive": "Readable, but not clearly beyond the controls",
}
_INPUTS_TOO = {
    "supported": "It holds more than its inputs alone show.",
    "not supported": "The inputs alone show about as much.",
}
_CAVEATS = {
    "linear": "Part of the code is not linear.",
    "beyond_output": "The outputs alone show about as much.",
    "beyond_screen": "The screen alone shows about as much.",
}
# By the metric of a claim's score: what was done and what came of it, and the same for its control.
_USES = {
    "share_lost": "Erasing it at {site} costs {own} of the network's skill at its task, and a random edit {other}.",
    "extra_error": "Erasing it raises the prediction error by {own}, and the worst control erasure by {other}.",
    "share_followed": "Swapping it moves the output {own} of the way to another example's, and a random edit {other}.",
    "darkening": "Steering towards night gives {own} of a real nightfall, and the best random direction {other}.",
    "success": "Editing the scene at {site} flips both answers in {own} of cases, and a random edit in {other}.",
}
_ALL_AT_STAKE = "Erasing it at {site} costs all the skill that could rest on it, and a random edit {other} of that."
_WORSE_THAN_A_CONSTANT = (
    "Erasing it at {site} leaves the network worse than a constant guess. A random edit costs {other} of its skill."
)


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
        """Each condition's score at its own best site, for the newest checkpoint."""
        rows = self.view.newest(scan.at_chosen_sites).where(item=scan.item, metric=scan.metric)
        return [row for row in rows if row["value"] is not None]

    def own_score(self, scan: ScanRows) -> Record | None:
        linear = (row for row in self.chosen(scan) if row["condition"] == "model" and row["probe"] in ("ridge", None))
        return next(linear, None)

    def reading(self, scan: ScanRows, what: str, cards: Sequence[Card] = ()) -> str:
        """`cards` may know of further controls, as when a verdict has drawn more twins."""
        if (own := self.own_score(scan)) is None:
            return ""
        scores = [(row["condition"], row["value"]) for row in self.chosen(scan)]
        scores += [(one.condition, one.value) for card in cards for one in card.numbers if one.metric == scan.metric]
        rivals = [(value, name) for condition, value in scores if (name := self.view.controls.rival(condition))]
        score = f"{_SCORES.get(scan.metric, 'an accuracy of')} {in_words(scan.metric, own['value'])}"
        if not rivals:
            return f"A probe reads {what} with {score}. No control was run."
        value, name = max(rivals)
        return f"A probe reads {what} with {score}. The strongest control, {name}, has {in_words(scan.metric, value)}."

    def where(self, scan: ScanRows, target: str, is_read: bool) -> Answer:
        own = self.own_score(scan)
        if own is None or not is_read:
            return Answer(target, "not run", "Nowhere that this run can show", "")
        rows = self.view.newest(scan.rows).where(
            item=scan.item, metric=scan.metric, condition="model", probe=own["probe"]
        )
        others = [row for row in rows if row["site"] != own["site"] and row["value"] is not None]
        if not others:
            alone = "" if scan.rows.distinct("position") else "No other place was read."
            return Answer(target, "supported", f"At {self.site(own['site'])}", alone)
        near = sum(row["value"] >= 0.9 * own["value"] for row in others)
        kind = "layers" if isinstance(own["site"], int) else "places"
        if len(others) == 1:
            reasons = f"At {self.site(others[0]['site'])} the score is {in_words(scan.metric, others[0]['value'])}."
        else:
            reasons = f"Of {len(others)} other {kind}, {near or 'none'} reached nine tenths of its score."
        return Answer(target, "supported", f"Best at {self.site(own['site'])}", reasons)

    def uses(self, target: str, cards: Sequence[Card]) -> Answer:
        tested = [card for card in cards if card.verdict != "not run"]
        verdicts = {card.verdict for card in tested}
        if not tested:
            return Answer(target, "not run", "Not tested", cards[0].sentence if cards else "")
        if "supported" in verdicts:
            verdict, headline = "supported", "Yes" if len(verdicts) == 1 else "By one test, but not by all"
        elif verdicts == {"not supported"}:
            verdict, headline = "not supported", "No sign of it"
        else:
            verdict, headline = "inconclusive", "Not settled"
        return Answer(target, verdict, headline, " ".join(map(self._use, tested)))

    def _use(self, card: Card) -> str:
        if len(card.numbers) < 2 or (metric := card.numbers[0].metric) not in _USES:
            return f"“{card.statement.rstrip('.')}” is {card.verdict}."
        own, other = (in_words(metric, number.value) for number in card.numbers[:2])
        words = _USES[metric]
        if metric == "share_lost" and card.numbers[0].value > 1:
            # The stake may be only a part of the lead over a constant.
            losses = {number.condition: number.value for number in card.numbers if number.metric == "loss"}
            words = (
                _WORSE_THAN_A_CONSTANT if losses.get("model", 0) > losses.get("constant", math.inf) else _ALL_AT_STAKE
            )
        site = self.site(card.site or 0) + position_after(card.site, " of", card.record.get("position"))
        said = words.format(site=site, own=own, other=other)
        obstacle = card.record.get("obstacle")
        return f"{said} But {obstacle.partition('. ')[0]}." if obstacle else said


def _holds(facts: RunFacts, scan: ScanRows, cards: Mapping[str, Card]) -> Answer:
    verdicts = {kind: card.verdict for kind, card in cards.items()}
    reading = facts.reading(scan, "it", [cards["learned"]] if "learned" in cards else [])
    if verdicts["decodable"] != "supported":
        headline = "No sign of it" if verdicts["decodable"] == "not supported" else "Not settled"
        return Answer(scan.title, verdicts["decodable"], headline, reading)
    learned = verdicts.get("learned", "not run")
    caveats = [caveat for kind, caveat in _CAVEATS.items() if verdicts.get(kind) == "not supported"]
    if "beyond_inputs" not in verdicts:
        verdict, headline = learned, _BY_BOTH[learned]
    elif learned == "supported":
        verdict, headline = _BY_INPUTS[verdicts["beyond_inputs"]]
    else:
        verdict, headline = learned, _BY_TWINS[learned]
        caveats.insert(0, _INPUTS_TOO.get(verdicts["beyond_inputs"], ""))
    return Answer(scan.title, verdict, headline, " ".join(filter(None, [reading, *caveats])))


def _with_steps(where: Answer, decodable: Card) -> Answer:
    """For a target of the whole example: the step at which it was judged, and the steps that hold it."""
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


def standard_overview(facts: RunFacts, paragraphs: Sequence[str]) -> Overview:
    """For each scanned target that has claims named like the standard ones."""
    answers: dict[str, list[Answer]] = {HOLDS: [], WHERE: [], USES: []}
    every, meanings = facts.cards, []
    for scan in facts.view.scans():
        prefix = f"{scan.item}_"
        cards = {name.removeprefix(prefix): card for name, card in every.items() if name.startswith(prefix)}
        if "decodable" in cards:
            used = [cards[kind] for kind in ("needed", "causal", "steerable") if kind in cards]
            answers[HOLDS].append(_holds(facts, scan, cards))
            where = facts.where(scan, scan.title, cards["decodable"].verdict == "supported")
            if (judged := scan.rows.distinct("position")) and where.verdict == "supported":
                where = where._replace(
                    headline=where.headline + position_after(cards["decodable"].site, ", at", judged[0]),
                    reasons=f"{where.reasons} {other_positions(facts.view, scan, judged[0])}".strip(),
                )
            answers[WHERE].append(_with_steps(where, cards["decodable"]))
            answers[USES].append(facts.uses(scan.title, used))
            if cards.keys() & set(KINDS):
                answers.setdefault(MOVES, []).append(moves(scan.title, cards))
            for question, answer in geometry_answers(facts.view, scan.item, cards).items():
                answers.setdefault(question, []).append(answer)
            meanings += [MEANINGS[scan.metric]] if scan.metric in MEANINGS else []
    if not answers[HOLDS]:
        return Overview(paragraphs)
    return Overview(paragraphs, " ".join([PROBE, *dict.fromkeys(meanings)]), answers)
