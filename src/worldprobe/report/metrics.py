"""What each metric is called, how it is written, and what it means."""

from worldprobe.report.styles import PERCENT, SHARE, Scale

FINE = Scale(3)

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
    "share_lost": ("The share that is lost of the skill that could rest on it", PERCENT),
    "share_followed": ("The share of the way to the donor's outputs", PERCENT),
    "share_restored": ("The share of the lost return that is restored", PERCENT),
    "return": ("The mean return", FINE),
    "state_distance": ("How far the states move, as a share of the distance between two real ones", PERCENT),
    "donor_preference": ("Swaps that fit the donor better than an unrelated example", SHARE),
    "interchange_accuracy": ("Swaps that fit the donor better than their own example", SHARE),
    "share_carried": ("The share of the way to the donor's truth, some steps later", PERCENT),
    "donor_fit": ("The fit to the donor's truth, as a share of the donor's own", PERCENT),
    "coherence": ("Coherence", FINE),
    "output_distance": ("Squared distance between the outputs, where unrelated ones have 1", FINE),
    "compression": ("Compression", SHARE),
    "distinction_precision": ("Precision of distinction", SHARE),
    "distinction_recall": ("Recall of distinction", SHARE),
    "rule_followed": ("The share of the world's movement that the reading follows", PERCENT),
    "route_accuracy": ("Steps that are read rightly", SHARE),
    "route_r2": ("R² of the reading", FINE),
    "loss": ("The loss", Scale(4)),
    "extra_error": ("Rise in the prediction error", PERCENT),
    "darkening": ("Darkening, as a share of a real nightfall", PERCENT),
    "advance": ("Tiles gained on a free move, beyond a blocked one", FINE),
    "success": ("Cases that follow the edit", SHARE),
    "carry": ("Steps moved along the axes", FINE),
    "share": ("Checks", SHARE),
    "count": ("Count", Scale(0)),
    "score": ("Score", FINE),
}
# What a lead is in, where the metric's title would not fit into a sentence.
_NOUNS = {
    "r2": "R²",
    "route_r2": "R²",
    "frame_margin": "the score as axes",
    "share_lost": "the share of skill lost",
    "share_followed": "the share of a swap followed",
    "share_restored": "the share of return restored",
    "share_carried": "the share of an edit carried on",
    "rule_followed": "the share of movement followed",
    "donor_preference": "the share of swaps that fit the donor",
    "extra_error": "the rise in prediction error",
    "darkening": "the share of a nightfall",
    "advance": "tiles gained",
    "success": "the share of edits followed",
    "carry": "steps along the axes",
}
# For the methods: how each statistic that a claim may rest on is measured.
PROCEDURES = {
    "share_lost": (
        "To test whether a target was needed, it was erased from the activations while the network ran. The share of "
        "skill lost is how much worse the network then did, as a share of that part of its lead over a constant output "
        "which could rest on the target."
    ),
    "share_followed": (
        "To test whether the outputs follow a target, one example's activations were moved to the value that the "
        "target had in another example, its donor. The share of a swap followed is how far the outputs then moved "
        "towards the donor's truth."
    ),
    "share_restored": (
        "An episode went on from another episode's state, and the part that holds the target was put back alone. The "
        "share of return restored is the gain in return from that, as a share of the return that was at stake."
    ),
    "share_carried": (
        "At one step, an example's activations were given the value that the target had in another example, its donor, "
        "and the example then got the donor's later inputs. The share of an edit carried on is how far the outputs "
        "had moved towards the donor's truth some steps later."
    ),
    "coherence": (
        "Pairs of histories were given the same later inputs. Coherence compares the distance between their outputs "
        "where both ended with the same truth with that for pairs at random, and is 1 where the former agree exactly."
    ),
    "rule_followed": (
        "The fitted probe read each step of further routes. The share of movement followed is how much of the true "
        "change along a route its reading followed."
    ),
    "extra_error": (
        "To test whether a target was needed, it was erased from the state of an imagined rollout. The rise in "
        "prediction error is a share of the error with nothing erased."
    ),
    "darkening": (
        "The state of an imagined rollout was steered towards night. The share of a nightfall is how much darker the "
        "imagined frames became, as a share of the change from a real noon to a real midnight."
    ),
    "advance": "Tiles gained is how much further the reading advanced on a free move than on a blocked one.",
    "success": (
        "The activations of a statement were edited to those of another scene. The share of edits followed counts "
        "the cases in which both answers about the scene changed to fit."
    ),
    "frame_margin": (
        "The score as axes is 1 where the probe's weights form opposed, orthogonal axes, and 0 where a wrong pairing "
        "of the relations fits as well."
    ),
    "carry": "Steps along the axes is how far apart a probe put two opposite phrases, where 1 is their true distance.",
}
MEANINGS = {
    "r2": "R² is 1 for a perfect reading, and 0 for a constant guess.",
    "skill": "Skill is 1 for a perfect reading, and 0 for guessing the mean of the training rows.",
    "balanced_accuracy": "Balanced accuracy counts every class alike, however rare it is.",
}


def metric_of(name: str | None) -> tuple[str, Scale]:
    """Returns the metric's title and scale. A user's own metric is titled by its name."""
    return (OF_PROBES | _OTHERS).get(name or "score", (str(name).replace("_", " "), FINE))


def noun_of(metric: str | None) -> str:
    """Returns the words for the metric that follow "a lead in"."""
    title = metric_of(metric)[0].partition(":")[0]
    return _NOUNS.get(metric or "", title[:1].lower() + title[1:] if title[1:2].islower() else title)


def in_words(metric: str | None, value: float) -> str:
    """Writes a number for a sentence, with no more digits than a reader needs."""
    scale = metric_of(metric)[1]
    if scale.unit == "%":
        return scale.number(value, 1 if 0 < abs(value) < 0.1 else 0) + "%"
    return scale.number(value, 3 if 0.99 < value < 1 else 2)
