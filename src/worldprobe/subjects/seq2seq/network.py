"""The adapter for an encoder-decoder. Each side is a stream of steps, with a mask of its own."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, as_list, listed, quoted
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.conditioned.contract import Conditioned, Query, greedy, rows_by, visit_of_rows
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, VisitApart
from worldprobe.subjects.encoders.networks import count_tokens
from worldprobe.subjects.features import STEPS_TOLD_APART, history, places_in
from worldprobe.subjects.hooks import Point
from worldprobe.subjects.language.model import checked_layers
from worldprobe.subjects.language.plain import padded_tokens
from worldprobe.subjects.language.tokens import Encoded, Text, Tokens, check_texts, decode_after, own_text
from worldprobe.subjects.language.weights import weights_key
from worldprobe.subjects.layers import visiting
from worldprobe.subjects.passes import faster_linear_layers, own_pass, setting
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.positions import READ, mask_of, token_ranges
from worldprobe.subjects.seq2seq.model import EncoderDecoder
from worldprobe.subjects.twins import drawn_twin

DECODER = "the decoder's tokens"

_FORM = 'Give plain texts, or {"text": texts, "decoder_text": starts} for answers that are begun.'
_USUAL_TOKENS = 16


class EncoderDecoderNetwork(Conditioned):
    """The main stream is the encoder's tokens. A question's context is the tokens that the decoder starts from."""

    batch_size = 64
    grids = ("layers", "encoder", "decoder")
    places_to_read = ("last", "mean", "first", "all")
    method = "plain"

    def __init__(self, model: EncoderDecoder) -> None:
        self.loaded = model
        self.module: Any = model.model
        self.tokenizer = model.tokenizer
        self.revision = model.revision
        self.depth = model.encoder_depth + model.depth
        self.width = model.width
        self.active = model._steering
        self.default_sites = list(model._layers)

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def device(self) -> torch.device:
        return self.loaded.device

    @property
    def dtype(self) -> torch.dtype:
        return self.loaded.dtype

    @cached_property
    def key(self) -> dict[str, str]:
        vocabulary = digest(sorted(self.tokenizer.get_vocab().items()), self._start)
        return {"weights": weights_key(self.module, self.module.config), "vocabulary": vocabulary}

    def redrawn(self, seed: int) -> Self:
        twin, _ = drawn_twin(self.module, seed)
        return type(self)(EncoderDecoder(twin, self.tokenizer, f"{self.name} (untrained)"))

    def sites(self) -> dict[SiteName, SiteInfo]:
        return {site: self.info(site) for site in self.default_sites}

    def checked_sites(self, sites: Any) -> list[SiteName]:
        given = as_list(sites)
        if not given or (unknown := [site for site in given if site not in self.default_sites]):
            raise InputError(
                f'There is no site {unknown[0] if given else "to read"!r}. Choose from "encoder.0" to '
                f'"encoder.{self.loaded.encoder_depth}", and from "decoder.0" to "decoder.{self.loaded.depth}".'
            )
        return [site for site in self.default_sites if site in given]

    def info(self, site: SiteName) -> SiteInfo:
        if _is_in_encoder(site):
            return SiteInfo(Pooling((self._embeddings.weight.shape[1],)), STEPS, looks_ahead=True)
        return SiteInfo(Pooling((self.width,)), DECODER)

    def point(self, site: SiteName) -> Point:
        return self.loaded._layers[site].point

    def grid(self, over: str, layers: Any) -> list[SiteName]:
        """The prompt's tokens are in the encoder, so its layers are the default."""
        side = "encoder" if over == "layers" else over
        depth = self.loaded._depths[side]
        return [f"{side}.{layer}" for layer in checked_layers(layers, depth)]

    @property
    def _embeddings(self) -> Any:
        return self.module.get_encoder().get_input_embeddings()

    def as_inputs(self, given: Any, folder: Path = Path()) -> list[Text]:
        """A text whose answer is begun is held as one message, with the key "decoder_text"."""
        if isinstance(given, Mapping):
            if set(given) != {"text", "decoder_text"}:
                raise InputError(f"The inputs have the keys {listed(map(repr, given))}. {_FORM}")
            texts = check_texts(given["text"])
            starts = given["decoder_text"]
            starts = [starts] * len(texts) if isinstance(starts, str) else list(starts)
            if len(starts) != len(texts) or not all(isinstance(one, str) for one in [*texts, *starts]):
                raise InputError(f"Give a string as decoder_text for each of the {len(texts)} texts.")
            pairs = zip(texts, starts, strict=True)
            return [[{"role": "user", "content": text, "decoder_text": start}] for text, start in pairs]
        if not all(isinstance(text, str) or "decoder_text" in text[0] for text in check_texts(given)):
            raise InputError(f"{self.name} is an encoder-decoder, and has no chat template. {_FORM}")
        return list(given)

    @cached_property
    def _start(self) -> Tokens:
        """The decoder's start token, and any that every answer begins with, such as BART's <s> or a language's."""
        settings = self.module.generation_config
        start = settings.decoder_start_token_id
        start = getattr(self.module.config, "decoder_start_token_id", None) if start is None else start
        if start is None:
            raise InputError(f"{self.name} has no start token. Set decoder_start_token_id in its config.")
        if (forced := getattr(settings, "forced_bos_token_id", None)) is not None:
            return start, forced
        sample = self.tokenizer(text_target="the", return_special_tokens_mask=True)
        return (start, *sample["input_ids"][: sample["special_tokens_mask"].index(0)])

    def questions(self, inputs: Sequence[Text], answers: Sequence[str] | None = None, room: int = 0) -> list[Query]:
        texts = [own_text(text) for text in inputs]
        list(count_tokens(self.tokenizer, self.module.config, texts, self.name))
        encoded = self.tokenizer(texts, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise InputError(f"The tokenizer of {self.name} reports no character offsets. Load its fast version.")
        questions = []
        for number, (given, text) in enumerate(zip(inputs, texts, strict=True)):
            begun = "" if isinstance(given, str) else given[0]["decoder_text"]
            start, answer = self._decoder_tokens(begun, "" if answers is None else answers[number])
            if answers is not None and not answer:
                raise InputError(f"Continuation {number} has no tokens. Remove it.")
            most = getattr(self.module.config, "max_position_embeddings", None)
            if most and len(start) + len(answer) + room > most:
                raise InputError(f"The answer to {quoted(text)} outgrows the decoder's {most} tokens. Shorten it.")
            tokens = Encoded(text, tuple(encoded["input_ids"][number]), encoded["offset_mapping"][number])
            questions.append(Query(tokens, start, answer))
        return questions

    def _decoder_tokens(self, begun: str, answer: str) -> tuple[Tokens, Tokens]:
        """Returns the tokens that the decoder is given, and those of the `answer`. The two are tokenized as one."""
        if not begun + answer:
            return self._start, ()
        encoded = self.tokenizer(text_target=begun + answer, add_special_tokens=False, return_offsets_mapping=True)
        tokens = tuple(encoded["input_ids"])
        offsets = encoded["offset_mapping"]
        split = next((at for at, (_, stop) in enumerate(offsets) if stop > len(begun)), len(tokens)) if begun else 0
        return self._start + tokens[:split], tokens[split:]

    def encode(self, examples: Dataset) -> Batch:
        return self.batch_of(self.questions(self.as_inputs(examples.inputs)))

    def batch_of(self, questions: Sequence[Query], room: int = 0) -> Batch:
        masks = {
            STEPS: mask_of([len(question.text.tokens) for question in questions]),
            DECODER: mask_of([len(question.context + question.fed) + room for question in questions]),
        }
        return Batch(questions, len(questions), masks, [question.text for question in questions])

    @contextmanager
    def _running(self) -> Iterator[None]:
        tracks_gradient = torch.is_grad_enabled()
        with (
            setting(own_pass, True),
            borrowed(self.module),
            torch.set_grad_enabled(tracks_gradient),
            faster_linear_layers(self.module),
        ):
            yield

    def _visiting(
        self,
        sites: Collection[SiteName],
        visit: VisitApart,
        first: int,
        rows: Sequence[int] | None,
        stop_at: SiteName | None = None,
    ) -> AbstractContextManager[None]:
        layers = {site: self.loaded._layers[site] for site in sites}
        return visiting(layers, visit_of_rows(visit, rows, first), stop_at)

    def _encoder_inputs(self, batch: Batch) -> dict[str, Tensor]:
        tokens = padded_tokens([question.text.tokens for question in batch.inputs])
        return {"input_ids": tokens.to(self.device), "attention_mask": batch.masks[STEPS].long().to(self.device)}

    def _logits(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, stop_at: SiteName | None) -> Any:
        """Returns the logits (n, decoder's steps, vocabulary), or None if the pass stops at a site."""
        tokens = padded_tokens([question.context + question.fed for question in batch.inputs])
        decoder = {"decoder_input_ids": tokens, "decoder_attention_mask": batch.masks[DECODER].long()}
        inputs = self._encoder_inputs(batch) | {name: values.to(self.device) for name, values in decoder.items()}
        with self._running(), self._visiting(sites, visit, 0, None, stop_at):
            return self.module(**inputs, use_cache=False).logits

    def forward(
        self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, *, reads_only: bool = False
    ) -> Tensor | None:
        if reads_only:
            return self._logits(batch, sites, visit, self.checked_sites(sites)[-1])
        return torch.cat(self.answer_logits(batch, sites, visit))

    def answer_logits(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart) -> list[Tensor]:
        rows = zip(batch.inputs, self._logits(batch, sites, visit, None), strict=True)
        return [logits[len(question.context) - 1 :][: question.scored].float() for question, logits in rows]

    def generate(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, most: int) -> list[str]:
        """The encoder runs once. Rows whose decoders start from as many tokens go on together."""
        ends = {*as_list(self.module.generation_config.eos_token_id), self.tokenizer.eos_token_id}
        inputs = self._encoder_inputs(batch)
        questions = batch.inputs
        new = dict[int, Tokens]()
        with self._running():
            with self._visiting(list(filter(_is_in_encoder, sites)), visit, 0, None):
                encoded = self.module.get_encoder()(**inputs)
            for rows in rows_by([len(question.context) for question in questions]):
                given = {
                    "encoder_outputs": type(encoded)(last_hidden_state=encoded.last_hidden_state[rows]),
                    "attention_mask": inputs["attention_mask"][rows],
                }
                next_logits = self._stepper(given, [site for site in sites if not _is_in_encoder(site)], visit, rows)
                starts = torch.tensor([questions[row].context for row in rows])
                new |= zip(rows, greedy(next_logits, starts, most, ends), strict=True)
        return [decode_after(self.tokenizer, question.context, new[row]) for row, question in enumerate(questions)]

    def _stepper(
        self, given: dict[str, Any], sites: Collection[SiteName], visit: VisitApart, rows: Sequence[int]
    ) -> Callable[[Tensor], Tensor]:
        """Returns a function from the decoder's next tokens to the logits after them. It uses the cache."""
        # transformers is renaming this argument.
        cache = "cache" if "cache" in inspect.signature(self.module.forward).parameters else "past_key_values"
        done = 0

        def next_logits(tokens: Tensor) -> Tensor:
            nonlocal done
            with self._visiting(sites, visit, done, rows):
                outputs = self.module(**given, decoder_input_ids=tokens.to(self.device), use_cache=True)
            given[cache] = getattr(outputs, cache)
            done += tokens.shape[1]
            return outputs.logits[:, -1]

        return next_logits

    @torch.no_grad()
    def input_features(self, dataset: Dataset) -> Tensor:
        """The embeddings around the encoder's token that is read and their sums, and those of the decoder's tokens."""
        examples, place, _ = places_in(dataset)
        batch = self.encode(examples)
        last = torch.tensor([tokens[-1] for tokens in token_ranges(batch.texts, READ, dataset, looks_ahead=True)])
        starts = [question.context for question in batch.inputs]
        source, begun = (
            self._embeddings(padded_tokens(tokens).to(self.device)).float().cpu()
            for tokens in ([question.text.tokens for question in batch.inputs], starts)
        )
        ends = batch.masks[DECODER].sum(dim=1)[place] - 1
        around = history(source, batch.masks[STEPS], place, last, STEPS_TOLD_APART, looks_ahead=True)
        return torch.cat([around, history(begun, batch.masks[DECODER], place, ends, 2)], dim=1)

    def operations(self, inputs: Sequence[Text]) -> float:
        """The estimate takes half of the weights to be used for each of a usual number of tokens."""
        return float(self.module.num_parameters(exclude_embeddings=True) * _USUAL_TOKENS * len(inputs))


def _is_in_encoder(site: SiteName) -> bool:
    return str(site).startswith("encoder.")
