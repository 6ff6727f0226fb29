"""The general tests of dynamics, in the agent's imagination. A real frame would give the state away."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.claims import Claim, Evidence
from worldprobe.core.context import Condition, about_checkpoint
from worldprobe.core.dynamics.coherence import coherence
from worldprobe.core.dynamics.detours import Detours, Driver
from worldprobe.core.dynamics.histories import DrivableHistories, SplicedRows, Unsuited
from worldprobe.core.dynamics.lawfulness import in_imagination, on_detours
from worldprobe.core.dynamics.pairing import Pairing
from worldprobe.core.dynamics.persistence import persistence
from worldprobe.core.dynamics.rule import Rule, Transition
from worldprobe.core.dynamics.step_inputs import StepInputs, Tensors
from worldprobe.core.dynamics.study import dynamics_claims, for_each_target
from worldprobe.core.experiment import Experiment
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, changed_rows
from worldprobe.core.steps import even_parts
from worldprobe.papers.agent.experiments.conditions import AgentContext, Concepts, concept_truth, episode_numbers
from worldprobe.papers.agent.experiments.dreams import draw_moments
from worldprobe.papers.agent.experiments.swapping import judges_of, pooled
from worldprobe.store.activations import SiteName
from worldprobe.subjects.abilities import ImaginesFrames

_BATCH_SIZE = 64
_LONGEST_ROLLOUT = 15
_STATE = ("deter", "stoch")

_Test = Callable[[Concepts, AgentContext, MeasurementLog, str], Evidence]
"""Of one target, at the checkpoint that the context is about."""


class ImaginedHistories(DrivableHistories):
    """From its state at a recorded frame, the agent imagines what follows under the actions after another.

    Its outputs are the imagined frames, of which there is none for the step of the splice.
    """

    first_output = 1

    def __init__(self, concepts: Concepts, context: AgentContext) -> None:
        data = context.model.dataset()
        steps = torch.tensor(data.rows["episode_step"].to_numpy())
        truth = {name: data.truth[name] for name in concepts}
        super().__init__(context.model, data, truth, episode_numbers(data), steps)
        self._concepts = concepts
        self._context = context
        self._agent: ImaginesFrames = context.model.subject
        self._actions = torch.tensor(data.rows["action"].to_numpy())
        self._starts: dict[int, dict[str, Tensor]] = {}
        # For each episode and step, the action that led to its frame. A first step has none, and is never asked for.
        leading = torch.zeros(int(self.example.max()) + 1, int(steps.max()) + 1, dtype=torch.long)
        leading[self.example, steps] = self._actions.roll(1)
        self.inputs = StepInputs({0: leading}, axes={0: 1}, length=None, outputs=(), looks_ahead=False)

    def site_of(self, target: str) -> SiteName:
        return "deter"

    def sites_to_edit(self, target: str) -> list[SiteName]:
        return list(_STATE)

    def inputs_into(self, rows: Tensor) -> list[Tensor]:
        """A row's action comes after its frame."""
        return [self._actions[rows - 1]]

    def pasts(self, rows: Tensor) -> Tensor:
        """Episodes with the same actions may have shown other frames, so the state of the agent tells them apart."""
        return self._states(rows)["deter"].unique(dim=0, return_inverse=True)[1]

    def batches(self, count: int) -> Sequence[Tensor]:
        return even_parts(torch.arange(count), _BATCH_SIZE)

    def _states(self, rows: Tensor) -> dict[str, Tensor]:
        """Returns the states (m, d) of each carried site. They are cached, since few rows are asked for often."""
        if new := sorted(set(rows.tolist()) - self._starts.keys()):
            stored = self.model.read().activations.take(torch.tensor(new))
            states = {site: stored[site].float() for site in _STATE}
            self._starts |= {row: {site: states[site][at] for site in states} for at, row in enumerate(new)}
        return {site: torch.stack([self._starts[row][site] for row in rows.tolist()]) for site in _STATE}

    def held_at(self, rows: Tensor, sites: Sequence[SiteName]) -> dict[SiteName, Tensor]:
        return {site: states for site, states in self._states(rows).items() if site in sites}

    def _actions_after(self, rows: Tensor) -> Tensor:
        """Returns the actions that were taken from each of the `rows` (m,) on, with shape (horizon, m)."""
        return self._actions[rows + torch.arange(self.horizon)[:, None]]

    def run(self, splices: SplicedRows, edits: Sequence[Intervention] = ()) -> Tensor:
        """The pooled frames (m, 1 + horizon, k), of which the first is blank."""
        start = self._states(splices.earlier)
        for place, change in edits:
            start[str(place.layer)] = changed_rows(change, start[str(place.layer)], torch.arange(len(splices.earlier)))
        steps = range(1, 1 + self.horizon)
        frames = self._agent.imagine(start, self._actions_after(splices.later), steps, lambda _, states, __: states)
        pixels = [pooled(at_step) for at_step in frames]
        return torch.stack([torch.zeros_like(pixels[0]), *pixels], dim=1)

    def read(self, splices: SplicedRows, site: SiteName) -> Tensor:
        return self._imagined(splices.earlier, self._actions_after(splices.later), site)

    def read_routes(self, starts: Tensor, inputs: Tensors, is_real: Tensor, site: SiteName) -> Tensor:
        steps = (self.step[starts, None] + torch.arange(1, is_real.shape[1])).where(is_real[:, 1:], 0)
        return self._imagined(starts, inputs[0].gather(1, steps).T, site)[is_real]

    def _imagined(self, rows: Tensor, actions: Tensor, site: SiteName) -> Tensor:
        """(m, 1 + h, d): the `site` at the `rows` (m,), and in a rollout from each under the `actions` (h, m)."""
        start = self._states(rows)
        seen = [start[str(site)]]

        def watch(visited: str, states: Tensor, _: int) -> Tensor:
            seen.extend([states.float().cpu()] if visited == site else [])
            return states

        self._agent.imagine(start, actions, [1], watch)
        return torch.stack(seen, dim=1)

    def outputs(self, splices: SplicedRows) -> list[Tensor]:
        return [self.run(splices)]

    def output_words(self) -> str:
        return "imagined frames"

    @cached_property
    def _judged_truth(self) -> Mapping[str, Tensor]:
        return concept_truth(self._context, self._concepts)[0]

    def preferences(self, outputs: Any, later: Tensor, unrelated: Tensor, target: str) -> Tensor:
        """The loss is the squared error of what the swap's judge reads in the frames."""
        readings = judges_of(self._concepts, self._context)[target].predict(outputs.flatten(0, 1))

        def losses(rows: Tensor) -> Tensor:
            truth = self._judged_truth[target][self.following(rows, self.horizon)]
            return (readings.view_as(truth) - truth).square().mean(dim=2).T

        return torch.stack([losses(rows) for rows in unrelated.T]).mean(dim=0) - losses(later)


def _histories(concepts: Concepts, context: AgentContext) -> ImaginedHistories:
    return context.once(partial(ImaginedHistories, concepts, context), (ImaginedHistories, context.model))


def _pairing(concepts: Concepts, context: AgentContext) -> Pairing:
    return context.once(lambda: Pairing(_histories(concepts, context)), (Pairing, context.model))


def _splice(concepts: Concepts, context: AgentContext, log: MeasurementLog, target: str) -> Evidence:
    return persistence(context, _pairing(concepts, context), target, log)


def _match(concepts: Concepts, context: AgentContext, log: MeasurementLog, target: str) -> Evidence:
    return coherence(_pairing(concepts, context), target, log)


def _roll_out(concepts: Concepts, context: AgentContext, log: MeasurementLog, target: str) -> Evidence:
    histories = ImaginedHistories(concepts, context)
    histories.longest_horizon = _LONGEST_ROLLOUT
    is_known = concept_truth(context, concepts)[1]
    if not len(starts := draw_moments(histories.data, histories.data.test & is_known, histories.horizon)):
        raise Unsuited(f"test episodes of more than {histories.horizon} steps")
    return in_imagination(histories, starts, target, log)


def _drive(
    transition: Transition, concepts: Concepts, context: AgentContext, log: MeasurementLog, target: str
) -> Evidence:
    """Detours decide the claim. They count only exact readings, so the share on recorded actions stands beside them."""
    histories = _histories(concepts, context)
    # The routes follow from the recordings, so every checkpoint takes the same ones.
    detours = context.once(lambda: Driver(histories, Rule(transition, histories)).detours(), Detours)
    driven = on_detours(histories, detours, target, log)
    rolled_out = _roll_out(concepts, context, log.under(experiment="roll_out"), target)
    sentences = [
        driven.finding,
        "The agent imagines the detours, and sees the frames of the recorded routes",
        f"{rolled_out.finding}, under the recorded actions and by squared error",
    ]
    return replace(driven, finding=". ".join(sentences))


def _run(
    test: _Test, concepts: Concepts, each_checkpoint: bool, context: AgentContext, log: MeasurementLog
) -> dict[Condition, dict[str, Evidence]]:
    return {
        model: for_each_target(
            concepts, partial(test, concepts, about_checkpoint(context, model), log.under(**model.labels))
        )
        for model in (context.models if each_checkpoint else [context.model])
    }


def experiments(
    concepts: Concepts, each_checkpoint: bool, transition: Transition | None = None
) -> dict[str, Experiment]:
    """Each of the `concepts` is the name of a target too. Without `each_checkpoint`, only the newest is tested.

    A `transition` gets the truth and the actions (m,) that are taken there.
    """
    drive = _roll_out if transition is None else partial(_drive, transition)
    tests: dict[str, _Test] = {"splice": _splice, "match": _match, "drive": drive}
    return {
        name: Experiment(partial(_run, test, concepts, each_checkpoint), ["history"]) for name, test in tests.items()
    }


def _at_this_checkpoint(evidence: Callable[[AgentContext], Evidence], context: AgentContext) -> Evidence:
    own = copy.copy(context)
    own.outcome = context.outcome[context.model]
    return evidence(own)


def claims(targets: Iterable[str]) -> dict[str, Claim]:
    """The general claims, on what `experiments` has found at the checkpoint that is judged."""
    general = dynamics_claims(targets).items()
    return {title: replace(one, evidence=partial(_at_this_checkpoint, one.evidence)) for title, one in general}
