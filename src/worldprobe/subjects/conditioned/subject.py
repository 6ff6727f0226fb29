"""A vision-language model or an encoder-decoder as the subject of a study."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset, rows_of
from worldprobe.core.layouts import tensors_in
from worldprobe.core.sites import Intervention, require_change_for_each
from worldprobe.core.subject import Subject
from worldprobe.store.activations import SiteName
from worldprobe.subjects.abilities import Pretrained
from worldprobe.subjects.conditioned.answers import AnswersByPass, answer_tokens
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.conditioned.reader import ConditionedReader
from worldprobe.subjects.contract import Batch
from worldprobe.subjects.features import Features, places_in, with_softmax
from worldprobe.subjects.language.tokens import Tokens, with_token_steps
from worldprobe.subjects.positions import NOBODY
from worldprobe.subjects.visits import Chosen, Visits


class ConditionedSubject(ConditionedReader, Pretrained):
    """The model's outputs are the logits (n, vocabulary) of an answer's first token, or else `AnswerOutputs`."""

    reads_images = False  # Its rows are prompts, which may have pictures.

    def __init__(self, network: Conditioned) -> None:
        super().__init__(network)
        self.width = network.width
        self._answers = AnswersByPass()

    @property
    def module(self) -> nn.Module:
        return self.network.module

    @property
    def record(self) -> dict[str, Any]:
        parameters = sum(weight.numel() for weight in self.module.parameters())
        sizes = {"depth": self.network.depth, "width": self.width, "parameters": parameters}
        return {"name": self.name, "revision": self.network.revision} | sizes | self.key

    def carried_sites(self) -> list[SiteName]:
        return []

    def as_inputs(self, given: Any, folder: Path = Path()) -> Any:
        return self.network.as_inputs(given, folder)

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        return (len(question.text.tokens) for question in self.network.questions(self.as_inputs(texts)))

    def with_steps(self, examples: Dataset) -> Dataset:
        if any(target.per_step for target in examples.truth.values()):
            return with_token_steps(examples, self.count_tokens(examples.inputs))
        return examples

    def costs(self, dataset: Dataset) -> Costs:
        operations = self.network.operations(self.as_inputs(places_in(dataset)[0].inputs))
        return Costs(operations) + super().costs(dataset)

    def answer_scorer(self, examples: Dataset, answers: Sequence[str]) -> Callable[[Any], Tensor]:
        (first,) = self.as_inputs(rows_of(examples.inputs, [0]))
        return self._answers.scorer(answer_tokens(self.network, first, answers))

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        if not self._answers:
            return super().run(dataset, interventions)
        for one in interventions:
            require_change_for_each(one.change, len(dataset))
        return self._answers.after_each(partial(self._logits_after, self.encode(dataset), dataset, interventions))

    def _logits_after(
        self, prompts: Batch, dataset: Dataset, interventions: Sequence[Intervention], beginning: Tokens
    ) -> Tensor:
        """Positions count in the `prompts`, and only an edit of all steps reaches the `beginning` of the answer."""
        # An answer's last token is never fed, so any stands for it.
        batch = self.network.batch_of([replace(question, answer=(*beginning, 0)) for question in prompts.inputs])
        edits = []
        for site, change in interventions:
            info = self.info(site.layer)
            rows = self._chosen(batch if site.position is None else prompts, dataset, site).rows
            added = batch.masks[str(info.stream)].shape[1] - rows.shape[1]
            edits.append((Chosen(site.layer, info, nn.functional.pad(rows, (0, added), value=NOBODY)), change))
        visits = Visits(edits)
        logits = self.network.answer_logits(visits.announced(batch), visits.sites, visits)
        visits.require_complete()
        return torch.stack([own[-1] for own in logits])

    def _of(self, network: Conditioned) -> Self:
        twin = type(self)(network)
        twin._answers = self._answers
        return twin

    @torch.no_grad()
    def _outputs(self, dataset: Dataset) -> Tensor:
        examples, place, _ = places_in(dataset)
        return torch.cat([with_softmax(part.cpu()[place]) for part in tensors_in(self.run(examples)).values()], dim=1)

    @cached_property
    def _features(self) -> dict[str, Subject]:
        # The key holds the very list of answers, which a loss may yet add to.
        outputs = Features("outputs", [self.key, self._answers.key], self._outputs, self)
        return {"inputs": Features("inputs", self.key, self.network.input_features, self), "outputs": outputs}

    def history(self) -> Subject:
        return self._features["inputs"]

    def outputs(self) -> Subject:
        return self._features["outputs"]
