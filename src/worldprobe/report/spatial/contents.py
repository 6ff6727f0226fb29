"""The spatial study's page: its sections in order, its key, and how the run was made."""

from dataclasses import replace

from worldprobe.report.blocks import Contents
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
        if name == "antonyms":
            words = ", ".join(f"{side} is “{phrase}”" for side, phrase in source.phrases["antonyms"].items())
            series = replace(series, meaning=f"{series.meaning} They keep the spatial labels: {words}.")
        if name in present:
            key.append(series)
    if source.rows.where(probe="answers"):
        key.append(OWN_ANSWERS)
    meaning = f"{CITATION}: other models, each at the published layer nearest in relative depth to the chosen one."
    return [*key, replace(LLAMA_3B.series(), name="Paper", meaning=meaning)]


def _method(run: Run) -> dict[str, str]:
    record, settings, model = run.record, run.record["settings"], run.record["model"]
    return {
        "Model": f"{model['name']}, {model['depth']} layers of width {model['width']}",
        "Revision": model["revision"] or "none recorded",
        "Fingerprint of the weights": model["weights"],
        "Preset": settings["preset"],
        "Seed": str(settings["seed"]),
        "Layers": ", ".join(map(str, settings["layers"])) + " (layer k is the output of block k; 0 is the embeddings)",
        "Controls": "on" if settings["controls"] else "off (--no-controls)",
        "Device and precision": f"{record['device']}, {settings['dtype']}",
        "Experiments": ", ".join(record["experiments"]),
        "Objects to draw from": ", ".join(f"{len(names)} {split}" for split, names in record["objects"].items()),
        "Intervals": "95%, by resampling objects and not sentences; Wilson's for the paper's steering protocol",
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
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
    question, subject = "Does it hold a linear model of space?", run.record["model"]["name"]
    return Contents(question, subject, source.layers, _key(source), sections, _method(run))
