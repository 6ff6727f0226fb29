"""Facts on how a run was made that several studies give."""

from typing import NamedTuple

from worldprobe.store.folder import Run


class ContentKey(NamedTuple):
    """Stands for data that a run does not keep. Two keys say whether the data differ, and not how."""

    digest: str

    def __str__(self) -> str:
        return f"those with the key {self.digest[:6]}"


def language_model_facts(run: Run) -> dict[str, str]:
    settings = run.record["settings"]
    model = run.record["model"]
    layers = ", ".join(map(str, settings.get("layers", ["as the study has them"])))
    return {
        "Model": f"{model['name']}, {model['depth']} layers of width {model['width']}",
        "Revision": model["revision"] or "none recorded",
        "Fingerprint of the weights": model["weights"],
        "Layers": f"{layers} (layer k is the output of block k; 0 is the embeddings)",
        "Controls": "on" if settings["controls"] else "off",
        "Device and precision": f"{run.record['device']}, {settings['dtype']}",
    }
