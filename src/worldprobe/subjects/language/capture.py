"""Reading a model's activations for many texts, into memory or a store."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from worldprobe.core.subject import spread_rows
from worldprobe.errors import InputError, require_known
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.progress import progress
from worldprobe.store.activations import MANIFEST, Activations, SiteName, Store, in_memory, load_activations
from worldprobe.store.files import claim, require_disk
from worldprobe.subjects.conditioned import calls
from worldprobe.subjects.conditioned.choosing import conditioned_network
from worldprobe.subjects.encoders.capture import capture_encoder
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.language.checking import tree_fault
from worldprobe.subjects.language.interventions import active_edits, interventions_key
from worldprobe.subjects.language.model import LanguageModel, checked_language_model
from worldprobe.subjects.language.parts import checked_sites, widths
from worldprobe.subjects.language.plain import PlainBatches, rescaling_length
from worldprobe.subjects.language.precision import is_coarse
from worldprobe.subjects.language.requests import Request, shared_length
from worldprobe.subjects.language.shards import CapturePlan, Shard, compute_here, compute_on_workers
from worldprobe.subjects.language.sizes import batch_tokens, pack_tokens
from worldprobe.subjects.language.tokens import Encoded, Text, check_texts, encode, one_span_each, own_text
from worldprobe.subjects.language.unedited import UneditedPasses
from worldprobe.subjects.language.weights import fingerprint
from worldprobe.subjects.positions import ONWARD, tokens_read
from worldprobe.subjects.seq2seq.model import EncoderDecoder

_SHARD_BYTES = 48 * 2**20
_SHARD_BATCHES = 8
# A pack's masked-out attention costs about this much, so the tree must save more.
_WORTH_A_TREE = 0.12
_WORTH_A_SHARED_PREFIX = 16


@cpu_by_default
def capture(
    lm: LanguageModel | Encoder | EncoderDecoder,
    texts: Any,
    layers: Iterable[SiteName] | SiteName | None = None,
    at: str | Sequence[tuple[int, int]] | None = None,
    *,
    chat: bool = False,
    out: str | os.PathLike[str] | None = None,
    method: str = "auto",
    scheduler: str | None = None,
) -> Activations:
    """Read a model's states for each text.

    Args:
        lm: A model from `load_model`.
        texts: Texts or lists of messages. An encoder takes texts or images, and a vision-language model also takes
            {"images": images, "text": questions}.
        layers: Numbers of layers, by default all. A block's part may stand for one: "3.attention", "3.mlp" or
            "3.head.0". An encoder-decoder has "encoder.3" and "decoder.3". A vision-language model has "vision.3" in
            its tower and "image.3" at the picture's tokens, which are read as their means.
        at: "last", the default; "mean", over the text's own tokens; or characters (start, end) for each text, whose
            tokens are averaged. In a conversation "last" is the token before the model's answer, and the others count
            within the last message. An encoder also has "first", its class token, and "all". A sentence-transformers
            model is read by default as it pools.
        chat: Whether a plain text is a user's turn in the model's chat template.
        out: A folder that the rows stream to. The same call then resumes after an interruption.
        method: "auto", "tree" (an error where the prefix tree would be wrong) or "plain". An encoder always runs in
            plain batches.
        scheduler: The address of a Dask scheduler, whose workers share the rows. It needs `out`.

    Returns:
        `Activations`, which give a float32 tensor (len(texts), d) for each layer.

    Examples:
        >>> wp.capture(lm, texts, layers=[1, 2], at="mean")[2].shape == (2, lm.width)
        True
    """
    if isinstance(lm, Encoder):
        if chat or scheduler or method == "tree":
            raise InputError(f"{lm.name} is an encoder, so it has no chat template, prefix tree or cluster capture.")
        return capture_encoder(lm, texts, layers, at, out)
    if (network := conditioned_network(lm, texts, chat=chat)) is not None:
        if scheduler or method == "tree":
            raise InputError("The prefix tree and a cluster read only a causal model's plain texts. Leave them out.")
        require_known("method", method, ("auto", "plain"))
        return calls.capture(network, texts, layers, at, out)
    lm = checked_language_model(lm)
    at = "last" if at is None else at
    if scheduler and out is None:
        raise InputError("A capture on a cluster streams to a folder. Give out as well.")
    rows = text_rows(texts)
    if not isinstance(at, str):
        rows[["start", "end"]] = one_span_each(at, len(rows))
        at = "mean"
    elif at not in ("last", "mean"):
        raise InputError(f'Cannot read at {at!r}. Give "last", "mean", or a (start, end) span for each text.')
    job = Capture(lm, rows, layers, at, chat, method, in_spans="start" in rows)
    return job.in_memory() if out is None else job.stored(Path(out), fingerprint(lm), scheduler=scheduler)


def text_rows(texts: Sequence[Text]) -> pd.DataFrame:
    texts = check_texts(texts)
    rows = pd.DataFrame({"text": [own_text(text) for text in texts]})
    if not all(isinstance(text, str) for text in texts):
        rows["messages"] = [None if isinstance(text, str) else json.dumps(text, default=dict) for text in texts]
    return rows


class _Row(NamedTuple):
    request: Request
    number: int


class Capture:
    """One capture of `rows`, which has the column `text`, and `start` and `end` if it reads `in_spans`.

    `at` is "last" or "mean". A column `messages` holds the JSON of rows that are conversations.
    """

    def __init__(
        self,
        lm: LanguageModel,
        rows: pd.DataFrame,
        layers: Any,
        at: str,
        chat: bool = False,
        method: str = "auto",
        *,
        in_spans: bool,
        unedited: UneditedPasses | None = None,
    ) -> None:
        require_known("method", method, ("auto", "tree", "plain"))
        self.lm = lm
        self.rows = rows
        self._unedited = unedited
        self.layers = checked_sites(lm, range(lm.depth + 1) if layers is None else layers)
        self._widths = widths(lm, self.layers)

        spans = list(zip(rows["start"], rows["end"], strict=True)) if in_spans else [None] * len(rows)
        given = rows["text"].tolist()
        for number, messages in enumerate(rows.get("messages", ())):
            if isinstance(messages, str):
                given[number] = json.loads(messages)
        texts = zip(encode(lm, given, chat), spans, strict=True)
        self._rescaled_past = rescaling_length(lm) or ONWARD
        self._work = [
            _Row(self._request(text, tokens_read(text, at, span), number), number)
            for number, (text, span) in enumerate(texts)
        ]
        self._work.sort(key=lambda row: row.request.tokens)
        self.tree = method != "plain" and (method == "tree" or self._saving() >= _WORTH_A_TREE)
        if self.tree and (fault := tree_fault(lm, max(len(row.request.tokens) for row in self._work))):
            if method == "tree":
                raise InputError(f'The prefix tree is wrong for {lm.name}: {fault}. Use method="auto".')
            self.tree = False
        if not self.tree:
            self._work.sort(key=lambda row: len(row.request.tokens))
        self.method = "tree" if self.tree else "plain"
        self._shards = self._plan()

    def _request(self, text: Encoded, read: range, number: int) -> Request:
        length = len(text.tokens)
        later_tokens_matter = length > self._rescaled_past
        tokens = text.tokens if later_tokens_matter else text.tokens[: read.stop]
        edits = active_edits(self.lm, text, length, number, len(self.rows), self.layers[-1], read)
        return Request(tokens, (read,), edits)

    def _new_tokens(self, shared: bool, above_edits: bool = False) -> Iterator[int]:
        """Above the edits, two rows share nothing from where either takes a change of its own."""
        before = Request((), ())
        for request, _ in self._work:
            common = shared_length(before.tokens, request.tokens) if shared else 0
            if above_edits and {edit.change for edit in request.edits} != {edit.change for edit in before.edits}:
                common = min([common, *(edit.positions.start for edit in request.edits)])
            yield len(request.tokens) - common
            before = request

    def _saving(self) -> float:
        return 1 - sum(self._new_tokens(shared=True)) / sum(self._new_tokens(shared=False))

    def _plan(self) -> list[list[range]]:
        """Returns the shards. A shard is a list of batches, and a batch is a range of the sorted work."""
        counts = list(self._new_tokens(self.tree, above_edits=True))
        ideal = pack_tokens(self.lm) if self.tree else 4 * batch_tokens(self.lm)
        # Even batches: a small last one would read all the weights for a few tokens.
        batch_size = sum(counts) / max(1, round(sum(counts) / ideal))
        shard_rows = max(1, _SHARD_BYTES // (4 * sum(self._widths.values())))
        shards: list[list[range]] = []
        start = shard_start = tokens = 0
        for stop, new in enumerate(counts, start=1):
            tokens += new
            if tokens < batch_size and stop - start < shard_rows and stop < len(self._work):
                continue
            if not shards or len(shards[-1]) == _SHARD_BATCHES or stop - shard_start > shard_rows:
                shards.append([])
                shard_start = start
            shards[-1].append(range(start, stop))
            start = stop
            tokens = 0
        return shards

    @cached_property
    def _work_hash(self) -> str:
        work = hashlib.sha256(self.rows.to_json().encode())
        for request, _ in self._work:
            work.update(repr((request.tokens, request.reads, [edit.positions for edit in request.edits])).encode())
        return work.hexdigest()

    def key(self, weights: str) -> str:
        """Returns a key for everything that determines the stored rows, given the model's `fingerprint`."""
        plan = [(shard[0].start, shard[-1].stop) for shard in self._shards]
        return digest(
            weights, self._work_hash, self.layers, interventions_key(self.lm._steering), self.lm.device.type, plan
        )

    def _compute(
        self, wanted: Sequence[int], label: str, weights: str = "", scheduler: str | None = None
    ) -> Iterator[tuple[int, Tensor, dict[SiteName, Tensor]]]:
        """Yields each `wanted` shard's number, its row numbers (m,), and the states (m, d) of each layer."""
        first = self._work[0].request
        last = self._work[-1].request
        common = shared_length(first.tokens, last.tokens)
        shared_prefix = first._replace(tokens=first.tokens[:common]) if common >= _WORTH_A_SHARED_PREFIX else None
        plan = CapturePlan(self.layers, [edit.layer for edit in first.edits], self.tree, shared_prefix)
        shards = {
            number: Shard(
                [self._work[place].number for batch in self._shards[number] for place in batch],
                [[self._work[place].request for place in batch] for batch in self._shards[number]],
            )
            for number in wanted
        }
        waiting = sum(len(shard.numbers) for shard in shards.values())
        with progress(f"Reading {label}", len(self._work), len(self._work) - waiting) as advance:
            for number, states in (
                compute_on_workers(self.lm, weights, plan, shards, advance, scheduler)
                if scheduler
                else compute_here(self.lm, plan, shards, advance, self._unedited)
            ):
                yield number, torch.tensor(shards[number].numbers), states

    def in_memory(self) -> Activations:
        values = {site: torch.empty(len(self.rows), width) for site, width in self._widths.items()}
        for _, numbers, part in self._compute(range(len(self._shards)), "texts"):
            for layer in self.layers:
                values[layer][numbers] = part[layer]
        return in_memory(self.rows, values, self.method)

    def _verify(self, store: Store, shard: int) -> None:
        """Reads a few of a shard's rows again. The tolerance allows for what the tree and a batch round differently."""
        first = self._shards[shard][0].start
        last = self._shards[shard][-1].stop
        rows = [self._work[first + at] for at in spread_rows(last - first)]
        fresh = PlainBatches(self.lm, self.layers).read([row.request for row in rows])
        store.verify(shard, torch.tensor([row.number for row in rows]), fresh, 0.25 if is_coarse(self.lm) else 5e-4)

    def stored(
        self, folder: Path, weights: str, label: str = "texts", scheduler: str | None = None, is_ours: bool = False
    ) -> Activations:
        """`weights` is the model's `fingerprint`. A folder that `is_ours` lies inside a run."""
        with nullcontext() if is_ours else claim(folder, MANIFEST):
            store = Store(folder, self.key(weights), is_ours)
            if (held := next(filter(store.has, range(len(self._shards))), None)) is not None:
                self._verify(store, held)
            missing = [shard for shard in range(len(self._shards)) if not store.has(shard)]
            waiting = sum(len(batch) for shard in missing for batch in self._shards[shard])
            require_disk(folder, 4 * waiting * sum(self._widths.values()), "Free some, or read fewer layers.")
            store.begin(self.rows, self.layers, len(self._shards), self.method)
            for shard, numbers, part in self._compute(missing, label, weights, scheduler):
                store.write(shard, numbers, part)
                part.clear()  # It would otherwise stay in memory while the next shard is computed.
        return load_activations(folder)
