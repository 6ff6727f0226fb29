"""The adapter for a vision-language model whose prompts have pictures."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import is_picture_site
from worldprobe.errors import InputError, as_list
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import Conditioned, Query, greedy, reaches, rows_by, visit_of_rows
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, VisitApart
from worldprobe.subjects.encoders.images import Picture, as_shown
from worldprobe.subjects.features import places_in
from worldprobe.subjects.hooks import Point
from worldprobe.subjects.language.controls import embedding_history
from worldprobe.subjects.language.description import description_of
from worldprobe.subjects.language.exactness import require_exact_head
from worldprobe.subjects.language.model import LanguageModel, checked_layers, end_tokens, require_pictures
from worldprobe.subjects.language.network import LanguageNetwork, token_site
from worldprobe.subjects.language.parts import (
    GRIDS,
    all_sites,
    block_of,
    checked_sites,
    grid_sites,
    running_order,
    widths,
)
from worldprobe.subjects.language.plain import padded_tokens
from worldprobe.subjects.language.tokens import Text, Tokens, decode_continuation, pictures_of
from worldprobe.subjects.language.untrained import untrained_twin
from worldprobe.subjects.pictures.memory import Recent
from worldprobe.subjects.pictures.passes import Looking, Past, go_on, joined, opening_pass, shares_openings, whole_pass
from worldprobe.subjects.pictures.prompts import Processing, as_conversations
from worldprobe.subjects.pictures.tower import Tower
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.positions import READ, mask_of, token_ranges

PATCHES = "the tower's patches"
PICTURE = "the picture's tokens"

_NAME = re.compile(r"(vision|image)\.(0|[1-9]\d*)", re.ASCII)
_CONTROL_SIDE = 32


class _Masks(dict[str, Tensor]):
    """The tower's patches are counted only for a site that has them, since that runs a part of the tower."""

    def __init__(self, known: dict[str, Tensor], count_patches: Callable[[], list[int]]) -> None:
        super().__init__(known)
        self._count_patches = count_patches

    def __missing__(self, stream: str) -> Tensor:
        return self.setdefault(PATCHES, mask_of(self._count_patches()))


class PictureNetwork(Conditioned):
    """The sites are the text model's, "image.3" for the picture's tokens of layer 3, and the tower's "vision.3".

    It remembers each picture's work for as long as it lives, which is one call of worldprobe. The weights may change
    between calls.
    """

    batch_size = 32
    grids = (*GRIDS, "image", "vision")
    places_to_read = ("last", "mean")
    method = "by picture"

    def __init__(self, lm: LanguageModel, processing: Processing | None = None) -> None:
        require_pictures(lm)
        self.lm = lm
        self.module = lm.model
        self.tokenizer = lm.tokenizer
        self.revision = lm.revision
        self.depth = lm.depth
        self.width = lm.width
        self.active = lm._steering
        self.default_sites = range(lm.depth + 1)
        self._processing = processing or Processing(lm)
        self._tower = Tower(lm, self._processing)
        self._pasts = Recent[Past](lm.device)

    @property
    def name(self) -> str:
        return self.lm.name

    @property
    def device(self) -> torch.device:
        return self.lm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.lm.dtype

    @cached_property
    def key(self) -> dict[str, str]:
        processor = self._processing.processor
        lm = self.lm
        text = LanguageNetwork(lambda: lm, lm.name, description_of(lm), lm.device, lm.dtype)
        settings = processor.to_json_string(), processor.image_processor.to_json_string(), processor.chat_template
        return text.key | {"processor": digest(settings)}

    def redrawn(self, seed: int) -> Self:
        twin = untrained_twin(self.lm, seed)
        twin.processor = self.lm.processor
        return type(self)(twin, self._processing)

    def sites(self) -> dict[SiteName, SiteInfo]:
        at_pictures = [f"image.{layer}" for layer in self.default_sites]
        every = self.checked_sites([*self._tower.layers, *at_pictures, *all_sites(self.lm)])
        return {site: self.info(site) for site in every}

    def checked_sites(self, sites: Any) -> list[SiteName]:
        given = as_list(sites)
        own = list(dict.fromkeys(filter(is_picture_site, given)))
        for site in own:
            depth = len(self._tower.blocks) if site.startswith("vision") else self.lm.depth
            if not depth:
                raise InputError(f'There is no site {site!r}: {self.name} has no tower of blocks. Choose "image.0".')
            if not _NAME.fullmatch(site) or _layer_of(site) > depth:
                kind = site.partition(".")[0]
                raise InputError(f'There is no site {site!r}. Choose from "{kind}.0" to "{kind}.{depth}".')
        others = [site for site in given if not is_picture_site(site)]
        return sorted([*own, *(checked_sites(self.lm, others) if others or not own else ())], key=_running_order)

    def info(self, site: SiteName) -> SiteInfo:
        if not is_picture_site(site):
            return token_site(widths(self.lm, [site])[site])
        if site in self._tower.layers:
            return SiteInfo(Pooling((self._tower.width,)), PATCHES, looks_ahead=True)
        # No one of a picture's tokens stands for it, so they are all read, as at a site that looks ahead.
        return SiteInfo(Pooling((self.width,)), PICTURE, looks_ahead=True, part_of=_layer_of(site))

    def point(self, site: SiteName) -> Point:
        return self.lm._blocks.point_of(site) if isinstance(site, int) else self._tower.layers[site].point

    def grid(self, over: str, layers: Any) -> list[SiteName]:
        if over in GRIDS:
            return grid_sites(self.lm, over, layers)
        depth = len(self._tower.blocks) if over == "vision" else self.lm.depth
        return self.checked_sites([f"{over}.{layer}" for layer in checked_layers(layers, depth)])

    def as_inputs(self, given: Any, folder: Path = Path()) -> list[Text]:
        return list(as_conversations(given, folder))

    def questions(self, inputs: Sequence[Text], answers: Sequence[str] | None = None, room: int = 0) -> list[Query]:
        return self._processing.questions(inputs, answers, room)

    def encode(self, examples: Dataset) -> Batch:
        return self.batch_of(self.questions(self.as_inputs(examples.inputs)))

    def batch_of(self, questions: Sequence[Query], room: int = 0) -> Batch:
        real = mask_of([len(_tokens(question)) + room for question in questions])
        at_pictures = torch.zeros_like(real)
        for row, question in enumerate(questions):
            at_pictures[row, : len(question.context)] = question.context.is_picture
        masks = _Masks(
            {STEPS: real, PICTURE: at_pictures}, lambda: [self._tower.count_steps(one.context) for one in questions]
        )
        return Batch(questions, len(questions), masks, [question.text for question in questions])

    def forward(
        self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, *, reads_only: bool = False
    ) -> Tensor | None:
        if not reads_only:
            return torch.cat(self.answer_logits(batch, sites, visit))
        features, in_text = self._through_tower(batch, sites, visit)
        if in_text:
            self._scored_states(batch, features, in_text, visit, max(map(block_of, in_text)))
        return None

    def answer_logits(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart) -> list[Tensor]:
        features, in_text = self._through_tower(batch, sites, visit)
        states = self._scored_states(batch, features, in_text, visit, self.lm.depth)
        return list(self._logits(torch.cat(states)).split([len(own) for own in states]))

    def generate(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, most: int) -> list[str]:
        features, in_text = self._through_tower(batch, sites, visit)
        questions = batch.inputs
        new = dict[int, Tokens]()
        if shares_openings(self.lm, questions[0], features[0]):
            pasts = self._openings(batch, features, in_text, visit)
            for rows in rows_by([(len(one.context), len(one.text.tokens)) for one in questions]):
                rest = torch.tensor([questions[row].text.tokens[pasts[row].length :] for row in rows])
                next_logits = self._stepper(joined([pasts[row] for row in rows]), rows, in_text, visit)
                new |= zip(rows, greedy(next_logits, rest, most, end_tokens(self.lm)), strict=True)
        else:
            for row, question in enumerate(questions):
                next_logits = self._repeater(question, features[row], self._looking(in_text, visit, 0, [row]))
                (new[row],) = greedy(next_logits, torch.tensor([question.text.tokens]), most, end_tokens(self.lm))
        return [decode_continuation(self.lm, one.text.tokens, new[row]) for row, one in enumerate(questions)]

    def _stepper(
        self, past: Past, rows: Sequence[int], sites: Collection[SiteName], visit: VisitApart
    ) -> Callable[[Tensor], Tensor]:
        """Returns a function from the next tokens of these `rows` to the logits after them. It uses the cache."""

        def next_logits(tokens: Tensor) -> Tensor:
            nonlocal past
            states, past = go_on(self.lm, past, tokens, self._looking(sites, visit, past.length, rows))
            return self._logits(states[:, -1])

        return next_logits

    def _repeater(self, question: Query, features: Any, looking: Looking) -> Callable[[Tensor], Tensor]:
        """Returns such a function for one row. It makes a whole pass each time."""
        so_far: list[int] = []

        def next_logits(tokens: Tensor) -> Tensor:
            so_far.extend(tokens[0].tolist())
            return self._logits(whole_pass(self.lm, question.context, so_far, features, looking)[:, -1])

        return next_logits

    def _through_tower(
        self, batch: Batch, sites: Collection[SiteName], visit: VisitApart
    ) -> tuple[list[Any], list[SiteName]]:
        """Returns each question's features, and the sites that are left for the text model."""
        in_tower = [site for site in self._tower.layers if site in sites]
        return self._tower.features(batch, in_tower, visit), [site for site in sites if not is_picture_site(site)]

    def _looking(self, sites: Collection[SiteName], visit: VisitApart, first: int, rows: Sequence[int]) -> Looking:
        return Looking(self.lm.depth, sites, visit_of_rows(visit, rows, first), torch.is_grad_enabled())

    def _scored_states(
        self, batch: Batch, features: Sequence[Any], sites: Collection[SiteName], visit: VisitApart, depth: int
    ) -> list[Tensor]:
        """Returns each question's states (scored, d) at the layer `depth`."""
        questions = batch.inputs
        found = dict[int, Tensor]()
        if shares_openings(self.lm, questions[0], features[0]):
            pasts = self._openings(batch, features, sites, visit)
            for rows in rows_by([past.length for past in pasts]):
                past = joined([pasts[row] for row in rows])
                rests = [_tokens(questions[row])[past.length :] for row in rows]
                looking = self._looking(sites, visit, past.length, rows)._replace(depth=depth)
                states, _ = go_on(self.lm, past, padded_tokens(rests), looking)
                found |= {row: own[: len(rest)] for row, own, rest in zip(rows, states, rests, strict=True)}
        else:
            for row, question in enumerate(questions):
                looking = self._looking(sites, visit, 0, [row])._replace(depth=depth)
                found[row] = whole_pass(self.lm, question.context, _tokens(question), features[row], looking)[0]
        return [found[row][-question.scored :] for row, question in enumerate(questions)]

    def _openings(
        self, batch: Batch, features: Sequence[Any], sites: Collection[SiteName], visit: VisitApart
    ) -> list[Past]:
        """Returns each question's past. Two share one only if they have the same pictures and tokens, and no edit."""
        keys: list[Any] = []
        for row, question in enumerate(batch.inputs):
            length = len(question.context)
            in_tower = any(reaches(batch.changed, site, row) for site in self._tower.layers)
            is_changed = in_tower or any(reaches(batch.changed, site, row, length) for site in sites)
            keys.append(row if is_changed else (question.context.key, question.text.tokens[:length]))
        pasts: dict[int, Past] = {}
        for rows in rows_by(keys):
            question = batch.inputs[rows[0]]
            key = keys[rows[0]]
            if isinstance(key, int):
                past = opening_pass(self.lm, question, features[key], self._looking(sites, visit, 0, rows))
            else:
                length = len(question.context)
                read = [site for site in sites if any(reaches(batch.visited, site, row, length) for row in rows)]
                # An opening that was kept shows no states, so it runs again if any are read.
                if not read and (kept := self._pasts.get(key)) is not None:
                    past = kept
                else:
                    looking = Looking(self.lm.depth, read, partial(_show_to_rows, visit, rows))
                    past = opening_pass(self.lm, question, features[rows[0]], looking)
                    self._pasts.keep(key, past, past.tensors())
            pasts |= dict.fromkeys(rows, past)
        return [pasts[row] for row in range(batch.count)]

    def _logits(self, states: Tensor) -> Tensor:
        """Last-layer states (n, d) to float32 (n, vocabulary)."""
        require_exact_head(self.lm)
        with self.lm._blocks.with_gradient(torch.is_grad_enabled()):
            return self.lm._blocks.logits(states, skip_blocks=False).float()

    def input_features(self, dataset: Dataset) -> Tensor:
        """The pictures at a coarse grid, and the embeddings of the tokens up to the one that is read."""
        examples, place, _ = places_in(dataset)
        inputs = self.as_inputs(examples.inputs)
        texts = [question.text for question in self.questions(inputs)]
        last = torch.tensor([tokens[-1] for tokens in token_ranges(texts, READ, dataset.replace(at="last"))])
        pixels = torch.stack([_coarse_pixels(pictures_of(messages)) for messages in inputs])
        words = embedding_history(self.lm, [text.tokens for text in texts], place, last)
        return torch.cat([pixels[place], words], dim=1)

    def operations(self, inputs: Sequence[Text]) -> float:
        """The estimate takes all prompts to be like the first."""
        (first,) = self.questions(inputs[:1])
        pictures = len({tuple(picture.key for picture in pictures_of(messages)) for messages in inputs})
        in_tower, in_text = (
            sum(weight.numel() for block in blocks for weight in block.parameters())
            for blocks in (self._tower.blocks, self.lm._blocks.stack)
        )
        patches = self._tower.count_steps(first.context) if in_tower else 0
        tokens = pictures * len(first.context) + len(inputs) * (len(first.text.tokens) - len(first.context))
        return 2.0 * (in_tower * patches * pictures + in_text * tokens)


def _tokens(question: Query) -> Tokens:
    return question.text.tokens + question.fed


def _layer_of(site: SiteName) -> int:
    return int(str(site).partition(".")[2])


def _running_order(site: SiteName) -> tuple[int, ...]:
    if not is_picture_site(site):
        return (*running_order(site), 1)
    return (-1, _layer_of(site)) if str(site).startswith("vision") else (*running_order(_layer_of(site)), 0)


def _show_to_rows(visit: VisitApart, rows: Sequence[int], site: SiteName, states: Tensor) -> Tensor:
    """Shows `states` (1, tokens, d) to the `rows` that share them. None of those rows may change them."""
    visit(site, states.expand(len(rows), -1, -1), 0, rows)
    return states


def _coarse_pixels(pictures: Sequence[Picture]) -> Tensor:
    """Returns the pictures' sum (3 * side * side,). Each has its own order of pixels, to tell them apart."""
    total = torch.zeros(3 * _CONTROL_SIDE**2)
    for number, picture in enumerate(pictures):
        pixels = torch.tensor(np.asarray(as_shown(picture).resize((_CONTROL_SIDE, _CONTROL_SIDE)))).flatten() / 255
        total += pixels[torch.randperm(len(total), generator=torch.Generator().manual_seed(number))]
    return total
