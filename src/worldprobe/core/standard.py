"""The experiment and the claims that a study has unless it gives its own."""

from collections.abc import Iterable
from functools import partial

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Claim, Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.errors import InputError, as_list

# In R² or accuracy: above a floor, the most that an MLP may add, and ahead of a rival.
_READABLE, _MLP_MAY_ADD, _LEAD = 0.05, 0.05, 0.02
_RIVALS = {"untrained": "the untrained network", "embeddings": "the input embeddings alone"}
_METRICS = {"accuracy": "an accuracy of", "r2": "R²", "skill": "a skill of"}


def decode(context: Context, log: MeasurementLog) -> None:
    """Ridge for every target of the first dataset, at every site of the model and its controls, and an MLP."""
    truth = context.model.dataset().truth
    items = [item for name, target in truth.items() for item in (name, *target.columns)]
    if repeated := [item for item in items if items.count(item) > 1]:
        raise InputError(f"{repeated[0]} names two targets or columns. Give each a name of its own.")
    for name in truth:
        for condition in context.conditions:
            scan = condition.scan(name)
            log.add_scan(scan)
            for site in scan.sites:
                log.under(**condition.labels, site=site).save(name, scan.probe(site).weights.T * scan.target.scale)
            if condition in context.models:
                log.add_scan(condition.scan(name, probe="mlp"))


def standard_claims(targets: Iterable[str] | str) -> dict[str, Claim]:
    """For each target, `TARGET_decodable`, `TARGET_linear` and `TARGET_learned`. They rest on `decode`."""
    statements = {
        "decodable": (_decodable, "A linear probe reads {} on held-out rows."),
        "linear": (_linear, "An MLP reads {} little better than a linear probe."),
        "learned": (_learned, "Reading {} takes a trained network."),
    }
    return {
        f"{target}_{kind}": Claim(statement.format(target), partial(evidence, target=target))
        for target in as_list(targets)
        for kind, (evidence, statement) in statements.items()
    }


def _finding(context: Context, target: str, others: dict[str, Estimate]) -> str:
    scan = context.model.scan(target)
    site = f"layer {scan.site}" if isinstance(scan.site, int) else scan.site
    against = " and ".join(f"{other.value:z.2f} for {name}" for name, other in others.items())
    metric = _METRICS.get(scan.target.metric, scan.target.metric)
    return f"At {site}, ridge has {metric} {scan.score().value:z.2f}, against {against}"


def _decodable(context: Context, target: str) -> Evidence:
    scan = context.model.scan(target)
    constant = scan.constant_score().labelled(**{**scan.score().labels, "condition": "constant", "probe": None})
    floors = {"the commonest class" if scan.target.classes else "a constant": constant}
    if "shuffled" in context.controls:
        floors["shuffled labels"] = context.controls["shuffled"].scan(target).score()
    contrasts = [Contrast(name, scan.score(), floor, _READABLE) for name, floor in floors.items()]
    if scan.target.metric == "r2":  # Where the splits differ, the training mean scores far below 0.
        contrasts[0] = Contrast("an R² of 0", scan.score(), 0, _READABLE)
    return Evidence(contrasts, _finding(context, target, floors), scan.site)


def _ahead_of(context: Context, target: str, rivals: dict[str, Estimate], smallest: float) -> Evidence:
    """Such a claim presumes that the target is decodable."""
    scan, readable = context.model.scan(target), _decodable(context, target).contrasts
    finding = _finding(context, target, rivals)
    if any(contrast.verdict != "supported" for contrast in readable):
        finding += f", and {target} is not shown to be readable"
    leads = [Contrast(name, scan.score(), rival, smallest) for name, rival in rivals.items()]
    return Evidence([*leads, *readable], finding, scan.site)


def _linear(context: Context, target: str) -> Evidence:
    return _ahead_of(context, target, {"the MLP": context.model.scan(target, probe="mlp").score()}, -_MLP_MAY_ADD)


def _learned(context: Context, target: str) -> Evidence:
    controls = context.controls
    rivals = {words: controls[name].scan(target).score() for name, words in _RIVALS.items() if name in controls}
    return _ahead_of(context, target, rivals, _LEAD) if rivals else Evidence([], "an untrained control")
