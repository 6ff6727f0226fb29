"""What a study reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change, RowChanges
from worldprobe.analysis.inputs import as_floats
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.step_inputs import StepInputs
from worldprobe.core.layouts import Layout, Place, layouts_by_trial
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.steps import Steps, even_parts
from worldprobe.errors import InputError, require_known
from worldprobe.keys import digest
from worldprobe.machine.progress import progress
from worldprobe.store.activations import Activations, SiteName, Store, load_activations

_BATCH_ROWS = 1_024
_BATCH_STEPS = 1_536
_SAMPLE_ROWS = 8

Resume = Callable[[Tensor, Sequence[Change]], Any]
"""From some rows' numbers (m,) and a change for each of them, to the outputs, with their gradient."""


class _Watch(RowChanges):
    """Changes nothing. For each of `count` rows, it keeps the `sums` (count, d) of the states and their `visits`."""

    def __init__(self, count: int) -> None:
        self.sums = torch.zeros(count, 1)
        self.visits = torch.zeros(count)

    def __len__(self) -> int:
        return len(self.visits)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        if not self.visits.any():
            self.sums = torch.zeros(len(self), states.shape[1])
        self.sums.index_add_(0, rows.cpu(), torch.as_tensor(states).detach().float().cpu())
        self.visits.index_add_(0, rows.cpu(), torch.ones(len(rows)))
        return states


class Subject:
    """Give it a `key`, its `sites` and `read`. All else has a default, or is a control that it may lack.

    `key` tells it from other subjects, as a hash of its weights would. It is a string, or a dict that JSON can hold.

    Examples:
        >>> class Squares(wp.Subject):
        ...     key, sites = "squares, version 1", ["plain", "squared"]
        ...
        ...     def read(self, dataset):
        ...         return {"plain": dataset.inputs, "squared": dataset.inputs**2}
        >>> wp.run(wp.Study("room", data), Squares(), out="runs/subject").verdicts["position_decodable"]["site"]
        'plain'
    """

    key: Any
    sites: Sequence[SiteName]
    name = "A subject"
    device = torch.device("cpu")
    dtype = torch.float32
    tolerance = 1e-4  # How far a row may move between two readings, as a share of its norm.
    reads_any_step = False  # Whether truth about a whole example may be sought at each step, and not only at its end.
    checkpoint: int | None = None  # Its step of training.
    earlier: Sequence["Subject"] = ()  # Earlier checkpoints, which are measured beside it.

    def read(self, dataset: Dataset) -> Mapping[Any, Any]:
        """An array (len(dataset), d) for each site."""
        raise NotImplementedError

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        """Returns the outputs for each example, under the `interventions`.

        In a dataset of steps, they change those steps.
        """
        raise InputError(f"{self.name} cannot be intervened on. Give a subject that has `run`.")

    def read_edited(
        self, dataset: Dataset, sites: Sequence[SiteName], interventions: Sequence[Intervention]
    ) -> Mapping[SiteName, Tensor] | None:
        """The rows (len(dataset), d) of these `sites` under the `interventions`, or None if it cannot give them.

        By default they are what further interventions see in a `run`.
        """
        watches = {site: _Watch(len(dataset)) for site in sites}
        watching = [Intervention(Site(site, "read"), watch) for site, watch in watches.items()]
        self.run(dataset, [*interventions, *watching])
        if not all(watch.visits.all() for watch in watches.values()):
            return None
        return {site: watch.sums / watch.visits[:, None] for site, watch in watches.items()}

    def carried_sites(self) -> Sequence[SiteName]:
        """Returns the sites from which the next step is computed.

        They need not be among the `sites` that are scanned.
        """
        return ()

    def looks_ahead(self, site: SiteName) -> bool:
        """Whether the states of a step at this `site` depend on later steps' inputs."""
        return False

    def _feeds_itself(self, site: SiteName) -> bool:
        """Whether an edit at one step of this `site` may change the site's own states at another."""
        return True

    def steps_at(self, dataset: Dataset, span: str | None) -> Tensor | None:
        """A mask (len(dataset), steps) of the tokens in this `span`, or with None of all tokens.

        A subject that gives it is edited in every token of a span. Any other is edited where the span is read.
        """
        return None

    def _run_each(self, dataset: Dataset, trials: Sequence[Sequence[Intervention]]) -> Iterator[Any]:
        """`run` under each set of interventions, for a subject that can share work among them."""
        return (self.run(dataset, interventions) for interventions in trials)

    def _resumed(self, dataset: Dataset, site: Site) -> Resume:
        """Returns the function by which an intervention is trained.

        A subject may keep all that comes before the `site`.
        """
        return lambda rows, change: self.run(dataset.take(rows), [Intervention(site, change)])

    def untrained(self, seed: int) -> "Subject | None":
        """Returns a twin: the same architecture with freshly drawn weights. It is None if there can be none."""
        return None

    def _release(self) -> None:
        """A twin may give up its weights, if it can draw them again."""

    def embeddings(self) -> "Subject | None":
        """Returns the control that reads the inputs before the network has worked on them, or None."""
        return None

    def history(self) -> "Subject | None":
        """Returns the control that reads the inputs that the network has been given so far, or None."""
        return None

    def sample_input(self, dataset: Dataset) -> Tensor | None:
        """Some numbers (len(dataset), k) of each row's own input, such as its latest step, or None if it has none.

        They are planted as a target, which a probe on `history` must recover. Find them without `history`.
        """
        return None

    def outputs(self) -> "Subject | None":
        """Returns the control that reads the network's outputs and their softmax, or None."""
        return None

    def output_layouts(self, examples: Dataset) -> dict[Place, Layout]:
        """Where each tensor that `run` returns has the examples, and the steps of their mask."""
        return layouts_by_trial(lambda rows: self.run(examples.take(rows)), len(examples), examples.mask)

    def step_inputs(self, examples: Dataset) -> StepInputs | None:
        """Where the `examples` have their steps, if it can run inputs that were cut at a step and joined to others."""
        return None

    def cover_outputs(self, read: Mapping[Place, bool]) -> None:
        """Hears which outputs a loss reads, and of each whether it reads more steps than the last.

        `outputs` must then hold those, as it does already if it holds all that `run` returns.
        """

    def blind_spot(self, dataset: Dataset) -> str | None:
        """What its sites miss, if it chose them itself. A target that none of them holds may be held there."""
        return None

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def identity(self) -> dict[str, Any]:
        """What a run's folder compares, to tell whether it is of this subject."""
        return dict(self.key) if isinstance(self.key, Mapping) else {"key": self.key}

    @property
    def record(self) -> dict[str, Any]:
        """What a run's record says of it."""
        return {"name": self.name} | self.identity

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """The sites at which this dataset is read."""
        for site in dataset.sites or ():
            require_known("site", site, self.sites, f" in {self.name}")
        return list(dataset.sites or self.sites)

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        """The row numbers that are read, and stored, together."""
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(max(1, _BATCH_STEPS // dataset.inputs.examples.mask.shape[1]))
        return even_parts(torch.arange(len(dataset)), _BATCH_ROWS)

    def read_batch(self, dataset: Dataset, number: int, rows: Tensor) -> dict[SiteName, Tensor]:
        """Returns the states of these `rows` at each site, as float32 (len(rows), d)."""
        found = self.read(dataset.take(rows))
        states = {}
        for site in self.sites_of(dataset):
            require_known("site", site, found, f" in what {self.name} read")
            states[site] = as_floats(found[site], f"The site {site}").to("cpu", torch.float32, copy=True).contiguous()
            if states[site].ndim != 2 or len(states[site]) != len(rows):
                shape = tuple(states[site].shape)
                raise InputError(
                    f"The site {site} has shape {shape} for {len(rows)} rows. Read it as (rows, features)."
                )
        return states

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        """Reads the `dataset` into a folder whose name starts with `prefix`.

        What is there is kept if a batch still holds.
        """
        key = digest(self.key, dataset._inputs_key)
        store = Store(prefix.with_name(f"{prefix.name}-{key[:8]}"), key, is_ours=True)
        return self._stored(dataset, store, prefix.name, dataset.at)

    def _stored(self, dataset: Dataset, store: Store, label: str, method: str) -> Activations:
        batches = self.batches(dataset)
        store.begin(dataset.rows, self.sites_of(dataset), len(batches), method)
        if (held := next(filter(store.has, range(len(batches))), None)) is not None:
            store.verify(held, batches[held], self.read_batch(dataset, held, batches[held]), self.tolerance)
        with progress(f"Reading {label}", len(batches)) as advance:
            for number, rows in enumerate(batches):
                if not store.has(number):
                    store.write(number, rows, self.read_batch(dataset, number, rows))
                advance(1)
        return load_activations(store.folder)

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """What it computes for a few rows, each (m, d). A run resumes only while that stays the same."""
        states = self.read_batch(dataset, 0, spread_rows(len(dataset)))
        return {str(site): values for site, values in states.items()}

    def costs(self, dataset: Dataset) -> Costs:
        """Returns the costs of reading and probing the `dataset`. By default those of its own passes are left out."""
        return Costs.of_probing(len(dataset), self._widths(dataset))

    def _widths(self, dataset: Dataset) -> list[int]:
        """The widths of the sites at which the `dataset` is read."""
        return [states.shape[1] for states in self.sample(dataset).values()] or [1]

    def _edited_pass(self, examples: Dataset, sites: Sequence[SiteName], in_all_steps: bool) -> Costs:
        """The costs, if known, of one more pass to the outputs with an edit at a typical one of the `sites`."""
        return Costs()

    def neurons(self) -> Iterator[tuple[str, Tensor]]:
        """Named sets of weights (neurons, d) by which its neurons read or write the states at its sites."""
        return iter(())


class _WithDefaults(Subject):
    """Stands for an object that is no `Subject`, and has the defaults for all that the object lacks."""

    def __init__(self, given: Any) -> None:
        self._given = given
        for name, default in vars(Subject).items():
            if not name.startswith("__") and not isinstance(default, property) and hasattr(given, name):
                setattr(self, name, getattr(given, name))

    def __getattr__(self, name: str) -> Any:
        """Fetches `key`, `sites` and the object's own members only when asked, since a key may load a model."""
        if name == "_given":  # A copy is asked for its members before it has any.
            raise AttributeError(name)
        return getattr(self._given, name)

    @property
    def identity(self) -> dict[str, Any]:
        return self._given.identity if hasattr(self._given, "identity") else super().identity

    @property
    def record(self) -> dict[str, Any]:
        return self._given.record if hasattr(self._given, "record") else super().record


def as_subject(given: Any) -> Subject:
    """Returns a `Subject` for any object that has `key`, `sites` and `read`."""
    return given if isinstance(given, Subject) else _WithDefaults(given)


def has_run(subject: Subject) -> bool:
    """Whether it has a `run` of its own, in place of the default that only refuses."""
    return getattr(subject.run, "__func__", None) is not Subject.run


class EditMissed(Exception):
    """A subject did not make an edit as it was asked to. The message is the obstacle to a verdict."""


def states_or_miss(
    subject: Subject, dataset: Dataset, sites: Sequence[SiteName], edits: Sequence[Intervention] = ()
) -> dict[SiteName, Tensor]:
    """The float32 states (len(dataset), d) of the `sites` under the `edits`, on the subject's device.

    It raises `EditMissed` if the subject cannot give them.
    """
    if (found := subject.read_edited(dataset, sites, edits)) is None:
        raise EditMissed("the subject's `run` does not make its edits in every row")
    return {site: torch.as_tensor(found[site]).detach().float().to(subject.device) for site in sites}


def read_or_miss(
    subject: Subject, dataset: Dataset, sites: Sequence[SiteName], edits: Sequence[Intervention] = ()
) -> dict[SiteName, Tensor]:
    """The states that `states_or_miss` gives, on the CPU."""
    return {site: states.cpu() for site, states in states_or_miss(subject, dataset, sites, edits).items()}


def spread_rows(count: int) -> Tensor:
    """A few row numbers, from the first to the last."""
    return torch.linspace(0, count - 1, _SAMPLE_ROWS, dtype=torch.float64).long().unique()
