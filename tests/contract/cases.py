"""A small subject of each kind. A function that is listed in `ADAPTERS` gets every test of this folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from torch import Tensor

import worldprobe as wp
from tests.conformance.picture_models import PICTURE_MODELS, own_inputs, own_pass, picture
from tests.conformance.test_encoder_decoders import tiny_encoder_decoder
from tests.contract.reservoir import Reservoir
from tests.test_encoders import BLOCKS, PATCHES, tokenizer
from tests.tiny import tiny_model
from worldprobe.analysis import generator_for
from worldprobe.core.subject import as_subject
from worldprobe.dreamer.episodes import Episodes
from worldprobe.dreamer.history import open_history
from worldprobe.dreamer.inference import read_sites
from worldprobe.dreamer.recording import Recording
from worldprobe.dreamer.subject import TrainedAgent
from worldprobe.subjects.encoders.subject import EncoderSubject
from worldprobe.subjects.language.subject import language_subject
from worldprobe.subjects.models import model_subject
from worldprobe.subjects.module.inputs import ONLY, Slot
from worldprobe.subjects.module.subject import ModuleSubject
from worldprobe.subjects.network import NetworkSubject

TEXTS = ["the cup is above the pen", "the cup is below", "the book is below the key"]
LENGTHS = torch.tensor([6, 4, 5])


@dataclass(frozen=True)
class Case:
    subject: wp.Subject
    examples: wp.Dataset  # Three rows, which differ in length if the subject allows that.
    early: int | str
    late: int | str  # A site that is computed from the early one.
    states: Sequence[Tensor]  # The early site's, found in another way: (real steps, d) for each example.
    read_at: int = -1  # The step at which an example is read.
    outputs: Callable[[Any], Tensor] = lambda outputs: outputs  # From what `run` returns, to (examples, ...).
    own_steps: wp.Dataset | None = None  # For a subject whose rows are always steps: a dataset of all of them.

    @property
    def steps(self) -> wp.Dataset:
        """A row for each real step, example by example."""
        return self.examples.by_step() if self.own_steps is None else self.own_steps


def mask_of(lengths: Any) -> Tensor:
    return torch.arange(max(lengths)) < torch.as_tensor(lengths)[:, None]


def dataset_of(inputs: Any, lengths: Any = None) -> wp.Dataset:
    """So few rows cannot be split at random."""
    return wp.Dataset(inputs, mask=None if lengths is None else mask_of(lengths), split=["unused"] * len(inputs))


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=generator_for(0, f"noise {shape}"))


def prefix_tree(folder: Path) -> Case:
    lm = tiny_model()
    alone = (lm.model(**lm.tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS)
    states = [outputs.hidden_states[1][0] for outputs in alone]
    return Case(language_subject(lm), dataset_of(TEXTS, list(map(len, states))), 1, "3.mlp", states)


def prefix_tree_at_a_head(folder: Path) -> Case:
    case, states = prefix_tree(folder), []
    lm = case.subject.lm
    projection = lm.model.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, heads: states.append(heads[0][0, :, 8:16])):
        for text in TEXTS:
            lm.model(**lm.tokenizer(text, return_tensors="pt"))
    return replace(case, examples=case.examples.replace(sites=["2.head.1", 3]), early="2.head.1", late=3, states=states)


def plain_hooks(folder: Path) -> Case:
    case = prefix_tree_at_a_head(folder)
    return replace(case, subject=NetworkSubject(case.subject.network))


def _logits(outputs: Any) -> Tensor:
    return outputs.logits


def text_encoder(folder: Path) -> Case:
    config = transformers.BertConfig(vocab_size=12, initializer_range=0.3, **BLOCKS)
    model, words = transformers.BertForSequenceClassification(config).eval(), tokenizer()
    alone = (model(**words(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS)
    states = [outputs.hidden_states[1][0] for outputs in alone]
    examples = dataset_of(TEXTS, list(map(len, states)))
    return Case(EncoderSubject(wp.load_model(model, words)), examples, 1, 2, states, read_at=-2, outputs=_logits)


def vision_encoder(folder: Path) -> Case:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(initializer_range=0.3, **PATCHES)).eval()
    encoder = wp.load_model(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    pixels = noise(3, 3, 16, 16)
    states = model(pixels, output_hidden_states=True).hidden_states[1]
    examples = dataset_of(pixels, [16] * 3)
    return Case(EncoderSubject(encoder), examples, 1, 2, list(states), read_at=0, outputs=_logits)


def convolutional_encoder(folder: Path) -> Case:
    """Its whole map is one step."""
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config).eval()
    encoder = wp.load_model(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    pixels = noise(3, 3, 16, 16)
    states = model(pixels, output_hidden_states=True).hidden_states[1].flatten(1).split(1)
    return Case(EncoderSubject(encoder), dataset_of(pixels), 1, 2, states, outputs=_logits)


def vision_language(folder: Path) -> Case:
    family, images = PICTURE_MODELS["idefics3"](), [picture(0), picture(1, 8, 24), picture(0)]
    states = [own_pass(family, own_inputs(family, *prompt))[0][1] for prompt in zip(images, TEXTS, strict=True)]
    inputs = {"images": images, "text": TEXTS}
    subject = model_subject(wp.load_model(family.model, processor=family.processor), inputs=inputs)
    return Case(subject, dataset_of(subject.as_inputs(inputs), list(map(len, states))), 1, "3.mlp", states)


def vision_tower(folder: Path) -> Case:
    """A row is the mean over the picture's patches."""
    case, family = vision_language(folder), PICTURE_MODELS["idefics3"]()
    images = [picture(0), picture(1, 8, 24), picture(0)]
    patches = [own_pass(family, own_inputs(family, image, "the"))[0]["vision.1"] for image in images]
    examples = case.examples.replace(sites=["vision.1", "image.2"])
    return Case(case.subject, examples, "vision.1", "image.2", [own.mean(dim=0, keepdim=True) for own in patches])


def encoder_decoder(folder: Path) -> Case:
    model, words = tiny_encoder_decoder("t5")
    alone = (model.encoder(**words(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS)
    states = [outputs.hidden_states[1][0] for outputs in alone]
    examples = dataset_of(TEXTS, list(map(len, states)))
    return Case(model_subject(wp.load_model(model, words)), examples, "encoder.1", "decoder.1", states, read_at=-2)


def dreamer(folder: Path) -> Case:
    """The episodes lie in two shards, and the first is longer than the agent takes at a time."""
    history = open_history(Path(__file__).parents[1] / "dreamer" / "reference" / "run", most=1)
    subject = TrainedAgent(history, 0, torch.device("cpu"))
    lengths, paths, states = torch.tensor([18, 4, 5]), [], []
    for shard, in_shard in enumerate(lengths.split(2)):
        steps = mask_of(in_shard).nonzero()[:, 1].numpy()
        images = (255 * noise(len(steps), 64, 64, 3).sigmoid()).byte()
        recording = Recording(images, pd.DataFrame({"is_first": steps == 0, "action": steps % 5}))
        paths.append(folder / f"{shard}.safetensors")
        recording.save(paths[-1])
        deter = read_sites(subject.network.agent, recording, generator_for(0, "history sites", shard))["deter"]
        states += deter.split(in_shard.tolist())
    frames = wp.Dataset(Episodes(paths, 0), at="history", split=["unused"] * int(lengths.sum()))
    last_frames = frames.take(lengths.cumsum(0) - 1)
    return Case(subject, last_frames, "deter", "policy", states, outputs=lambda both: both.policy, own_steps=frames)


def reservoir(folder: Path) -> Case:
    network, inputs = Reservoir.drawn(2, 8, 3, seed=0), noise(3, 6, 2)
    rnn = torch.nn.RNN(2, 8, bias=False)
    rnn.load_state_dict({"weight_ih_l0": network.drive.T, "weight_hh_l0": network.recurrence.T})
    states = [rnn(own[:length])[0] for own, length in zip(inputs, LENGTHS, strict=True)]
    return Case(NetworkSubject(network), dataset_of(inputs, LENGTHS), "state", "state", states)


class Leaky(torch.nn.Module):
    """A module whose state is a variable of its own loop."""

    def __init__(self):
        super().__init__()
        self.drive, self.recurrence, self.head = (torch.nn.Linear(width, 8) for width in (2, 8, 8))

    def states(self, inputs):
        state, states = inputs.new_zeros(len(inputs), 8), []
        for given in inputs.unbind(1):
            state = 0.5 * state + torch.tanh(self.recurrence(state) + self.drive(given))
            states.append(state)
        return torch.stack(states, dim=1)

    def forward(self, inputs):
        return self.head(self.states(inputs))


def module(folder: Path) -> Case:
    network, inputs = Leaky().requires_grad_(False), noise(3, 6, 2)
    states = [own[:length] for own, length in zip(network.states(inputs), LENGTHS, strict=True)]
    examples = dataset_of(inputs, LENGTHS)
    return Case(ModuleSubject(network, Slot(ONLY), examples, ["state", "head"]), examples, "state", "head", states)


class Perceptron:
    """A user's own subject. It derives from nothing, and has no steps."""

    sites = ("hidden", "output")

    def __init__(self, seed):
        self.key = f"perceptron {seed}"
        self.weights = torch.randn(2, 4, 4, generator=generator_for(seed, "perceptron"))

    def read_edited(self, dataset, sites, interventions):
        states, found = dataset.inputs, {}
        for site, weights in zip(self.sites, self.weights, strict=True):
            states = torch.tanh(states @ weights / 2)
            for one in (one for one in interventions if one.site.layer == site):
                states = torch.cat([one.change_for(row)(own) for row, own in enumerate(states.split(1))])
            found[site] = states
        return {site: found[site] for site in sites}

    def read(self, dataset):
        return self.read_edited(dataset, self.sites, ())

    def run(self, dataset, interventions=()):
        return self.read_edited(dataset, ["output"], interventions)["output"]

    def untrained(self, seed):
        return Perceptron(seed + 1)


def own_subject(folder: Path) -> Case:
    perceptron, inputs = Perceptron(0), noise(3, 4)
    states = torch.tanh(inputs @ perceptron.weights[0] / 2).split(1)
    return Case(as_subject(perceptron), dataset_of(inputs), "hidden", "output", states)


ADAPTERS = [plain_hooks, prefix_tree, prefix_tree_at_a_head, text_encoder, vision_encoder, dreamer, reservoir, module]
ADAPTERS += [vision_language, encoder_decoder]
WITHOUT_STEPS = [convolutional_encoder, vision_tower, own_subject]
SUBJECTS = [*ADAPTERS, *WITHOUT_STEPS]
