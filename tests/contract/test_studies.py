"""Whole studies: at the parts of a language model's blocks, and of a new kind of network."""

import inspect
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

import worldprobe as wp
from tests.contract.reservoir import Reservoir
from tests.test_manual import follow
from tests.tiny import tiny_model

THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map", "ball", "coin"]
TEXTS = [f"The {first} is above the {second}" for first, second in product(THINGS, repeat=2)]
SIZES = [float(second) for _, second in product(range(len(THINGS)), repeat=2)]
PARTS = [1, "2.head.1", "2.mlp"]


def loss(logits, truth):
    return (logits[:, 0] - truth["size"]).square()


def by_run(lm, out):
    study = wp.Study("sizes", wp.Dataset(TEXTS, {"size": SIZES}, sites=PARTS[::-1]))
    return wp.run(study, lm, controls=False, out=out)


def by_examine(lm, out):
    return wp.examine(lm, TEXTS, {"size": SIZES}, sites=PARTS[::-1], twins=1, experiments="decode", out=out)


def by_probe(lm, out):
    table = pd.DataFrame({"text": TEXTS, "size": SIZES})
    return wp.probe(table, text="text", target="size", model=lm, layers=PARTS[::-1], controls=False, out=out)


@pytest.mark.parametrize(
    "study", [by_examine, *(pytest.param(slow, marks=pytest.mark.thorough) for slow in (by_run, by_probe))]
)
def test_a_study_reads_parts_by_the_names_and_with_the_states_that_capture_has(study, tmp_path):
    lm = tiny_model()
    scores = study(lm, tmp_path).measurements.query("experiment == 'decode' and condition == 'model'")
    assert list(dict.fromkeys(map(str, scores["site"]))) == list(map(str, PARTS))
    stored = [wp.load_activations(folder) for folder in (tmp_path / "activations").glob("model-*")]
    (read,) = (one for one in stored if list(one.sites) == PARTS)
    captured = wp.capture(lm, TEXTS, PARTS)
    for site in PARTS:
        torch.testing.assert_close(read[site], captured[site], atol=1e-4, rtol=1e-4)


def test_a_tables_probe_at_a_head_is_saved_and_applied(tmp_path):
    lm, table = tiny_model(), pd.DataFrame({"text": TEXTS, "size": SIZES})
    results = wp.probe(table, text="text", target="size", model=lm, layers="2.head.1", controls=False, out=tmp_path)
    predicted = wp.load_probe(tmp_path, model=lm).predict(TEXTS[:3])["predicted_size"]
    assert predicted.tolist() == pytest.approx(results.predictions["predicted_size"][:3], abs=1e-3)


def test_a_subspace_of_a_head_fits_intervene():
    lm = tiny_model()
    found = wp.fit_subspace(lm, TEXTS, {"size": SIZES}, loss, sites="2.head.1", ranks=2, steps=2, controls=False)
    own, donor = wp.capture(lm, TEXTS[:2], found.site)[found.site]
    with wp.intervene(lm, found.site, replace=donor, within=found, at=-1):
        (swapped,) = wp.capture(lm, TEXTS[:1], "2.head.1")["2.head.1"]
    torch.testing.assert_close(swapped, own + (donor - own) @ found.basis @ found.basis.T, atol=1e-4, rtol=1e-4)


def test_the_development_guide_quotes_the_tested_adapter_and_studies_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (Path(__file__).parents[2] / "docs" / "development.md").read_text(encoding="utf-8")
    assert inspect.getsource(Reservoir) in guide
    verdict = follow("docs/development.md", "", commands=False)["results"].verdicts["echo_decodable"]
    assert (verdict["verdict"], verdict["site"]) == ("supported", "state")
