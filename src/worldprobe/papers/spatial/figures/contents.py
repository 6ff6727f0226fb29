"""The spatial study's page: its sections in order, its key, and how the run was made."""

from dataclasses import replace
from typing import Any

from worldprobe.papers.spatial.figures.binding import binding_section
from worldprobe.papers.spatial.figures.composition import composition_section
from worldprobe.papers.spatial.figures.decoding import decoding_section, wording_section
from worldprobe.papers.spatial.figures.edits import edits_section, erasure_section
from worldprobe.papers.spatial.figures.geometry import geometry_section
from worldprobe.papers.spatial.figures.objects import objects_section, space_section
from worldprobe.papers.spatial.figures.published import CITATION, LLAMA_3B
from worldprobe.papers.spatial.figures.readings import every_token_section, readings_section
from worldprobe.papers.spatial.figures.scenes import scenes_section
from worldprobe.papers.spatial.figures.steering import steering_sections
from worldprobe.papers.spatial.figures.tracing import tracing_section
from worldprobe.papers.spatial.figures.view import LEGEND, SpatialView
from worldprobe.report.blocks import Contents, View
from worldprobe.report.finding import scores_picture
from worldprobe.report.provenance import language_model_facts
from worldprobe.report.styles import Series
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

_STEERING = (
    "To steer the model, a relation's direction was added to its residual stream, while it answered a question that "
    "followed worked examples and stated another relation. A case succeeded if the answer first named the relation "
    "that was added. Strength is a vector's length, as a share of the median norm of that layer's states at the last "
    "token of the training questions. Validation objects chose the layer and the strength, and chose them "
    "separately for two controls: random directions, and the output direction of the relation's word."
)
_STEERED = {"onward": "the last token and all that followed", "last": "the last token", "every": "every token"}


def _key(source: SpatialView) -> list[Series]:
    meaning = f"{CITATION}: other models, each at the published layer nearest in relative depth to the chosen one."
    return source.if_papers([replace(LLAMA_3B.series(), name="Paper", meaning=meaning)]) or []


def _method(run: Run) -> dict[str, str]:
    record = run.record
    settings = run.record["settings"]
    antonyms = ", ".join(f"{side} is “{phrase}”" for side, phrase in record["phrases"].get("antonyms", {}).items())
    return language_model_facts(run) | {
        "Relations": settings["relations"],
        "Antonyms": antonyms or "none",
        "Preset": settings["preset"],
        "Objects to draw from": ", ".join(f"{len(names)} {split}" for split, names in record["objects"].items()),
        "Intervals": "95%, by resampling objects and not sentences; Wilson's for the paper's protocol in “Steering”",
    }


def spatial_contents(run: Run) -> Contents:
    source = SpatialView(run)
    sections = [
        space_section(source),
        decoding_section(source),
        geometry_section(source),
        composition_section(source),
        objects_section(source),
        wording_section(source),
        binding_section(source),
        tracing_section(source),
        *steering_sections(source),
        readings_section(source),
        every_token_section(source),
        edits_section(source),
        erasure_section(source),
        scenes_section(source),
    ]
    return Contents(run.record["model"]["name"], source.layers, sections, _method(run), key=_key(source))


def splits(run: Run) -> str:
    counts = {split: len(names) for split, names in run.record["objects"].items()}
    return (
        "Sentences were made about {train} training, {validation} validation and {test} test objects, and no object "
        "was in two splits. Intervals leave out one test object at a time."
    ).format(**counts)


def procedures(run: Run) -> list[str]:
    """Says how the model was steered, since no claim rests on that."""
    view = RunView(run)
    rows = view.measured("steer", variant="paper") + view.measured("steer100", variant="paper")
    rows += view.measured("steer_every", match="answer")
    sentences = [
        f"On {one['n']} test cases, the paper's directions were added at {_STEERED[one['tokens']]}, at layer "
        f"{one['site']} and with strength {one['strength']:g}."
        for one in rows.where(condition="model", split="test", metric="success", item="all")
    ]
    return [_STEERING, *sentences] if sentences else []


def pictures(run: Run) -> dict[str, View]:
    """The side of the named object comes first, since the stated relation is read from any network."""
    view = RunView(run)
    sides = (scan for scan in view.scans() if scan.rows.where(experiment="binding"))
    return {scan.title: scores_picture(view, scan, LEGEND) for scan in sides}


def terms(run: Run) -> dict[str, Any]:
    world = run.record["world"]
    return {"world": f"{world['topic']} ({world['relations_key'][:6]})", "preset": run.record["settings"]["preset"]}
