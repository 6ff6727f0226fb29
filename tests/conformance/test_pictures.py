"""Every family of vision-language model, against transformers' own pass over one prompt at a time."""

from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch

import worldprobe as wp
from tests.conformance.picture_models import PICTURE_MODELS, own_inputs, own_pass, picture, with_tokens
from tests.marks import thorough_except
from worldprobe.subjects.language.precision import arithmetic

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)

# Pictures of unequal size, one text with different pictures, one picture with different texts, and two in one prompt.
SQUARE, OTHER, WIDE, TALL = picture(0), picture(1), picture(2, 12, 40), picture(3, 40, 20)
ASKED = "Is the cup above the book?"
IMAGES = [SQUARE, OTHER, WIDE, SQUARE, TALL, [OTHER, WIDE]]
TEXTS = [ASKED, ASKED, ASKED, "Is the pen in front of the lamp or behind it?", "Is the key left?", ASKED]
PROMPTS = {"images": IMAGES, "text": TEXTS}
SITES = ["vision.0", "vision.2", "image.0", 0, "image.2", 2, 4]


def on_every_family(*quick):
    return pytest.mark.parametrize("name", thorough_except(PICTURE_MODELS, *quick))


@cache
def loaded(name):
    family = PICTURE_MODELS[name]()
    return family, wp.load_model(family.model, processor=family.processor)


def each_input(family):
    return [own_inputs(family, images, text) for images, text in zip(IMAGES, TEXTS, strict=True)]


def ids(family, text):
    return family.processor.tokenizer(text, add_special_tokens=False)["input_ids"]


def as_read(site, states):
    return states[-1] if isinstance(site, int) else states.mean(dim=0)


def log_probability(family, inputs, answer, edits=()):
    tokens = ids(family, answer)
    logits = own_pass(family, with_tokens(inputs, tokens[:-1]), edits)[1][-len(tokens) :]
    return logits.log_softmax(dim=1)[range(len(tokens)), tokens].sum()


def greedy(family, inputs, count, edits=()):
    new = []
    while len(new) < count and 0 not in new:
        new.append(int(own_pass(family, with_tokens(inputs, new), edits)[1][-1].argmax()))
    return family.processor.tokenizer.decode(new, skip_special_tokens=True)


def assert_calls_equal_hooks(family, lm, interventions=(), edits_of=lambda *_: ()):
    """`edits_of` gives the reference's edits, from a prompt's number and its count of tokens."""
    with ExitStack() as stack:
        for site, options in interventions:
            stack.enter_context(wp.intervene(lm, site, **options))
        read, generated = wp.capture(lm, PROMPTS, SITES), wp.generate(lm, PROMPTS, 3)
        scores = wp.score(lm, PROMPTS, [" in front of"] * len(TEXTS))
    cases = [(one, edits_of(row, one["input_ids"].shape[1])) for row, one in enumerate(each_input(family))]
    states = [own_pass(family, *case)[0] for case in cases]
    assert list(read) == SITES
    for site in SITES:
        assert_close(read[site], torch.stack([as_read(site, own[site]) for own in states]))
    assert_close(scores, torch.stack([log_probability(family, one, " in front of", edits) for one, edits in cases]))
    assert generated == [greedy(family, inputs, 3, edits) for inputs, edits in cases]
    return read


@on_every_family("idefics3", "qwen2_5_vl")
def test_capture_scoring_and_generation_equal_transformers(name):
    family, lm = loaded(name)
    read = assert_calls_equal_hooks(family, lm)
    assert (read[4][0] - read[4][1]).norm() > 0.01 * read[4][0].norm()
    assert lm._cache_checks["pictures", *arithmetic(lm)] == (name != "llava_on_lfm2")

    inputs = each_input(family)[2]
    hidden = family.model(**inputs, output_hidden_states=True).hidden_states[2][0]
    word = inputs["input_ids"][0].tolist().index(ids(family, " cup")[0])
    assert_close(wp.capture(lm, {"images": [WIDE], "text": [ASKED]}, 2, at=[(7, 10)])[2][0], hidden[word])
    own = family.model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert wp.generate(lm, {"images": [WIDE], "text": ASKED}, 3) == [lm.tokenizer.decode(own, skip_special_tokens=True)]


@on_every_family("llava")
@pytest.mark.parametrize("sites", thorough_except(["all three", "vision.2", "image.1", "last"], "all three"))
def test_interventions_equal_hooks(name, sites):
    family, lm = loaded(name)
    draw = torch.Generator().manual_seed(0)
    in_tower, in_text = (torch.randn(len(TEXTS), width, generator=draw) for width in (16, 32))
    arguments = {
        "vision.2": ("vision.2", {"add": in_tower, "at": [1, 2]}),
        "image.1": ("image.1", {"scale": -2, "at": -1}),
        "last": (2, {"add": in_text, "at": "last"}),
    }
    chosen = list(arguments) if sites == "all three" else [sites]

    def edits_of(row, length):
        edits = {
            "vision.2": ("vision.2", slice(1, 3), lambda states: states + in_tower[row]),
            "image.1": ("image.1", slice(-1, None), lambda states: -2 * states),
            "last": (2, slice(length - 1, None), lambda states: states + in_text[row]),
        }
        return [edits[one] for one in chosen]

    plain = wp.capture(lm, PROMPTS, 4)[4]
    read = assert_calls_equal_hooks(family, lm, map(arguments.get, chosen), edits_of)
    assert (read[4] - plain).norm(dim=1).min() > 1e-2


@on_every_family("gemma3")
@pytest.mark.parametrize("over", ["layers", "image", "vision"])
def test_patching_one_text_with_another_picture_equals_hooks(name, over):
    family, lm = loaded(name)
    clean, corrupt = ({"images": images, "text": ASKED} for images in ([SQUARE, OTHER], [OTHER, picture(4)]))
    at = {"layers": [-9, -1], "image": None, "vision": [1]}[over]
    found = wp.patch(lm, clean, corrupt, " left", " right", over=over, layers=[1, 2], at=at)
    right, wrong = ids(family, " left right")
    assert found.table["effect"].abs().max() > 1e-3
    for values, source, base in zip(found.values, clean["images"], corrupt["images"], strict=True):
        donors = own_pass(family, own_inputs(family, source, ASKED))[0]
        for site, position, value in zip(found.table["site"], found.table["position"], values, strict=True):
            steps = slice(None) if position == "all" else slice(position, position + 1 or None)
            edit = site, steps, lambda _, donor=donors[site][steps]: donor
            logits = own_pass(family, own_inputs(family, base, ASKED), [edit])[1][-1]
            assert_close(value, logits[right] - logits[wrong])


@on_every_family("idefics3")
def test_each_picture_passes_the_tower_once_and_its_opening_is_shared(name):
    family, lm = loaded(name)
    prompts = {"images": [SQUARE, WIDE, SQUARE.copy()] * 15, "text": [f"Is it {number}?" for number in range(45)]}
    wp.capture(lm, {"images": [SQUARE], "text": ASKED}, 1)  # The first call checks the model.
    towers, tokens = [], []
    with (
        family.model.get_submodule(family.tower)[0].register_forward_hook(lambda *_: towers.append(1)),
        family.model.get_submodule(family.text)[0].register_forward_hook(
            lambda _, __, states: tokens.append(states.shape[:2].numel())
        ),
    ):
        wp.capture(lm, prompts, ["vision.1", 3])
    whole = sum(own_inputs(family, *one)["input_ids"].numel() for one in zip(*prompts.values(), strict=True))
    assert len(towers) == 2
    assert sum(tokens) == whole if name == "llava_on_lfm2" else sum(tokens) < 0.6 * whole
