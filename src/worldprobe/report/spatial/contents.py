"""The spatial study's page: its sections in order, its key, and how the run was made."""

from dataclasses import replace

from worldprobe.report.blocks import Contents
from worldprobe.report.provenance import language_model_facts, versions
from worldprobe.report.spatial.binding import binding_section
from worldprobe.report.spatial.composition import composition_section
from worldprobe.report.spatial.decoding import decoding_section, wording_section
from worldprobe.report.spatial.edits import edits_section, erasure_section
from worldprobe.report.spatial.geometry import geometry_section
from worldprobe.report.spatial.objects import objects_section, space_section
from worldprobe.report.spatial.published import CITATION, LLAMA_3B
from worldprobe.report.spatial.scenes import scenes_section
from worldprobe.report.spatial.source import CONDITIONS, OWN_ANSWERS, Source
from worldprobe.report.spatial.steering import steering_sections
from worldprobe.report.styles import Series
from worldprobe.runs.folder import Run


def _key(source: Source) -> list[Series]:
    key, present = [], source.rows.distinct("condition")
    for name, series in CONDITIONS.items():
        if name == "antonyms" and name in present:
            words = ", ".join(f"{side} is “{phrase}”" for side, phrase in source.phrases["antonyms"].items())
            series = replace(series, meaning=f"{series.meaning} They keep the relations' labels: {words}.")
        if name in present:
            key.append(series)
    if source.rows.where(probe="answers"):
        key.append(OWN_ANSWERS)
    meaning = f"{CITATION}: other models, each at the published layer nearest in relative depth to the chosen one."
    return key + (source.if_papers([replace(LLAMA_3B.series(), name="Paper", meaning=meaning)]) or [])


def _method(run: Run) -> dict[str, str]:
    record, settings = run.record, run.record["settings"]
    return language_model_facts(run) | {
        "Relations": settings["relations"],
        "Preset": settings["preset"],
        "Seed": str(settings["seed"]),
        "Experiments": ", ".join(record["experiments"]),
        "Objects to draw from": ", ".join(f"{len(names)} {split}" for split, names in record["objects"].items()),
        "Intervals": "95%, by resampling objects and not sentences; Wilson's for the paper's steering protocol",
        "Versions": versions(run),
    }


def spatial_contents(run: Run) -> Contents:
    source = Source(run)
    sections = [
        space_section(source),
        decoding_section(source),
        geometry_section(source),
        composition_section(source),
        objects_section(source),
        wording_section(source),
        binding_section(source),
        *steering_sections(source),
        edits_section(source),
        erasure_section(source),
        scenes_section(source),
    ]
    question, subject = f"Does it hold a linear model of {source.world['topic']}?", run.record["model"]["name"]
    return Contents(question, subject, source.layers, _key(source), sections, _method(run))
