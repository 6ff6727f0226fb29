"""The experiments and claims about dynamics, for any study whose targets have steps."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.behaviour import loss_key
from worldprobe.core.claims import Claim, Evidence
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.coherence import FurtherScores, coherence
from worldprobe.core.dynamics.detours import Detours, Driver
from worldprobe.core.dynamics.histories import Histories, SplicedRows, Unsuited
from worldprobe.core.dynamics.lawfulness import on_detours
from worldprobe.core.dynamics.pairing import Pairing
from worldprobe.core.dynamics.persistence import persistence
from worldprobe.core.dynamics.rule import Rule, Transition
from worldprobe.core.dynamics.splicing import SplicedHistories
from worldprobe.core.dynamics.tokens import token_scores
from worldprobe.core.experiment import Experiment
from worldprobe.core.fingerprints import content_key
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.estimates import splicing_costs
from worldprobe.core.subject import EditMissed
from worldprobe.core.task_loss import Loss
from worldprobe.errors import InputError

HistoriesOf = Callable[[Context], Histories]


class _Kind(NamedTuple):
    statement: str
    experiment: str
    needs_a_reading: bool


_KINDS = {
    "persistent": _Kind("An edit of {} at one step still governs the outputs some steps later.", "splice", True),
    "coherent": _Kind("Histories that end with the same {} go on alike, and others do not.", "match", False),
    "lawful": _Kind("The {} that is read moves by the world's rule.", "drive", True),
}
_RULE = 2
_NO_TRANSITION = "a `transition`, given to {}, which says how the truth moves from one step to the next"


def for_each_target(targets: Iterable[str], test: Callable[[str], Evidence]) -> dict[str, Evidence]:
    """A test that does not suit the study is not run, and its evidence says what it needs."""
    found = {}
    for target in targets:
        try:
            with torch.no_grad():
                found[target] = test(target)
        except Unsuited as lack:
            found[target] = Evidence([], str(lack))
        except EditMissed as miss:
            found[target] = Evidence([], f"states that can be read and edited at one step, but {miss}")
    return found


def _pairing(context: Context, histories: HistoriesOf) -> Pairing:
    """Returns the study's one pairing of histories. If none can be made, the same error is raised each time."""

    def attempt() -> Pairing | Unsuited:
        try:
            return Pairing(histories(context))
        except Unsuited as lack:
            return lack

    if isinstance(found := context.once(attempt, Pairing), Unsuited):
        raise found
    return found


def splice(
    histories: HistoriesOf, targets: Sequence[str], context: Context, log: MeasurementLog
) -> dict[str, Evidence]:
    log = log.under(**context.model.labels)
    return for_each_target(targets, lambda target: persistence(context, _pairing(context, histories), target, log))


def match(
    histories: HistoriesOf,
    targets: Sequence[str],
    context: Context,
    log: MeasurementLog,
    further: FurtherScores | None = None,
) -> dict[str, Evidence]:
    log = log.under(**context.model.labels)
    return for_each_target(targets, lambda target: coherence(_pairing(context, histories), target, log, further))


def _evidence(needs_a_reading: bool, target: str, context: Context) -> Evidence:
    evidence = context.outcome[target]
    return if_decodable(context, target, evidence) if needs_a_reading else evidence


def dynamics_claims(targets: Iterable[str], lacks: Mapping[str, str] | None = None) -> dict[str, Claim]:
    """The claims that rest on `splice`, `match` and `drive`. `lacks` says what some kinds of claim would need."""
    return {
        f"{target}_{name}": Claim(
            kind.statement.format(target),
            partial(_evidence, kind.needs_a_reading, target),
            kind.experiment,
            lacks=(lacks or {}).get(name),
            rule=_RULE,
        )
        for target in targets
        for name, kind in _KINDS.items()
    }


@dataclass(frozen=True)
class _OnSequences:
    """The experiments for a network that takes sequences, with the user's `loss` and `transition` if there are any."""

    targets: Sequence[str]
    loss: Loss | None
    transition: Transition | None

    @property
    def key(self) -> Sequence[str]:
        """What the user's functions do is in the key that `check` returns."""
        return self.targets

    def _histories(self, context: Context) -> SplicedHistories:
        return context.once(lambda: SplicedHistories(context, self.loss), SplicedHistories)

    def _rule(self, context: Context) -> Rule | None:
        transition = self.transition
        return transition and context.once(lambda: Rule(transition, self._histories(context)), Rule)

    def _detours(self, context: Context) -> Detours:
        rule = self._rule(context)
        assert rule is not None
        return context.once(lambda: Driver(self._histories(context), rule).detours(), Detours)

    def check_loss(self, context: Context) -> str:
        return "" if self.loss is None else loss_key(context, self.loss)

    def check(self, context: Context) -> str:
        """A faulty transition is refused here, before any work. It is known by the routes that it leads to."""
        with suppress(Unsuited):
            return content_key([self.check_loss(context), self.transition and self._detours(context)])
        return self.check_loss(context)

    def splice(self, context: Context, log: MeasurementLog) -> dict[str, Evidence]:
        return splice(self._histories, self.targets, context, log)

    def match(self, context: Context, log: MeasurementLog) -> dict[str, Evidence]:
        def further(
            alike: SplicedRows, unlike: SplicedRows, target: str, log: MeasurementLog
        ) -> tuple[dict[str, Estimate], list[str]]:
            return token_scores(self._histories(context), self._rule(context), alike, unlike, target, log)

        return match(self._histories, self.targets, context, log, further)

    def drive(self, context: Context, log: MeasurementLog) -> dict[str, Evidence]:
        return for_each_target(
            self.targets, lambda target: on_detours(self._histories(context), self._detours(context), target, log)
        )


def dynamics_of(
    examples: Dataset | Mapping[str, Dataset],
    loss: Loss | None,
    transition: Transition | None,
    no_loss: str,
    taken: Collection[str],
    call: str = "wp.examine",
) -> tuple[dict[str, Experiment], dict[str, Claim]]:
    """The experiments and claims for targets that have steps. `no_loss` says what a claim needs without a `loss`.

    An experiment gives way to one of the user's own whose name is among those `taken`. The user gives a
    `transition` to the `call`.
    """
    truth = examples.truth if isinstance(examples, Dataset) else {}
    targets = [name for name, target in truth.items() if target.per_step]
    if transition is not None and not callable(transition):
        raise InputError(f"The transition is a {type(transition).__name__}. Give a function of (truth, inputs).")
    if transition is not None and not targets:
        raise InputError("A transition needs truth for each step. Give it as Target(values, per_step=True).")
    if not targets:
        return {}, {}
    tests = _OnSequences(targets, loss, transition)
    experiments = {
        "splice": Experiment(tests.splice, costs=splicing_costs, check=tests.check_loss),
        "match": Experiment(tests.match, check=tests.check),
        "drive": Experiment(tests.drive, check=tests.check),
    }
    lacks = {
        name: f"the standard experiment {kind.experiment}, whose name one of your own has taken"
        for name, kind in _KINDS.items()
        if kind.experiment in taken
    }
    if loss is None:
        lacks["persistent"] = no_loss
    if transition is None:
        lacks["lawful"] = _NO_TRANSITION.format(call)
    for kind in lacks:
        del experiments[_KINDS[kind].experiment]
    return experiments, dynamics_claims(targets, lacks=lacks)
