"""Every public call that computes, at its smallest. Each takes a device's name, and gives figures to compare.

`make test` runs them on the stand-in, and `make check-gpu` on a real device. A twin on a real GPU has other weights
than on the CPU, so only the figures of the network itself are given.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import worldprobe as wp
from examples.walker import walks
from tests.conformance.picture_models import PICTURE_MODELS, picture
from tests.conformance.test_encoder_decoders import tiny_encoder_decoder
from tests.corridor import CORRIDOR
from tests.policies.test_dynamics_of_policies import Drift, Rafter
from tests.test_encoders import PATCHES
from tests.tiny import save_tiny
from tests.walkers import examination, stored_walker
from tests.zoo import geometry, recurrent
from worldprobe import analysis

THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map"]
PAIRS = list(product(THINGS[:5], THINGS[2:]))
ABOVE, BELOW = ([f"The {one} is {side} the {other}" for one, other in PAIRS] for side in ("above", "below"))
SIDE = [0] * len(ABOVE) + [1] * len(BELOW)
_SCRATCH = TemporaryDirectory()


class Call(NamedTuple):
    """`covers` names the public calls that it makes. The `tolerance` is a share of the figures' norm."""

    run: Callable[[str], Tensor]
    covers: tuple[str, ...]
    tolerance: float
    is_quick: bool


CALLS: dict[str, Call] = {}


def call(*covers, tolerance=1e-3, is_quick=True):
    def register(function):
        def seeded(device):
            torch.manual_seed(0)
            return function(device)

        CALLS[function.__name__] = Call(seeded, covers, tolerance, is_quick)
        return function

    return register


def new_folder():
    return Path(mkdtemp(dir=_SCRATCH.name), "run")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def joined(*parts):
    return torch.cat([torch.as_tensor(part, device="cpu").detach().flatten().double() for part in parts])


def figures(results, metrics=("r2", "accuracy", "share_lost", "share_followed"), with_rival=False):
    """On a few dozen rows, other rounding can move the non-linear rival's score by a tenth."""
    own = results.measurements.query("condition == 'model' and metric in @metrics")
    own = own if with_rival or "probe" not in own else own[own["probe"] != "nonlinear"]
    assert len(own), "The run has measured nothing that could be compared."
    return joined(own["value"].fillna(0).clip(-1, 1).to_numpy(copy=True))


@cache
def model_folder():
    with torch.device("cpu"):
        return save_tiny(Path(_SCRATCH.name, "model"), num_hidden_layers=2)


@cache
def language_model(device):
    """It is moved once it is loaded, since safetensors cannot read onto the stand-in."""
    on_cpu = wp.load_model(model_folder(), device="cpu")
    return wp.load_model(on_cpu.model, on_cpu.tokenizer, device=device)


def perceptron(device):
    with torch.device("cpu"):
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)


def squared_error(outputs, truth):
    return (outputs - truth["place"]).square().mean(dim=1)


def names_the_side(logits, truth):
    return cross_entropy(logits[:, 1:3], truth["side"].long(), reduction="none")


@call("fit_ridge", "fit_least_squares", "fit_eraser", "RidgeEstimator", "RidgeProbe")
def regressions(device):
    X = noise(80, 6).to(device)
    Y = X[:, :2].tanh()
    probes = [wp.fit_ridge(X, Y), wp.fit_ridge(X[:5], Y[:5]), wp.fit_least_squares(X, Y.cpu().numpy())]
    probes.append(wp.fit_ridge(X, Y, groups=torch.arange(80).to(device) // 8))
    eraser, other = wp.fit_eraser(X, Y), analysis.Whitening.of(X).random_eraser(2, seed=0)
    assert {one.weights.device for one in probes} | {eraser.read.device, other.read.device} == {X.device}
    estimator = wp.RidgeEstimator().fit(X, Y.cpu())
    return joined(*(one.predict(X) for one in probes), eraser(X), other(X), estimator.predict(X))


@call("fit_softmax", "fit_mlp", "SoftmaxEstimator", "MLPEstimator", "SoftmaxProbe", "MLPProbe")
def classifiers(device):
    X = noise(80, 6).to(device)
    labels, short = X[:, :3].argmax(dim=1), {"max_epochs": 2, "learning_rate": 0.1}
    probes = [wp.fit_softmax(X, labels, warn=False, **short), wp.fit_mlp(X, labels, hidden=8, **short)]
    assert {one.predict(X).device for one in probes} == {X.device}
    estimators = [kind(max_epochs=1).fit(X, labels.cpu()) for kind in (wp.SoftmaxEstimator, wp.MLPEstimator)]
    return joined(*(one.probabilities(X) for one in probes), *(one.predict_proba(X) for one in estimators))


@call("scan", "Scan", "Dataset", "Target", "split_clusters", "planted_code_found", "against_floors")
def scans(device):
    X = noise(120, 6).to(device)
    truth = {"place": X[:, :2].tanh(), "side": wp.Target((X[:, 0] > 0).long(), kind="class")}
    data = wp.Dataset(X, truth, split=wp.split_clusters(range(len(X)), seed=0))
    found = wp.scan(X, data)
    (contrast,) = wp.against_floors(found["place"], {"chance": 0.0}, smallest=0.05)
    return joined(*(one.predict() for one in found.values()), wp.planted_code_found(found["place"]), *contrast.bounds)


@call("run", "Study", "against_nonlinear", tolerance=0.02)
def every_kind_of_probe(device):
    """Some rows are outlying, and some targets extreme, so that the probes which judge those are fitted too."""
    X = noise(300, 3)
    X[:4] *= 300
    product_of_two = (X[:, 0] * X[:, 1]).clamp(-2, 2)
    product_of_two[-2:] = -999
    probes = {"mlp": analysis.MLPSearch(robust=False)}

    def measure(context, log):
        linear, rival, mlp = (context.model.scan(probe=name) for name in ("ridge", "nonlinear", "mlp"))
        for scan in (linear, rival, mlp):
            log.add("r2", scan.score(), **scan.labels)
        log.add("accuracy", context.model.scan("side").score())
        wp.against_nonlinear(linear, rival)

    network = nn.Sequential(nn.Identity()).to(device)
    network.register_buffer("unit", torch.ones(1, device=device))
    data = wp.Dataset(X, {"product": product_of_two, "side": wp.Target((X[:, 2] > 0).long(), kind="class")})
    study = wp.Study("probes", data, controls={}, experiments={"measure": measure}, claims={}, probes=probes)
    return figures(wp.run(study, network, out=new_folder()), with_rival=True)


@call("intervene", "Recorder")
def hooks(device):
    network, X = perceptron(device), noise(20, 4).to(device)
    basis = noise(16, 2)
    with wp.Recorder(network, ["1"]) as recorder:
        outputs = [network(X)]
    donors, eraser = recorder["1"].flip(0), wp.fit_eraser(recorder["1"], X[:, 0])
    for change in ({"add": basis[:, 0]}, {"erase": eraser}, {"replace": donors, "within": basis.to(device)}):
        with wp.intervene(network, "1", **change):
            outputs.append(network(X))
    return joined(recorder["1"], *outputs)


@call("intervene", "Recorder")
def hooks_at_a_step(device):
    with torch.device("cpu"):
        walker, moves = stored_walker("walls").to(device), walks(5)[0][:, :4].to(device)
    with wp.Recorder(walker, ["gru"]) as recorder, wp.intervene(walker, "gru", at=1, replace=noise(5, 64)):
        outputs = walker(moves)
    lm = language_model(device)
    with wp.intervene(lm, 1, at=-1, add=noise(32)):
        logits = lm.model(**lm.tokenizer(ABOVE[:2], return_tensors="pt").to(device)).logits
    return joined(recorder["gru"], outputs, logits)


@call("Probe", "load_probe", is_quick=False)
def saved_probe(device):
    network, X = perceptron(device), noise(60, 4).to(device)
    options = {"sites": "1", "controls": False, "experiments": "decode", "out": new_folder()}
    probe = wp.load_probe(wp.examine(network, X, {"place": X[:, :2]}, **options).path, network)
    with wp.intervene(network, probe.site, probe.change_to([1.0, -1.0])):
        outputs = network(X)
    return joined(probe.predict(X), probe.evaluate(X, X[:, :2])["value"].to_numpy(copy=True), outputs)


def walker_study(device, steps, **options):
    with torch.device("cpu"):
        given = examination("walls", stored_walker("walls"), 60)
    moves, positions = given["inputs"][:, :steps], given["truth"]["position"].values[:, :steps]
    truth = {"position": wp.Target(positions.to(device), per_step=True)}
    options |= {"loss": given["loss"], "sites": "gru", "twins": 1, "out": new_folder()}
    return figures(wp.examine(given["network"].to(device), moves.to(device), truth, **options))


@call("examine", tolerance=0.05)
def recurrent_network(device):
    return walker_study(device, 3, experiments="erase")


@call("examine", tolerance=0.05, is_quick=False)
def whole_study_of_a_recurrent_network(device):
    return walker_study(device, 10)


class Packing(nn.Module):
    """PyTorch wants the lengths on the CPU, wherever the batch is."""

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0][-1])


@call("fit_subspace", "Subspace", tolerance=0.02)
def subspace_of_packed_sequences(device):
    with torch.device("cpu"):
        network, x, lengths = Packing(), noise(60, 3, 2), torch.arange(60) % 3 + 1
        options = {"mask": torch.arange(3) < lengths[:, None], "ranks": 2, "steps": 2, "controls": False}
    inputs = {"x": x, "lengths": lengths}
    basis = wp.fit_subspace(network.to(device), inputs, {"place": x[:, 0]}, squared_error, sites="rnn", **options).basis
    return joined(basis @ basis.T)


@call("load_model", "LanguageModel", "capture", "Activations", "load_activations")
def captures(device):
    lm, sites, out = language_model(device), [1, "2.mlp"], new_folder()
    wp.capture(lm, ABOVE[:6], sites, method="tree", out=out)
    found = [wp.load_activations(out), wp.capture(lm, ABOVE[:6], sites, method="plain", at="mean")]
    return joined(*(states[site] for states in found for site in sites))


@call("steer", "score", "generate", "patch", "Patching", tolerance=0.02)
def language_interventions(device):
    lm, texts = language_model(device), ABOVE[:3]
    with wp.steer(lm, 1, noise(32)), wp.intervene(lm, 2, at=-1, erase=noise(32, 2).to(device)):
        scores, continued = wp.score(lm, texts, [" above"] * 3), wp.generate(lm, texts, 2)
    # Two tokens that tie may fall either way, so the texts are compared by their log-probabilities.
    likelihoods = wp.score(language_model("cpu"), texts, [text or "." for text in continued])
    return joined(scores, likelihoods, wp.patch(lm, texts, BELOW[:3], " above", at=[-1, -3]).values)


@call("examine", tolerance=0.05)
def language_model_with_a_loss(device):
    options = {"loss": names_the_side, "sites": 1, "twins": 1, "experiments": "swap", "out": new_folder()}
    return figures(wp.examine(language_model(device), ABOVE + BELOW, {"side": np.float32(SIDE)}, **options))


@call("examine", tolerance=0.05, is_quick=False)
def whole_study_of_a_language_model(device):
    truth = {"side": wp.Target(SIDE, kind="class")}
    return figures(wp.examine(language_model(device), ABOVE + BELOW, truth, loss=names_the_side, out=new_folder()))


@call("fit_subspace", tolerance=0.02)
def subspace_of_a_language_model(device):
    options = {"sites": 1, "ranks": 1, "steps": 2, "controls": False}
    basis = wp.fit_subspace(language_model(device), ABOVE + BELOW, {"side": SIDE}, names_the_side, **options).basis
    return joined(basis @ basis.T)


def table_study(device, experiments):
    rows = pd.DataFrame({"text": ABOVE + BELOW, "height": noise(len(SIDE)).numpy() / 4 + SIDE})
    rows["answer"] = [[" above", " below"][side] for side in SIDE]
    options = {"text": "text", "target": "height", "answer": "answer", "layers": 1, "controls": False}
    options["experiments"] = experiments
    results = wp.probe(rows, model=language_model(device), out=new_folder(), **options)
    read = wp.load_probe(results.path).predict_activations(noise(4, 32).to(device))
    return joined(figures(results), read.select_dtypes("number").to_numpy(copy=True))


@call("probe", "load_probe", "answer_loss", tolerance=0.05)
def table(device):
    return table_study(device, "decode")


@call("probe", tolerance=0.05, is_quick=False)
def whole_study_of_a_table(device):
    return table_study(device, "all")


def _other_models(device):
    with torch.device("cpu"):
        vision = transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES)).eval()
        translator, words = tiny_encoder_decoder("t5")
        family = PICTURE_MODELS["idefics3"]()
    encoder = wp.load_model(vision, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}), device=device)
    seer = wp.load_model(family.model, processor=family.processor, device=device)
    return encoder, wp.load_model(translator, words, device=device), seer


@call("Encoder", "EncoderDecoder")
def other_kinds_of_model(device):
    encoder, translator, seer = _other_models(device)
    texts = ["the cup is above the pen", "the cup is below"]
    return joined(
        wp.capture(encoder, noise(2, 3, 16, 16).to(device), 1)[1],
        wp.capture(translator, texts, "encoder.1")["encoder.1"],
        wp.score(translator, texts, ["the pen"] * 2),
        wp.capture(seer, {"images": [picture(0), picture(1)], "text": texts}, 1)[1],
    )


def _of_the_zoo(build, device):
    with torch.device("cpu"):
        member = build()
    member.network.to(device)
    return figures(member.examined(new_folder(), twins=1))


@call("examine", tolerance=0.05, is_quick=False)
def hand_written_loop(device):
    return _of_the_zoo(recurrent.memory_that_ends, device)


@call("examine", tolerance=0.05, is_quick=False)
def order_and_harmonics(device):
    return _of_the_zoo(geometry.a_circle, device)


@call("examine", tolerance=0.05, is_quick=False)
def transfer(device):
    return _of_the_zoo(geometry.a_shared_axis_of_classes, device)


@call("examine", "answer_difference", tolerance=0.05, is_quick=False)
def words_of_a_prompt(device):
    rows = pd.DataFrame([(*pair, side) for side in ("above", "below") for pair in PAIRS], columns=["a", "b", "side"])
    other = {"above": " below", "below": " above"}
    loss = wp.answer_difference(lambda truth: f" {truth['side']}", lambda truth: other[truth["side"]])
    options = {"template": "The {a} is {side} the {b}", "loss": loss, "sites": [1, "2.mlp"], "twins": 1}
    return figures(wp.examine(language_model(device), rows, "side", out=new_folder(), **options))


def _study_of_sides(model, inputs, sites):
    def loss(outputs, truth):
        logits = getattr(outputs, "logits", outputs)
        return cross_entropy(logits.flatten(1)[:, :2], truth["side"].long(), reduction="none")

    options = {"loss": loss, "sites": sites, "twins": 1, "experiments": ["decode", "erase"], "out": new_folder()}
    return figures(wp.examine(model, inputs, {"side": np.float32(SIDE)}, **options))


@call("examine", tolerance=0.05, is_quick=False)
def studies_of_other_kinds_of_model(device):
    encoder, translator, seer = _other_models(device)
    triples = list(product(THINGS[:4], repeat=3))[: len(PAIRS)]
    texts = [f"{' '.join(things)} is {side}" for side in ("above", "below") for things in triples]
    images = (255 * noise(len(SIDE), 16, 16, 3).sigmoid()).byte().to(device)
    return joined(
        _study_of_sides(encoder, images, 1),
        _study_of_sides(translator, texts, "encoder.1"),
        _study_of_sides(seer, {"images": images, "text": texts}, 1),
    )


def policy_study(device, **options):
    with torch.device("cpu"):
        network = Rafter()
    options |= {"episodes": 60, "steps": 3, "twins": 1, "out": new_folder()}
    return figures(wp.examine_policy(network.to(device), Drift, "position", **options))


@call("examine_policy", tolerance=0.05)
def policy(device):
    return policy_study(device, experiments="decode")


@call("examine_policy", tolerance=0.05, is_quick=False)
def whole_study_of_a_policy(device):
    return policy_study(device)


@call("spatial", tolerance=0.05)
def spatial_study(device):
    options = {"preset": "smoke", "layers": 1, "controls": False, "out": new_folder()}
    return figures(wp.spatial(language_model(device), experiments="inverse", **options), ["cosine"])


@call("spatial", tolerance=0.05, is_quick=False)
def whole_spatial_study(device):
    results = wp.spatial(language_model(device), preset="smoke", experiments="all", out=new_folder())
    return figures(results, ["cosine", "accuracy", "r2"])


@cache
def corridor_agent(device):
    """It learns too slowly to leave its seeded weights, since each device samples in its own way."""
    options = {"preset": "smoke", "environment": CORRIDOR, "learning_rate": 1e-12, "dtype": "float32"}
    return wp.train_dreamer(out=new_folder(), steps=40, device=device, **options)


def agent_study(device, experiments):
    run = corridor_agent(device)
    assert len(wp.evaluate_dreamer(run, episodes=2, device=device))
    assert len(wp.record_episodes(CORRIDOR, "x", policy=run, episodes=2, steps=3)) == 2
    options = {"targets": "x", "preset": "smoke", "episodes": 12, "checkpoints": 1, "experiments": experiments}
    return figures(wp.probe_dreamer(run, device=device, out=new_folder(), **options))


@call("train_dreamer", "evaluate_dreamer", "probe_dreamer", "record_episodes", tolerance=0.3)
def agent(device):
    return agent_study(device, "decode")


@call("probe_dreamer", tolerance=0.3, is_quick=False)
def whole_study_of_an_agent(device):
    return agent_study(device, "all")


def error_of(name, device):
    """How far the call's figures on the `device` are from the CPU's, as a share of their norm."""
    wanted, found = on_the_cpu(name), CALLS[name].run(device)
    assert found.shape == wanted.shape, f"There are {len(found)} figures on {device}, and {len(wanted)} on the CPU."
    return float((found - wanted).norm() / wanted.norm())


@cache
def on_the_cpu(name):
    return CALLS[name].run("cpu")
