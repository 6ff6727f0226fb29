"""The evidence for five claims, about position and about time. Each of the last four presumes the first."""

from collections.abc import Iterable
from operator import attrgetter

from worldprobe.analysis.jackknife import Estimate
from worldprobe.studies.agent.erasure import Loss
from worldprobe.studies.agent.history import best_site
from worldprobe.studies.agent.splits import Reading
from worldprobe.studies.agent.steering import Nightfall
from worldprobe.studies.agent.study import Study
from worldprobe.studies.verdicts import FEWEST_OBJECTS, LEAD, MLP_MAY_ADD, READABLE, Comparison, Evidence

_DARKENING, _EXTRA_ERROR = 0.1, 0.01


def _chosen(readings: Iterable[Reading]) -> Estimate:
    return min(readings, key=attrgetter("validation_error")).r2()


def _readable(study: Study, target: str, site: str) -> list[Comparison]:
    readings = study.ridge(study.model, site)
    score = readings[target].r2()
    floors: dict[str, Estimate | float] = {"a constant": 0, "shuffled episodes": readings[f"shuffled {target}"].r2()}
    if target == "position":
        floors["the step number alone"] = study.baselines["step"][target].r2()
    return [Comparison(f"{name}, in R²", score - floor, READABLE) for name, floor in floors.items()]


def _presuming(study: Study, target: str, site: str, comparisons: list[Comparison], finding: str) -> Evidence:
    readable = _readable(study, target, site)
    if readable[0].effect.objects >= FEWEST_OBJECTS and any(one.verdict != "supported" for one in readable):
        finding += f", and {target} is not shown to be readable there"
    return Evidence(comparisons + readable, finding, site)


def _best(study: Study, target: str) -> tuple[str, Estimate]:
    site = best_site(study, study.model, target)
    return site, study.ridge(study.model, site)[target].r2()


def decodable(study: Study, target: str) -> Evidence:
    site, score = _best(study, target)
    null = study.ridge(study.model, site)[f"shuffled {target}"].r2()
    finding = f"Ridge reads {target} from {site} with R² {score.value:z.2f}, against {null.value:z.2f} when shuffled"
    return Evidence(_readable(study, target, site), finding, site)


def linear(study: Study, target: str) -> Evidence:
    site, score = _best(study, target)
    mlp = _chosen(study.mlp(study.model, one, target) for one in study.model.sites)
    finding = f"Ridge reaches R² {score.value:z.2f} and the MLP {mlp.value:z.2f}, each at its best site"
    return _presuming(study, target, site, [Comparison("the MLP", score - mlp, -MLP_MAY_ADD)], finding)


def _ahead_of(study: Study, target: str, rivals: dict[str, Estimate]) -> Evidence:
    site, score = _best(study, target)
    others = " and ".join(f"{rival.value:z.2f} for {name}" for name, rival in rivals.items())
    comparisons = [Comparison(name, score - rival, LEAD) for name, rival in rivals.items()]
    return _presuming(study, target, site, comparisons, f"R² is {score.value:z.2f} at {site}, against {others}")


def learned(study: Study, target: str) -> Evidence:
    untrained = study.untrained
    rivals = {"the untrained agent": _chosen(study.ridge(untrained, site)[target] for site in untrained.sites)}
    if target == "position":
        rivals["the sum of the actions"] = study.baselines["actions"][target].r2()
    return _ahead_of(study, target, rivals)


def beyond_screen(study: Study, target: str) -> Evidence:
    screens = {"the pixels": (study.pixels, "pixels"), "the agent's encoder": (study.model, "encoder")}
    rivals = {name: _chosen([study.ridge(*one)[target], study.mlp(*one, target)]) for name, one in screens.items()}
    return _ahead_of(study, target, rivals)


def time_causal(study: Study, found: Nightfall) -> Evidence:
    control = f"the darkest of {study.draws} random pushes"
    push = "One push on deter" if found.variant == "once" else "A push on deter at every step"
    finding = (
        f"{push} darkens the dream by {found.darkening.value:z.0%} of a real nightfall, against "
        f"{found.darkest_random.value:z.0%} for {control}"
    )
    comparison = Comparison(control, found.darkening - found.darkest_random, _DARKENING)
    return _presuming(study, "time", "deter", [comparison], finding)


def position_causal(study: Study, loss: Loss) -> Evidence:
    control = f"the worst of {study.draws} other erasures"
    finding = (
        f"Erasing position from deter changes the prediction error by {loss.erased.value:+z.1%}, against "
        f"{loss.strongest_control.value:+z.1%} for {control}"
    )
    comparison = Comparison(control, loss.erased - loss.strongest_control, _EXTRA_ERROR)
    return _presuming(study, "position", "deter", [comparison], finding)
