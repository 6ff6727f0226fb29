"""The tree equals transformers for any prompts, reads and edits, however they are split into calls and packs."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tests.language.reference import assert_same, forward, vector
from tests.marks import thorough
from tests.tiny import tiny_model
from worldprobe.analysis.changes import Add
from worldprobe.subjects.language import stage
from worldprobe.subjects.language.mask import TreeMask, tree_mask
from worldprobe.subjects.language.plain import PlainBatches
from worldprobe.subjects.language.requests import Edit, Request
from worldprobe.subjects.language.tree import PrefixTree
from worldprobe.subjects.positions import ONWARD

CHANGES = [Add(vector(seed)) for seed in range(2)]
EDITED = [*range(5), "1.attention", "1.mlp", "3.attention", "4.mlp"]
model = cache(tiny_model)


@st.composite
def requests(draw):
    # So few tokens that prompts share prefixes, repeat, and contain each other.
    tokens = tuple(draw(st.lists(st.integers(300, 302), min_size=1, max_size=9)))
    starts = st.integers(0, len(tokens) - 1)
    reads = starts.flatmap(lambda start: st.builds(range, st.just(start), st.integers(start + 1, len(tokens))))
    positions = reads | st.builds(range, st.integers(0, len(tokens)), st.just(ONWARD))
    edits = st.builds(Edit, st.sampled_from(EDITED), positions, st.sampled_from(CHANGES))
    return Request(
        tokens, tuple(draw(st.lists(reads, min_size=1, max_size=2))), tuple(draw(st.lists(edits, max_size=2)))
    )


def assert_tree_equals_plain(family, calls, layers, pack):
    lm = model(family)
    tree = PrefixTree(lm, layers, {edit.layer for batch, _ in calls for request in batch for edit in request.edits})
    for batch, forget in calls:
        rows = []
        for tokens, reads, edits in batch:
            pushes = [(layer, slice(at.start, at.stop), change.vector) for layer, at, change in edits]
            states = forward(lm, tokens, pushes)[0]
            rows += [states[layers, read.start : read.stop].mean(dim=1) for read in reads]
        with patch.object(stage, "pack_tokens", lambda _: pack):
            for runner in (tree, PlainBatches(lm, layers)):
                got = runner.read(batch)
                assert_same(torch.stack([got[layer] for layer in layers]), torch.stack(rows, dim=1))
            if forget:
                tree.keep_only(batch[0])


@pytest.mark.parametrize("examples", [15, thorough(120)])
def test_tree_equals_plain(examples):
    @settings(derandomize=True, database=None, deadline=None, max_examples=examples)
    @given(
        family=st.sampled_from(["llama", "gpt2", "falcon"]),
        calls=st.lists(st.tuples(st.lists(requests(), min_size=1, max_size=6), st.booleans()), min_size=1, max_size=3),
        layers=st.lists(st.integers(0, 4), min_size=1, unique=True).map(sorted),
        pack=st.sampled_from([1, 3, 64]),
    )
    def check(family, calls, layers, pack):
        assert_tree_equals_plain(family, calls, layers, pack)

    check()


@pytest.mark.parametrize(("queries", "prefix"), [(64, 0), (333, 5), (700, 150)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_tiled_attention_equals_dense(queries, prefix, key_heads):
    place = np.arange(queries)
    branches = (place[:, None] // 7 == place // 7) & (place[:, None] >= place)
    sees = np.hstack([np.ones((queries, prefix), dtype=bool), branches])
    mask = tree_mask(sees, torch.float32, torch.device("cpu"))
    assert isinstance(mask, TreeMask)
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(1, 4, queries, 8, generator=generator)
    key, value = (torch.randn(1, key_heads, prefix + queries, width, generator=generator) for width in (8, 6))
    tiled, dense = (
        scaled_dot_product_attention(query, key, value, attn_mask=each, scale=0.7, enable_gqa=True)
        for each in (mask, torch.from_numpy(sees))
    )
    assert_same(tiled, dense)
    assert type(mask + 1) is torch.Tensor
