"""A PyTorch module as the subject of a study."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset, rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.sites import Intervention, changed_rows
from worldprobe.core.steps import Steps, even_parts, last_steps
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, as_list, require_known
from worldprobe.store.activations import SiteName
from worldprobe.subjects.features import Features, InputEncoder, inputs_so_far, places_in, with_softmax
from worldprobe.subjects.module.calls import Caller
from worldprobe.subjects.module.choice import MOST_SITES, default_sites, named_sites, thinned
from worldprobe.subjects.module.survey import survey_network
from worldprobe.subjects.module.taps import Tap, watching
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.twins import built_twin, drawn_twin, undrawn_note

log = logging.getLogger("worldprobe")

# What all submodules together may give out in one pass.
_BATCH_NUMBERS = 2**25
_MOST_EXAMPLES = 1_024
_NOBODY = -1


class ModuleSubject(Subject):
    """Its sites are those of its submodules that `sites` names, or a choice of them. Use it while it is `borrowed`.

    `examples` has tensors as its inputs. `untrained` builds a twin, in place of the network's own initialisation.
    """

    def __init__(
        self,
        network: nn.Module,
        examples: Dataset,
        sites: Sequence[str] | str | None = None,
        untrained: Callable[[], nn.Module] | None = None,
    ) -> None:
        survey = survey_network(network, examples.inputs, len(examples), examples.mask)
        self.name, self.steps, self.notes = type(network).__name__, survey.steps, list[str]()
        self._call, self._taps, self._output_tap = survey.call, survey.taps, survey.outputs
        self._build, self._inputs = untrained, examples.inputs
        self._batch_size = max(2, min(_BATCH_NUMBERS // max(1, survey.numbers), _MOST_EXAMPLES))
        self._twins: dict[int, Subject] = {}
        self.device, self.dtype = self._call.like.device, self._call.like.dtype
        self.tolerance = 1e-3 if self.dtype.itemsize >= 4 and self.device.type == "cpu" else 5e-2
        if sites is not None:
            self.sites = named_sites(survey, as_list(sites))
        else:
            self.sites = thinned(usual := default_sites(survey))
            if len(usual) > MOST_SITES:
                self._note(f"Of {len(usual)} likely sites, {MOST_SITES} are read. Name others with `sites`.")
        if not self.sites:
            raise InputError(f"{self.name} gives no tensor of numbers with a row for each example, so it has no site.")
        if self._call.steps_first:
            self._require_examples_first(len(examples))
        self._note_what_edits_miss()

    def _require_examples_first(self, count: int) -> None:
        if self.steps and self.steps > count:
            raise InputError(
                f"The network takes its steps first, and there seem to be {count} examples of {self.steps} steps. "
                "Give the inputs and the truth as (examples, steps, ...). They are turned for the network."
            )
        self.notes.append("The network takes its steps first, so its inputs are turned for it.")

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.warning("%s", text)

    def _note_what_edits_miss(self) -> None:
        network = self._call.network
        taps = [self._taps[str(site)] for site in self.sites]
        whole = [
            tap.name for tap in taps if isinstance(network.get_submodule(tap.module), nn.RNNBase) and tap.state is None
        ]
        if whole:
            self.notes.append(
                f"An edit to {', '.join(whole)} changes what it gives out, and does not carry on to its later steps. "
                "That takes an nn.RNN, nn.GRU or nn.LSTM that runs one way over the examples' steps."
            )

    @cached_property
    def key(self) -> dict[str, Any]:
        network = self._call.network
        return {"weights": content_key([repr(network), network.state_dict()]), "sites": list(self.sites)}

    @property
    def record(self) -> dict[str, Any]:
        taps = [self._taps[str(site)] for site in self.sites]
        parameters = sum(weight.numel() for weight in self._call.network.parameters())
        readings = {tap.name: _reading(tap) for tap in taps}
        return super().record | {"parameters": parameters, "readings": readings, "notes": self.notes}

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """A dataset of steps has only the sites that have steps."""
        is_per_step = isinstance(dataset.inputs, Steps)
        return [site for site in super().sites_of(dataset) if self._taps[str(site)].has_steps or not is_per_step]

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(self._batch_size)
        return even_parts(torch.arange(len(dataset)), self._batch_size)

    def costs(self, dataset: Dataset) -> Costs:
        """As if each weight were used once at each step."""
        examples = dataset.inputs.examples if isinstance(dataset.inputs, Steps) else dataset
        operations = 2 * self.record["parameters"] * len(examples) * (self.steps or 1)
        widths = [self._taps[str(site)].pooling.width for site in self.sites_of(dataset)]
        return Costs(operations) + Costs.of_probing(len(dataset), widths or [1])

    def _owners(self, dataset: Dataset, examples: Dataset, tap: Tap, position: int | str | None) -> Tensor:
        """(examples, steps): the row of the dataset that each state belongs to, or `_NOBODY`."""
        rows = torch.arange(len(dataset))
        if isinstance(dataset.inputs, Steps):
            place = dataset.inputs.example.unique(return_inverse=True)[1]
            return torch.full((len(examples), self.steps or 1), _NOBODY).index_put((place, dataset.inputs.step), rows)
        if not tap.has_steps:
            return rows[:, None]
        chosen = torch.ones(len(rows), self.steps or 1, dtype=torch.bool) if dataset.mask is None else dataset.mask
        if isinstance(position, int):
            order = chosen.cumsum(dim=1) - 1
            chosen = chosen & (order == (position if position >= 0 else chosen.sum(dim=1, keepdim=True) + position))
        elif position is not None:
            require_known("position", position, ["read"], ", other than a step's number")
            chosen = chosen if tap.looks_ahead else torch.arange(chosen.shape[1]) == last_steps(chosen)[:, None]
        return rows[:, None].where(chosen, _NOBODY)

    def _read(self, dataset: Dataset, taps: Sequence[Tap]) -> dict[SiteName, Tensor]:
        examples = places_in(dataset)[0]
        owners = {tap.name: self._owners(dataset, examples, tap, "read").to(self.device) for tap in taps}
        sums = {tap.name: torch.zeros(len(dataset), tap.pooling.width, device=self.device) for tap in taps}
        counts = {tap.name: torch.zeros(len(dataset), device=self.device) for tap in taps}

        def keep(tap: Tap, states: Tensor, first: int) -> Tensor:
            owner = _within(owners[tap.name], tap, states, first)
            rows = owner[owner != _NOBODY]
            maps = states.flatten(0, 1) if len(rows) == owner.numel() else states[owner != _NOBODY]
            sums[tap.name].index_add_(0, rows, tap.pooling.rows(maps).to(self.device))
            counts[tap.name] += rows.bincount(minlength=len(dataset))
            return states

        with torch.no_grad(), watching(self._call.network, taps, len(examples), keep, is_editing=False):
            self._call(examples.inputs)
        if missed := [name for name, count in counts.items() if not count.all()]:
            raise InputError(f"The site {missed[0]} does not run for every example and real step. Name other `sites`.")
        return {
            name: total.div_(counts[name][:, None]) if counts[name].max() > 1 else total for name, total in sums.items()
        }

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        return self._read(dataset, [self._taps[str(site)] for site in self.sites_of(dataset)])

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        """What the network itself returns. At the position "read", an intervention changes the states that are read."""
        examples, edits = places_in(dataset)[0], []
        for site, change in interventions:
            require_known("site", site.layer, self._taps, f" in {self.name}")
            tap = self._taps[str(site.layer)]
            edits.append((tap, self._owners(dataset, examples, tap, site.position).to(self.device), change))

        def edit(tap: Tap, states: Tensor, first: int) -> Tensor:
            for _, owners, change in (one for one in edits if one[0] is tap):
                owner = _within(owners, tap, states, first)
                if (chosen := owner != _NOBODY).any():
                    new = tap.pooling.changed(states[chosen], partial(changed_rows, change, rows=owner[chosen]))
                    states = states.index_put((chosen,), new)
            return states

        # cuDNN has no gradient for a recurrent layer in evaluation mode.
        with (
            torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled and not torch.is_grad_enabled()),
            watching(self._call.network, list(dict.fromkeys(tap for tap, *_ in edits)), len(examples), edit, True),
        ):
            return self._call(examples.inputs)

    def untrained(self, seed: int) -> Subject:
        if seed not in self._twins:
            # Derived, since the user's own network is likely to have been drawn from a small seed.
            own_seed, network = derive_seed(seed, "untrained"), self._call.network

            def run(other: nn.Module) -> Any:
                return replace(self._call, network=other)(rows_of(self._inputs, [0, 1]))

            drawn, undrawn = (
                (built_twin(network, self._build, own_seed, run), [])
                if self._build
                else drawn_twin(network, own_seed, run)
            )
            if undrawn:
                self._note(undrawn_note(undrawn))
            self._twins[seed] = self._on(replace(self._call, network=drawn))
        return self._twins[seed]

    def _on(self, call: Caller) -> "ModuleSubject":
        twin = object.__new__(ModuleSubject)
        vars(twin).update(vars(self), _call=call, _twins={}, name=f"{self.name} (untrained)", checkpoint=None)
        vars(twin).pop("key", None)
        return twin

    @cached_property
    def _history(self) -> Subject:
        parts = self._inputs if isinstance(self._inputs, Mapping) else {0: self._inputs}
        encoders = {name: InputEncoder(part, self.steps) for name, part in parts.items()}
        looks_ahead = any(self._taps[str(site)].looks_ahead for site in self.sites)
        compute = partial(inputs_so_far, encoders, looks_ahead)
        return Features("inputs", {"looks_ahead": looks_ahead}, lambda data: compute(self.with_steps(data)), self)

    def history(self) -> Subject:
        return self._history

    def with_steps(self, dataset: Dataset) -> Dataset:
        """With a mask, if the network turns out to have steps that nothing else shows."""
        if self.steps is None or dataset.mask is not None or isinstance(dataset.inputs, Steps):
            return dataset
        return dataset.replace(mask=torch.ones(len(dataset), self.steps, dtype=torch.bool))

    @cached_property
    def _outputs(self) -> Subject | None:
        if (tap := self._output_tap) is None:
            return None
        shape = tap.pooling.shape
        whole = replace(tap, pooling=Pooling(shape, widest=2**62), state=None)

        def compute(dataset: Dataset) -> Tensor:
            examples, place, _ = places_in(dataset)
            rows = (
                self._read(dataset, [whole])[tap.name]
                if tap.has_steps
                else self._read(examples, [whole])[tap.name][place]
            )
            return with_softmax(rows.unflatten(1, shape))

        return Features("outputs", self.key, compute, self)

    def outputs(self) -> Subject | None:
        return self._outputs


def _within(owners: Tensor, tap: Tap, states: Tensor, first: int) -> Tensor:
    """The part of `owners` that these `states` (examples, steps, ...) cover."""
    part = owners[:, first : first + states.shape[1]]
    if part.shape != states.shape[:2] or (tuple(states.shape[2:]) or (1,)) != tap.pooling.shape:
        raise InputError(
            f"The site {tap.name} changes its shape from batch to batch: {len(owners)} examples give "
            f"{tuple(states.shape)}, where each step had {tap.pooling.shape}. Give a mask, or name other `sites`."
        )
    return part.to(states.device)


def _reading(tap: Tap) -> str:
    """How a site becomes a row, in words."""
    shape = " x ".join(map(str, tap.pooling.shape))
    pooled = "" if tap.pooling.is_whole else f", averaged to a grid of {' x '.join(map(str, tap.pooling.grid))}"
    steps = " at each step, which sees later ones" if tap.looks_ahead else " at each step" if tap.has_steps else ""
    return f"{shape} units{pooled}{steps}"
