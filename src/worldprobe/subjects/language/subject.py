"""A language model as the subject of a study."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.core.causal.pushes import Push
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site, require_change_for_each
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Resume, Subject
from worldprobe.errors import InputError, require_known
from worldprobe.keys import digest
from worldprobe.machine.devices import choose_device, require_memory
from worldprobe.store.activations import Activations, SiteName
from worldprobe.subjects.abilities import GeneratesText, Pretrained, Trials
from worldprobe.subjects.contract import Batch, SiteInfo
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.features import Features, places_in
from worldprobe.subjects.language.answers import AnswerOutputs, LongAnswers, answer_tokens
from worldprobe.subjects.language.capture import Capture, text_rows
from worldprobe.subjects.language.checking import tree_fault
from worldprobe.subjects.language.controls import BagOfEmbeddings, NextTokens, embeddings_so_far
from worldprobe.subjects.language.description import describe, description_of, tokens_a_character
from worldprobe.subjects.language.exactness import require_exact_head
from worldprobe.subjects.language.generation import continue_prompts, log_probabilities, next_logits
from worldprobe.subjects.language.loading import TOO_LARGE, check_device_map, load_source
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.network import BATCH_LOGITS, LanguageNetwork, token_site
from worldprobe.subjects.language.neurons import neuron_weights
from worldprobe.subjects.language.parts import block_of, checked_names, checked_sites, widths
from worldprobe.subjects.language.precision import choose_dtype, is_coarse
from worldprobe.subjects.language.refusals import NOT_CAUSAL
from worldprobe.subjects.language.requests import Edit, Prompt, shared_length
from worldprobe.subjects.language.resuming import Resumption
from worldprobe.subjects.language.sources import find_source
from worldprobe.subjects.language.steps import every_logit, read_prompts
from worldprobe.subjects.language.tokens import Encoded, check_texts, encode, own_text, with_token_steps
from worldprobe.subjects.language.unedited import HELD_BYTES, UneditedPasses
from worldprobe.subjects.language.weights import logit_directions
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.positions import READ, token_ranges
from worldprobe.subjects.seq2seq.model import EncoderDecoder

_WORKING_MEMORY = 2**29
_SAMPLED_LOGITS = 1_024
# To draw, key and check a twin takes as long as this many matmul operations for each of its weights.
_DRAWING_COST = 1_400


class LanguageSubject(NetworkSubject[LanguageNetwork], Pretrained, GeneratesText):
    """A causal model, which is read at its layers unless a dataset names parts of blocks.

    It asks the prefix tree, or batches of like length, for what `NetworkSubject` computes in one padded pass.
    """

    reads_images = False
    places_to_read: Sequence[str] = ("last", "mean")

    def __init__(self, network: LanguageNetwork, scheduler: str | None = None) -> None:
        super().__init__(network, range(network.shape.depth + 1))
        self.shape = network.shape
        self.depth = self.shape.depth
        self.width = self.shape.width
        self._scheduler = scheduler
        self.long_answers = LongAnswers()
        self._last_layers: dict[str, Activations] = {}

    @property
    def lm(self) -> LanguageModel:
        return self.network.lm

    @property
    def module(self) -> torch.nn.Module:
        return self.lm.model

    @cached_property
    def tolerance(self) -> float:  # type: ignore[override]
        return 5e-2 if is_coarse(self.lm) else 1e-4

    @property
    def record(self) -> dict[str, Any]:
        sizes = {"depth": self.lm.depth, "width": self.lm.width, "parameters": self.lm._blocks.base.num_parameters()}
        return {"name": self.lm.name, "revision": self.lm.revision} | sizes | self.key

    def info(self, site: SiteName, batch: Batch | None = None) -> SiteInfo:
        """The parts of the blocks are looked for only if one is named."""
        return token_site(*widths(self.lm, checked_sites(self.lm, [site])).values())

    def _feeds_itself(self, site: SiteName) -> bool:
        """A token's states reach other tokens only in later blocks."""
        return False

    def checked_sites(self, sites: Any) -> list[SiteName]:
        return checked_names(sites, self.depth, self.name)

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        return self.checked_sites(dataset.sites or self.sites)

    def with_steps(self, examples: Dataset) -> Dataset:
        examples = with_token_steps(examples, self.count_tokens(examples.inputs))
        if examples.mask is not None and any(target.per_step for target in examples.truth.values()):
            self.network.steps = examples.mask.shape[1]
        return examples

    def _twin_seed(self, seed: int) -> int:
        """Stored runs hold the twins that this draws."""
        return int(digest("untrained", seed)[:8], 16)

    def _of(self, network: LanguageNetwork) -> "LanguageSubject":
        twin = _Twin(network, self._scheduler)
        twin.long_answers = self.long_answers
        return twin

    @cached_property
    def _features(self) -> dict[str, Subject]:
        inputs = Features("inputs", "inputs", lambda dataset: embeddings_so_far(self.lm, dataset), self)
        return {"embeddings": BagOfEmbeddings(self), "inputs": inputs, "outputs": NextTokens(self)}

    def embeddings(self) -> Subject:
        return self._features["embeddings"]

    def history(self) -> Subject:
        return self._features["inputs"]

    def outputs(self) -> Subject:
        return self._features["outputs"]

    def _capture(self, dataset: Dataset) -> Capture:
        require_known("token to read", dataset.at, self.places_to_read)
        rows = dataset.rows.assign(**text_rows(dataset.inputs))
        if READ in dataset.spans:
            rows[["start", "end"]] = dataset.spans[READ]
        sites = self.sites_of(dataset)
        return Capture(self.lm, rows, sites, dataset.at, in_spans=READ in dataset.spans, unedited=self._unedited)

    def read_edited(
        self, dataset: Dataset, sites: Sequence[SiteName], interventions: Sequence[Intervention]
    ) -> dict[SiteName, Tensor]:
        texts, place = self._texts(dataset)
        reads = list(zip(place, token_ranges(texts, READ, dataset), strict=True))
        prompts = self._edited(texts, place, dataset, interventions)
        # Whole texts with no edit are only read here as a sample, which is not worth the tree's self-check.
        may_use_tree = bool(interventions) or isinstance(dataset.inputs, Steps)
        return read_prompts(self.lm, prompts, reads, checked_sites(self.lm, sites), may_use_tree)[1]

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        if isinstance(dataset.inputs, Steps):
            activations = super().capture(dataset, prefix)
        else:
            job = self._capture(dataset)
            weights = self.key["weights"]
            folder = prefix.with_name(f"{prefix.name}-{job.key(weights)[:8]}")
            activations = job.stored(folder, weights, prefix.name, self._scheduler, is_ours=True)
        if self.depth in activations.sites:
            self._last_layers[dataset.replace(sites=None)._inputs_key] = activations
        return activations

    def last_layer(self, dataset: Dataset, prefix: Path) -> Activations:
        """Returns a capture of the `dataset` that has the last layer. If there is none, one is made under `prefix`."""
        key = dataset.replace(sites=None)._inputs_key
        if key not in self._last_layers:
            self.capture(dataset.replace(sites=[self.depth]), prefix)
        return self._last_layers[key]

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """The sample has every layer and the head's output, since any of them can reach an answer."""
        states = super().sample(dataset.replace(sites=None))
        logits = self.lm._blocks.logits(states[str(self.lm.depth)], skip_blocks=False)
        return states | {"logits": logits[:, :_SAMPLED_LOGITS].float().cpu()}

    def costs(self, dataset: Dataset) -> Costs:
        layers = self.sites_of(dataset)
        texts = dataset.inputs.examples.inputs if isinstance(dataset.inputs, Steps) else dataset.inputs
        ordered = sorted({own_text(text) for text in texts})
        # A prefix tree of characters needs no tokenizer.
        new = sum(
            len(text) - shared_length(before, text) for before, text in zip(["", *ordered], ordered, strict=False)
        )
        tokens = new * tokens_a_character(ordered) * block_of(layers[-1]) / self.depth
        return self._token_costs(tokens) + super().costs(dataset)

    def _widths(self, dataset: Dataset) -> list[int]:
        return [self.width] * len(self.sites_of(dataset))

    def _edited_pass(self, examples: Dataset, sites: Sequence[SiteName], in_all_steps: bool) -> Costs:
        """An edited pass runs the blocks above the site, from the first token that is edited, and then the head."""
        texts = [own_text(text) for text in examples.inputs]
        differing = max(1, (fmean(map(len, texts)) - shared_length(min(texts), max(texts))) * tokens_a_character(texts))
        # Truth for each token, and a span, are edited about halfway through a text.
        is_midway = self.network.steps is not None or len(examples.positions) > 1
        edited = differing if in_all_steps else (1 + differing) / 2 if is_midway else 1
        continued = self.long_answers.beginnings - 1
        blocks = self.shape.block_weights * (1 - fmean(map(block_of, sites)) / self.depth)
        head = self.shape.vocabulary * self.width * ((self.network.steps or 1) + continued)
        operations = 2 * len(texts) * (blocks * (edited + continued) + head)
        return Costs(operations, memory=self._token_costs(0).memory + HELD_BYTES)

    def generation_costs(self, tokens: float) -> Costs:
        passes = self._token_costs(tokens)
        return Costs(passes.model_operations, memory=passes.memory + (HELD_BYTES if tokens else 0))

    def _token_costs(self, tokens: float) -> Costs:
        """The untrained twin needs no memory: where it does not fit beside the model, it runs from the disk."""
        return Costs(2 * self.shape.block_weights * tokens, memory=self.shape.size(self.dtype) + 2**30)

    def neurons(self) -> Iterator[tuple[str, Tensor]]:
        return neuron_weights(self.lm)

    def as_inputs(self, given: Any, folder: Path = Path()) -> list[Any]:
        return check_texts(given) if isinstance(given, Mapping) else list(given)

    def count_tokens(self, texts: Sequence[str], room: int = 0) -> Iterator[int]:
        return (len(text.tokens) for text in encode(self.lm, texts, room=room))

    def longest_phrase(self, phrases: Sequence[str]) -> int:
        return max(map(len, self.lm.tokenizer(list(phrases), add_special_tokens=False)["input_ids"]))

    def require_head(self, fix: str) -> None:
        require_exact_head(self.lm, fix)

    def _texts(self, dataset: Dataset, room: int = 0) -> tuple[list[Encoded], list[int]]:
        """The examples that the rows belong to, and each row's place among them."""
        require_known("token to read", dataset.at, self.places_to_read)
        examples, place, _ = places_in(dataset)
        distinct = {repr(text): text for text in examples.inputs}
        encoded = dict(zip(distinct, encode(self.lm, list(distinct.values()), room=room), strict=True))
        return [encoded[repr(text)] for text in examples.inputs], place.tolist()

    def _edited(
        self, texts: Sequence[Encoded], place: Sequence[int], dataset: Dataset, interventions: Sequence[Intervention]
    ) -> list[Prompt]:
        edits: list[list[Edit]] = [[] for _ in texts]
        for one in interventions:
            require_change_for_each(one.change, len(dataset))
            (site,) = checked_sites(self.lm, [one.site.layer])
            changes = _change_of_each(one.change, len(dataset))
            for row, tokens in enumerate(token_ranges(texts, one.site.position, dataset)):
                if tokens and (change := changes[row]) is not None:
                    edits[place[row]].append(Edit(site, tokens, change))
        return [Prompt(text.tokens, tuple(own)) for text, own in zip(texts, edits, strict=True)]

    def _prompts(self, dataset: Dataset, trials: Trials, room: int = 0) -> list[Prompt]:
        texts, place = self._texts(dataset, room)
        return [prompt for interventions in trials for prompt in self._edited(texts, place, dataset, interventions)]

    def answer_scorer(self, examples: Dataset, answers: Sequence[str]) -> Callable[[Any], Tensor]:
        return self.long_answers.scorer(answer_tokens(self.lm, examples.inputs[0], answers))

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        return next(self._outputs_under(dataset, [interventions], None))

    @cached_property
    def _unedited(self) -> UneditedPasses:
        return UneditedPasses(self.lm)

    def _run_each(self, dataset: Dataset, trials: Trials) -> Iterator[Tensor | AnswerOutputs]:
        """Only trials resume from earlier passes. Around a `run`, a user's experiment may have changed the model."""
        return self._outputs_under(dataset, trials, self._unedited)

    def _outputs_under(
        self, dataset: Dataset, trials: Trials, unedited: UneditedPasses | None
    ) -> Iterator[Tensor | AnswerOutputs]:
        steps = self.network.steps
        together = max(1, 4 * BATCH_LOGITS // len(places_in(dataset)[0]) // (steps or 1))
        for start in range(0, len(trials), together):
            some = trials[start : start + together]
            prompts = self._prompts(dataset, some, self.long_answers.room)
            if self.long_answers:
                parts = self.long_answers.after(self.lm, prompts, unedited)
                yield from map(AnswerOutputs, *(part.tensor_split(len(some)) for part in parts))
            elif steps is None:
                yield from next_logits(self.lm, prompts, len(some), unedited)
            else:
                yield from every_logit(self.lm, prompts, steps, unedited).tensor_split(len(some))

    def _resumed(self, dataset: Dataset, site: Site) -> Resume:
        """The tree resumes only from a layer. From a part of a block, each pass is a plain one."""
        prompts = self._prompts(dataset, [[Intervention(site, torch.clone)]])
        tokens = [prompt.tokens for prompt in prompts]
        is_plain = isinstance(site.layer, str) or tree_fault(self.lm, max(map(len, tokens)) + self.long_answers.room)
        if self.long_answers:
            if is_plain or not self.long_answers.are_few:
                return torch.no_grad()(super()._resumed(dataset, site))
            return self.long_answers.resumed(self.lm, prompts, int(site.layer))
        if is_plain:
            plain_run = super().run
            return lambda rows, change: plain_run(dataset.take(rows), [Intervention(site, change)])
        edited = [prompt.edits[0].positions for prompt in prompts]
        return Resumption(self.lm, tokens, edited, int(site.layer), self.network.steps)

    def generate(
        self, dataset: Dataset, trials: Trials, max_new_tokens: int, is_complete: Callable[[str], bool] | None = None
    ) -> list[list[str]]:
        # Generating takes the most working memory, and a twin can be drawn again if it is still needed.
        for twin in filter(None, self._twins.values()):
            twin._release()
        prompts = self._prompts(dataset, trials, max_new_tokens)
        texts = continue_prompts(self.lm, prompts, max_new_tokens, is_complete, "Asking", self._unedited)
        return [texts[start : start + len(dataset)] for start in range(0, len(texts), len(dataset))]

    def about_to_continue(self, texts: Sequence[str]) -> AbstractContextManager[None]:
        return self._unedited.expecting(text.tokens for text in encode(self.lm, texts))

    def loss(self, dataset: Dataset, trials: Trials) -> Tensor:
        prompts = self._prompts(dataset, trials)
        scored = torch.tensor([len(prompt.tokens) - 1 for prompt in prompts])
        return (-log_probabilities(self.lm, prompts, [1] * len(prompts)) / scored).view(-1, len(dataset))

    def tokens_at(self, texts: Sequence[str], starts: Sequence[int]) -> list[int]:
        encoded = zip(encode(self.lm, texts), starts, strict=True)
        return [one.tokens[one.positions((at, len(one.text))).start] for one, at in encoded]

    def logit_directions(self, texts: Sequence[str], starts: Sequence[int]) -> Tensor:
        return logit_directions(self.lm, self.tokens_at(texts, starts))


def _change_of_each(change: Change | Sequence[Change], count: int) -> Sequence[Change | None]:
    """Rows that get equal changes share their work in the tree. So does one that gets None, with the unedited pass."""
    if callable(change):
        return [change] * count
    if isinstance(change, Push):
        return [None if is_idle else change[row] for row, is_idle in enumerate(change.is_idle)]
    return change


class _Twin(LanguageSubject):
    @property
    def identity(self) -> dict[str, Any]:
        """The model and the seed determine a twin. Its key would build it, which a finished run has no need of."""
        return {}

    def costs(self, dataset: Dataset) -> Costs:
        return Costs(_DRAWING_COST * self.shape.weights) + super().costs(dataset)

    def _release(self) -> None:
        vars(self).pop("_unedited", None)
        self.network.release()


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
    """Checks and sizes a model. One that is given by name is loaded only when it is first needed."""
    if isinstance(model, LanguageModel):
        if device or dtype or revision or device_map:
            raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
        require_unsteered(model._steering)
        network = LanguageNetwork(lambda: model, model.name, description_of(model), model.device, model.dtype)
        return LanguageSubject(network, scheduler)
    if isinstance(model, Encoder | EncoderDecoder):
        raise InputError(NOT_CAUSAL.format(model.name))
    if not isinstance(model, str | os.PathLike):
        raise InputError("Give a hub id, a folder, or load_model(model, tokenizer=tokenizer).")
    check_device_map(device, device_map)
    place = choose_device(device)
    precision = choose_dtype(dtype)
    source = find_source(os.fspath(model), revision, trust_remote_code)
    shape = describe(source)
    if not device_map:
        require_memory(shape.size(precision) + _WORKING_MEMORY, f"The study of {source.name}", TOO_LARGE, place)
    load = partial(_of_depth, shape.depth, partial(load_source, source, None, device, device_map, precision))
    return LanguageSubject(LanguageNetwork(load, source.name, shape, place, precision), scheduler)


def require_unsteered(steering: Sequence[object]) -> None:
    if steering:
        raise InputError("The model is being steered. Run the study outside the `steer` block.")


def _of_depth(depth: int, load: Callable[[], LanguageModel]) -> LanguageModel:
    if (lm := load()).depth != depth:
        raise InputError(
            f"The config of {lm.name} gives {depth} blocks, and {lm.depth} run. "
            "In Python, open it with load_model, and study what that returns."
        )
    return lm
