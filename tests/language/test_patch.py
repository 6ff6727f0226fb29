"""Patching grids, against hooks on one prompt at a time."""

import html
import runpy
from pathlib import Path

import pandas as pd
import pytest
import scipy.stats
import torch

import worldprobe as wp
from tests.language.reference import counting_work, distinct_prefixes, forward, ids, patched, run, vector
from tests.tiny import tiny_model, tiny_network, tiny_tokenizer
from worldprobe.subjects.language import grouping

CLEAN = ["The cup is above the book", "The pen is above the lamp", "The lamp is below the cup"]
CORRUPT = ["The book is above the cup", "The pen is below the lamp", "The cup is below the cup"]
ANSWERS = [" left", " right", " above"]


def difference(lm, logits, pair):
    return logits[-1, ids(lm, ANSWERS[pair])[0]] - logits[-1, ids(lm, " below")[0]]


@pytest.mark.parametrize(("direction", "pack"), [("denoise", 768), ("noise", 2)])
def test_every_layer_and_position_equals_hooks_with_intervals_over_pairs(lm, direction, pack, monkeypatch):
    monkeypatch.setattr(grouping, "pack_tokens", lambda _: pack)
    found = wp.patch(lm, CLEAN, CORRUPT, ANSWERS, " below", direction=direction)
    table, sides = found.table, [[ids(lm, text) for text in side] for side in (CLEAN, CORRUPT)]
    cells = list(zip(table["site"], table["position"], strict=True))
    assert cells == [(layer, position) for layer in range(5) for position in range(6)]
    assert table["token"][:2].tolist() == ["The", " cup"]
    clean, corrupt = (torch.stack([difference(lm, forward(lm, t)[1], i) for i, t in enumerate(side)]) for side in sides)
    torch.testing.assert_close([found.clean, found.corrupt], [clean, corrupt], atol=1e-4, rtol=0)

    sources, bases = sides if direction == "denoise" else sides[::-1]
    wanted = torch.tensor(
        [
            [difference(lm, patched(lm, bases[pair], sources[pair], layer, [at], [at]), pair) for layer, at in cells]
            for pair in range(3)
        ]
    )
    torch.testing.assert_close(found.values, wanted, atol=1e-4, rtol=0)
    source, base = (clean, corrupt) if direction == "denoise" else (corrupt, clean)
    effects = (wanted - base[:, None]).double().numpy()
    reach = scipy.stats.t.ppf(0.975, 2) * scipy.stats.sem(effects)
    assert table["effect"].to_numpy() == pytest.approx(effects.mean(0), abs=1e-4)
    assert table["low"].to_numpy() == pytest.approx(effects.mean(0) - reach, abs=1e-3)
    assert table["share"].to_numpy() == pytest.approx(effects.mean(0) / float((source - base).mean()), abs=1e-3)
    assert table.iloc[-1][["share_low", "share", "share_high"]].tolist() == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("pack", [768, 2])
def test_nothing_below_or_before_a_patch_runs_twice_and_few_logits_are_computed(lm, pack, monkeypatch):
    monkeypatch.setattr(grouping, "pack_tokens", lambda _: pack)
    clean, corrupt = ("The pen is below the lamp. " + text for text in (CLEAN[0], "The lamp is above the book"))
    wp.patch(lm, [clean], [corrupt], " left", layers=4)
    columns = []
    with counting_work(lm) as work, lm.model.lm_head.register_forward_hook(lambda *call: columns.append(call[2].shape)):
        wp.patch(lm, [clean], [corrupt], " left", " right")
    # The prompts differ in one token, the fifth from the end. At layer 0 no other differs.
    once, tails = distinct_prefixes([ids(lm, clean), ids(lm, corrupt)]), 5 + 4 + 3 + 2 + 1
    assert [work[block] for block in range(1, 5)] == [once + 5 + tails * below for below in range(4)]
    assert [rows for rows, _, width in columns if width > 20] == [4]  # The check of the narrow head.


def test_a_head_whose_other_logits_matter_runs_whole():
    network = tiny_network()
    network.lm_head.register_forward_hook(lambda _, __, logits: logits / logits.std(dim=-1, keepdim=True).square())
    picky = tiny_network()
    picky.lm_head.register_forward_hook(lambda _, __, logits: logits + logits[..., 300:301])
    for lm in (wp.load_model(each, tiny_tokenizer()) for each in (network, picky)):
        found = wp.patch(lm, CLEAN[:1], CORRUPT[:1], ANSWERS[:1], " below", layers=2, at=1)
        wanted = difference(lm, patched(lm, ids(lm, CORRUPT[0]), ids(lm, CLEAN[0]), 2, [1], [1]), 0)
        assert abs(found.values[0, 0] - wanted) < 1e-4


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_unequal_prompts_are_aligned_by_spans_from_their_ends(family, caplog):
    lm, answer = tiny_model(family), " in front of"
    clean, corrupt = ["The cup is above the book"], ["The lamp is in front of the pen"]
    spans = {"relation": ([(11, 16)], [(12, 23)]), "object": ([(17, 25)], [(24, 31)])}
    found = wp.patch(lm, clean, corrupt, answer, layers=[1, 4], spans=spans, at="last")
    assert "In 1 of 1 pairs, the span 'relation'" in caplog.text
    assert found.table["position"].tolist() == ["relation", "object", "last"] * 2
    assert found.table[["low", "high"]].isna().all(axis=None)
    base, source, tokens = ids(lm, corrupt[0] + answer), ids(lm, clean[0]), ids(lm, answer)
    places = [([5], [3]), ([6, 7], [4, 5]), ([7], [5])]
    wanted = [
        patched(lm, base, source, layer, at, donors)[7:10].log_softmax(1)[range(3), tokens].sum()
        for layer in (1, 4)
        for at, donors in places
    ]
    torch.testing.assert_close(found.values[0], torch.stack(wanted), atol=1e-4, rtol=0)


def test_heads_are_patched_at_all_tokens_by_a_metric_of_ones_own_under_an_intervention(lm):
    def metric(logits, pairs):
        return logits.softmax(1)[:, :200].sum(dim=1) * (1 + pairs)

    added = torch.stack([vector(1), vector(2)])
    with wp.intervene(lm, 1, add=added, at=0):
        found = wp.patch(lm, CLEAN[:2], CORRUPT[:2], metric=metric, over="heads", layers=3)
    assert found.table[["layer", "head"]].to_numpy().tolist() == [[3, head] for head in range(4)]
    for pair in range(2):
        on = [(1, slice(1), added[pair])]
        for site, value in zip(found.table["site"], found.values[pair], strict=True):
            donors = run(lm, ids(lm, CLEAN[pair]), on, [site])[0][site]
            logits = run(lm, ids(lm, CORRUPT[pair]), [*on, (site, slice(None), lambda _, d=donors: d)], [])[1]
            assert abs(value - metric(logits[-1:], pair)) < 1e-5


def test_a_grid_takes_the_blocks_that_have_the_part():
    lm = tiny_model("lfm2")
    assert wp.patch(lm, CLEAN, CORRUPT, ANSWERS, over="attention", at=-1).table["layer"].tolist() == [2, 4]
    for model, layers in [(lm, [1, 2]), (tiny_model("mamba"), None)]:
        with pytest.raises(wp.InputError, match=r"Block 1 .* has no attention heads"):
            wp.patch(model, CLEAN, CORRUPT, ANSWERS, over="heads", layers=layers)


def test_repeated_pairs_narrow_no_interval_and_equal_prompts_have_no_effect(lm):
    once, twice = (wp.patch(lm, CLEAN * times, CORRUPT * times, " left", layers=1).table for times in (1, 2))
    assert twice["low"].to_numpy() == pytest.approx(once["low"].to_numpy(), abs=1e-4)
    assert wp.patch(lm, CLEAN[:2] + CORRUPT[:2], CORRUPT[:2] + CLEAN[:2], " left", layers=1).table["low"].isna().all()
    same = wp.patch(lm, CLEAN, CLEAN, " left")
    assert (same.table["effect"] == 0).all()
    assert same.table["share"].isna().all()
    assert "No patch changes it" in same._repr_html_()


def test_a_folder_gets_the_table_and_a_page_in_which_text_stays_text(lm, tmp_path):
    name = "<img src=x>"
    arguments = {"spans": {name: ([(4, 7)], [(4, 7)])}, "out": tmp_path}
    for _ in range(2):
        found = wp.patch(lm, [f"{text} {name}" for text in CLEAN], CORRUPT, ANSWERS, **arguments)
    page = found.report.read_text(encoding="utf-8")
    assert name not in page
    assert html.escape(name) in page
    stored = pd.read_csv(tmp_path / "patching.csv")
    assert stored["effect"].to_numpy() == pytest.approx(found.table["effect"].to_numpy(), abs=1e-4)
    with pytest.raises(wp.InputError, match="holds another run"):
        wp.patch(lm, CLEAN, CORRUPT, ANSWERS, **arguments)


def test_the_example_finds_a_head_that_was_planted(tmp_path, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "indirect_object.py")
    example["STORIES"][:] = ["The {first} is above the {second}. The {giver} is below the"]
    network = tiny_network()
    for number, block in enumerate(network.model.layers):
        block.self_attn.o_proj.weight.data[:, 8 * (number == 1) :] = 0  # Only one head reaches the stream.
    lm = wp.load_model(network, tiny_tokenizer())
    table = example["investigate"](lm, ["cup", "book", "pen", "lamp"], tmp_path).table
    assert table["site"][table["effect"].abs() > 1e-4].tolist() == ["2.head.0"]
    assert capsys.readouterr().out.count("report.html") == 2


def test_bad_pairs_are_refused_before_any_work(lm):
    longer = {"clean": ["The cup is", CLEAN[0]], "corrupt": ["The pen is", CORRUPT[0]]}
    with counting_work(lm) as work:
        for arguments, message in [
            ({"corrupt": ["The cup"]}, "6 tokens when clean and 2 when corrupt.*spans="),
            ({"corrupt": ["The cup"], "at": [1, -1]}, "do not answer to each other"),
            ({"corrupt": ["The cup"], "at": "all"}, "do not answer to each other"),
            (longer, "Pair 0 has 3 tokens and pair 1 has 6"),
            ({"corrupt": CORRUPT}, "1 clean prompts and 3 corrupt"),
            ({"at": -7}, "no position -7"),
            ({"answers": None}, "Give answers"),
            ({"metric": torch.sum}, "Give answers"),
            ({"answers": [" left", " right"]}, "Give one each"),
            ({"wrong": " in front of"}, "' in front of' has 3"),
            ({"clean": ["The cup is above the "], "answers": "book"}, "merges with an answer"),
            ({"direction": "back"}, "no direction"),
            ({"over": "neurons"}, "no grid"),
            ({"layers": 5}, "no layer 5"),
            ({"spans": [(0, 3)]}, "by name"),
            ({"spans": {"noun": [(0, 3)]}}, "two lists"),
            ({"spans": {"noun": ([(0, 3)] * 2, [(0, 3)])}}, "2 entries, for 1 pairs"),
            ({"spans": {"last": ([(0, 3)], [(0, 3)])}}, "Rename the span"),
        ]:
            with pytest.raises(wp.InputError, match=message):
                wp.patch(lm, **{"clean": CLEAN[:1], "corrupt": CORRUPT[:1], "answers": " left"} | arguments)
    assert not work
    for metric, message in [(lambda x, _: x.mean(), r"returned shape \(\)"), (lambda x, _: x[:, 0] / 0, "inf or NaN")]:
        with pytest.raises(wp.InputError, match=message):
            wp.patch(lm, CLEAN, CORRUPT, metric=metric)
