"""Paragraphs of methods for a paper. What they say of each claim comes from the record of its verdict."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from worldprobe.report.cards import Card, Criterion, read_cards
from worldprobe.report.citations import Citation
from worldprobe.report.metrics import PROCEDURES
from worldprobe.report.prose import listed
from worldprobe.report.view import RunView, site_name

_RULE = (
    "A lead is the model's score less a comparator's, on the test data, and has one-sided 99% bounds from a jackknife. "
    "A claim was supported if the lower bound of every lead exceeded its threshold, and not supported if the upper "
    "bound of one fell short of it. It was inconclusive otherwise, and also if a check of the data or of the test "
    "itself had failed. Each rule has a version, which changes whenever worldprobe changes how it judges."
)


def _target_of(card: Card, targets: Sequence[str]) -> str | None:
    return max((target for target in targets if card.name.startswith(f"{target}_")), key=len, default=None)


def _rows_left_out(cards: Sequence[Card], targets: Sequence[str]) -> list[str]:
    notes = {_target_of(card, targets) or card.name: card.left_out for card in cards if card.left_out}
    return [f"For {target}, {note[0].lower()}{note[1:]} of both fitting and scoring." for target, note in notes.items()]


def _probes(view: RunView) -> list[str]:
    if not (scans := view.scans()):
        return []
    sites = max(len(scan.rows.where(condition="model").distinct("site")) for scan in scans)
    sentences = [
        f"Linear probes were fitted to the training data at {sites} {'site' if sites == 1 else 'sites'}. Their "
        "penalties and the best site were chosen on the validation data, and every reported score is on the test data."
    ]
    conditions = dict.fromkeys(condition for scan in scans for condition in scan.rows.distinct("condition"))
    if controls := list(dict.fromkeys(filter(None, map(view.controls.description, conditions)))):
        sentences.append(f"The same probes were fitted to these controls: {listed(controls, 'and')}.")
    return sentences


def _procedures(cards: Sequence[Card]) -> list[str]:
    leads = [lead for card in cards for lead in card.leads]
    sentences = [PROCEDURES[name] for name in dict.fromkeys(lead.metric for lead in leads) if name in PROCEDURES]
    numbers = [number for card in cards for number in card.numbers]
    if any(number.condition == "nothing held" for number in numbers):
        sentences.append("Each edit changed only that part of its target which the other targets do not explain.")
    if any(number.is_picked for number in numbers):
        sentences.append("The best or the worst of several controls was also chosen on the validation data.")
    return sentences


def _needs(card: Card, presumed: bool) -> str:
    """Says which leads the claim needed, or with `presumed`, which leads it took for granted."""

    def bar(lead: Criterion) -> tuple[str, str]:
        return lead.threshold_text, lead.noun

    leads = [lead for lead in card.leads if lead.presumed == presumed]
    return ", and ".join(
        f"a lead above {threshold} over {listed([lead.name for lead in own], 'and')}, in {noun}"
        for (threshold, noun), own in groupby(leads, bar)
    )


def _rule(card: Card, kinds: Mapping[str, str]) -> str:
    """Says what the claim needed, and what it presumed.

    What it presumes is often exactly what an earlier claim needs. `kinds` maps such needs to that claim's name.
    """
    if not (presumed := _needs(card, presumed=True)):
        return f"needed {_needs(card, presumed=False)}"
    return f"needed {_needs(card, presumed=False)}, and presumed {kinds.get(presumed, presumed)}"


def _outcome(card: Card) -> str:
    if card.obstacle:
        return f"{card.verdict}, since {card.obstacle}"
    is_presumed = card.verdict != "supported" and card.deciding is not None and card.deciding.presumed
    if is_presumed:
        return f"{card.verdict}, for want of what it presumed"
    return card.verdict if card.site is None else f"{card.verdict} at {site_name(card.site)}"


def _claims(cards: Sequence[Card], targets: Sequence[str]) -> list[str]:
    """Claims of one kind and one rule share a sentence, so that many targets do not fill a page."""
    alike: dict[tuple[str, int, str], list[tuple[str | None, Card]]] = {}
    kinds: dict[str, str] = {}
    for card in cards:
        target = _target_of(card, targets)
        kind = f"“{card.name.removeprefix(f'{target}_').replace('_', ' ')}”"
        alike.setdefault((kind, card.rule, _rule(card, kinds)), []).append((target, card))
        kinds.setdefault(_needs(card, presumed=False), kind)
    sentences = []
    for (kind, version, rule), members in alike.items():
        first = members[0][1]
        sentences.append(f"The claim {kind} says: {first.statement.rstrip('.')}.")
        sentences.append(f"By version {version} of its rule it {rule}. It was {_outcome(first)}.")
        sentences += [f"The same claim about {target} was {_outcome(card)}." for target, card in members[1:]]
    return sentences


def methods_paragraphs(view: RunView, data: str, further: Sequence[str], citations: Sequence[Citation]) -> list[str]:
    """`data` is what the study says of its examples and their split, and `further` what it says of its own tests."""
    record = view.record
    targets = [scan.item for scan in view.scans()]
    judged = [card for card in read_cards(record["verdicts"]) if card.leads]
    tool = f"The analysis used worldprobe {record['versions'].get('worldprobe', '')}".strip()
    sources = f"It builds on {', and on '.join(map(str, citations))}." if citations else ""
    paragraphs = [
        [data, *_rows_left_out(judged, targets)],
        [*_probes(view), *_procedures(judged)],
        [_RULE, *_claims(judged, targets)] if judged else [],
        further,
        [f"{tool}, with seed {record['seed']}.", sources],
    ]
    return [text for sentences in paragraphs if (text := " ".join(filter(None, sentences)))]
