"""The evidence for the claims about position and about time in Crafter. All presume that their target is decodable."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.comparisons import against_floors, against_nonlinear, against_twins, what_is_ruled_out
from worldprobe.core.context import Condition
from worldprobe.papers.agent.experiments.conditions import AgentContext, baseline_scans, null_scan

# In R²: above a floor, and ahead of a rival.
_READABLE, _LEAD = 0.05, 0.02
_DARKENING, _TILES = 0.1, 0.05
_MOST_TWINS = 4


def _readable(context: AgentContext, target: str, site: int | str) -> list[Contrast]:
    floors: dict[str, Estimate | float] = {"a constant": 0}
    floors["shuffled episodes"] = null_scan(context.model, target).score(site)
    if target == "position":
        floors["the step number alone"] = baseline_scans(context)["step"][target].score()
    named = {f"{name}, in R²": floor for name, floor in floors.items()}
    return against_floors(context.model.scan(target), named, _READABLE, site)


def _presuming(
    context: AgentContext, target: str, site: int | str, contrasts: list[Contrast], finding: str
) -> Evidence:
    readable = _readable(context, target, site)
    is_judged = readable[0].effect.clusters >= Contrast.fewest_clusters
    if is_judged and any(one.verdict != "supported" for one in readable):
        finding += f", and {target} is not shown to be readable there"
    return Evidence(contrasts, finding, site, presumes=readable)


def decodable(context: AgentContext, target: str) -> Evidence:
    scan = context.model.scan(target)
    score, null = scan.score().value, null_scan(context.model, target).score(scan.site).value
    finding = f"Ridge reads {target} from {scan.site} with R² {score:z.2f}, against {null:z.2f} when shuffled"
    return Evidence(_readable(context, target, scan.site), finding, scan.site)


def linear(context: AgentContext, target: str) -> Evidence:
    scan, rival = (context.model.scan(target, probe=probe) for probe in ("ridge", "nonlinear"))
    finding = (
        f"At {scan.site}, ridge reaches R² {scan.score().value:z.2f}, and {rival.score(scan.site).value:z.2f} with "
        "non-linear parts added"
    )
    contrast = against_nonlinear(scan, rival)
    if all(one.verdict == "supported" for one in (contrast, *_readable(context, target, scan.site))):
        finding += f". {what_is_ruled_out(scan)}"
    return _presuming(context, target, scan.site, [contrast], finding)


def _leads(context: AgentContext, target: str, rivals: dict[str, Estimate]) -> list[Contrast]:
    return [Contrast(name, context.model.scan(target).score(), rival, _LEAD) for name, rival in rivals.items()]


def _rival_words(lead: Contrast) -> str:
    """With its site and its probe, where those are its own choice."""
    labels = lead.control.labels if isinstance(lead.control, Estimate) else {}
    site = f" at {labels['site']}" if lead.draws else ""
    probe = " by an MLP" if labels.get("probe") == "mlp" else ""
    return f"{(lead.score - lead.effect).value:z.2f} for {lead.comparator}{site}{probe}"


def _ahead(context: AgentContext, target: str, leads: list[Contrast]) -> Evidence:
    scan = context.model.scan(target)
    others = " and ".join(_rival_words(lead) for lead in leads)
    finding = f"R² is {scan.score().value:z.2f} at {scan.site}, against {others}"
    return _presuming(context, target, scan.site, leads, finding)


def learned(context: AgentContext, target: str) -> Evidence:
    def measure(twin: Condition) -> tuple[Any, Estimate]:
        return twin.scan(target).merit(), twin.scan(target).score()

    twins = against_twins(context, context.model.scan(target).score(), measure, _LEAD, most=_MOST_TWINS)
    return _ahead(context, target, [twins])


def _better_probe(condition: Condition, target: str, site: str) -> Estimate:
    scans = [condition.scan(target, probe=probe) for probe in ("ridge", "mlp")]
    return max(scans, key=lambda scan: scan.merit(site)).score(site)


def beyond_inputs(context: AgentContext, target: str) -> Evidence:
    rivals = {"the pixels": _better_probe(context.controls["pixels"], target, "pixels")}
    if actions := baseline_scans(context)["actions"].get(target):
        rivals["the sum of the actions"] = actions.score()
    return _ahead(context, target, _leads(context, target, rivals))


def beyond_screen(context: AgentContext, target: str) -> Evidence:
    rivals = {
        "the pixels": _better_probe(context.controls["pixels"], target, "pixels"),
        "the agent's encoder": _better_probe(context.model, target, "encoder"),
    }
    return _ahead(context, target, _leads(context, target, rivals))


def time_causal(context: AgentContext) -> Evidence:
    found, control = context.outcome[context.model], f"the darkest of {context.shared} random directions"
    steering = "Steering deter once" if found.variant == "once" else "Steering deter at every step"
    finding = (
        f"{steering} darkens the imagined frames by {found.darkening.value:z.0%} of a real nightfall, against "
        f"{found.darkest_random.value:z.0%} for {control}"
    )
    contrast = Contrast(control, found.darkening, found.darkest_random, _DARKENING)
    return _presuming(context, "time", "deter", [contrast], finding)


def about_deter(evidence: Callable[..., Evidence], context: AgentContext, target: str) -> Evidence:
    """The `evidence` of an intervention, which presumes that its target can be read where it was made."""
    found = evidence(context, target)
    return replace(_presuming(context, target, "deter", list(found.contrasts), found.finding), obstacle=found.obstacle)


def position_blocked(context: AgentContext) -> Evidence:
    rivals = {"the sum of the actions": "actions", "the pixels": context.controls["pixels"]}
    rivals["the untrained agent"] = context.with_role("twin")[0]
    own = context.outcome[context.model]
    contrasts = [Contrast(name, own, context.outcome[rival], _TILES) for name, rival in rivals.items()]
    *others, last = (f"{context.outcome[rival].value:z.2f} for {name}" for name, rival in rivals.items())
    finding = (
        f"The position that is read advances {own.value:z.2f} tiles further on a free move than on a blocked one, "
        f"against {', '.join(others)} and {last}"
    )
    return _presuming(context, "position", context.model.scan("position").site, contrasts, finding)
