"""A study is a value: datasets, controls, experiments and claims."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from worldprobe.core.claims import Claim
from worldprobe.core.context import Context
from worldprobe.core.controls import ControlFunction, standard_controls
from worldprobe.core.dataset import Dataset
from worldprobe.core.experiment import Experiment
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Search
from worldprobe.core.standard import decode, standard_claims
from worldprobe.errors import InputError, as_list, checked_name, require_known

# A standard claim's name is its target's and a little more.
_LONGEST_CLAIM = 250


class Study:
    """`datasets` is one `Dataset`, or a mapping of names to them or to functions that make them when first needed.
    One dataset is named "data". Its truth for each step, if it has any, goes to another, which is named "steps".

    By default it has the standard `controls`, the experiment `decode`, and the standard `claims` on each target of the
    first dataset. A control or an experiment may be a bare function. Such a control's role is found from what it
    returns. `probes` maps names to searches, in place of "ridge" or "mlp".
    `clusters` is the word for what intervals leave out, and `shared` is anything that the experiments have in common.

    A folder takes only the run that has the same `settings` and `identity`. That is a mapping of sections of the run's
    record to their values, by default the datasets' keys. `describe(context)` adds to the record.

    Examples:
        >>> list(wp.Study("room", data, question="Does it know where it is?").claims)[:4]
        ['position_decodable', 'position_linear', 'position_learned', 'position_beyond_inputs']
    """

    def __init__(
        self,
        name: str,
        datasets: Dataset | Mapping[str, Dataset | Callable[[], Dataset]],
        *,
        question: str | None = None,
        controls: Mapping[str, ControlFunction] | None = None,
        experiments: Mapping[str, Experiment | Callable[[Context, MeasurementLog], Any]] | None = None,
        claims: Mapping[str, Claim] | None = None,
        probes: Mapping[str, Search] | None = None,
        clusters: str = "groups",
        shared: Any = None,
        settings: Mapping[str, Any] | None = None,
        identity: Mapping[str, Mapping[str, Any]] | None = None,
        describe: Callable[[Context], Mapping[str, Any]] | None = None,
    ) -> None:
        self.name = name
        self.clusters = clusters
        self.shared = shared
        self.question = question or f"What does it hold of {name}?"
        self._examples = datasets if isinstance(datasets, Dataset) else None
        self.datasets = _by_kind_of_truth(datasets) if isinstance(datasets, Dataset) else datasets
        if not isinstance(self.datasets, Mapping) or not self.datasets:
            raise InputError(f"The study {name} has no dataset. Give a Dataset, or a dict of them.")
        self._made: dict[str, Dataset] = {}
        self.controls: dict[str, ControlFunction] = dict(standard_controls() if controls is None else controls)
        self.experiments = {
            title: one if isinstance(one, Experiment) else Experiment(one)
            for title, one in ({"decode": decode} if experiments is None else experiments).items()
        }
        if claims is None:
            standard = standard_claims(self._targets, use=True) if "decode" in self.experiments else {}
            claims = {title: claim for title, claim in standard.items() if claim.experiment in self.experiments}
        self.claims = dict(claims)
        self.probes = dict(probes or {})
        self.settings = dict(settings or {})
        self.identity = identity
        self.describe = describe
        self._check()

    def _check(self) -> None:
        for title in self.claims:
            checked_name("claim", title, _LONGEST_CLAIM)
        for title in (*self.controls, *self.datasets):
            checked_name("control or dataset", title)
        for title in (self.name, *self.experiments):
            checked_name("study or experiment", title)
            if not re.fullmatch(r"\w[\w .-]*", title):
                raise InputError(f"{title!r} cannot name a file. Use letters, digits, spaces, dots and dashes.")
        if "model" in self.controls:
            raise InputError('"model" is the subject itself. Give the control another name.')
        for place, (title, claim) in enumerate(self.claims.items()):
            if not claim.lacks:
                require_known("experiment", claim.experiment, self.experiments, f" for the claim {title}")
            for other in claim.requires:
                require_known("earlier claim", other, list(self.claims)[:place], f" for {title} to require")

    def dataset(self, name: str | None = None) -> Dataset:
        """Returns the dataset of that `name`, by default the first. One that is given as a function is made once."""
        name = name or next(iter(self.datasets))
        if name not in self._made:
            require_known("dataset", name, self.datasets)
            self._made[name] = given() if callable(given := self.datasets[name]) else given
        return self._made[name]

    def _with_datasets(self, change: Callable[[Dataset], Dataset]) -> Self:
        """A copy in which each dataset has had that `change`."""
        changed = copy.copy(self)
        changed._made = {}
        if self._examples is None:
            changed.datasets = {name: lambda name=name: change(self.dataset(name)) for name in self.datasets}
        else:
            changed._examples = change(self._examples)
            changed.datasets = _by_kind_of_truth(changed._examples)
        return changed

    @cached_property
    def _targets(self) -> dict[str, str]:
        """The targets that the standard experiments measure, each with the name of its dataset."""
        if self._examples is None:
            return dict.fromkeys(self.dataset().truth, next(iter(self.datasets)))
        return {name: "steps" if target.per_step else "data" for name, target in self._examples.truth.items()}

    def choose(self, names: Iterable[str] | str, groups: Mapping[str, Sequence[str]] | None = None) -> list[str]:
        """Returns the experiments that these `names` stand for, in running order.

        A name may be one of the `groups`, or "all".
        """
        groups = {"all": list(self.experiments), **(groups or {})}
        known = [*self.experiments, *groups]
        names = as_list(names)
        for name in names or [""]:
            needs = [claim.lacks for claim in self.claims.values() if claim.experiment == name and claim.lacks]
            if needs and name not in known:
                raise InputError(f"The experiment {name} needs {needs[0]}.")
            require_known("experiment", name, known)
        wanted = {member for name in names for member in groups.get(name, [name])}
        return [name for name in self.experiments if name in wanted]

    def __repr__(self) -> str:
        return f"Study({self.name!r}, experiments {list(self.experiments)}, claims {list(self.claims)})"


def _by_kind_of_truth(examples: Dataset) -> dict[str, Dataset]:
    whole = {name: target for name, target in examples.truth.items() if not target.per_step}
    if len(whole) == len(examples.truth):
        return {"data": examples}
    return {"steps": examples.by_step()} | ({"data": examples.replace(truth=whole)} if whole else {})
