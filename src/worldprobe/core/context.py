"""What an experiment works from: the model and its controls, and the activations and scans that they share."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, get_args

from torch import Tensor

from worldprobe.core.controls import Control, ControlFunction, Controlled, NoTwin, Role, untrained
from worldprobe.core.dataset import Dataset
from worldprobe.core.roles import role_of
from worldprobe.core.scan import Fits, Scan, Search, Task, scan_targets, search_for
from worldprobe.core.subject import Subject, as_subject
from worldprobe.errors import InputError, require_known
from worldprobe.store.activations import Activations, SiteName
from worldprobe.store.files import folder_name

if TYPE_CHECKING:
    from worldprobe.core.study import Study

Shared = TypeVar("Shared")
Result = TypeVar("Result")


class Observations(Dataset):
    """A dataset with the `activations` that one condition gives for it. Get one from `Condition.read`.

    Examples:
        >>> def size(context, log):
        ...     seen = context.model.read().where(split="test")
        ...     states = seen.states(seen.activations.sites[0])
        ...     log.add_value("norm", float(states.norm(dim=1).mean()), rows=len(states))
        >>> study = wp.Study("mine", data, experiments={"size": size}, claims={})
        >>> wp.run(study, X, out="runs/observations").measurements["n"].tolist()
        [100]
    """

    def __init__(self, dataset: Dataset, activations: Activations, labels: Mapping[str, Any]) -> None:
        # The dataset is checked already, and a study's own kind of dataset may have further parts.
        for name, part in vars(dataset).items():
            setattr(self, name, part)
        self.activations = activations
        self.labels = labels

    def take(self, rows: Any) -> Self:
        """The rows with these numbers, or those that a mask marks, with their activations."""
        part = super().take(rows)
        part.activations = self.activations.take(self._places_of(part))
        return part

    def states(self, site: SiteName) -> Tensor:
        """Returns the states at this `site`, with shape (rows, units)."""
        return self.activations[site]

    def scan(self, probe: str | Search = "ridge") -> dict[str, Scan]:
        """Probes every site for each target, and returns the scans by the targets' names."""
        return scan_targets(self.activations, self, probe, self.labels)


class Condition:
    """The model or a control. A method's `dataset` is one of the study's by name, and by default its first.

    A control has its `role`, and a `description` for sentences. The model's role is None.

    Examples:
        >>> def best_sites(context, log):
        ...     for condition in context.conditions:
        ...         log.add("r2", condition.scan("position").score(), **condition.labels)
        >>> study = wp.Study("mine", data, experiments={"best": best_sites}, claims={})
        >>> wp.run(study, X, out="runs/condition").measurements["condition"].tolist()
        ['model', 'shuffled']
    """

    def __init__(self, context: "Context", name: str, subject: Subject, control: ControlFunction | None = None) -> None:
        self.name = name
        self.role: Role | None = control.role if isinstance(control, Control) else None
        self._no_twin: NoTwin | None = None
        self._context = context
        self._given = subject
        self._control = control
        self._applied: dict[str, tuple[Subject, Dataset] | None] = {}
        self._observations: dict[tuple[str, int | str | None], Observations] = {}
        self._scans: dict[Hashable, Scan] = {}

    def _apply(self, dataset: str | None) -> Any:
        name = dataset or self._context.first_dataset
        if name not in self._applied:
            pair = (self._given, self._context.dataset(name))
            try:
                controlled = self._control(*pair) if self._control else pair
            except NoTwin as refusal:
                self._no_twin = refusal
                controlled = None
            self._applied[name] = controlled and (as_subject(controlled[0]), controlled[1])
        return self._applied[name]

    @property
    def subject(self) -> Any:
        """The study's subject, or what the control has made of it."""
        return self._apply(None)[0] if self._control else self._given

    @property
    def description(self) -> str:
        """The words that stand for it in a sentence."""
        if isinstance(self._control, Control) and self._control.description:
            return self._control.description
        return "the same network untrained" if self.role == "twin" else f"the {self.name.removeprefix('the ')}"

    @property
    def labels(self) -> dict[str, Any]:
        """The labels that tell its measurements from those of the other conditions."""
        checkpoint = self.subject.checkpoint
        return {"condition": self.name} | ({} if checkpoint is None else {"checkpoint": checkpoint})

    def dataset(self, dataset: str | None = None) -> Dataset:
        """The study's dataset, as the control has changed it."""
        return self._apply(dataset)[1]

    def _reads_like(self, other: "Condition", dataset: str) -> bool:
        subject, data = self._apply(dataset)
        theirs = other._apply(dataset)
        return theirs is not None and subject is theirs[0] and data._inputs_key == theirs[1]._inputs_key

    def read(self, dataset: str | None = None, step: int | str | None = None) -> Observations:
        """Returns the `dataset` with its activations. Conditions with the same subject and inputs share one capture.

        With a `step`, each example is read at that step, unless the subject reads only whole examples.
        A name in its place is one of the dataset's `positions`. The outputs are still those after the whole text.
        """
        name = dataset or self._context.first_dataset
        context = self._context
        if (name, step) not in self._observations:
            subject, data = self._apply(name)
            if isinstance(step, str):
                rows = data if self.role == "outputs" else data.at_position(step)
            else:
                rows = data if step is None or not subject.reads_any_step else data.at_step(step)
            capture = (id(subject), rows._inputs_key)
            if capture not in context._captures:
                first = next(one for one in [*context.conditions, self] if self._reads_like(one, name))
                place = step if isinstance(step, str) else f"step{step}"
                words = [*first.labels.values(), name, *([] if rows is data else [place])]
                context._captures[capture] = subject.capture(rows, capture_prefix(context, *words))
            activations = context._captures[capture]
            if data.permutation is not None:
                activations = activations.take(data.permutation)
            # An edit at "read" must reach the position at which these states were read.
            seen = rows if isinstance(step, str) else data
            self._observations[name, step] = Observations(seen, activations, self._labels_at(step))
        return self._observations[name, step]

    def _labels_at(self, step: int | str | None) -> dict[str, Any]:
        return self.labels | ({} if step is None else {"position" if isinstance(step, str) else "steps": step})

    def scan(
        self, target: str | None = None, dataset: str | None = None, probe: str = "ridge", step: int | str | None = None
    ) -> Scan:
        """Returns the scan of `target`, by default the first, with one of the study's probes. It is fitted only once.

        `step` is as for `read`.
        """
        context = self._context
        name = dataset or dataset_name(context, target)
        target = target or next(iter(self.dataset(name).truth), "")
        require_known("target", target, self.dataset(name).truth, f" in the dataset {name}")
        if (name, step, probe, target) not in self._scans:
            search = search_for(context._probes.get(probe, probe), context.seed)
            # Conditions that differ only in their truth share a decomposition.
            alike = [
                one
                for one in dict.fromkeys([*context.conditions, self])
                if self._reads_like(one, name) and one.dataset(name).permutation is self.dataset(name).permutation
            ]
            tasks: dict[Any, Task] = {
                (one, each): Task(one.dataset(name), each) for one in alike for each in one.dataset(name).truth
            }
            fits = Fits(self.read(name, step).activations, tasks, search, partial(self._leader, name, step))
            for one, each in tasks:
                one._scans[name, step, probe, each] = Scan(fits, (one, each), one._labels_at(step))
        return self._scans[name, step, probe, target]

    def _leader(self, dataset: str, step: int | str | None, target: str) -> Scan:
        """The model's scan of the `target`, or this condition's own if only it has that target."""
        model = self._context.models[-1]
        return (model if target in model.dataset(dataset).truth else self).scan(target, dataset, step=step)


class Context(Generic[Shared]):
    """Given to each experiment, and to each claim. `shared` is the study's own.

    Examples:
        >>> def size(context, log):
        ...     log.add_value("training_rows", int(context.model.dataset().train.sum()), rows=400)
        >>> study = wp.Study("mine", data, experiments={"size": size}, claims={})
        >>> wp.run(study, X, out="runs/context").measurements["value"].tolist()
        [240.0]
    """

    def __init__(self, study: "Study", subject: Subject, store: Path, seed: int) -> None:
        self.seed = seed
        self.shared: Shared = study.shared
        self.outcome: Any = None  # What an experiment has returned, while its claims are judged.
        if any(one.checkpoint is None for one in subject.earlier):
            raise InputError("An earlier subject has no `checkpoint`. Set it to its step of training.")
        self.models = [Condition(self, "model", one) for one in (*subject.earlier, subject)]
        self.model = self.models[-1]  # The one that the verdicts are about.
        self.first_dataset: str = next(iter(study.datasets))
        self._study = study
        self._store = store
        self._probes = study.probes
        self._captures: dict[tuple[int, str], Activations] = {}
        self._cache: dict[Hashable, Any] = {}
        self._further_twins: list[Condition] = []

    def dataset(self, name: str) -> Dataset:
        """Returns the study's dataset of that `name`, with the run's seed and before any control has changed it."""
        given = self._study.dataset(name)
        return self.once(lambda: given if given.seed == self.seed else given.replace(seed=self.seed), (Dataset, name))

    @cached_property
    def _given_controls(self) -> list[Condition]:
        """All of the study's controls, whether they apply to this subject or not."""
        subject = self.models[-1].subject
        return [Condition(self, name, subject, control) for name, control in self._study.controls.items()]

    @cached_property
    def controls(self) -> dict[str, Condition]:
        """The study's controls that apply to this subject, by name."""
        applying = [condition for condition in self._given_controls if condition._apply(None) is not None]
        has_twin = any(condition.role == "twin" for condition in applying)
        for condition in applying:
            if not isinstance(condition._control, Control):
                condition.role = role_of(self.models[-1]._apply(None), condition._apply(None), has_twin)
        if (refusal := twin_refusal(self)) and not any(condition.role == "twin" for condition in applying):
            logging.getLogger("worldprobe").warning("There is no untrained twin. %s", refusal)
        return {condition.name: condition for condition in applying}

    def with_role(self, role: Role) -> list[Condition]:
        """The controls that have this `role`, in the study's order."""
        require_known("role", role, get_args(Role))
        return [condition for condition in self.controls.values() if condition.role == role]

    @property
    def conditions(self) -> list[Condition]:
        """The model, and then its controls."""
        return [*self.models, *self.controls.values()]

    def once(self, compute: Callable[[], Result], key: Hashable) -> Result:
        """Returns the result of `compute()`. It is called only the first time that any experiment gives this `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]


# What follows is what the package's own experiments need of a context and its conditions.


def study_of(context: Context) -> "Study":
    return context._study


def targets_of(context: Context) -> list[str]:
    """The targets that the standard experiments measure, whether they are given for each step or for each example."""
    return list(context._study._targets)


def dataset_name(context: Context, target: str | None) -> str:
    """The name of the dataset that has the `target`, or else that of the first."""
    return context._study._targets.get(target or "", context.first_dataset)


def target_datasets(context: Context) -> list[str]:
    """The names of the datasets that the standard experiments read."""
    return list(dict.fromkeys(context._study._targets.values()))


def data_of(condition: Condition, target: str) -> Dataset:
    """The dataset that has the `target`, as the `condition` has changed it."""
    return condition.dataset(dataset_name(condition._context, target))


def observations_of(condition: Condition, target: str, step: int | str | None = None) -> Observations:
    """What the `condition` reads in the dataset that has the `target`. `step` is as for `Condition.read`."""
    return condition.read(dataset_name(condition._context, target), step)


def study_examples(context: Context, otherwise: Dataset | None = None) -> Dataset:
    """The one dataset that the study was given, with all its truth. With several, it is `otherwise` or the first."""
    return context._study._examples or otherwise or context.dataset(context.first_dataset)


def capture_prefix(context: Context, *words: object) -> Path:
    """The start of the path of a folder in the run, for the capture that these `words` name."""
    return context._store / folder_name("-".join(map(str, words)))


def applied(condition: Condition, dataset: str) -> Controlled:
    """The subject and the data that the `condition` makes of this `dataset`, or None if it does not apply to that."""
    return condition._apply(dataset)


def read_by_both(one: Condition, other: Condition) -> Iterator[tuple[Observations, Observations]]:
    """Each pair of observations that the two conditions have made so far of the same rows."""
    for place, theirs in other._observations.items():
        ours = one._observations.get(place)
        if ours is not None and ours.numbers.equal(theirs.numbers):
            yield ours, theirs


def about_checkpoint(context: Context, model: Condition) -> Context:
    """The same context, with an earlier checkpoint as its `model`. The two share all of their work."""
    earlier = copy.copy(context)
    earlier.model = model
    earlier.controls = context.controls
    return earlier


def with_other_truth(context: Context, change: Callable[[Dataset], Dataset]) -> Context:
    """A context whose datasets have had a `change` to their truth alone. The two share their captures."""
    study = context._study._with_datasets(change)
    other: Context = Context(study, context.models[-1].subject, context._store, context.seed)
    other._captures = context._captures
    return other


def twin_refusal(context: Context) -> NoTwin | None:
    """The error with which the subject refused to draw a twin, if it did."""
    return next((condition._no_twin for condition in context._given_controls if condition._no_twin), None)


def required_twins(context: Context) -> list[Condition]:
    """The study's own twins. If it has none, `NoTwin` is raised, and the claim that asked is not run."""
    if twins := context.with_role("twin"):
        return twins
    raise twin_refusal(context) or NoTwin('The run has no control with the role "twin" that applies to this subject.')


def further_twins(context: Context) -> list[Condition]:
    """The twins that claims have drawn so far, beyond the study's own."""
    return context._further_twins


def draw_further_twin(context: Context, number: int, deepest: int | None) -> Condition | None:
    """A twin beyond the study's own, if the subject can draw one. It is read no deeper than the layer `deepest`."""
    first = required_twins(context)[0]
    controls = context._study.controls

    def control(subject: Subject, dataset: Dataset) -> Controlled:
        _, data = controls[first.name](subject, dataset) or (subject, dataset)
        if deepest is not None:
            data = data.replace(sites=[site for site in subject.sites_of(data) if int(site) <= deepest])
        return untrained(subject, data, number)

    name = f"{first.name} {number}"
    while name in controls:
        name += "'"
    draw = partial(Condition, context, name, context.models[-1].subject, Control(control, "twin"))
    twin = context.once(draw, (untrained, number, deepest))
    if twin._apply(None) is None or twin.subject is first.subject:
        return None
    first.subject._release()
    context._further_twins.append(twin)
    return twin
