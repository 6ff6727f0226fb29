"""The evidence for the claims about an agent: the standard ones with this study's further controls, and its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.comparisons import against_floors
from worldprobe.core.context import Condition
from worldprobe.core.standard import decoding
from worldprobe.errors import listed
from worldprobe.papers.agent.experiments.conditions import AgentContext, baseline_scans, null_scan

# In R²: above a floor, and ahead of a rival.
_READABLE = 0.05
_LEAD = 0.02
_TILES = 0.05


def _against(scores: Mapping[str, Estimate]) -> str:
    return listed([f"{score.value:z.2f} for {name}" for name, score in scores.items()])


def _with_controls(standard: Evidence, scores: Mapping[str, Estimate], contrasts: list[Contrast]) -> Evidence:
    finding = f"{standard.finding}. The further controls give {_against(scores)}"
    return replace(standard, contrasts=[*standard.contrasts, *contrasts], finding=finding)


def _leads(context: AgentContext, target: str, rivals: Mapping[str, Estimate]) -> list[Contrast]:
    return [Contrast(name, context.model.scan(target).score(), rival, _LEAD) for name, rival in rivals.items()]


def decodable(context: AgentContext, target: str) -> Evidence:
    scan = context.model.scan(target)
    floors = {"shuffled episodes": null_scan(context.model, target).score(scan.site)}
    if clock := baseline_scans(context)["step"].get(target):
        floors["the step number alone"] = clock.score()
    return _with_controls(decoding.decodable(context, target), floors, against_floors(scan, floors, _READABLE))


def if_decodable(evidence: Callable[..., Evidence], context: AgentContext, target: str) -> Evidence:
    """The `evidence` of a claim, which then presumes that the target also leads this study's further floors."""
    found = evidence(context, target)
    return replace(found, presumes=decodable(context, target).contrasts) if found.presumes else found


def beyond_inputs(context: AgentContext, target: str) -> Evidence:
    rivals = {"an MLP on the pixels": context.controls["pixels"].scan(target, probe="mlp").score()}
    if actions := baseline_scans(context)["actions"].get(target):
        rivals["the sum of the actions"] = actions.score()
    return _with_controls(decoding.beyond_inputs(context, target), rivals, _leads(context, target, rivals))


def _better_probe(condition: Condition, target: str, site: str) -> Estimate:
    scans = [condition.scan(target, probe=probe) for probe in ("ridge", "mlp")]
    return max(scans, key=lambda scan: scan.merit(site)).score(site)


def beyond_screen(context: AgentContext, target: str) -> Evidence:
    scan = context.model.scan(target)
    rivals = {
        "the pixels": _better_probe(context.controls["pixels"], target, "pixels"),
        "the agent's encoder": _better_probe(context.model, target, "encoder"),
    }
    finding = (
        f"R² is {scan.score().value:z.2f} at {scan.site}, against {_against(rivals)}, each by the better of ridge and "
        "an MLP"
    )
    return decoding.if_decodable(context, target, Evidence(_leads(context, target, rivals), finding, scan.site))


def blocked(context: AgentContext, target: str) -> Evidence:
    conditions = {"the sum of the actions": "actions", "the pixels": context.controls["pixels"]}
    conditions["the untrained agent"] = context.with_role("twin")[0]
    own = context.outcome[context.model]
    rivals = {name: context.outcome[one] for name, one in conditions.items()}
    finding = (
        f"The position that is read advances {own.value:z.2f} tiles further on a free move than on a blocked one, "
        f"against {_against(rivals)}"
    )
    contrasts = [Contrast(name, own, rival, _TILES) for name, rival in rivals.items()]
    return decoding.if_decodable(context, target, Evidence(contrasts, finding, context.model.scan(target).site))


def used(context: AgentContext, target: str) -> Evidence:
    """What the experiment's causal test has found at this checkpoint."""
    found = context.outcome[context.model][target]
    if not found.contrasts:
        return Evidence([], f"episodes in which {target} varies, since otherwise no frame can be said to follow it")
    return decoding.if_decodable(context, target, found)
