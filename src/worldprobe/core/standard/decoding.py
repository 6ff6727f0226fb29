"""Does it hold the target? A probe at every site, beside the controls, and the five claims that rest on that."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.comparisons import against_floors, against_nonlinear, against_twins, what_is_ruled_out
from worldprobe.core.context import Condition, Context, data_of, dataset_name, further_twins, required_twins, targets_of
from worldprobe.core.dataset import row_names
from worldprobe.core.geometry.harmonics import circles_found, each_circle, harmonic_words, why_not_identified
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, fit_at, score_without, task_of
from worldprobe.core.sites import is_picture_site, site_words
from worldprobe.core.standard.dependence import dependence_of
from worldprobe.core.standard.planting import why_inputs_are_missed
from worldprobe.core.standard.saving import save_probes
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.errors import InputError, listed

# In R² or accuracy: above a floor, and ahead of a rival.
_READABLE = 0.05
_LEAD = 0.02
_FURTHER_TWINS = 7
METRIC_WORDS = {
    "accuracy": "an accuracy of",
    "balanced_accuracy": "a balanced accuracy of",
    "r2": "R²",
    "skill": "a skill of",
}


def decode(context: Context, log: MeasurementLog) -> None:
    """A linear probe at every site of the model and its controls. At the chosen site, non-linear parts are added.

    Examples:
        >>> study = wp.Study("room", data, experiments={"decode": wp.decode})
    """
    targets = {name: data_of(context.model, name).truth[name] for name in targets_of(context)}
    items = [item for name, target in targets.items() for item in (name, *target.columns)]
    if repeated := [item for item in items if items.count(item) > 1]:
        raise InputError(f"{repeated[0]} names two targets or columns. Give each a name of its own.")
    for name in targets:
        for condition in context.conditions:
            scan = judged_scan(context, condition, name)
            log.add_scan(scan)
            for site in scan.sites:
                log.under(**condition.labels, site=site).save(name, scan.probe(site).weights.T * scan.target.scale)
        site = judged_scan(context, context.model, name).site
        rival = judged_scan(context, context.model, name, probe="nonlinear")
        here = log.under(**rival.labels)
        here.add(rival.target.metric, rival.score(site), name, site=site)
        here.show_by_site(name, rival.target.metric, site, name, rival.target.columns)
    save_probes(context, log)


def _elsewhere(context: Context, control: Estimate, scan: Scan) -> str:
    """Words for the site that a twin or a null has chosen for itself, if that is not the model's."""
    choosers = [*context.with_role("twin"), *further_twins(context), *context.with_role("null")]
    has_chosen = any(condition.name == control.labels.get("condition") for condition in choosers)
    site = control.labels.get("site", scan.site)
    return f" at {site_words(site)}" if has_chosen and site != scan.site else ""


def _finding(context: Context, target: str, others: Mapping[str, Estimate], score: Estimate | None = None) -> str:
    """A sentence that sets the model's `score`, by default that of the test rows, against the `others`."""
    scan = judged_scan(context, context.model, target)
    own = (score or scan.score()).value
    digits = 3 if own > 0.95 else 2
    against = listed(
        f"{one.value:z.{digits}f} for {name}{_elsewhere(context, one, scan)}" for name, one in others.items()
    )
    metric = METRIC_WORDS.get(scan.target.metric, scan.target.metric)
    return f"At {_place(context, target)}, a linear probe has {metric} {own:z.{digits}f}, against {against}"


def _place(context: Context, target: str) -> str:
    site = judged_scan(context, context.model, target).site
    choice = chosen_step(context, target)
    return site_words(site) + ("" if isinstance(choice.step, str) and is_picture_site(site) else choice.words)


def positioned(context: Context, target: str, evidence: Evidence) -> Evidence:
    """Adds the position at which the target is read. Truth for each step, and an example without steps, have none."""
    data = data_of(context.model, target)
    step = chosen_step(context, target).step
    has_positions = data.mask is not None or "read" in data.spans or isinstance(data.inputs, list | tuple)
    return replace(evidence, position=step if step is not None else data.at if has_positions else None)


def _outlier_note(scan: Scan) -> str:
    """A sentence, with no full stop, on the rows that were left out at the chosen site."""
    found = fit_at(scan)
    data = task_of(scan).dataset
    kinds = {"extreme targets": found.targets_left_out, "outlying activations": found.states_left_out}
    parts = [f"{kind} ({row_names(data, rows.nonzero()[:, 0])})" for kind, rows in kinds.items() if rows.any()]
    return f"Rows with {' or '.join(parts)} were left out" if parts else ""


def decodable(context: Context, target: str) -> Evidence:
    evidence = context.once(lambda: _decodable(context, target), (decodable, context.model, target))
    # The span is that of the newest checkpoint.
    span = chosen_step(context, target).span if context.model is context.models[-1] else None
    if span and all(contrast.verdict == "supported" for contrast in evidence.contrasts):
        first, last = span
        held = f"It is held at step {first} alone" if first == last else f"It is held from step {first} to step {last}"
        evidence = replace(evidence, finding=f"{evidence.finding}. {held}", steps=span)
    return positioned(context, target, evidence)


def _with_circles(context: Context, scan: Scan, contrasts: list[Contrast], finding: str) -> tuple[list[Contrast], str]:
    """Adds an angle's circles to the verdict. It is read only if each of them is, and they identify it together."""
    harmonics, partial = circles_found(context, scan.name)
    if partial and (reason := why_not_identified(partial, scan.target)):
        return contrasts, f"{finding}. It is clearer on {harmonic_words(partial)} than on the first, but {reason}"
    if harmonics == (1,):
        return contrasts, finding
    obstacle = why_not_identified(harmonics, scan.target)
    circles = each_circle(scan) if len(harmonics) > 1 else {}
    each = [Contrast(f"an R² of 0 on harmonic {one}", score, 0, _READABLE) for one, score in circles.items()]
    contrasts = [replace(one, obstacle=one.obstacle or obstacle) for one in (*contrasts, *each)]
    return contrasts, f"{finding}. It is read on {harmonic_words(harmonics)}"


def _decodable(context: Context, target: str) -> Evidence:
    scan = judged_scan(context, context.model, target)
    constant = scan.constant_score().labelled(**{**scan.score().labels, "condition": "constant", "probe": None})
    others = {"always naming one class" if scan.target.classes else "a constant": constant}
    nulls = {
        null.description: score_without(judged_scan(context, null, target), fit_at(scan).left_out)
        for null in context.with_role("null")
    }
    floors: dict[str, Estimate | float] = {**others, **nulls}
    if scan.target.classes:  # Chance is known exactly, and a draw of it would only add noise.
        floors = dict(others)
    elif scan.target.metric == "r2":  # Where the splits differ, the training mean scores far below 0.
        floors = {"an R² of 0": 0, **nulls}
    others |= nulls
    contrasts = against_floors(scan, floors, _READABLE)
    finding = _finding(context, target, others)
    if scan.target.kind == "angle":
        contrasts, finding = _with_circles(context, scan, contrasts, finding)
    if note := _outlier_note(scan):
        logging.getLogger("worldprobe").warning("For %s: %s.", target, note)
        finding = f"{finding}. {note}"
    if any(one.verdict == "not supported" for one in contrasts):
        blind_spot = context.model.subject.blind_spot(data_of(context.model, target))
        contrasts = [replace(one, obstacle=one.obstacle or blind_spot) for one in contrasts]
    if not any(one.verdict == "not supported" or one.obstacle for one in contrasts):
        contrasts[0] = replace(contrasts[0], obstacle=dependence_of(context, target, _READABLE))
    return Evidence(contrasts, finding, scan.site, quoted=others, left_out=note or None)


def is_decodable(context: Context, target: str) -> bool:
    return all(contrast.verdict == "supported" for contrast in decodable(context, target).contrasts)


def if_decodable(context: Context, target: str, evidence: Evidence) -> Evidence:
    """Returns the `evidence` of a claim, which then presumes that the `target` is decodable, unless it is not run."""
    if not evidence.contrasts:
        return evidence
    doubt = "" if is_decodable(context, target) else f", and {target} is not shown to be readable"
    return replace(evidence, finding=evidence.finding + doubt, presumes=decodable(context, target).contrasts)


def _evidence(context: Context, target: str, contrasts: Sequence[Contrast], score: Estimate | None = None) -> Evidence:
    others = {one.comparator: one.control for one in contrasts if isinstance(one.control, Estimate)}
    finding = _finding(context, target, others, score)
    evidence = Evidence(contrasts, finding, judged_scan(context, context.model, target).site)
    return if_decodable(context, target, positioned(context, target, evidence))


def _lead(scan: Scan, name: str, rival: Scan) -> Contrast:
    """The `scan`'s lead on the rows that are outlying for neither. A `rival` that those break gives no credit."""
    left_out = fit_at(scan).left_out | fit_at(rival).left_out
    return Contrast(name, score_without(scan, left_out), score_without(rival, left_out), _LEAD)


def linear(context: Context, target: str) -> Evidence:
    scan, rival = (judged_scan(context, context.model, target, probe=probe) for probe in ("ridge", "nonlinear"))
    contrast = against_nonlinear(scan, rival)
    evidence = _evidence(context, target, [contrast], contrast.score)
    if note := _outlier_note(scan):
        evidence = replace(evidence, finding=f"{evidence.finding}. {note}", left_out=note)
    if contrast.verdict == "supported" and is_decodable(context, target):
        return replace(evidence, finding=f"{evidence.finding}. {what_is_ruled_out(scan)}")
    # A rival that clearly reads more refutes the claim however weak the linear probe is, unless rows were memorised.
    if contrast.verdict == "not supported" and not dependence_of(context, target, _READABLE):
        return replace(evidence, presumes=())
    return evidence


def _lead_over_inputs(context: Context, target: str, control: Condition) -> Contrast:
    """The model's lead over a `control` of its inputs, which is checked unless it reads the target as well."""
    lead = _lead(
        judged_scan(context, context.model, target), control.description, judged_scan(context, control, target)
    )
    if lead.verdict == "not supported":
        return lead
    return replace(lead, obstacle=why_inputs_are_missed(context, control, dataset_name(context, target)))


def learned(context: Context, target: str) -> Evidence:
    scan = judged_scan(context, context.model, target)
    twins = required_twins(context)
    first = judged_scan(context, twins[0], target)
    left_out = fit_at(scan).left_out | fit_at(first).left_out

    def measure(twin: Condition) -> tuple[Any, Estimate]:
        theirs = judged_scan(context, twin, target)
        return theirs.merit(), score_without(theirs, left_out)

    # Further twins are worth their time only where they would decide.
    most = len(twins) + _FURTHER_TWINS if is_decodable(context, target) else 0
    # An untrained network mostly reads best near its input, and then its deep layers would be run for nothing.
    has_layers = all(isinstance(site, int) for site in scan.sites)
    deepest = 2 * first.site + 1 if has_layers and isinstance(first.site, int) else None
    over_twins = against_twins(context, score_without(scan, left_out), measure, _LEAD, most=most, deepest=deepest)
    return _evidence(context, target, [over_twins])


def beyond_inputs(context: Context, target: str) -> Evidence:
    leads = [_lead_over_inputs(context, target, control) for control in context.with_role("inputs")]
    return _evidence(context, target, leads) if leads else Evidence([], "the network's inputs, as a control")


def beyond_output(context: Context, target: str) -> Evidence:
    scan = judged_scan(context, context.model, target)
    leads = [
        _lead(scan, control.description, judged_scan(context, control, target))
        for control in context.with_role("outputs")
    ]
    return _evidence(context, target, leads) if leads else Evidence([], "the network's outputs, as a control")
