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
from worldprobe.api.run import default_folder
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
    """Test whether a network's activations encode known quantities, where, and whether its outputs depend on them.

    Each quantity in `truth` is a *target*. A linear probe for it is fitted at each *site*, which is a place in the
    network such as a submodule's output. The probe is compared with *controls*, such as the same network with random
    weights, which is called a *twin*. With a `loss`, the target is also erased and swapped while the network runs. Each
    question is a *claim*, such as `position_decodable`, and gets a verdict: "supported", "not supported",
    "inconclusive" or "not run".

    The results and an HTML report are written to a folder. Repeat a call to resume it. If the network or the data has
    changed, the earlier results are moved aside and everything is measured again.

    Args:
        network: A `torch.nn.Module`, a model from `load_model`, or a hub id.
        inputs: A tensor or array with a row for each of n examples, or a tuple, dict or `DataLoader` of them. A
            language model or an encoder takes a list of texts or images. A DataFrame, a Hugging Face dataset or a
            worldprobe `Dataset` may hold the inputs and the truth together.
        truth: A dict from each target's name to its true values: numbers (n,), vectors (n, k) or class labels (n,).
            Wrap the values in a `Target` for an angle, or for a value at each step of a sequence. If `inputs` holds the
            values, give only their names.
        loss: A function of (the network's outputs, a dict of true values) that returns each example's loss, with shape
            (n,) or (n, steps). Without it, whether the network uses a target is not tested.
        transition: The world's rule, as a function of (the truth, one step's inputs) that returns the truth after that
            step. The claim `lawful` needs it.
        across: A condition's label for each example or step, as in {"room": rooms}, or the names of columns or targets
            that hold such labels. The claim `general` then fits a probe in some conditions and tests it in the others.
        spans: Parts of the texts at which to probe, besides the last token. It maps each part's name to a range of
            characters (start, end), or a word, for every text.
        places: For a target that has values at some places in a text, and not at every token: a regular expression that
            matches those places, or for each text a list of their characters (start, end).
        text: If `inputs` is a table, the name of the column of texts.
        template: If `inputs` is a table, a prompt that is filled from its columns, such as "{city} is in". Each slot
            becomes one of the `spans`.
        answer: If `inputs` is a table, the column, or a template, of what the model should say next. It takes the place
            of `loss`.
        baselines: A dict of features of your own, each (n, k) or (n, steps, k). For the claim `beyond_inputs`, a probe
            on the network must also beat a probe on each of them.
        out: The run's folder. By default it is a new one under `runs/`.
        mask: (n, steps), True at the steps to score. By default those are all but padding. The network does not get it.
        groups: A label for each example. Examples with the same label stay in one split, and count as one in the
            intervals. Different groups are taken to be independent, so `range(n)` declares that all examples are.
        split: "train", "validation", "test" or "unused" for each example. By default 60%, 15% and 25% are drawn.
        time: A number or a date for each example, if the examples were recorded one after another. They are then split
            into blocks of time, and not at random.
        sites: The names or patterns of the submodules, variables or layers to read. By default they are found by
            running the network.
        axes: Only for a site whose tensor's axes cannot be found by running the network. It maps the site to the names
            of its axes in order, each "examples", "steps", "units" or "places", as in {"rnn": "steps examples units"}.
        seed: The seed of the split, the probes and the controls.
        untrained: A function that returns the same architecture with new random weights, for the untrained controls. By
            default the network is copied, and the copy's weights are initialised again.
        twins: How many untrained networks are compared at first. More are added if the result is close. The default is
            3, or 1 for a network with a million parameters or more.
        controls: Whether the controls are run. Without them, the claims that need one are not run.
        experiments: Which experiments to run. "decode" fits the probes, and "locate" maps where a target is held.
            "erase" and "swap" test its use. "shape", "transfer" and "tuning" describe its geometry. "splice", "match"
            and "drive" test how it changes from step to step. The names in `further` may be given too.
        further: A dict of experiments of your own, each a function of (a `Context`, a `MeasurementLog`).
        claims: A dict of `Claim`s of your own, which are judged and shown like the standard ones.
        checkpoint: How many steps the network has been trained for. `compare` draws curves over training by it.
        at: Which tokens of a text or an image are read: the "last", or the "mean" over them. An encoder also has
            "first", and "all", which is the mean with the special tokens included.
        device: Where a model that is given by name runs: "cpu", "cuda", "cuda:N" or "mps". By default it is the best
            device present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision of a model that is given by name, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.
        scheduler: The address of a Dask scheduler. Its workers then share the forward passes of a language model.
        dry_run: If True, only print and return the sites that would be probed, and what the run would cost.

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
            out = default_folder(study, subject, examples.key)
        run_study(
            study, subject, Path(out), seed, study.choose(experiments), "give fewer `sites` or examples", replaces=True
        )
    return write_report(out)


def network_controls(subject: Subject, twins: int | None) -> dict[str, Control]:
    """Returns the standard controls, with as many twins as suit the network's size unless `twins` says."""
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
    """Describes the examples for `run.json`. By the hash `content`, `compare` finds runs on the same examples."""
    targets = [
        {"name": name, "kind": target.kind, "per_step": target.per_step, "shape": list(target.values.shape)}
        for name, target in examples.truth.items()
    ]
    counts = {split: int((examples.split == split).sum()) for split in ("train", "validation", "test")}
    content = content_key([examples.inputs, examples.truth, examples.mask])
    kept_whole = {"has_groups": examples._groups is not None, "has_time": examples._time is not None}
    spans = {"spans": list(examples.spans)} if examples.spans else {}
    return {"targets": targets, "split": counts, "content": content} | kept_whole | spans
