"""Does it hold the target? A probe at every site, beside the controls, and the four claims that rest on that."""

from collections.abc import Mapping

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName

# In R² or accuracy: above a floor, the most that an MLP may add, and ahead of a rival.
_READABLE, _MLP_MAY_ADD, _LEAD = 0.05, 0.05, 0.02
_RIVALS = {"embeddings": "the input embeddings alone", "inputs": "the inputs so far"}
_METRICS = {"accuracy": "an accuracy of", "r2": "R²", "skill": "a skill of"}


def decode(context: Context, log: MeasurementLog) -> None:
    """Ridge for every target, at every site of the model and its controls. At the chosen site, an MLP is added."""
    targets = {name: context.dataset(context._dataset_of(name)).truth[name] for name in context._targets}
    items = [item for name, target in targets.items() for item in (name, *target.columns)]
    if repeated := [item for item in items if items.count(item) > 1]:
        raise InputError(f"{repeated[0]} names two targets or columns. Give each a name of its own.")
    for name in targets:
        for condition in context.conditions:
            scan = condition.scan(name)
            log.add_scan(scan)
            for site in scan.sites:
                log.under(**condition.labels, site=site).save(name, scan.probe(site).weights.T * scan.target.scale)
        site, rival = context.model.scan(name).site, context.model.scan(name, probe="nonlinear")
        here = log.under(**rival.labels)
        here.add(rival.target.metric, rival.score(site), name, site=site)
        here.show_by_site(name, rival.target.metric, site, name, rival.target.columns)


def site_words(site: SiteName) -> str:
    return f"layer {site}" if isinstance(site, int) else site


def _finding(context: Context, target: str, others: Mapping[str, Estimate]) -> str:
    scan = context.model.scan(target)
    digits = 3 if scan.score().value > 0.95 else 2
    *earlier, last = [f"{other.value:z.{digits}f} for {name}" for name, other in others.items()]
    against = f"{', '.join(earlier)} and {last}" if earlier else last
    metric = _METRICS.get(scan.target.metric, scan.target.metric)
    return f"At {site_words(scan.site)}, ridge has {metric} {scan.score().value:z.{digits}f}, against {against}"


def decodable(context: Context, target: str) -> Evidence:
    scan = context.model.scan(target)
    constant = scan.constant_score().labelled(**{**scan.score().labels, "condition": "constant", "probe": None})
    floors = {"the commonest class" if scan.target.classes else "a constant": constant}
    if "shuffled" in context.controls:
        floors["shuffled labels"] = context.controls["shuffled"].scan(target).score()
    contrasts = [Contrast(name, scan.score(), floor, _READABLE) for name, floor in floors.items()]
    if scan.target.metric == "r2":  # Where the splits differ, the training mean scores far below 0.
        contrasts[0] = Contrast("an R² of 0", scan.score(), 0, _READABLE)
    return Evidence(contrasts, _finding(context, target, floors), scan.site)


def if_decodable(context: Context, target: str, evidence: Evidence) -> Evidence:
    """For a claim that presumes that the target is decodable."""
    readable, finding = decodable(context, target).contrasts, evidence.finding
    if any(contrast.verdict != "supported" for contrast in readable):
        finding += f", and {target} is not shown to be readable"
    return Evidence([*evidence.contrasts, *readable], finding, evidence.site, evidence.obstacle)


def _ahead_of(context: Context, target: str, rivals: Mapping[str, Estimate], smallest: float) -> Evidence:
    scan = context.model.scan(target)
    leads = [Contrast(name, scan.score(), rival, smallest) for name, rival in rivals.items()]
    return if_decodable(context, target, Evidence(leads, _finding(context, target, rivals), scan.site))


def linear(context: Context, target: str) -> Evidence:
    rival = context.model.scan(target, probe="nonlinear").score(context.model.scan(target).site)
    return _ahead_of(context, target, {"ridge with an MLP added": rival}, -_MLP_MAY_ADD)


def learned(context: Context, target: str) -> Evidence:
    twins = [one.scan(target) for name, one in context.controls.items() if name.split()[0] == "untrained"]
    rivals = {}
    if twins:
        words = "the untrained network" if len(twins) == 1 else f"the best of {len(twins)} untrained networks"
        rivals[words] = max(twins, key=lambda scan: scan.merit()).score()
    for name, control in context.controls.items():
        if name in _RIVALS or name.startswith("baseline "):
            rivals[_RIVALS.get(name, f"the {name}")] = control.scan(target).score()
    return _ahead_of(context, target, rivals, _LEAD) if rivals else Evidence([], "an untrained control")


def beyond_output(context: Context, target: str) -> Evidence:
    if "outputs" not in context.controls:
        return Evidence([], "the network's outputs, as a control")
    return _ahead_of(context, target, {"the outputs": context.controls["outputs"].scan(target).score()}, _LEAD)
