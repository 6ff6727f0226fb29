"""Any network, in one call."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from worldprobe.api.described import inputs_and_loss
from worldprobe.api.dry_run import DryRun, planned
from worldprobe.api.examples import checked_baseline, conditions_of
from worldprobe.api.frames import GivenExamples
from worldprobe.api.networks import require_sites_with_steps, subject_and_examples, with_span_controls
from worldprobe.api.results import Results, write_report
from worldprobe.api.run import subject_label
from worldprobe.core.claims import Claim
from worldprobe.core.controls import Control, standard_controls
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.rule import Transition
from worldprobe.core.fingerprints import content_key
from worldprobe.core.loop import run_study
from worldprobe.core.standard.study import WITHOUT_CONTROLS, examine_study
from worldprobe.core.subject import Subject
from worldprobe.core.task_loss import Loss
from worldprobe.errors import InputError, checked_count, checked_seed
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.subjects.baselines import baseline_control

# A smaller network gets three twins, and a larger one gets one.
_SMALL_NETWORK = 1_000_000
# The report's charts hold whole numbers exactly only up to about this.
_LATEST_CHECKPOINT = 10**15


@cpu_by_default
def examine(
    network: Any,
    inputs: Any,
    truth: Mapping[str, Any] | Iterable[str] | str,
    *,
    loss: Loss | None = None,
    transition: Transition | None = None,
    across: Mapping[str, Any] | Iterable[str] | str | None = None,
    spans: Mapping[str, Any] | None = None,
    places: Any = None,
    text: str | None = None,
    template: str | None = None,
    answer: str | None = None,
    baselines: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    mask: Any = None,
    groups: Any = None,
    split: Any = None,
    time: Any = None,
    sites: Iterable[int | str] | int | str | None = None,
    axes: Mapping[str, str] | None = None,
    seed: int = 0,
    untrained: Callable[[], nn.Module] | None = None,
    twins: int | None = None,
    controls: bool = True,
    experiments: Iterable[str] | str = "all",
    further: Mapping[str, Callable[..., Any]] | None = None,
    claims: Mapping[str, Claim] | None = None,
    checkpoint: int | None = None,
    at: str | None = None,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> Results | DryRun:
    """Does `network` hold each target of `truth`, where, and does it use it?

    The same call resumes. If the network or the data has changed, it sets the earlier run aside and measures afresh.

    Args:
        network: A `torch.nn.Module`, a model from `load_model`, or a hub id.
        inputs: A tensor or array with a row for each of n examples, or a tuple, dict or loader of them. A language
            model or an encoder takes texts or images. They may also be a DataFrame, a Hugging Face dataset or a
            `Dataset`.
        truth: What is true of each example, by name: numbers (n,), vectors (n, k), classes, or a `Target`, as for
            angles and for truth at each step. For a table or a `Dataset`, the names alone.
        loss: A function of (outputs, truth) that says how wrong the outputs are, as (n,) or (n, steps). It is needed to
            test use.
        transition: A function of (truth, one step's inputs) that gives the truth after that step. It is needed for
            `lawful`.
        across: Labels of conditions for each example or each step, as in {"room": rooms}, or the names of columns or
            targets. It is needed for `general`.
        spans: Named places in the texts, each as characters (start, end) for every text. Each is scanned beside the
            last token.
        places: For truth at some places of a text and not at each token: a regular expression, or for each text
            the characters (start, end) of each place.
        text: In a table, the column of texts.
        template: In a table, a prompt with slots for columns, such as "{city} is in". Each slot becomes a span.
        answer: In a table, the column of what the model should say next, or a template of it. It makes the loss.
        baselines: Features of your own by name, each (n, k) or (n, steps, k). `beyond_inputs` must lead them too.
        out: The run's folder. By default it is a new one under `runs/`.
        mask: (n, steps), True at the steps to score. By default those are all but padding. The network does not get it.
        groups: A label for each example. Examples with one label stay in one split, and count as one in intervals.
            Groups are taken to be independent, so `range(n)` declares that the examples are.
        split: "train", "validation", "test" or "unused" for each example. By default 60%, 15% and 25% are drawn.
        time: A number or a date for each example, if they were recorded one after another. They are then split by
            blocks of time.
        sites: The names or patterns of the submodules, variables or layers to read. By default they are found by
            running the network.
        axes: For any site whose axes cannot be measured, their names in order: "examples", "steps", "units" or
            "places".
        seed: Fixes the split, the probes and the controls.
        untrained: A function that builds the network afresh, for its untrained twins. By default a copy initialises
            itself again.
        twins: How many untrained twins are drawn at first: by default 3, or 1 from a million parameters on.
        controls: Whether the controls are run. Without them, the claims that need one are not run.
        experiments: Some of "decode", "locate", "erase", "swap", "shape", "transfer", "tuning", "splice", "match" and
            "drive", or of `further`.
        further: Experiments of your own by name, each a function of (context, log).
        claims: `Claim`s of your own by name, which are judged and shown like the standard ones.
        checkpoint: The network's step of training, by which `compare` draws curves over training.
        at: Where a text or an image is read: at its "last" token or as the "mean". An encoder also has "first" and
            "all".
        device: For a model that is given by name: "cpu", "cuda", "cuda:N" or "mps". By default it is the best one
            present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision of a model that is given by name, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.
        scheduler: The address of a Dask scheduler, whose workers then share a language model's capture.
        dry_run: Only print and return what would be read, and what that would cost. No probe is fitted.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report. With `dry_run`, a
        `DryRun`.

    Examples:
        >>> results = wp.examine(net, X, {"position": Y}, loss=loss, out="runs/net")
        >>> results.verdicts["position_decodable"]["verdict"]
        'supported'
    """
    seed = checked_seed(seed)
    if checkpoint is not None:
        checkpoint = checked_count("checkpoint", checkpoint, least=0, most=_LATEST_CHECKPOINT)
    if not isinstance(baselines or {}, Mapping):
        raise InputError('Give the baselines by name, as in baselines={"counts": counts}.')
    if not controls and (baselines or twins or untrained):
        raise InputError("`baselines`, `twins` and `untrained` are controls. Leave them out, or controls=False.")
    given = GivenExamples(inputs, truth, loss, spans, groups, split, time, across).from_columns(text, template, answer)
    data: dict[str, Any] = {
        "mask": mask,
        "groups": given.groups,
        "split": given.split,
        "time": given.time,
        "spans": given.spans,
        "places": places,
        "sites": sites,
        "untrained": untrained,
        "at": at,
        "axes": axes,
        "table": inputs,
    }
    loading: dict[str, Any] = {
        "device": device,
        "device_map": device_map,
        "dtype": dtype,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "scheduler": scheduler,
    }
    with subject_and_examples(network, given.inputs, given.truth, seed=seed, **data, **loading) as (subject, examples):
        subject.checkpoint = checkpoint
        settings = {"seed": seed, "controls": bool(controls), "revision": revision, "dtype": subject._dtype_name}
        study = examine_study(
            "examine",
            examples,
            loss=given.loss,
            controls=_controls(subject, examples, twins, baselines or {}) if controls else {},
            lacks=None if controls else WITHOUT_CONTROLS,
            transition=transition,
            across=conditions_of(given.across, inputs, examples),
            tests_dynamics=True,
            experiments=further,
            claims=claims,
            clusters="blocks of time" if time is not None else "examples" if groups is None else "groups",
            settings=settings | {"checkpoint": subject.checkpoint},
            describe=lambda _: {"examples": examples_record(examples) | inputs_and_loss(examples.inputs, given.loss)},
        )
        study = with_span_controls(study, subject)
        require_sites_with_steps(subject, study.dataset())
        if dry_run:
            return planned(study, subject, seed, study.choose(experiments))
        if out is None:
            key = digest(study.settings, subject.identity, examples.key)
            out = Path("runs", f"examine-{subject_label(subject)}-{key[:6]}")
        run_study(
            study, subject, Path(out), seed, study.choose(experiments), "give fewer `sites` or examples", replaces=True
        )
    return write_report(out)


def network_controls(subject: Subject, twins: int | None) -> dict[str, Control]:
    if twins is None:
        twins = 3 if subject.record["parameters"] < _SMALL_NETWORK else 1
    return {name: control for name, control in standard_controls(twins).items() if name != "embeddings"}


def _controls(
    subject: Subject, examples: Dataset, twins: int | None, baselines: Mapping[str, Any]
) -> dict[str, Control]:
    controls = network_controls(subject, twins)
    for name, values in baselines.items():
        title = f"baseline {name}"
        controls[title] = baseline_control(title, *checked_baseline(name, values, examples), subject)
    return controls


def examples_record(examples: Dataset) -> dict[str, Any]:
    """`content` covers the inputs and the truth, so that `compare` can tell the runs on the same examples."""
    targets = [
        {"name": name, "kind": target.kind, "per_step": target.per_step, "shape": list(target.values.shape)}
        for name, target in examples.truth.items()
    ]
    counts = {split: int((examples.split == split).sum()) for split in ("train", "validation", "test")}
    content = content_key([examples.inputs, examples.truth, examples.mask])
    kept_whole = {"has_groups": examples._groups is not None, "has_time": examples._time is not None}
    spans = {"spans": list(examples.spans)} if examples.spans else {}
    return {"targets": targets, "split": counts, "content": content} | kept_whole | spans
