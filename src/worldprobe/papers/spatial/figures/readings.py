"""The paper's steering under every reading of its text, and how much each choice matters."""

from itertools import product
from statistics import mean

from worldprobe.papers.spatial.figures.published import STEERING
from worldprobe.papers.spatial.figures.steering import success_by_target
from worldprobe.papers.spatial.figures.view import CONDITIONS, SpatialView, facet
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import table, word_table
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import NUMBER, SHARE

_CHOICES = {
    "prompt": {"examples": "worked examples", "question": "a plain question", "open": "an open prompt"},
    "tokens": {"onward": "the last token onward", "last": "the last token only", "every": "every token"},
    "match": {"answer": "as the answer", "anywhere": "anywhere in the output"},
}
_TITLES = {"prompt": "the prompt", "tokens": "the steered tokens", "match": "where the word must stand"}


def _words(record: Record, *choices: str) -> str:
    return ", ".join(_CHOICES[choice][record[choice]] for choice in choices)


def _what_matters(success: Rows) -> str:
    """Each choice's options, averaged over all the other choices."""
    means = {
        choice: {words: mean(row["value"] for row in own) for words, own in success.each(choice, options).items()}
        for choice, options in _CHOICES.items()
    }
    order = sorted(means, key=lambda choice: min(means[choice].values()) - max(means[choice].values()))
    parts = (f"{_TITLES[one]} ({', '.join(f'{name} {at:.0%}' for name, at in means[one].items())})" for one in order)
    best = max(success, key=lambda row: row["value"])
    return (
        f"The highest of the {len(success)} readings reaches {best['value']:.0%}: {_words(best, *_CHOICES)}. "
        f"On average over the other choices, what matters most is {', then '.join(parts)}."
    )


def _tested(source: SpatialView, rows: Rows) -> View:
    cells = [
        dict(zip(("prompt", "tokens"), cell, strict=True)) for cell in product(_CHOICES["prompt"], _CHOICES["tokens"])
    ]
    lines = {_words(cell, *cell).capitalize(): rows.where(**cell) for cell in cells}
    published = source.if_papers(STEERING["all"].value)

    def facets(metric: str) -> list:
        scale, guide = (SHARE, published) if metric == "success" else (NUMBER, None)
        return [
            facet(
                f"The word {words}",
                scale,
                {name: own.where(match=match, metric=metric) for name, own in lines.items()},
                guide,
            )
            for match, words in _CHOICES["match"].items()
        ]

    samples = [
        [
            _words(one, *_CHOICES),
            f"layer {one['site']}, {one['strength']:g}",
            one["question"],
            one["target"],
            one["steered"],
        ]
        for one in source.exhibit("readings", experiment="readings")
    ]
    tables = [
        table("Cases that name the target", facets("success")),
        table("Damage to unrelated text, in extra nats per token", facets("damage")),
        word_table("Each reading's first case", ["Reading", "Setting", "Prompt", "Target", "Output"], samples),
    ]
    return View(dots(facets("success"), 2), tables, _what_matters(rows.where(condition="model", metric="success")))


def _by_strength(rows: Rows, layer: int) -> View:
    facets = [
        facet(
            f"{words.capitalize()}, the word {place}", SHARE, rows.where(tokens=tokens, match=match).along("strength")
        )
        for (tokens, words), (match, place) in product(_CHOICES["tokens"].items(), _CHOICES["match"].items())
    ]
    return View(curves(facets, "Strength", logarithmic=True), [table("By strength", facets, "Strength")])


def readings_section(source: SpatialView) -> Section:
    rows = source.measured("readings").where(item="all")
    by_prompt = rows.where(split="validation").each("prompt", _CHOICES["prompt"])
    panels = [
        Panel(
            "readings",
            "Every reading, on test objects",
            "Validation objects chose each layer and strength. A dotted line is the published figure.",
            [_tested(source, rows.where(split="test"))]
            if rows.where(split="test", condition="model", metric="success").distinct("value")
            else [],
        ),
        Panel(
            "readings-search",
            "Every strength, on validation objects",
            "These few cases chose the settings above, and are not results.",
            [view for name, own in by_prompt.items() for view in source.by_layer(own, _by_strength, name.capitalize())],
        ),
    ]
    opening = (
        "The paper names no prompt, layer, strength or rule for a match. So its directions are tried under every "
        "reading that its text allows, each beside the same controls."
    )
    return Section(["readings"], "The paper's steering, read every way", opening, panels)


def _by_target(source: SpatialView, rows: Rows) -> View:
    success = [
        success_by_target(source, f"The word {words}", rows.where(match=match))
        for match, words in _CHOICES["match"].items()
    ]
    damage = rows.where(metric="damage")
    settings = [
        [CONDITIONS[one["condition"]].name, _words(one, "match"), f"layer {one['site']}, strength {one['strength']:g}"]
        for one in damage
    ]
    by_match = {f"The word {words}": damage.where(match=match) for match, words in _CHOICES["match"].items()}
    tables = [
        table("Cases that name the target", success),
        table("Damage to unrelated text, in extra nats per token", [facet("", NUMBER, by_match)]),
        word_table("The settings that validation objects chose", ["Direction", "The word counts", "Setting"], settings),
    ]
    return View(dots(success, 2), tables)


def every_token_section(source: SpatialView) -> Section:
    rows = source.measured("steer_every").where(split="test")
    panel = Panel(
        "steer-every",
        "Success by target",
        "Each dot is the share of test cases that name the target. The answer word's own direction shows how much is "
        "possible by merely raising that word's odds. So beating random directions shows nothing about space.",
        [_by_target(source, rows)] if rows else [],
    )
    opening = (
        "The paper's direction for a relation is added at every token of a question that follows worked examples. "
        "Of all the ways to read the paper's text, this one steers a small model best."
    )
    return Section(["steer_every"], "The paper's steering, at every token", opening, [panel])
