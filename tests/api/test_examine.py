"""`examine` on networks whose answers are known, and on each kind of truth."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import worldprobe as wp
from tests.marks import thorough
from tests.module.networks import STEPS, Recurrent, Transformer, convolutional, hooked
from tests.planted import verdicts
from tests.walkers import EXPECTED, examination, stored_walker
from worldprobe.store import activations as store

COUNT = 240
MOVES = torch.randint(4, (COUNT, STEPS), generator=torch.Generator().manual_seed(0))
NOISE = 2 * torch.rand(600, 12, generator=torch.Generator().manual_seed(0)) - 1


def stored(results, name):
    (folder,) = (results.path / "activations").glob(f"{name}-????????")
    return wp.load_activations(folder)


@pytest.mark.parametrize("kind", [thorough("head"), "side"])
def test_a_walker_gets_its_known_verdicts(kind, tmp_path):
    """The walker that is trained on the walls is tested with the recorded measurements."""
    torch.manual_seed(0)
    experiments = ["decode", "erase", *(["swap"] if kind == "side" else [])]
    given = examination(kind, stored_walker(kind), 500)
    found = verdicts(wp.examine(**given, twins=1, experiments=experiments, out=tmp_path))
    assert {claim: found[f"position_{claim}"] for claim in EXPECTED[kind]} == EXPECTED[kind]


class Planted(nn.Module):
    """Two branches hold the product of the first two inputs. Only one of them reaches the output."""

    def __init__(self):
        super().__init__()
        self.idle, self.used = (nn.Linear(12, 24, bias=False) for _ in range(2))
        self.head = nn.Linear(24, 1, bias=False)

    def plant(self):
        self.gain = 1.0
        self.head.weight.data = torch.linalg.pinv(self.used.weight.data)[:1]
        return self

    gain = 0.0

    def forward(self, rows):
        features = torch.cat([self.gain * rows[:, :1] * rows[:, 1:2], rows[:, 1:]], dim=1)
        self.idle(features)
        return self.head(self.used(features))[:, 0]


def planted(**changes):
    torch.manual_seed(0)
    truth = {"product": NOISE[:, 0] * NOISE[:, 1]}
    given = {"loss": lambda outputs, truth: mse_loss(outputs, truth["product"], reduction="none"), "untrained": Planted}
    return {"network": Planted().plant(), "inputs": NOISE, "truth": truth} | given | changes


def test_where_it_is_held_and_where_it_is_used(tmp_path):
    results = wp.examine(**planted(), out=tmp_path)
    found = verdicts(results)
    assert found.pop("product_beyond_output") == "not supported"
    assert set(found.values()) == {"supported"}
    assert results.verdicts["product_needed"]["site"] == results.verdicts["product_steerable"]["site"] == "used"
    model = results.measurements.query("condition == 'model'")
    assert (model.query("experiment == 'decode' and metric == 'r2'")["value"] > 0.99).all()
    curve = model.query("variant == 'by site'").set_index(["site", "metric"])["value"]
    assert (curve["idle"] == 0).all() and (curve["used"] > 0.6).all()
    assert results.directions["swap/product/used"].shape[1] == 24

    idle = verdicts(wp.examine(**planted(), sites="idle", out=tmp_path / "idle"))
    assert (idle["product_learned"], idle["product_needed"], idle["product_steerable"]) == (
        "supported",
        "not supported",
        "not supported",
    )


def test_a_baseline_that_matches_it_counts_against_beyond_inputs_and_not_against_learned(tmp_path):
    given = planted(loss=None)
    results = wp.examine(**given, baselines={"known": given["truth"]["product"].numpy()}, out=tmp_path)
    assert results.verdicts["product_learned"]["verdict"] == "supported"
    assert results.verdicts["product_beyond_inputs"]["verdict"] == "not supported"
    assert results.verdicts["product_beyond_inputs"]["comparator"] == "the baseline known"
    assert "Learned, but its inputs alone show about as much." in " ".join(results.summary.split())
    assert "needs a loss" in results.verdicts["product_needed"]["sentence"]


def test_a_learned_subspace_finds_the_direction_that_the_head_reads():
    given = planted()
    subspace = wp.fit_subspace(**given, ranks=1, steps=150)
    assert (subspace.site, subspace.rank) == ("used", 1)
    scores = subspace.table.set_index(["condition", "metric"])["value"]
    assert scores["model", "interchange_accuracy"] > 0.9 > 0.5 > scores["random", "interchange_accuracy"]
    states = hooked(given["network"], "used", NOISE)[0][0].detach()
    swapped = subspace.swap(states.roll(1, dims=0)).apply(states, torch.arange(len(states)))
    assert mse_loss(given["network"].head(swapped)[:, 0], given["truth"]["product"].roll(1)) < 0.05


def test_a_code_that_is_spread_over_two_sites_is_read_from_both_together(tmp_path):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(6, 8), nn.Linear(6, 8)

        def forward(self, rows):
            return (self.left(rows[:, :6]) * self.right(rows[:, 6:])).sum(dim=1)

    table = wp.examine(Halves(), NOISE, {"sum": NOISE[:, 0] + NOISE[:, 6]}, twins=1, out=tmp_path).measurements
    scores = table.query("condition == 'model' and metric == 'r2'")
    assert scores.query("experiment == 'decode'")["value"].max() < 0.7
    assert scores.query("variant == 'together'")["value"].item() > 0.99
    assert scores.query("variant == 'dimensions'")["dimensions"].tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize("build", [lambda: Recurrent(nn.LSTM), thorough(Transformer)])
@pytest.mark.thorough
def test_each_kind_of_truth_on_padded_sequences(build, tmp_path):
    torch.manual_seed(0)
    network, lengths = build(), 3 + torch.arange(COUNT) % 4
    mask = torch.arange(STEPS) < lengths[:, None]
    truth = {
        "move": wp.Target(MOVES.masked_fill(~mask, -100), per_step=True, kind="class"),
        "heading": wp.Target(
            [row[:length].tolist() for row, length in zip(90 * MOVES, lengths, strict=True)], per_step=True, period=360
        ),
        "board": wp.Target(torch.stack([MOVES % 2, MOVES // 2], dim=2)[:, :, None], per_step=True, kind="class"),
        "opening": np.array(list("nesw"))[MOVES[:, 0]],
    }

    def loss(outputs, truth):
        return cross_entropy(getattr(outputs, "logits", outputs).mT, truth["move"], reduction="none")

    groups = torch.arange(COUNT) // 2
    experiments = ["decode", "locate", "erase"]
    results = wp.examine(
        network, MOVES, truth, mask=mask, groups=groups, loss=loss, twins=1, experiments=experiments, out=tmp_path
    )
    found = verdicts(results)
    assert [found[f"{name}_decodable"] for name in ("move", "heading", "board")] == ["supported"] * 3
    assert "supported" not in [found[f"{name}_{claim}"] for name in truth for claim in ("learned", "beyond_inputs")]
    steps = stored(results, "model-steps")
    site = steps.sites[-1]
    torch.testing.assert_close(steps[site], hooked(network.eval(), site, MOVES)[0][0][mask])
    by_step = results.measurements.query("variant == 'by step' and condition == 'model' and site == 'embedding'")
    assert by_step.query("item == 'move'")["steps"].tolist() == list(range(STEPS))
    assert by_step.query("item == 'opening'")["steps"].tolist() == [-5, -4, -3, -2, -1]
    assert ("draws places afresh" in " ".join(results.summary.split())) == (build is Transformer)


def test_steps_stay_with_their_example_and_examples_with_their_group():
    moves = torch.cat([MOVES[:100], MOVES[:20]])
    examples = wp.Dataset(moves, {"move": wp.Target(moves, per_step=True)}, groups=np.arange(120) // 3).replace(seed=5)
    assert (examples.by_step().split.reshape(120, STEPS) == examples.split[:, None]).all()
    assert (examples.split[:20] == examples.split[100:]).all()
    assert (examples.split.reshape(40, 3) == examples.split[::3, None]).all()


def test_a_convolutional_network_is_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    network, places = convolutional().train(), torch.randint(8, (COUNT, 2))
    images = 0.1 * torch.randn(COUNT, 1, 8, 8).index_put(
        (torch.arange(COUNT), torch.tensor(0), *places.T), torch.tensor(40.0)
    )
    network[1].eval().weight.requires_grad_(False)
    network.register_forward_hook(lambda *_: None)

    def state():
        parts = [(part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in network.modules()]
        learning = [(weight.requires_grad, weight.grad) for weight in network.parameters()]
        draws = [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()]
        return (
            parts,
            learning,
            draws,
            {name: held.tolist() for name, held in network.state_dict().items()},
            images.tolist(),
        )

    before, loss = state(), lambda outputs, truth: (outputs - truth["place"]).square().sum(dim=1)
    results = wp.examine(network, images, {"place": places}, loss=loss, sites="5", twins=1, out=tmp_path)
    assert state() == before
    torch.testing.assert_close(stored(results, "model-data")["5"], hooked(network.eval(), "5", images)[0][0].flatten(1))
    assert results.verdicts["place_needed"]["verdict"] != "supported"


@pytest.mark.thorough
def test_a_language_model_with_truth_for_each_token_and_each_text(tiny_folder, tmp_path):
    lm = wp.load_model(tiny_folder)
    things = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map"]
    texts = [f"The {one} is {side} the {other}" for one in things for other in things for side in ("above", "left of")]
    tokens = [lm.tokenizer(text)["input_ids"] for text in texts]
    truth = {"parity": wp.Target([[token % 2 for token in own] for own in tokens], per_step=True), "side": [0, 1] * 64}

    def loss(logits, truth):
        return (logits[..., 0] - truth["parity"]).square()

    results = wp.examine(
        lm,
        texts,
        truth,
        loss=loss,
        sites=[0, lm.depth - 1],
        twins=1,
        experiments=["decode", "locate", "erase"],
        out=tmp_path,
    )
    hidden = [lm.model(torch.tensor([own]), output_hidden_states=True).hidden_states[-2][0] for own in tokens]
    torch.testing.assert_close(stored(results, "model-steps")[lm.depth - 1], torch.cat(hidden), atol=1e-5, rtol=1e-4)
    assert stored(results, "model-data").method == "tree"
    assert verdicts(results)["side_beyond_inputs"] == "not supported"
    with pytest.raises(wp.InputError, match=rf"Text 0 has {len(tokens[0])} tokens, and parity has 2 steps"):
        wp.examine(lm, texts, {"parity": wp.Target([[0, 1], *[[0, 1, 0]] * 127], per_step=True)}, out=tmp_path / "no")


def test_a_killed_run_resumes_without_reading_again(tmp_path, monkeypatch):
    given, written, write = planted(loss=None, twins=1), [], store.Store.write

    def write_then_die(self, *arguments):
        write(self, *arguments)
        written.append(self.folder.name)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(store.Store, "write", write_then_die)
    with pytest.raises(KeyboardInterrupt):
        wp.examine(**given, out=tmp_path / "killed")
    assert given["network"].training
    resumed = wp.examine(**given, out=tmp_path / "killed")
    assert len(written) == len(set(written)) == 4
    assert resumed.measurements.equals(wp.examine(**given, out=tmp_path / "whole").measurements)
    other = copy.deepcopy(given["network"])
    other.gain = 2.0
    changed = wp.examine(**given | {"network": other}, out=tmp_path / "killed")
    assert not changed.measurements.equals(resumed.measurements)
    assert wp.load_run(tmp_path / "killed" / "replaced" / "1").measurements.equals(resumed.measurements)


SWEPT = """
import torch
from tests.api.test_examine import Planted, planted

def examination(checkpoint):
    given = planted(loss=None, twins=1, experiments="decode")
    return given if torch.load(checkpoint) else given | {"network": Planted()}
"""


@pytest.mark.usefixtures("jobs_in_this_process")
def test_checkpoints_are_swept_and_compared_as_curves(tmp_path):
    for step in (0, 500):
        torch.save(step, tmp_path / f"step{step}.pt")
    (tmp_path / "study.py").write_text(SWEPT)
    (tmp_path / "sweep.toml").write_text('study = "study.py"\ncheckpoints = ["step0.pt", "step500.pt"]')
    done = wp.sweep(tmp_path / "sweep.toml", out=tmp_path / "sweep")
    assert not done.failures
    curve = done.comparison.table.query("claim == 'product_decodable' and comparator == 'an R² of 0'")
    assert curve["step"].tolist() == [0, 500]
    assert curve["effect"].tolist() == pytest.approx([0, 1], abs=0.1)


class Noisy(Recurrent):
    def forward(self, moves):
        return super().forward(moves) + np.random.default_rng().random()


class Centring(Recurrent):
    def forward(self, moves):
        return (outputs := super().forward(moves)) - outputs.mean(dim=(0, 1))


def with_spare_layer():
    network = Recurrent()
    network.spare = nn.Linear(2, 2)
    return network


WALK = MOVES.cumsum(dim=1).float()


def each_step(values):
    return {"truth": {"walk": wp.Target(values, per_step=True)}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (each_step(WALK[1:]), r"walk has shape \(239, 6\), and inputs has \(240, 6\). Give it the shape \(240, 6\)"),
        (each_step(WALK.T), "Put the examples first"),
        (each_step(WALK[:, 1:]), r"walk has shape \(240, 5\), and no site has 5 steps"),
        (
            each_step(WALK.index_put((torch.tensor(7), torch.tensor(2)), torch.tensor(torch.nan))),
            "NaN.*example 7, step 2",
        ),
        (each_step(WALK * 0), r"walk, of shape \(240, 6\), is constant"),
        ({"truth": {"walk": WALK[..., None]}}, r"walk: The target has shape \(240, 6, 1\).*per_step=True"),
        ({"truth": WALK}, "Give the truth by name"),
        ({"inputs": WALK.index_fill(0, torch.tensor(3), torch.nan)}, "inputs holds nan at row 3"),
        ({"inputs": MOVES + 4}, r"fails on a batch of inputs of shape \(4, 6\) \(IndexError"),
        ({"inputs": ["a text"] * COUNT}, "Texts need a tokenizer"),
        ({"mask": torch.ones(COUNT, 5)}, r"walk has shape \(240, 6\), the mask has shape \(240, 5\)"),
        ({"mask": torch.zeros(COUNT, 6)}, "Example 0 has no real step"),
        ({"network": with_spare_layer(), "sites": "spare"}, "The site spare never runs.*embedding, rnn, head"),
        ({"sites": "rn"}, "Did you mean rnn"),
        ({"network": Noisy()}, "other outputs from one call to the next"),
        ({"network": Centring()}, "depend on the others in its batch"),
        ({"loss": lambda outputs, _: outputs.mean()}, r"gives shape \(\). Return a tensor of shape \(8,\) or \(8, 6\)"),
        ({"loss": lambda outputs, _: outputs}, r"gives shape \(8, 6, 4\)"),
        (
            {"loss": lambda outputs, truth: outputs - truth["walk"]},
            r"outputs of shape \(8, 6, 4\), and the truth walk \(8, 6\)",
        ),
        ({"loss": lambda outputs, _: outputs[..., 0] / 0}, "inf or NaN"),
        ({"baselines": {"few": WALK[:9]}}, r"few has shape \(9, 6\). Give \(240, k\) or \(240, 6, k\)"),
    ],
)
def test_bad_input_is_refused_before_anything_is_read(changes, message, tmp_path):
    with pytest.raises(wp.InputError, match=message):
        wp.examine(**{"network": Recurrent(), "inputs": MOVES, **each_step(WALK)} | changes, out=tmp_path)
    assert not list(tmp_path.rglob("shard-*"))
