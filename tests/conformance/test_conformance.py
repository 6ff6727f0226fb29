"""One set of checks for every family and wrapper. `make test` runs the quick part, and `make conformance` all."""

from contextlib import ExitStack, contextmanager
from functools import partial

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
    forward,
    greedy,
    ids,
    last_states,
    log_probability,
    patched,
    run,
    stacked,
    vector,
)
from tests.marks import thorough_except
from tests.space import OBJECTS
from worldprobe.subjects.language.untrained import untrained_twin

TEXTS = SENTENCES + ["The cup is above the book. " * 5 + sentence for sentence in SENTENCES[:4]]
UNEVEN = ["The cup is", "The cup is above the book", "The pen is in front of the lamp."]


def on_every_model(*quick):
    """Those that are not `quick` are left to `make conformance`."""
    return pytest.mark.parametrize("name", thorough_except(MODELS, *quick))


def tolerance(name):
    return 0.1 if name in HALF else 1e-4


@on_every_model(
    *("llama", "gemma2", "gpt2", "gpt_neo", "mamba", "mixtral", "smolvlm"),
    *("lora", "prefix_tuning", "own_wrapper", "block_copied", "bfloat16"),
)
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


def sites_in(name):
    """LFM2 has attention in its second block, and Mamba has only layers."""
    return [2] if name == "mamba" else ["2.head.1", "2.attention", "2.mlp", 2]


def every_kind(width, rows):
    """The arguments of each kind of intervention, and what it does to the states of a row."""
    draw = torch.Generator().manual_seed(width)
    own, factors = torch.randn(rows, width, generator=draw), torch.linspace(-1, 2, rows)
    directions = torch.randn(width, 3, generator=draw)
    projection = directions @ torch.linalg.pinv(directions)
    return [
        ({"add": own}, lambda row, states: states + own[row]),
        ({"replace": own}, lambda row, states: own[row].expand_as(states)),
        ({"scale": factors}, lambda row, states: factors[row] * states),
        ({"erase": directions}, lambda row, states: states - states @ projection),
        ({"replace": own, "within": directions}, lambda row, states: states + (own[row] - states) @ projection),
    ]


@contextmanager
def all_on(lm, interventions):
    """Each intervention is a site, its arguments, its positions as `at` and as a slice, and its function."""
    with ExitStack() as stack:
        for site, arguments, at, _, _ in interventions:
            stack.enter_context(wp.intervene(lm, site, at=at, **arguments))
        yield


def assert_equal_to_hooks(name, lm, texts, interventions):
    sites = [*sites_in(name), lm.depth]
    pushes = [
        [(site, at, partial(change, row)) for site, _, _, at, change in interventions] for row in range(len(texts))
    ]
    wanted = [run(lm, ids(lm, text), own, sites)[0] for text, own in zip(texts, pushes, strict=True)]
    with all_on(lm, interventions):
        for method in ["plain"] if name in PLAIN else ["plain", "tree"]:
            got = wp.capture(lm, texts, sites, method=method)
            for site in sites:
                assert_same(got[site], torch.stack([states[site][-1] for states in wanted]), tolerance(name))
    return pushes


@on_every_model("bloom", "opt")
def test_every_kind_of_intervention_equals_hooks_at_every_site(name):
    lm = load(name)
    for site in sites_in(name):
        for arguments, change in every_kind(8 if "head" in str(site) else 32, len(UNEVEN)):
            assert_equal_to_hooks(name, lm, UNEVEN, [(site, arguments, [1, 2], slice(1, 3), change)])


@on_every_model("falcon", "gpt_neo", "mamba", "lfm2", "lora_on_gpt2", "prompt_tuning")
def test_interventions_combine_in_every_call(name, caplog):
    lm, interventions = load(name), []
    for number, site in enumerate([*sites_in(name), 1]):
        arguments, change = every_kind(8 if "head" in str(site) else 32, len(UNEVEN))[(number + 1) % 5]
        at, positions = ("all", slice(None)) if number % 2 else ([1, 2], slice(1, 3))
        interventions.append((site, arguments, at, positions, change))
    pushes = assert_equal_to_hooks(name, lm, UNEVEN, interventions)
    cases = list(zip(UNEVEN, pushes, strict=True))
    lm.tokenizer.padding_side = "right"
    batch = lm.tokenizer(UNEVEN, padding=True, return_tensors="pt")
    with all_on(lm, interventions):
        continued, scores = wp.generate(lm, UNEVEN, 4), wp.score(lm, UNEVEN, [" in front of"] * len(UNEVEN))
        if name.endswith("_tuning"):
            with pytest.raises(wp.InputError, match="virtual tokens"):
                lm.model(**batch, use_cache=False)
        else:
            logits = lm.model(**batch, use_cache=False).logits.float()
            direct = logits[range(len(UNEVEN)), batch["attention_mask"].sum(dim=1) - 1]
    if not name.endswith("_tuning"):
        wanted = torch.stack([forward(lm, ids(lm, text), own)[1][-1] for text, own in cases])
        assert_same(direct, wanted, tolerance(name))
    wanted = [log_probability(lm, text, " in front of", own) for text, own in cases]
    assert scores.tolist() == pytest.approx(wanted, abs=0.3 if name in HALF else 1e-3)
    if name != "bfloat16":
        assert continued == [greedy(lm, ids(lm, text), 4, own) for text, own in cases]
    assert ("again for every new token" in caplog.text) == (name == "block_copied")


@on_every_model("gemma2", "lora_on_tables")
def test_patching_equals_hooks(name):
    lm, clean, corrupt = load(name), ["The cup is above"], ["The book is above"]
    right, wrong = ids(lm, " left")[0], ids(lm, " right")[0]
    for over in ["layers"] if name == "mamba" else ["layers", "attention", "mlp", "heads"]:
        found = wp.patch(lm, clean, corrupt, " left", " right", over=over, layers=[2, lm.depth], at=[1, -1])
        for site, position, value in zip(found.table["site"], found.table["position"], found.values[0], strict=True):
            logits = patched(lm, ids(lm, corrupt[0]), ids(lm, clean[0]), site, [position], [position])[-1]
            assert abs(value - (logits[right] - logits[wrong])) < (0.2 if name in HALF else 1e-3)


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


@on_every_model("lora")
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
    assert wp.load_activations(store).sites == tuple(range(max(results.settings["layers"]) + 1))
    (store,) = tmp_path.glob("activations/model-questions-*")
    questions = wp.load_activations(store)
    assert_same(stacked(questions)[:, :2], last_states(lm, questions.rows["text"][:2]), tolerance(name))
