"""A language model as the subject of a study."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.streaming import only
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.steps import Steps, even_parts
from worldprobe.core.subject import Resume, Subject
from worldprobe.errors import InputError, require_known
from worldprobe.keys import digest
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.store.activations import Activations, SiteName, in_memory
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.features import Features, places_in, with_softmax
from worldprobe.subjects.language.capture import Capture, text_rows
from worldprobe.subjects.language.checking import tree_fault
from worldprobe.subjects.language.description import Description, describe, description_of
from worldprobe.subjects.language.exactness import require_exact_head
from worldprobe.subjects.language.generation import Prompt, continue_prompts, log_probabilities, next_logits
from worldprobe.subjects.language.loading import TOO_LARGE, check_device_map, load_source
from worldprobe.subjects.language.model import LanguageModel, check_layer, checked_layers
from worldprobe.subjects.language.neurons import neuron_weights
from worldprobe.subjects.language.precision import choose_dtype, is_coarse
from worldprobe.subjects.language.refusals import NOT_CAUSAL
from worldprobe.subjects.language.requests import ONWARD, Edit, shared_length
from worldprobe.subjects.language.resuming import Resumption
from worldprobe.subjects.language.sources import find_source
from worldprobe.subjects.language.steps import embeddings_so_far, every_logit, own_next_logits, read_steps, tokens_read
from worldprobe.subjects.language.tokens import Encoded, encode, own_text
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.language.weights import fingerprint, input_embeddings, logit_directions

Trials = Sequence[Sequence[Intervention]]
"""Sets of interventions on the same rows. In one call they share all that comes before a change."""

_WORKING_MEMORY = 2**29
_CHARACTERS_A_TOKEN = 4
_BATCH_TEXTS, _BATCH_LOGITS = 256, 512


class LanguageSubject(Subject):
    """Its sites are its layers. The model is loaded when it is first needed, after all that can be checked before."""

    def __init__(
        self,
        make: Callable[[], LanguageModel],
        name: str,
        shape: Description,
        device: torch.device,
        dtype: torch.dtype,
        scheduler: str | None = None,
    ) -> None:
        self._make, self._scheduler = make, scheduler
        self.name, self.shape, self.device, self.dtype = name, shape, device, dtype
        self.sites, self.width = range(shape.depth + 1), shape.width
        self._controls: dict[int, LanguageSubject] = {}
        self._scratch: Path | None = None
        self._last_layers: dict[str, Activations] = {}
        self.steps: int | None = None  # If truth is given for each token, `run` gives the logits after so many.

    @cached_property
    def lm(self) -> LanguageModel:
        return self._make()

    @property
    def network(self) -> torch.nn.Module:
        return self.lm.model

    @cached_property
    def key(self) -> dict[str, str]:
        return {"weights": fingerprint(self.lm), "vocabulary": digest(sorted(self.lm.tokenizer.get_vocab().items()))}

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return 5e-2 if is_coarse(self.lm) else 1e-4

    @property
    def record(self) -> dict[str, Any]:
        sizes = {"depth": self.lm.depth, "width": self.lm.width, "parameters": self.lm._blocks.base.num_parameters()}
        return {"name": self.lm.name, "revision": self.lm.revision} | sizes | self.key

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        return list(checked_layers(dataset.sites or self.sites, self.shape.depth))

    def untrained(self, seed: int) -> Subject:
        if seed not in self._controls:
            # Derived, since a user's own untrained model is likely to have been drawn from a small seed.
            own_seed = int(digest("untrained", seed)[:8], 16)
            twin: LanguageSubject = _Twin(
                lambda: untrained_twin(self.lm, own_seed, twin._scratch),
                *(f"{self.name} (untrained)", self.shape, self.device, self.dtype, self._scheduler),
            )
            self._controls[seed] = twin
        self._controls[seed].steps = self.steps
        return self._controls[seed]

    @cached_property
    def _features(self) -> dict[str, Subject]:
        inputs = Features("inputs", "inputs", lambda dataset: embeddings_so_far(self.lm, dataset), self)
        return {"embeddings": BagOfEmbeddings(self), "inputs": inputs, "outputs": _NextTokens(self)}

    def embeddings(self) -> Subject:
        return self._features["embeddings"]

    def history(self) -> Subject:
        return self._features["inputs"]

    def outputs(self) -> Subject:
        return self._features["outputs"]

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        """Few enough for their logits to fit in memory."""
        size = max(2, min(_BATCH_TEXTS, _BATCH_LOGITS // (self.steps or 1)))
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(size)
        return even_parts(torch.arange(len(dataset)), size)

    def _capture(self, dataset: Dataset, method: str = "auto") -> Capture:
        require_known("token to read", dataset.at, ("last", "mean"))
        rows, at = dataset.rows.assign(**text_rows(dataset.inputs)), dataset.at
        if "read" in dataset.spans:
            rows[["start", "end"]] = dataset.spans["read"]
            at = "span" if at == "mean" else "span end"
        return Capture(self.lm, rows, self.sites_of(dataset), at, method=method)

    def read(self, dataset: Dataset) -> Mapping[Any, Tensor]:
        if isinstance(dataset.inputs, Steps):
            return read_steps(self.lm, dataset, [int(layer) for layer in self.sites_of(dataset)])
        activations = self._capture(dataset, "plain").in_memory()
        return {layer: activations[layer] for layer in activations}

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        self._scratch = prefix.parent
        if isinstance(dataset.inputs, Steps):
            activations = super().capture(dataset, prefix)
        else:
            job, weights = self._capture(dataset), self.key["weights"]
            folder = prefix.with_name(f"{prefix.name}-{job.key(weights)[:8]}")
            activations = job.stored(folder, weights, prefix.name, self._scheduler, is_ours=True)
        if self.shape.depth in activations.sites:
            self._last_layers[dataset.replace(sites=None)._inputs_key] = activations
        return activations

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """Every layer, and the head's output too, since any of them can reach an answer."""
        states = super().sample(dataset.replace(sites=None))
        return states | {"logits": self.lm._blocks.logits(states[str(self.lm.depth)], False)[:, :1024].float().cpu()}

    def costs(self, dataset: Dataset) -> Costs:
        layers = self.sites_of(dataset)
        texts = dataset.inputs.examples.inputs if isinstance(dataset.inputs, Steps) else dataset.inputs
        ordered = sorted({own_text(text) for text in texts})
        # A prefix tree of characters needs no tokenizer.
        new = sum(
            len(text) - shared_length(before, text) for before, text in zip(["", *ordered], ordered, strict=False)
        )
        tokens = new / _CHARACTERS_A_TOKEN * int(layers[-1]) / self.shape.depth
        return self.token_costs(tokens) + Costs.of_probing(len(dataset), [self.shape.width] * len(layers))

    def token_costs(self, tokens: float) -> Costs:
        """The untrained twin needs no memory: where it does not fit beside the model, it runs from the disk."""
        return Costs(2 * self.shape.block_weights * tokens, memory=self.shape.size(self.dtype) + 2**30)

    def neurons(self) -> Iterator[tuple[str, Tensor]]:
        return neuron_weights(self.lm)

    def as_inputs(self, texts: Any, folder: Path = Path()) -> list[Any]:
        return list(texts)

    def count_tokens(self, texts: Sequence[str], room: int = 0) -> Iterator[int]:
        """Of each text in turn. One is refused if it leaves no `room` in the context."""
        return (len(text.tokens) for text in encode(self.lm, texts, room=room))

    def longest_phrase(self, phrases: Sequence[str]) -> int:
        """The most tokens that one of them takes within a text."""
        return max(map(len, self.lm.tokenizer(list(phrases), add_special_tokens=False)["input_ids"]))

    def require_head(self, fix: str) -> None:
        """Refuse a model that cannot generate or score exactly."""
        require_exact_head(self.lm, fix)

    def _prompts(self, dataset: Dataset, trials: Trials, room: int = 0) -> list[Prompt]:
        if isinstance(dataset.inputs, Steps):
            return [prompt for interventions in trials for prompt in self._prompts_by_step(dataset, interventions)]
        distinct = {repr(text): text for text in dataset.inputs}
        encoded = dict(zip(distinct, encode(self.lm, list(distinct.values()), room=room), strict=True))
        texts = [encoded[repr(text)] for text in dataset.inputs]
        return [
            Prompt(text.tokens, tuple(self._edit(one, dataset, row, text) for one in interventions))
            for interventions in trials
            for row, text in enumerate(texts)
        ]

    def _prompts_by_step(self, dataset: Dataset, interventions: Sequence[Intervention]) -> list[Prompt]:
        tokens, place, step = tokens_read(self.lm, dataset)
        edits: list[list[Edit]] = [[] for _ in tokens]
        for one in interventions:
            layer = check_layer(one.site.layer, self.shape.depth)
            for row, (at, position) in enumerate(zip(place.tolist(), step.tolist(), strict=True)):
                edits[at].append(Edit(layer, range(position, position + 1), one.change_for(row)))
        return [Prompt(own, tuple(made)) for own, made in zip(tokens, edits, strict=True)]

    def _edit(self, intervention: Intervention, dataset: Dataset, row: int, text: Encoded) -> Edit:
        layer, position = intervention.site
        length = len(text.tokens)
        if position == "read":
            span = tuple(dataset.spans["read"][row].tolist()) if "read" in dataset.spans else (0, len(text.text))
            whole = range(length) if dataset.at == "last" and "read" not in dataset.spans else text.positions(span)
            positions = whole[-1:] if dataset.at == "last" else whole
        elif isinstance(position, str):
            require_known("span", position, dataset.spans, " in the dataset")
            start, end = dataset.spans[position][row].tolist()
            positions = text.positions((start, len(text.text) if end == -1 else end))
            positions = range(positions.start, ONWARD) if end == -1 else positions
        elif position is None:
            positions = range(ONWARD)
        elif -length <= position < length:
            positions = range(position % length, position % length + 1)
        else:
            raise InputError(f"Row {row} has {length} tokens, and so no position {position}. Choose an earlier one.")
        return Edit(check_layer(layer, self.shape.depth), positions, intervention.change_for(row))

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Tensor:
        """The logits for the token after each text: (n, vocabulary). With `steps`, (n, steps, vocabulary)."""
        return next(self._run_each(dataset, [interventions]))

    def _run_each(self, dataset: Dataset, trials: Trials) -> Iterator[Tensor]:
        together = max(1, 4 * _BATCH_LOGITS // len(places_in(dataset)[0]) // (self.steps or 1))
        for start in range(0, len(trials), together):
            some = trials[start : start + together]
            prompts = self._prompts(dataset, some)
            logits = next_logits(self.lm, prompts) if self.steps is None else every_logit(self.lm, prompts, self.steps)
            yield from logits.tensor_split(len(some))

    def _resumed(self, dataset: Dataset, site: Site) -> Resume:
        prompts = self._prompts(dataset, [[Intervention(site, torch.clone)]])
        edited = [prompt.edits[0].positions for prompt in prompts]
        return Resumption(self.lm, [prompt.tokens for prompt in prompts], edited, int(site.layer), self.steps)

    def generate(
        self, dataset: Dataset, trials: Trials, max_new_tokens: int, is_complete: Callable[[str], bool] | None = None
    ) -> list[list[str]]:
        """For each trial, each text's greedy continuation. One stops early once `is_complete` says so of it."""
        # Generating takes the most working memory, and a twin can be drawn again if it is still needed.
        for twin in self._controls.values():
            twin._release()
        prompts = self._prompts(dataset, trials, max_new_tokens)
        texts = continue_prompts(self.lm, prompts, max_new_tokens, is_complete, "Asking")
        return [texts[start : start + len(dataset)] for start in range(0, len(texts), len(dataset))]

    def loss(self, dataset: Dataset, trials: Trials) -> Tensor:
        """Nats for each token, averaged over each text: (trials, n)."""
        prompts = self._prompts(dataset, trials)
        scored = torch.tensor([len(prompt.tokens) - 1 for prompt in prompts])
        return (-log_probabilities(self.lm, prompts, [1] * len(prompts)) / scored).view(-1, len(dataset))

    def tokens_at(self, texts: Sequence[str], starts: Sequence[int]) -> list[int]:
        """The token at each text's character `start`."""
        encoded = zip(encode(self.lm, texts), starts, strict=True)
        return [one.tokens[one.positions((at, len(one.text))).start] for one, at in encoded]

    def logit_directions(self, texts: Sequence[str], starts: Sequence[int]) -> Tensor:
        """The direction in the last layer that raises the logit of each of `tokens_at`."""
        return logit_directions(self.lm, self.tokens_at(texts, starts))


class _Twin(LanguageSubject):
    @property
    def identity(self) -> dict[str, Any]:
        """The model and the seed determine it. Its key would build it, which a finished run has no need of."""
        return {}

    def _release(self) -> None:
        vars(self).pop("lm", None)


class _NextTokens(Features):
    """The logits at the token that is read, from the last layer as it is stored."""

    def __init__(self, model: LanguageSubject) -> None:
        super().__init__("outputs", "outputs", self._logits, model)
        self._language = model

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        model, key = self._language, dataset.replace(sites=None)._inputs_key
        if key not in model._last_layers:
            model.capture(dataset.replace(sites=[model.shape.depth]), prefix.with_name(f"{prefix.name}-last-layer"))
        self._dataset = dataset
        self._states = model._last_layers[key].stream(model.shape.depth)
        self.key = ["outputs", model.key]
        return super().capture(dataset, prefix)

    def _logits(self, dataset: Dataset) -> Tensor:
        lm = self._language.lm
        if lm._head_error:
            return with_softmax(own_next_logits(lm, dataset))
        rows = self._dataset._places_of(dataset)
        wanted = torch.zeros(len(self._dataset), dtype=torch.bool).index_fill_(0, rows, True)
        numbers, states = (torch.cat(part) for part in zip(*only(self._states, wanted)(), strict=True))
        states = states[numbers.argsort()][rows.argsort().argsort()]
        return with_softmax(lm._blocks.logits(states, skip_blocks=tree_fault(lm, 1) is None)).cpu()


class BagOfEmbeddings(Subject):
    """The mean input embedding of all tokens up to the end of what is read: the words, without their order.

    It belongs to no layer, and gives the same at any that is asked for.
    """

    key, sites = "embeddings", (0,)

    def __init__(self, model: LanguageSubject) -> None:
        self._model = model

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        table = input_embeddings(self._model.lm)
        states = torch.empty(len(dataset), table.shape[1])
        for row, text in enumerate(encode(self._model.lm, dataset.inputs)):
            stop = text.positions(tuple(dataset.spans["read"][row])).stop if "read" in dataset.spans else None
            # Sorted, so that the same words in another order give the very same sum.
            states[row] = table[sorted(text.tokens[:stop])].float().mean(dim=0)
        return in_memory(dataset.rows, dict.fromkeys(dataset.sites or self.sites, states), "bag", layered=False)

    def costs(self, dataset: Dataset) -> Costs:
        return Costs()


def language_subject(
    model: str | os.PathLike[str] | LanguageModel,
    *,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
) -> LanguageSubject:
    """Checked and sized, and not yet loaded."""
    if isinstance(model, LanguageModel):
        if device or dtype or revision or device_map:
            raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
        if model._steering:
            raise InputError("The model is being steered. Run the study outside the `steer` block.")
        return LanguageSubject(lambda: model, model.name, description_of(model), model.device, model.dtype, scheduler)
    if isinstance(model, Encoder):
        raise InputError(NOT_CAUSAL.format(model.name))
    if not isinstance(model, str | os.PathLike):
        raise InputError("Give a hub id, a folder, or load_model(model, tokenizer=tokenizer).")
    check_device_map(device, device_map)
    place, precision = choose_device(device), choose_dtype(dtype)
    source = find_source(os.fspath(model), revision, trust_remote_code)
    shape = describe(source)
    if not device_map:
        require_memory(shape.size(precision) + _WORKING_MEMORY, f"The study of {source.name}", TOO_LARGE, place)
    load = partial(_of_depth, shape.depth, partial(load_source, source, None, device, device_map, precision))
    return LanguageSubject(load, source.name, shape, place, precision, scheduler)


def _of_depth(depth: int, load: Callable[[], LanguageModel]) -> LanguageModel:
    if (lm := load()).depth != depth:
        raise InputError(
            f"The config of {lm.name} gives {depth} blocks, and {lm.depth} run. "
            "In Python, open it with load_model, and study what that returns."
        )
    return lm
