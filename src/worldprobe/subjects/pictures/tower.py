"""The vision tower. It runs on one prompt's pictures at a time, so that pictures may differ in size."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.layouts import tensors_in
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import reaches, rows_by, visit_of_rows
from worldprobe.subjects.contract import Batch, VisitApart
from worldprobe.subjects.encoders.structure import USUAL_SIDE
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.layers import Layer, heaviest_stack, layers_of, visiting
from worldprobe.subjects.pictures.memory import Recent
from worldprobe.subjects.pictures.prompts import Opening, Processing, as_conversations

# The text model reads none of these, and they are far larger than what it does read.
_UNREAD = ("last_hidden_state", "hidden_states", "attentions")


class Tower:
    """A layer's steps are all of its tokens for a prompt's pictures, in the order in which the tower holds them."""

    def __init__(self, lm: LanguageModel, processing: Processing) -> None:
        self._lm = lm
        self._processing = processing
        self._features = Recent[Any](lm.device)
        self._states = Recent[Tensor](lm.device)
        self._shapes: dict[tuple[str, ...], tuple[int, int]] = {}

    @cached_property
    def blocks(self) -> list[torch.nn.Module]:
        """There are none if the model has no tower apart from its text model."""
        blocks = heaviest_stack(self._lm._blocks.base.get_encoder(modality="image"))
        return [] if set(blocks) & set(self._lm._blocks.stack) else blocks

    @cached_property
    def layers(self) -> dict[SiteName, Layer]:
        layers = layers_of(self.blocks) if self.blocks else []
        return {f"vision.{number}": layer for number, layer in enumerate(layers)}

    @cached_property
    def width(self) -> int:
        if not self._shapes:
            blank = np.zeros((USUAL_SIDE, USUAL_SIDE, 3), dtype=np.uint8)
            (question,) = self._processing.questions(as_conversations({"images": [blank], "text": "a"}), None, 0)
            self.count_steps(question.context)
        return next(iter(self._shapes.values()))[1]

    def count_steps(self, opening: Opening) -> int:
        """Counts the tower's tokens for an opening. Only the embedding of the patches runs for this."""

        def note(_: SiteName, states: Tensor) -> Tensor:
            self._shapes[opening.key] = states.shape[1], states.shape[2]
            return states

        if opening.key not in self._shapes:
            self._run(opening, ["vision.0"], note, tracks_gradient=False, stop_at="vision.0")
        return self._shapes[opening.key][0]

    def features(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart) -> list[Any]:
        """Returns what the text model is given of each question's pictures. Rows with no edit here share one run."""
        found: list[Any] = [None] * batch.count
        openings: Sequence[Opening] = [question.context for question in batch.inputs]
        is_changed = [any(reaches(batch.changed, site, row) for site in sites) for row in range(batch.count)]
        for rows in rows_by([row if is_changed[row] else one.key for row, one in enumerate(openings)]):
            if is_changed[rows[0]]:
                features = self._run(openings[rows[0]], sites, visit_of_rows(visit, rows), torch.is_grad_enabled())
            else:
                read = [site for site in sites if any(reaches(batch.visited, site, row) for row in rows)]
                features, states = self._unchanged(openings[rows[0]], read)
                for site in read:
                    visit(site, states[site].expand(len(rows), -1, -1), 0, rows)
            for row in rows:
                found[row] = features
        return found

    def _unchanged(self, opening: Opening, sites: Sequence[SiteName]) -> tuple[Any, dict[SiteName, Any]]:
        features = self._features.get(opening.key)
        states = {site: self._states.get((opening.key, site)) for site in sites}

        def keep(site: SiteName, own: Tensor) -> Tensor:
            states[site] = kept = own.clone()
            self._states.keep((opening.key, site), kept, [kept])
            return own

        if features is None or any(own is None for own in states.values()):
            features = self._run(opening, sites, keep, tracks_gradient=False)
            self._features.keep(opening.key, features, tensors_in(dict(features)).values())
        return features, states

    def _run(
        self,
        opening: Opening,
        sites: Collection[SiteName],
        see: Callable[[SiteName, Tensor], Tensor],
        tracks_gradient: bool,
        stop_at: SiteName | None = None,
    ) -> Any:
        """`see` gets each site's states as (1, steps, d)."""
        lm = self._lm
        encode = lm._blocks.base.base_model.get_image_features
        taken = inspect.signature(encode).parameters
        inputs = {name: placed(lm, one) for name, one in self._processing.pixels(opening).items() if name in taken}

        def see_as_steps(site: SiteName, states: Tensor) -> Tensor:
            if states.ndim > 3:
                raise InputError(f"The tower of {lm.name} holds maps, and not tokens. Read the sites image.0 and on.")
            return see(site, states.reshape(1, -1, states.shape[-1])).reshape(states.shape)

        layers = {site: self.layers[site] for site in sites}
        with lm._blocks.inference(), torch.set_grad_enabled(tracks_gradient), visiting(layers, see_as_steps, stop_at):
            outputs = encode(**inputs, return_dict=True)
            unread = _UNREAD if outputs.pooler_output is not None else ()
            for name in set(unread) & set(outputs):
                outputs[name] = None
            return outputs


def placed(lm: LanguageModel, value: Any) -> Any:
    """One of the model's inputs, on its device and in its precision."""
    if not isinstance(value, Tensor):
        return value
    return value.to(lm.device, lm.dtype if value.is_floating_point() else None)
