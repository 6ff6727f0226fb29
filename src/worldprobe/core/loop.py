"""The one run loop: checks and estimates first, and then whichever experiments the folder does not yet hold."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from worldprobe.core.answer_loss import ScoresAnswers
from worldprobe.core.behaviour import controls_key, outputs_key
from worldprobe.core.claims import Verdict, judge, not_run, with_positive_controls
from worldprobe.core.context import Condition, Context, about_checkpoint, applied, further_twins
from worldprobe.core.controls import NoTwin
from worldprobe.core.costs import Costs, estimate_words, require_room, tell
from worldprobe.core.fingerprints import code_key, content_key, is_packaged, package_key
from worldprobe.core.geometry.harmonics import on_found_circles
from worldprobe.core.log import MeasurementLog
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.machine.devices import memory_explained
from worldprobe.machine.fitting import fitting_on
from worldprobe.store.findings import Findings
from worldprobe.store.folder import CONTROLS, RunFolder, open_run
from worldprobe.store.records import AnotherRun

log = logging.getLogger("worldprobe")

# The twins that a claim has drawn stay with its experiment, until the run's record lists them.
_FURTHER_TWINS = "further twins"
_IN_A_CURVE = ("checkpoint", "verdict", "site", "comparator", "effect", "low", "high", "smallest")
_MUCH_MORE = 1.5
_LESS_MEMORY = (
    "Free some and run the same command again, which keeps finished work. "
    "For a language model, --dtype=bfloat16 takes half as much."
)


def run_study(
    study: Study,
    subject: Subject,
    out: Path,
    seed: int,
    experiments: Sequence[str],
    smaller: str,
    costs: Costs | None = None,
    replaces: bool = False,
) -> None:
    """Runs the `experiments` that the folder `out` does not yet hold.

    `smaller` says how to make the run take less disk.

    `costs` replaces the estimate from the datasets, for a study that must not make them before it is known to fit.
    If it `replaces`, a run of the same study and settings on another subject or other data is set aside.
    """
    with open_run(out) as folder, memory_explained(_LESS_MEMORY), _interruption_explained():
        folder.require_same(study.name, _as_json({"settings": study.settings}))
        begin = partial(_begin, study, subject, folder, seed, experiments, smaller, costs)
        try:
            context, keys = begin()
        except AnotherRun:
            if not replaces:
                raise
            log.warning("The network or the data has changed. The earlier run is now in %s.", folder.set_aside())
            context, keys = begin()
        names = list(keys)
        # A finished run stays as it is until all of its own experiments are up to date.
        held = max((number for number, name in enumerate(names, start=1) if folder.has_part(name)), default=0)
        for number, name in enumerate(names, start=1):
            done = _bring_up_to_date(study, context, folder, name, keys[name])
            log.info("[%d/%d] %s: %s", number, len(names), name, done)
            if number < len(names):
                _tell_verdicts(study, Findings.load(folder.part(name)))
            if number >= held:
                _publish(study, context, folder, names[:number], names[number:])


@contextmanager
def _interruption_explained() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.info("Stopped. Finished work is kept, and the same call carries on from there.")
        raise


def _publish(study: Study, context: Context, folder: RunFolder, names: Sequence[str], pending: Sequence[str]) -> None:
    """Write the run's files from the experiments with these `names`, so that it opens even if it goes no further."""
    whole = Findings.joined(Findings.load(folder.part(name)) for name in names)
    whole.verdicts = with_positive_controls(study.claims, whole.verdicts)
    described = _as_json(study.describe(context)) if study.describe else {}
    controls = _roles(context.controls.values())
    for drawn in whole.exhibits.pop(_FURTHER_TWINS, []):
        controls |= drawn["controls"]
    folder.finish(names, whole, described | {CONTROLS: controls | described.get(CONTROLS, {})}, pending)


def _begin(
    study: Study,
    subject: Subject,
    folder: RunFolder,
    seed: int,
    experiments: Sequence[str],
    smaller: str,
    costs: Costs | None,
) -> tuple[Context, dict[str, str]]:
    """Make every check, and start the record. With the context comes the key of each experiment that is due."""
    context: Context = Context(study, subject, folder.activations, seed)
    identity = study.identity
    if identity is None:
        identity = {"datasets": {name: study.dataset(name).key for name in study.datasets}}
    sections = _as_json({"settings": study.settings, **identity})
    folder.require_same(study.name, sections)
    # What the folder holds already is brought up to date too, so that no part of a run is older than the rest.
    names = [name for name in study.experiments if name in experiments or folder.has_part(name)]

    device = torch.device(subject.device)
    expected = costs or estimated_costs(study, context, names)
    require_room(expected, folder.path, f"Free some, choose another --out, or {smaller}.")
    log.info("Studying %s, into %s", subject.name, folder.path)
    tell(expected, device, subject.dtype)

    folder.require_same(study.name, {"model": _as_json(subject.identity)})
    checked = run_checks(study, context, names)
    # Only the check of a loss shows that its answers have several tokens, each of which an edit must then run.
    if costs is None and isinstance(subject, ScoresAnswers) and any(checked.values()):
        known = estimated_costs(study, context, names)
        if known.model_operations > _MUCH_MORE * expected.model_operations:
            log.info("Estimate, with the answers of this loss: %s", estimate_words(known, device, subject.dtype))
    about = {"study": study.name, "question": study.question, "seed": seed, "device": device.type}
    folder.begin(about | sections | {"model": _as_json(subject.record)})
    reading_code = digest(package_key(), code_key(subject), folder.versions | {"python": None})
    sample = subject.sample(context.dataset(context.first_dataset))
    sample = folder.require_same_sample(sample, subject.tolerance, reading_code)
    # A subject that gives no sample is known by its key alone.
    behaviour = [content_key(sample), outputs_key(context) if sample else None]

    subjects = [(one.labels, one.role, one.subject.identity) for one in context.conditions]
    shared_key = digest(about, sections, subjects, behaviour, reading_code)
    own_keys = {name: found for name, found in checked.items() if isinstance(found, str)}
    return context, {name: digest(_key(study, context, name, shared_key), own_keys.get(name)) for name in names}


def run_checks(study: Study, context: Context, names: Sequence[str]) -> dict[str, Any]:
    return {name: check(context) for name in names if (check := study.experiments[name].check)}


def run_experiment(study: Study, context: Context, name: str) -> Findings:
    """Runs one experiment, and returns its measurements with the verdicts that it settles."""
    context = on_found_circles(context)
    findings = Findings()
    measurements = MeasurementLog(findings, {"experiment": name})
    context.outcome = study.experiments[name].run(context, measurements)
    for title, claim in study.claims.items():
        if claim.experiment == name and not claim.lacks:
            try:
                verdict = judge(title, claim, claim.evidence(context), measurements, study.clusters)
            except NoTwin as refusal:
                verdict = not_run(claim, f"an untrained twin. {refusal}".rstrip("."))
            checkpoint = context.model.subject.checkpoint
            verdict |= {} if checkpoint is None else {"checkpoint": checkpoint}
            if claim.each_checkpoint and len(context.models) > 1 and "effect" in verdict:
                verdict["over_training"] = _over_training(study, context, title, verdict)
            findings.verdicts[title] = verdict
    context.outcome = None  # Another experiment must not rely on it, since this one may be kept from before.
    if drawn := further_twins(context):
        findings.exhibit(_FURTHER_TWINS, controls=_roles(drawn))
    return findings


def _roles(controls: Iterable[Condition]) -> dict[str, dict[str, str | None]]:
    return {control.name: {"role": control.role, "description": control.description} for control in controls}


def _over_training(study: Study, context: Context, title: str, newest: Verdict) -> list[dict[str, Any]]:
    """The claim's verdict at each checkpoint, oldest first, with the contrast that decided it."""
    claim = study.claims[title]
    verdicts = []
    for model in context.models[:-1]:
        unsaved = MeasurementLog(Findings(), {"experiment": claim.experiment})
        verdict = judge(title, claim, claim.evidence(about_checkpoint(context, model)), unsaved, study.clusters)
        verdicts.append(verdict | {"checkpoint": model.subject.checkpoint})
    return [{name: verdict.get(name) for name in _IN_A_CURVE} for verdict in [*verdicts, newest]]


def _bring_up_to_date(study: Study, context: Context, folder: RunFolder, name: str, key: str) -> str:
    """Returns what was done, in words."""
    start = time.monotonic()
    held = Findings.key_of(folder.part(name))
    if _runs_users_code(study, context, name):
        if folder.has_part(name):
            log.info("%s runs code of your own, so it is measured again. Stored activations are reused.", name)
    elif held == key:
        return "kept from before"
    elif folder.has_part(name):
        reason = "is missing or damaged" if held is None else "came from other code, data, outputs or libraries"
        log.info("The stored result of %s %s, so it is measured afresh.", name, reason)
    with fitting_on(context.model.subject.device):
        findings = run_experiment(study, context, name)
    findings.table()  # It refuses two measurements with the same labels, before they are stored.
    findings.save(folder.part(name), key)
    return f"{time.monotonic() - start:.0f} s"


def _runs_users_code(study: Study, context: Context, name: str) -> bool:
    """Whether the experiment runs a user's code, which no key can cover.

    A network, a loss and a control are keyed by running them instead.
    """
    evidence = [claim.evidence for claim in study.claims.values() if claim.experiment == name and not claim.lacks]
    targets = [target for dataset in _datasets_of(study, [name]) for target in context.dataset(dataset).truth.values()]
    return not all(map(is_packaged, [study.experiments[name].run, *evidence, *study.probes.values(), *targets]))


def _tell_verdicts(study: Study, findings: Findings) -> None:
    """Logs verdicts while the rest is running. One that `requires` another claim may still change, and waits."""
    for title, verdict in findings.verdicts.items():
        if not study.claims[title].requires and verdict["verdict"] != "not run":
            log.info("    %s is %s. %s", title, verdict["verdict"], verdict["sentence"])


def _datasets_of(study: Study, names: Iterable[str]) -> list[str]:
    return sorted({dataset for name in names for dataset in study.experiments[name].datasets or study.datasets})


def _key(study: Study, context: Context, name: str, shared_key: str) -> str:
    datasets = [context.dataset(dataset) for dataset in _datasets_of(study, [name])]
    claims = {title: claim for title, claim in study.claims.items() if claim.experiment == name}
    code = [study.experiments[name].run, *study.controls.values(), *study.probes.values()]
    code += [claim.evidence for claim in claims.values()]
    targets = [target for dataset in datasets for target in dataset.truth.values()]
    wording = [(title, one.statement, one.lacks, one.rule, one.each_checkpoint) for title, one in claims.items()]
    data = content_key([datasets, code, list(study.controls), list(study.probes), study.shared])
    controlled = controls_key(context, _datasets_of(study, [name]))
    return digest(shared_key, code_key(*code, *targets), data, controlled, wording, study.clusters)


def estimated_costs(study: Study, context: Context, names: Sequence[str]) -> Costs:
    further = (study.experiments[name].costs for name in names)
    total = sum((costs(context) if callable(costs) else costs for costs in further), Costs())
    for name in _datasets_of(study, names):
        pairs = filter(None, (applied(condition, name) for condition in context.conditions))
        # Conditions with the same subject and inputs share one capture.
        captures = {(id(subject), data._inputs_key): (subject, data) for subject, data in pairs}
        for subject, data in captures.values():
            total = sum((subject.costs(data.at_position(one)) for one in data.positions), total)
    return total


def _as_json(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `record` as it will be when it is read again, so that the two compare."""
    try:
        return json.loads(json.dumps(record, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"A study's settings and a subject's key must be plain values. {error}.") from error
