"""One set of checks for every family and wrapper. `make test` runs the quick part, and `make conformance` all."""

import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import worldprobe as wp
from tests.conformance.models import HALF, MODELS, PLAIN, load
from tests.language.reference import (
    SENTENCES,
    assert_same,
    blocks,
    greedy,
    ids,
    last_states,
    log_probability,
    stacked,
    vector,
)
from tests.space import OBJECTS
from worldprobe.subjects.language.untrained import untrained_twin

TEXTS = SENTENCES + ["The cup is above the book. " * 5 + sentence for sentence in SENTENCES[:4]]


def on_every_model(*quick):
    """Those that are not `quick` are left to `make conformance`."""
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in quick else pytest.mark.thorough) for name in MODELS]
    )


def tolerance(name):
    return 0.1 if name in HALF else 1e-4


@on_every_model(*MODELS)
def test_capture_steering_generation_and_scoring_equal_transformers(name, caplog):
    lm = load(name)
    activations, wanted = wp.capture(lm, TEXTS), last_states(lm, TEXTS)
    assert activations.method == ("plain" if name in PLAIN else "tree")
    assert ("plain batches" in caplog.text) == (name in PLAIN)
    assert_same(stacked(activations), wanted, tolerance(name))
    assert_same(stacked(wp.capture(lm, TEXTS, method="plain")), wanted, tolerance(name))

    prompts, pushes = SENTENCES[:3], [(2, slice(1, 2), vector(scale=3))]
    with wp.steer(lm, 2, vector(), strength=3, at=[1]):
        steered, continued = wp.capture(lm, TEXTS), wp.generate(lm, prompts, 4)
        scores = wp.score(lm, prompts, [" in front of"] * 3)
    assert_same(stacked(steered), last_states(lm, TEXTS, pushes), tolerance(name))
    wanted = [log_probability(lm, prompt, " in front of", pushes) for prompt in prompts]
    assert scores.tolist() == pytest.approx(wanted, abs=0.2 if name in HALF else 1e-3)
    if name != "bfloat16":  # Its logits tie, and rounding then chooses.
        assert continued == [greedy(lm, ids(lm, prompt), 4, pushes) for prompt in prompts]


@on_every_model("lora", "inner_block_removed", "neurons_removed", "smolvlm")
def test_the_untrained_twin_has_the_architecture_and_none_of_the_weights(name):
    lm = load(name)
    twin = untrained_twin(lm, seed=7)
    assert (twin.depth, twin.width, twin.dtype) == (len(blocks(lm)), 32, lm.dtype)
    trained = {
        key.replace(".base_layer", "").removesuffix("_orig"): weight for key, weight in blocks(lm).named_parameters()
    }
    matrices = {key: weight for key, weight in blocks(twin).named_parameters() if key.endswith("weight")}
    for key, weight in matrices.items():
        assert weight.shape == trained[key].shape
        assert weight.ndim == 1 or not torch.equal(weight, trained[key])
    assert matrices
    assert_same(stacked(wp.capture(twin, SENTENCES)), last_states(twin, SENTENCES), tolerance(name))


@on_every_model("mixtral", "lora", "last_block_removed")
def test_the_table_study_runs_on_what_the_model_computes(name, tmp_path):
    lm, names = load(name), [f"The {thing}" for thing in OBJECTS[:80]]
    states = last_states(lm, names)
    # A target that the last layer holds, by construction.
    centred = states[-1] - states[-1].mean(dim=0)
    table = pd.DataFrame({"name": names, "size": centred @ torch.linalg.svd(centred).Vh[0]})
    results = wp.probe(table, text="name", target="size", model=lm, preset="smoke", out=tmp_path)
    (store,) = tmp_path.glob("activations/model-*")
    assert_same(stacked(wp.load_activations(store)), states, tolerance(name))
    tested = results.predictions.query("split == 'test'")
    assert r2_score(tested["true_size"], tested["predicted_size"]) > 0.9
    assert {"untrained", "embeddings", "shuffled"} < set(results.measurements["condition"])
    assert results.measurements.query("experiment == 'neurons'")["source"].str.startswith("block").all()


@on_every_model()
def test_the_spatial_study_runs_every_experiment(name, tmp_path):
    lm = load(name)
    results = wp.spatial(lm, preset="smoke", experiments="all", out=tmp_path)
    assert {verdict["verdict"] for verdict in results.verdicts.values()} == {"inconclusive"}
    assert {"untrained", "embeddings", "answer_word"} < set(results.measurements["condition"])
    (store,) = tmp_path.glob("activations/untrained-statements-*")
    assert wp.load_activations(store).sites == tuple(range(len(blocks(lm)) + 1))
    (store,) = tmp_path.glob("activations/model-questions-*")
    questions = wp.load_activations(store)
    assert_same(stacked(questions)[:, :2], last_states(lm, questions.rows["text"][:2]), tolerance(name))
