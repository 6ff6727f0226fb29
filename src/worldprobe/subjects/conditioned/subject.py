"""A vision-language model or an encoder-decoder as the subject of a study."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.errors import require_known
from worldprobe.store.activations import SiteName
from worldprobe.subjects.abilities import Pretrained
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo
from worldprobe.subjects.features import Features, places_in, with_softmax
from worldprobe.subjects.language.tokens import with_token_steps
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.positions import READ


class ConditionedSubject(NetworkSubject[Conditioned], Pretrained):
    """Its outputs are the logits of the answer's first token, (n, vocabulary)."""

    reads_images = False  # Its rows are prompts, which may have pictures.

    def __init__(self, network: Conditioned) -> None:
        super().__init__(network, network.default_sites)
        self.width = network.width
        self.places_to_read = network.places_to_read

    @property
    def module(self) -> nn.Module:
        return self.network.module

    @property
    def record(self) -> dict[str, Any]:
        sizes = {"width": self.width, "parameters": sum(weight.numel() for weight in self.module.parameters())}
        return {"name": self.name, "revision": self.network.revision} | sizes | self.key

    def info(self, site: SiteName, batch: Batch | None = None) -> SiteInfo:
        return self.network.info(*self.checked_sites([site]))

    def checked_sites(self, sites: Any) -> list[SiteName]:
        return self.network.checked_sites(sites)

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """Rows that are tokens, or that are read in a span, have only the sites that have those tokens."""
        sites = self.checked_sites(dataset.sites or self.sites)
        if places_in(dataset)[0] is dataset and READ not in dataset.spans:
            return sites
        return [site for site in sites if self.info(site).stream == STEPS]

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

    def encode(self, dataset: Dataset) -> Batch:
        require_known("token to read", dataset.at, self.places_to_read)
        return super().encode(dataset)

    def costs(self, dataset: Dataset) -> Costs:
        operations = self.network.operations(self.as_inputs(places_in(dataset)[0].inputs))
        return Costs(operations) + super().costs(dataset)

    def _of(self, network: Conditioned) -> Self:
        return type(self)(network)

    def _logits(self, dataset: Dataset) -> Tensor:
        examples, place, _ = places_in(dataset)
        with torch.no_grad():
            return with_softmax(self.run(examples).cpu()[place])

    @cached_property
    def _features(self) -> dict[str, Subject]:
        computed = {"inputs": self.network.input_features, "outputs": self._logits}
        return {name: Features(name, self.key, compute, self) for name, compute in computed.items()}

    def history(self) -> Subject:
        return self._features["inputs"]

    def outputs(self) -> Subject:
        return self._features["outputs"]
