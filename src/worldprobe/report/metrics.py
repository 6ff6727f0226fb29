"""What each metric is called, how it is written, and what it means."""

from worldprobe.report.styles import SHARE, Scale

FINE = Scale(3)
_PERCENT = Scale(1, None, 100, "%")

OF_PROBES = {
    "balanced_accuracy": ("Balanced accuracy: the mean over classes", SHARE),
    "accuracy": ("Accuracy", SHARE),
    "skill": ("Skill: R² about the training mean", FINE),
    "r2": ("R²", FINE),
    "frame_margin": ("Score as opposed, orthogonal axes", FINE),
    "spearman": ("Rank correlation", FINE),
    "angle": ("Mean error, in degrees of the circle", Scale(1)),
    "km": ("Mean error, in kilometres", Scale(0)),
    "median_km": ("Median error, in kilometres", Scale(0)),
    "mae": ("Mean absolute error, in the target's units", FINE),
}
_OTHERS = {
    "share_lost": ("The share of its lead over a constant output that is lost", _PERCENT),
    "share_followed": ("The share of the way to the donor's outputs", _PERCENT),
    "share_restored": ("The share of the lost return that is restored", _PERCENT),
    "return": ("The mean return", FINE),
    "state_distance": ("How far the states move, as a share of the distance between two real ones", _PERCENT),
    "donor_preference": ("Swaps that fit the donor better than an unrelated example", SHARE),
    "interchange_accuracy": ("Swaps that fit the donor better than their own example", SHARE),
    "share_carried": ("The share of the way to the donor's truth, some steps later", _PERCENT),
    "donor_fit": ("The fit to the donor's truth, as a share of the donor's own", _PERCENT),
    "coherence": ("Coherence", FINE),
    "output_distance": ("Squared distance between the outputs, where unrelated ones have 1", FINE),
    "compression": ("Compression", SHARE),
    "distinction_precision": ("Precision of distinction", SHARE),
    "distinction_recall": ("Recall of distinction", SHARE),
    "rule_followed": ("The share of the world's movement that the reading follows", _PERCENT),
    "route_accuracy": ("Steps that are read rightly", SHARE),
    "route_r2": ("R² of the reading", FINE),
    "loss": ("The loss", Scale(4)),
    "extra_error": ("Rise in the prediction error", _PERCENT),
    "darkening": ("Darkening, as a share of a real nightfall", _PERCENT),
    "advance": ("Tiles gained on a free move, beyond a blocked one", FINE),
    "success": ("Cases that follow the edit", SHARE),
    "carry": ("Steps moved along the axes", FINE),
    "share": ("Checks", SHARE),
    "score": ("Score", FINE),
}
MEANINGS = {
    "r2": "R² is 1 for a perfect reading, and 0 for a constant guess.",
    "skill": "Skill is 1 for a perfect reading, and 0 for guessing the mean of the training rows.",
    "balanced_accuracy": "Balanced accuracy counts every class alike, however rare it is.",
}


def metric_of(name: str | None) -> tuple[str, Scale]:
    return (OF_PROBES | _OTHERS).get(name or "score", (str(name), FINE))


def in_words(metric: str | None, value: float) -> str:
    """A number for a sentence, with no more digits than a reader needs."""
    scale = metric_of(metric)[1]
    if scale.unit == "%":
        return scale.number(value, 1 if 0 < abs(value) < 0.1 else 0) + "%"
    return scale.number(value, 3 if 0.99 < value < 1 else 2)
