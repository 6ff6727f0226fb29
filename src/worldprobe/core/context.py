"""What an experiment works from: the model and its controls, and the activations and scans that they share."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from torch import Tensor

from worldprobe.core.controls import Control, untrained
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Fits, Scan, Search, Task, scan_targets, search_for
from worldprobe.core.subject import Subject, as_subject
from worldprobe.errors import InputError, require_known
from worldprobe.store.activations import Activations, SiteName
from worldprobe.store.files import folder_name

Shared = TypeVar("Shared")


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

    activations: Activations
    labels: Mapping[str, Any]

    def take(self, rows: Any) -> Self:
        """The rows with these numbers, or those that a mask marks, with their activations."""
        part = super().take(rows)
        part.activations = self.activations.take(self._places_of(part))
        return part

    def states(self, site: SiteName) -> Tensor:
        """(n, d)."""
        return self.activations[site]

    def scan(self, probe: str | Search = "ridge") -> dict[str, Scan]:
        """For each target."""
        return scan_targets(self.activations, self, probe, self.labels)


class Condition:
    """The model or a control. A method's `dataset` is one of the study's by name, and by default its first.

    Examples:
        >>> def best_sites(context, log):
        ...     for condition in context.conditions:
        ...         log.add("r2", condition.scan("position").score(), **condition.labels)
        >>> study = wp.Study("mine", data, experiments={"best": best_sites}, claims={})
        >>> wp.run(study, X, out="runs/condition").measurements["condition"].tolist()
        ['model', 'shuffled']
    """

    def __init__(self, context: "Context", name: str, subject: Subject, control: Control | None = None) -> None:
        self.name = name
        self._context, self._given, self._control = context, subject, control
        self._applied: dict[str, tuple[Subject, Dataset] | None] = {}
        self._observations: dict[str, Observations] = {}
        self._scans: dict[Hashable, Scan] = {}

    def _apply(self, dataset: str | None) -> Any:
        name = dataset or self._context.first_dataset
        if name not in self._applied:
            pair = (self._given, self._context.dataset(name))
            controlled = self._control(*pair) if self._control else pair
            self._applied[name] = controlled and (as_subject(controlled[0]), controlled[1])
        return self._applied[name]

    @property
    def subject(self) -> Any:
        """The study's subject, or what the control has made of it."""
        return self._apply(None)[0] if self._control else self._given

    @property
    def labels(self) -> dict[str, Any]:
        """Those that tell its measurements from the other conditions'."""
        checkpoint = self.subject.checkpoint
        return {"condition": self.name} | ({} if checkpoint is None else {"checkpoint": checkpoint})

    def dataset(self, dataset: str | None = None) -> Dataset:
        """The study's dataset, as the control has changed it."""
        return self._apply(dataset)[1]

    def _reads_like(self, other: "Condition", dataset: str) -> bool:
        (subject, data), theirs = self._apply(dataset), other._apply(dataset)
        return theirs is not None and subject is theirs[0] and data._inputs_key == theirs[1]._inputs_key

    def read(self, dataset: str | None = None) -> Observations:
        """Conditions with the same subject and inputs share one capture, which is named after the first of them."""
        name, context = dataset or self._context.first_dataset, self._context
        if name not in self._observations:
            subject, data = self._apply(name)
            capture = (id(subject), data._inputs_key)
            if capture not in context._captures:
                first = next(one for one in [*context.conditions, self] if self._reads_like(one, name))
                prefix = context._store / folder_name("-".join(map(str, [*first.labels.values(), name])))
                context._captures[capture] = subject.capture(data, prefix)
            activations = context._captures[capture]
            self._observations[name] = observations = Observations.__new__(Observations)
            vars(observations).update(vars(data), labels=self.labels)
            observations.activations = activations if data.permutation is None else activations.take(data.permutation)
        return self._observations[name]

    def scan(self, target: str | None = None, dataset: str | None = None, probe: str = "ridge") -> Scan:
        """Of `target`, by default the first, with one of the study's probes. It is fitted once, whoever asks."""
        context = self._context
        name = dataset or context._dataset_of(target)
        target = target or next(iter(self.dataset(name).truth), "")
        require_known("target", target, self.dataset(name).truth, f" in the dataset {name}")
        if (name, probe, target) not in self._scans:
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
            fits = Fits(self.read(name).activations, tasks, search)
            for one, each in tasks:
                one._scans[name, probe, each] = Scan(fits, (one, each), one.labels)
        return self._scans[name, probe, target]


class Context(Generic[Shared]):
    """Given to each experiment, and to each claim. `shared` is the study's own.

    Examples:
        >>> def size(context, log):
        ...     log.add_value("training_rows", int(context.model.dataset().train.sum()), rows=400)
        >>> study = wp.Study("mine", data, experiments={"size": size}, claims={})
        >>> wp.run(study, X, out="runs/context").measurements["value"].tolist()
        [240.0]
    """

    def __init__(self, study: Any, subject: Subject, store: Path, seed: int) -> None:
        self.seed = seed
        self.shared: Shared = study.shared
        self.outcome: Any = None  # What an experiment has returned, while its claims are judged.
        if any(one.checkpoint is None for one in subject.earlier):
            raise InputError("An earlier subject has no `checkpoint`. Set it to its step of training.")
        self.models = [Condition(self, "model", one) for one in (*subject.earlier, subject)]
        self.model = self.models[-1]  # The one that the verdicts are about.
        self.first_dataset: str = next(iter(study.datasets))
        self._study, self._store, self._probes = study, store, study.probes
        self._captures: dict[tuple[int, str], Activations] = {}
        self._cache: dict[Hashable, Any] = {}

    def dataset(self, name: str) -> Dataset:
        """The study's own, before any control."""
        given = self._study.dataset(name)
        return self.once(lambda: given if given.seed == self.seed else given.replace(seed=self.seed), (Dataset, name))

    @property
    def _targets(self) -> list[str]:
        """Those of the first dataset, whether it has them for each step or for each example."""
        return list(self._study._targets)

    def _dataset_of(self, target: str | None) -> str:
        return self._study._targets.get(target, self.first_dataset)

    @cached_property
    def controls(self) -> dict[str, Condition]:
        """Those that apply to this subject."""
        every = [Condition(self, name, self.model.subject, control) for name, control in self._study.controls.items()]
        return {condition.name: condition for condition in every if condition._apply(None) is not None}

    @property
    def conditions(self) -> list[Condition]:
        """The model, and then its controls."""
        return [*self.models, *self.controls.values()]

    def _about(self, model: Condition) -> Self:
        """The same context, with an earlier checkpoint as its `model`. The two share all of their work."""
        earlier = copy.copy(self)
        earlier.model, earlier.controls = model, self.controls
        return earlier

    def _further_twin(self, number: int, deepest: int | None) -> Condition | None:
        """One beyond the study's own, if the subject can draw another. Only the claim that asks for it sees it."""

        def control(subject: Subject, dataset: Dataset) -> Any:
            dataset = self._study.controls["untrained"](subject, dataset)[1]
            if deepest is not None:
                dataset = dataset.replace(sites=[site for site in subject.sites_of(dataset) if int(site) <= deepest])
            return untrained(subject, dataset, number)

        first, name = self.controls["untrained"].subject, f"untrained {number}"
        newest = self.models[-1].subject
        twin = self.once(lambda: Condition(self, name, newest, control), (untrained, number, deepest))
        if twin._apply(None) is None or twin.subject is first:
            return None
        first._release()
        return twin

    def once(self, compute: Callable[[], Any], key: Hashable) -> Any:
        """Experiments share what is computed under one `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]
