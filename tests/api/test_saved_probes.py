"""A run's probe on new examples, against plain hooks, scikit-learn and the run's own scores."""

import copy
import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.testing import assert_close

import worldprobe as wp
from tests import planted
from tests.conformance.picture_models import PICTURE_MODELS
from tests.conformance.test_encoder_decoders import tiny_encoder_decoder
from tests.language.test_picture_studies import scenes
from tests.marks import thorough
from tests.module import loops, networks
from tests.tables import holding, towns
from tests.test_encoders import WORDS, folders, squares  # noqa: F401
from tests.tiny import tiny_model

QUICK = {"controls": False, "experiments": "decode"}
STORED = Path(__file__).parents[1] / "stored"
THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map", "ball", "coin"]


def headline(results, name):
    """The measurement that `decodable` rests on."""
    site = str(results.verdicts[f"{name}_decodable"]["site"])
    rows = results.measurements.query("experiment == 'decode' and condition == 'model' and probe == 'ridge'")
    rows = rows[(rows["site"].astype(str) == site) & (rows["item"] == name)]
    return rows[rows["metric"].isin(["r2", "balanced_accuracy"])].iloc[0]


def assert_repeats_the_run(results, name, scores, tolerance=1e-4):
    found, wanted = scores.iloc[0], headline(results, name)
    assert (found["metric"], found["n"]) == (wanted["metric"], wanted["n"])
    assert found["value"] == pytest.approx(wanted["value"], abs=tolerance)


def pick(values, rows):
    return [values[row] for row in rows]


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    """A network that is given a position, a heading on its circle, and noise."""
    torch.manual_seed(0)
    xy, heading = torch.randn(300, 2), 360 * torch.rand(300) - 180
    inputs = torch.cat([xy, heading.deg2rad().cos()[:, None], heading.deg2rad().sin()[:, None], torch.randn(300, 2)], 1)
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
    truth = {
        "position": wp.Target(100 + 5 * xy + torch.randn(300, 2), columns=["x", "y"]),
        "heading": wp.Target(heading, period=360),
        "side": np.where(xy[:, 0] + 0.5 * torch.randn(300) > 0.8, "right", "left"),
    }
    return net, inputs, truth, wp.examine(net, inputs, truth, sites="1", out=tmp_path_factory.mktemp("room"), **QUICK)


def test_a_number_is_the_weights_and_bias_on_the_site_and_repeats_the_run(room):
    net, inputs, truth, results = room
    probe = wp.load_run(results.path).probe("position")
    predicted, test = probe.predict(inputs, net), probe.test_examples
    assert probe.site == "1"
    assert_close(predicted.float(), net[:2](inputs).detach() @ probe.weights + probe.bias, atol=1e-3, rtol=0)
    wanted = headline(results, "position")
    assert r2_score(truth["position"].values[test], predicted[test]) == pytest.approx(wanted["value"], abs=1e-5)
    scores = probe.evaluate(inputs[test], truth["position"].values[test], net)
    assert scores.iloc[0][["low", "high"]].tolist() == pytest.approx(wanted[["low", "high"]].tolist(), abs=1e-4)
    assert list(dict.fromkeys(scores["item"])) == ["position", "x", "y"]
    assert_close(probe.predict(inputs[7:8], net), predicted[7:8], atol=1e-3, rtol=0)


def test_angles_and_classes_come_back_in_their_own_terms(room):
    net, inputs, truth, results = room
    predicted = results.probe().predict(inputs, net)
    errors = (predicted["heading"] - truth["heading"].values + 180) % 360 - 180
    assert errors.abs().mean() < 10
    assert -181 < predicted["heading"].min() < -170
    assert set(predicted["side"]) == {"left", "right"}
    probe = results.probe("side")
    test = probe.test_examples
    balanced = probe.predict(inputs[test], net, balanced=True)
    assert balanced_accuracy_score(truth["side"][test], balanced) == pytest.approx(headline(results, "side")["value"])
    assert (balanced == "right").sum() > (predicted["side"][test] == "right").sum()
    assert_repeats_the_run(results, "side", probe.evaluate(inputs[test], truth["side"][test], net))
    angles = truth["heading"].values[test]
    assert_repeats_the_run(results, "heading", results.probe("heading").evaluate(inputs[test], angles, net))
    with pytest.raises(wp.InputError, match="no class 'up' of side"):
        probe.evaluate(inputs[:2], ["left", "up"], net)


def test_a_saved_probe_stands_alone(room, tmp_path):
    net, inputs, _, results = room
    loaded = wp.load_probe(results.probe("heading").save(tmp_path / "heading.safetensors"), copy.deepcopy(net))
    assert loaded.sites == {"heading": "1"}
    assert_close(loaded.predict(inputs), results.probe("heading").predict(inputs, net))
    with pytest.raises(wp.InputError, match=r"Choose one, as in probe\['position'\]"):
        _ = wp.load_probe(results.path).weights
    with pytest.raises(wp.InputError, match="does not hold its network"):
        results.probe("side").predict(inputs)


def test_bad_inputs_are_named(room):
    net, inputs, truth, results = room
    probe = results.probe("position")
    for given, message in [(inputs[0], "a row for each"), (inputs[:0], "no example"), (pd.DataFrame(inputs), "order")]:
        with pytest.raises(wp.InputError, match=message):
            probe.predict(given, net)
    with pytest.raises(wp.InputError, match="300 values, for 5 examples"):
        probe.evaluate(inputs[:5], truth["position"], net)
    with pytest.raises(wp.InputError, match="in the place of the truth"):
        probe.evaluate(inputs, net)


def test_another_network_is_refused_even_with_the_same_weights(room):
    net, inputs, _, results = room
    probe, retrained, hooked = results.probe("position"), copy.deepcopy(net), copy.deepcopy(net)
    retrained[0].bias.data[0] += 0.01
    hooked[0].register_forward_hook(lambda _, __, output: 1.1 * output)
    with pytest.raises(wp.InputError, match="other weights"):
        probe.predict(inputs, retrained)
    with pytest.raises(wp.InputError, match=r"the same weights but.*other outputs"):
        probe.predict(inputs, hooked)
    wanted = hooked[:2](inputs).detach() @ probe.weights + probe.bias
    assert_close(probe.predict(inputs, hooked, any_network=True).float(), wanted, atol=1e-3, rtol=0)


def reading_under(probe, net, inputs, value):
    with wp.intervene(net, probe.site, probe.change_to(value)):
        seen = []
        handle = net[2].register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()))
        net(inputs)
    handle.remove()
    return probe.predict_activations(seen[-1])


@pytest.mark.parametrize("value", [0.75, [0.25, 0.75]])
def test_a_change_sets_what_is_read_from_a_feature_map(value, tmp_path):
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(8, 1))
    images = torch.rand(100, 1, 4, 4)
    options = {"sites": "0", "experiments": "decode", "controls": False, "out": tmp_path}
    probe = wp.examine(net, images, {"x": images[:, 0, 1, 1]}, **options).probe("x")
    read = reading_under(probe, net, images[:2], value)
    assert_close(read, torch.tensor(value).double().expand(2), atol=1e-3, rtol=0)


def test_a_change_sets_what_the_probe_reads(room):
    net, inputs, _, results = room
    position, inputs = results.probe("position"), inputs[:5]
    each = 100 + torch.arange(10.0).view(5, 2).double()
    assert_close(reading_under(position, net, inputs, each), each, atol=1e-3, rtol=0)
    only_x = reading_under(position, net, inputs, [90, float("nan")])
    assert only_x[:, 0].tolist() == pytest.approx([90] * 5, abs=1e-3)
    assert_close(only_x[:, 1], position.predict(inputs, net)[:, 1], atol=1e-3, rtol=0)
    assert reading_under(results.probe("heading"), net, inputs, 270).tolist() == pytest.approx([-90] * 5, abs=1e-2)
    sides = ["right", "left", "right", "right", "left"]
    assert reading_under(results.probe("side"), net, inputs, sides).tolist() == sides
    with pytest.raises(wp.InputError, match=r"shape \(3,\)"):
        position.change_to([1, 2, 3])


def test_a_change_follows_the_code_and_not_the_probes_weights(tmp_path):
    """The first unit is the target plus a distractor, and the second the distractor, which the probe subtracts."""
    target, distractor = torch.randn(2, 2_000)
    states = torch.stack([target + distractor, distractor], dim=1)
    truth = {"t": target, "twice": torch.stack([target, target], dim=1)}
    results = wp.run(wp.Study("code", wp.Dataset(states, truth)), states, controls=False, out=tmp_path)
    probe = results.probe("t")
    assert probe.weights[:, 0].tolist() == pytest.approx([1, -1], abs=1e-3)
    assert probe.change_to(3)(torch.zeros(1, 2))[0].tolist() == pytest.approx([3, 0], abs=0.25)
    assert_close(probe.predict(states).float(), target, atol=1e-3, rtol=0)
    with pytest.raises(wp.InputError, match="do not vary independently"):
        results.probe("twice").change_to([1, -1])


def test_an_angle_on_several_harmonics(tmp_path):
    hours = torch.arange(240) % 12 + 1
    states = torch.stack([wave(2 * torch.pi * k * hours / 12) for k in (3, 4) for wave in (torch.cos, torch.sin)], 1)
    states += 0.02 * torch.randn(240, 4)
    data = wp.Dataset(states, {"hour": wp.Target(hours, period=12, harmonics=(3, 4))})
    probe = wp.run(wp.Study("clock", data), states, controls=False, out=tmp_path).probe("hour")
    assert probe.harmonics == (3, 4)
    assert probe.predict(states).round().tolist() == hours.tolist()
    assert probe.predict(probe.change_to(5)(states[:3])).tolist() == pytest.approx([5] * 3, abs=1e-3)


def test_steps_with_padding(tmp_path):
    net, moves, lengths = networks.Packed(), torch.randint(4, (80, 6)), torch.randint(3, 7, (80,))
    boards = torch.stack([moves % 2, moves // 2], dim=2)
    truth = {"board": wp.Target(boards, per_step=True, kind="class"), "last": moves[range(80), lengths - 1].float()}
    results = wp.examine(net, (moves, lengths), truth, sites="rnn", out=tmp_path, **QUICK)
    probe = results.probe("board")
    test, predicted = probe.test_examples, probe.predict((moves, lengths), net)
    assert predicted.isnan().any(dim=2).equal(torch.arange(6) >= lengths[:, None])
    assert_repeats_the_run(results, "board", probe.evaluate((moves[test], lengths[test]), boards[test], net))
    short = int(lengths.argmin())
    assert_close(probe.predict((moves[[short]], lengths[[short]]), net), predicted[[short]], equal_nan=True)
    assert_close(probe.predict((moves[:, :1], torch.ones_like(lengths)), net), predicted[:, :1], check_dtype=False)
    last = results.probe("last")
    assert_repeats_the_run(results, "last", last.evaluate((moves[test], lengths[test]), truth["last"][test], net))
    alone = last.predict((moves[[short]], lengths[[short]]), net)
    assert_close(alone, last.predict((moves, lengths), net)[[short]], atol=1e-3, rtol=0)
    with pytest.raises(wp.InputError, match="in the same form"):
        probe.predict(moves, net)


class Forgetful(nn.Module):
    """Its state is the input of the step before."""

    def __init__(self):
        super().__init__()
        self.memory = nn.Identity()

    def forward(self, inputs):
        return 2 * self.memory(nn.functional.pad(inputs, (0, 0, 1, -1)) + 0)


@pytest.mark.thorough
def test_a_target_is_read_at_the_step_that_the_run_chose(tmp_path):
    net, inputs = Forgetful(), torch.randn(200, 5, 3)
    probe = wp.examine(net, inputs, {"cue": inputs[:, 1, 0]}, sites="memory", out=tmp_path, **QUICK).probe("cue")
    longer = torch.randn(3, 9, 3)
    assert probe.position == 2
    assert_close(probe.predict(longer, net).float(), longer[:, 1, 0], atol=1e-3, rtol=0)
    with pytest.raises(wp.InputError, match="at step 2, and these inputs have only 2"):
        probe.predict(longer[:, :2], net)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build", "inputs", "site", "per_step"),
    [
        (loops.CurrentsAndRates, torch.randn, "r", True),
        (loops.UnitsFirst, torch.randn, None, False),
        (networks.Looped, None, "cell", True),
        (networks.TurnsInside, None, "rnn", False),
        (lambda: networks.Recurrent(bidirectional=True), None, "rnn", False),
        (lambda: networks.Transformer(causal=False), None, "encoder.layers.1", False),
        (networks.StepsAsRows, None, "convolution", True),
    ],
)
def test_one_example_is_read_as_it_is_among_many(build, inputs, site, per_step, tmp_path):
    net, inputs = build(), inputs(60, 6, 3) if inputs else torch.randint(4, (60, 6))
    values = inputs.reshape(60, 6, -1)[..., 0].float().cumsum(dim=1)
    values = values if per_step else values[:, -1]
    results = wp.examine(net, inputs, {"sum": wp.Target(values, per_step=per_step)}, sites=site, out=tmp_path, **QUICK)
    probe = results.probe("sum")
    test, many = probe.test_examples, probe.predict(inputs, net)
    assert_repeats_the_run(results, "sum", probe.evaluate(inputs[test], values[test], net), 1e-3)
    for row in range(3):
        assert_close(probe.predict(inputs[[row]], net), many[[row]], atol=1e-2, rtol=1e-3)
    if per_step and build is not networks.StepsAsRows:
        assert_close(probe.predict(inputs[:, :1], net), many[:, :1], atol=1e-2, rtol=1e-3)
        for steps in (1, 2, 4):
            assert_close(probe.predict(inputs[:1, :steps], net), many[:1, :steps], atol=1e-2, rtol=1e-3)


@pytest.mark.thorough
def test_a_subject_of_ones_own_is_known_by_its_key(tmp_path):
    results = wp.run(planted.study(), planted.Network(), controls=False, out=tmp_path)
    probe = results.probe("height")
    inputs = planted.INPUTS[probe.test_examples]
    assert_repeats_the_run(results, "height", probe.evaluate(inputs, inputs[:, 0], planted.Network()))
    with pytest.raises(wp.InputError, match="another key"):
        probe.predict(inputs, planted.Network(strength=1.0))


@pytest.mark.parametrize(
    "load", [tiny_model, thorough(lambda: wp.load_model((parts := tiny_encoder_decoder("t5"))[0], tokenizer=parts[1]))]
)
def test_a_language_model_is_read_in_the_span_that_the_run_chose(load, tmp_path):
    lm = load()
    frame = pd.DataFrame(product(THINGS, repeat=2), columns=["top", "bottom"])
    frame["size"] = [float(THINGS.index(thing)) for thing in frame["top"]]
    template = "The {top} is above the {bottom}"
    site = 0 if isinstance(lm, wp.LanguageModel) else "encoder.0"
    results = wp.examine(lm, frame, "size", template=template, sites=site, out=tmp_path, **QUICK)
    probe = results.probe("size")
    assert probe.position == "top"
    assert_repeats_the_run(
        results, "size", probe.evaluate(frame.iloc[probe.test_examples], None, lm, template=template)
    )
    new = ["Under the key is a hat", "It was the hat"]
    assert probe.predict(new, lm, spans={"top": ["key", "hat"]}).tolist() == pytest.approx([2, 6], abs=0.05)
    with pytest.raises(wp.InputError, match="in the span top"):
        probe.predict(new, lm)
    with pytest.raises(wp.InputError, match="other weights"):
        probe.predict(new, tiny_model(seed=1), spans={"top": ["key", "hat"]})


@pytest.mark.thorough
def test_truth_for_each_token_or_place_of_a_model_that_loads_by_its_name(tiny_folder, tmp_path):
    orders = [np.random.default_rng(seed).permutation(10)[: 2 + seed % 3] for seed in range(90)]
    texts, places = ["The " + " ".join(pick(THINGS, order)) for order in orders], r"(?<= )\w+"
    truth = wp.Target([order.tolist() for order in orders], per_step=True)
    results = wp.examine(tiny_folder, texts, {"n": truth}, places=places, sites=0, out=tmp_path, **QUICK)
    probe = wp.load_probe(tmp_path)
    test = probe.test_examples.tolist()
    assert_repeats_the_run(results, "n", probe.evaluate(pick(texts, test), pick(orders, test), places=places))
    found = probe.predict(["The key cup hat", "The pen"], places=places)
    assert_close(
        found, torch.tensor([[2, 0, 6], [1, torch.nan, torch.nan]]).double(), atol=0.05, rtol=0, equal_nan=True
    )
    assert probe.predict(["The key cup hat"])[0, -1] == pytest.approx(6, abs=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "per_step"), [("bert", False), ("vit", False), ("vit", True), ("resnet", False)])
def test_encoders(family, per_step, folders, tmp_path):  # noqa: F811
    if family == "bert":
        inputs = [" ".join(words) for words in product(WORDS, WORDS, WORDS[:2])]
        values = np.array([float(text.count("e")) for text in inputs])
    else:
        inputs, patches = squares(80)
        values = np.eye(16)[patches] if per_step else patches.astype(float)
    truth = {"v": wp.Target(values, per_step=per_step)}
    at = "mean" if family == "bert" else None
    results = wp.examine(folders / family, inputs, truth, at=at, sites=1, out=tmp_path, **QUICK)
    probe = results.probe("v")
    test = probe.test_examples.tolist()
    assert_repeats_the_run(results, "v", probe.evaluate(pick(inputs, test), values[test]), 1e-3)
    assert probe.predict(inputs[:1]).shape == values[:1].shape


@pytest.mark.thorough
@pytest.mark.parametrize("site", [2, "vision.1"])
def test_pictures_with_questions(site, tmp_path):
    family, frame = PICTURE_MODELS["llava"](), scenes(40)
    vlm = wp.load_model(family.model, processor=family.processor)
    frame["light"] = [image.mean() for image in frame["images"]]
    inputs = {"images": frame["images"].tolist(), "text": [f"Is the {thing} above?" for thing in frame["thing"]]}
    results = wp.examine(vlm, inputs, {"light": frame["light"]}, sites=site, out=tmp_path, **QUICK)
    probe = results.probe("light")
    test = probe.test_examples.tolist()
    tested = {name: pick(part, test) for name, part in inputs.items()}
    assert_repeats_the_run(results, "light", probe.evaluate(tested, frame["light"][test], vlm), 1e-3)


def test_a_tables_probe_is_of_the_same_class_and_repeats_its_run(table_run, room):
    results, table = wp.load_run(table_run), towns(150)
    assert type(results.probe("place")) is type(room[-1].probe("side"))
    probe = results.probe()
    scores = probe.evaluate(table.iloc[probe["size"].test_examples])
    for name in probe.sites:
        assert_repeats_the_run(results, name, scores[scores["item"] == name], 1e-3)
    states = wp.load_activations(next(table_run.glob("activations/model-*")))
    for name, value, written in [("founded", "1969-07-20 12:00", ["1969-07-20"]), ("place", ["10°S", 20], [-10, 20])]:
        changed = probe[name].change_to(value)(states[probe[name].site][:1])
        assert probe[name].predict_activations(changed).iloc[0].tolist() == pytest.approx(written, abs=0.05)


@pytest.mark.thorough
def test_new_longitudes_are_cut_where_the_run_cut_them(tmp_path):
    east = np.random.default_rng(0).uniform(170, 190, 200)
    table, states = pd.DataFrame({"lon": (east + 180) % 360 - 180}), holding(east, strength=30)
    probe = wp.probe(table, target="lon:longitude", activations=states, controls=False, out=tmp_path).probe("lon")
    west = (table["lon"] < 0).to_numpy()
    assert probe.evaluate(states[west], table[west])["value"][0] > 0.98
    assert states[:1] @ probe.weights.numpy() + probe.bias.numpy() == pytest.approx(east[0], abs=1)
    with pytest.raises(wp.InputError, match="cannot read text"):
        probe.predict(["Suva"])


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_table_of_an_earlier_release_has_its_whole_probe(version, tmp_path):
    results = wp.load_run(STORED / version / "table")
    probe = wp.load_probe(results.probe("size").save(tmp_path / "size.safetensors"))
    states = wp.load_activations(next(results.path.glob("activations/model-*")))[probe.site]
    test = (results.predictions["split"] == "test").to_numpy()
    scores = probe.evaluate_activations(states[test.tolist()], results.predictions["true_size"][test])
    assert_repeats_the_run(results, "size", scores)
    assert probe.predict_activations(probe.change_to(4_000)(states[:1])).iloc[0, 0] == pytest.approx(4_000, abs=1)


def test_an_earlier_run_that_stored_no_bias_says_so(room, tmp_path):
    for opening in (wp.load_probe, lambda folder: wp.load_run(folder).probe()):
        with pytest.raises(wp.InputError, match=r"no bias.*Make the same call again"):
            opening(STORED / "format2" / "own")
    with pytest.raises(wp.InputError, match="only the standard experiment"):
        wp.load_run(STORED / "format2" / "spatial").probe()
    folder = shutil.copytree(room[-1].path, tmp_path / "run")
    assert "probe.safetensors" in json.loads((folder / "run.json").read_text())["files"]
    room[-1].probe("side").save(folder / "probe.safetensors")
    with pytest.raises(wp.InputError, match="damaged, or has been changed"):
        wp.load_run(folder).probe()


def test_a_probes_file_holds_none_of_the_inputs(tmp_path):
    inputs = torch.randn(100, 8)
    results = wp.examine(nn.Linear(8, 4), inputs, {"x": inputs[:, 0]}, out=tmp_path, **QUICK)
    stored = load_file(results.path / "probe.safetensors")["sample/inputs/0"]
    assert stored.shape[1:] == inputs.shape[1:]
    assert not torch.isin(stored, inputs).any()
