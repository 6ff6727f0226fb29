"""Facts on how a run was made that several studies give."""

from worldprobe.runs.folder import Run


def versions(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.record["versions"].items())


def language_model_facts(run: Run) -> dict[str, str]:
    settings, model = run.record["settings"], run.record["model"]
    return {
        "Model": f"{model['name']}, {model['depth']} layers of width {model['width']}",
        "Revision": model["revision"] or "none recorded",
        "Fingerprint of the weights": model["weights"],
        "Layers": ", ".join(map(str, settings["layers"])) + " (layer k is the output of block k; 0 is the embeddings)",
        "Controls": "on" if settings["controls"] else "off (--no-controls)",
        "Device and precision": f"{run.record['device']}, {settings['dtype']}",
    }
