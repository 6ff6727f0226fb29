"""Text encoders and vision models, built tiny from their configs, against transformers' own hidden states."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.testing import assert_close

import worldprobe as wp
from tests.planted import verdicts
from worldprobe.analysis import Add
from worldprobe.subjects.encoders.images import as_picture, as_pictures, as_shown, pixel_values
from worldprobe.subjects.encoders.subject import EncoderSubject

WORDS = ["cup", "pen", "key", "book", "is", "above", "below", "the"]
TEXTS = ["the cup is above the pen", "key", "the book is below"]
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
PATCHES = BLOCKS | {"image_size": 16, "patch_size": 4}
FAMILIES = {
    "bert": ("BertForMaskedLM", BLOCKS | {"vocab_size": 12, "max_position_embeddings": 10}),
    "roberta": ("RobertaModel", BLOCKS | {"vocab_size": 12, "pad_token_id": 0}),
    "vit": ("ViTForImageClassification", PATCHES),
    "dinov2": ("Dinov2Model", PATCHES),
    "resnet": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}),
}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[CLS]", "[SEP]", "[UNK]", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", padding_side="left")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    for family, (name, settings) in FAMILIES.items():
        torch.manual_seed(0)
        kind = getattr(transformers, name)
        kind(kind.config_class(**settings)).save_pretrained(root / family)
        is_text = "vocab_size" in settings
        (
            tokenizer() if is_text else transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
        ).save_pretrained(root / family)
    return root


def squares(count):
    """Images (count, 16, 16, 3) with one bright patch, and its number (count,)."""
    generator = np.random.default_rng(0)
    images, patches = (
        generator.integers(60, size=(count, 16, 16, 3), dtype=np.uint8),
        generator.integers(16, size=count),
    )
    for image, (row, column) in zip(images, 4 * np.stack(divmod(patches, 4), axis=1), strict=True):
        image[row : row + 4, column : column + 4] = 255
    return images, patches


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_text_in_a_padded_batch_is_read_as_it_is_alone(folders, family, tmp_path):
    encoder = wp.load_model(folders / family)
    alone = [encoder.model(**encoder.processor(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS]
    readings = {"last": lambda states: states[-2], "mean": lambda states: states[1:-1].mean(0), "first": lambda s: s[0]}
    for at, reading in readings.items():
        read = wp.capture(encoder, TEXTS, at=at, out=tmp_path / at)
        assert (read.method, read.sites) == ("plain", (0, 1, 2))
        for layer in read:
            assert_close(read[layer], torch.stack([reading(one.hidden_states[layer][0]) for one in alone]))
    assert_close(wp.capture(encoder, TEXTS[:1], 1, at=[(4, 10)])[1][0], alone[0].hidden_states[1][0, 2:4].mean(0))


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet"])
def test_an_image_is_read_alike_from_a_file_an_array_and_a_tensor(folders, family, tmp_path):
    encoder, (images, _) = wp.load_model(folders / family), squares(3)
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file)
    pixels = encoder.processor(images=list(images), return_tensors="pt")["pixel_values"]
    states = encoder.model(pixels, output_hidden_states=True).hidden_states[1]
    is_map = states.ndim == 4
    for given in (files, images, pixels):
        assert_close(wp.capture(encoder, given, 1)[1], states.flatten(1) if is_map else states[:, 0])
        assert_close(wp.capture(encoder, given, 1, "mean")[1], states.mean((2, 3)) if is_map else states[:, 1:].mean(1))


def test_an_edit_to_an_encoder_equals_a_plain_hook(folders):
    encoder, vector = wp.load_model(folders / "vit"), torch.randn(16)
    pixels, subject = torch.randn(3, 3, 16, 16), EncoderSubject(encoder)
    changed = subject.run(wp.Dataset(pixels), [wp.Intervention(wp.Site(1, "read"), Add(vector))]).logits
    with encoder._layers[1].point.module.register_forward_hook(
        lambda *parts: parts[2] + vector * (torch.arange(17) == 0)[:, None]
    ):
        assert_close(changed, encoder.model(pixels).logits)


@pytest.mark.parametrize(("family", "layers"), [("dinov2", (0, 1, 2)), ("resnet", (0, 1))])
@pytest.mark.thorough
def test_truth_for_each_patch(folders, family, layers, tmp_path):
    images, patches = squares(120)
    truth = {"bright": wp.Target(patches[:, None] == np.arange(16), per_step=True), "row": patches // 4}
    results = wp.examine(folders / family, images, truth, twins=1, experiments="decode", out=tmp_path)
    scores = results.measurements.query("experiment == 'decode' and item == 'bright' and probe == 'ridge'")
    scores = scores.query("metric == 'balanced_accuracy'")
    assert tuple(scores.query("condition == 'model'")["site"]) == layers
    assert scores.query("condition == 'inputs'")["value"].item() == 1
    assert verdicts(results)["bright_beyond_inputs"] != "supported"
    with pytest.raises(wp.InputError, match=r"has shape \(120, 9\), and the layers have 16"):
        wp.examine(folders / family, images, {"bright": wp.Target(np.eye(9)[patches % 9], per_step=True)})


def test_a_tables_column_may_name_image_files(folders, tmp_path):
    images, patches = squares(120)
    names = [f"{number}.png" for number in range(120)]
    for image, name in zip(images, names, strict=True):
        Image.fromarray(image).save(tmp_path / name)
    pd.DataFrame({"file": names, "row": patches // 4}).to_csv(tmp_path / "squares.csv", index=False)
    given = {"text": "file", "target": "row", "model": folders / "resnet", "layers": 1, "out": tmp_path / "run"}
    # The squares lie in only 16 places, so the pictures are declared independent.
    given["group"] = "file"
    results = wp.probe(tmp_path / "squares.csv", **given)
    assert (verdicts(results)["row_decodable"], verdicts(results)["row_learned"]) == ("supported", "not supported")
    predicted = wp.load_probe(results.path).predict([str(tmp_path / name) for name in names[:3]])
    assert predicted["predicted_row"].tolist() == pytest.approx(results.predictions["predicted_row"][:3], abs=1e-3)
    (tmp_path / names[5]).write_text("no image")
    with pytest.raises(wp.InputError, match=r"5\.png: it is not an image"):
        wp.probe(tmp_path / "squares.csv", **given)


def test_a_text_encoder_is_examined_with_its_own_head(folders, tmp_path):
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, generator.integers(3, 7))) for _ in range(150)]
    truth = {"word": [text.split()[-1] for text in texts]}
    found = verdicts(wp.examine(folders / "bert", texts, truth, twins=1, experiments="decode", out=tmp_path))
    assert found["word_decodable"] == "supported"
    assert {found["word_beyond_inputs"], found["word_beyond_output"]} <= {"not supported", "inconclusive"}


def test_what_an_encoder_cannot_do_is_refused_in_one_line(folders):
    encoder = wp.load_model(folders / "bert")
    refused = {
        "cannot generate": [
            lambda: wp.generate(encoder, TEXTS),
            lambda: wp.score(encoder, TEXTS, TEXTS),
            lambda: wp.patch(encoder, TEXTS, TEXTS, "cup"),
            lambda: wp.steer(encoder, 1, torch.ones(16)).__enter__(),
        ],
        "prefix tree": [lambda: wp.capture(encoder, TEXTS, method="tree")],
        "not a causal language model": [lambda: wp.spatial(encoder), lambda: wp.spatial(folders / "vit")],
        "has 14 tokens, and .* takes 10": [lambda: wp.capture(encoder, ["cup " * 12])],
    }
    for message, calls in refused.items():
        for call in calls:
            with pytest.raises(wp.InputError, match=f"^.*{message}.*$"):
                call()


def shown(image):
    return np.asarray(as_shown(as_picture(0, image)))


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff", "deep.pgm"])
def test_16_bits_are_shown_over_their_whole_range(name, tmp_path):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(levels.astype(np.uint16) * 257).save(tmp_path / name)
    assert (shown(tmp_path / name) == levels[..., None]).all()
    assert (shown(Image.open(tmp_path / name)) == levels[..., None]).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_ground_is_white(mode, tmp_path):
    square = np.zeros((8, 8), dtype=np.uint8)
    square[2:4, 1:3] = 1
    if mode == "P":
        image = Image.fromarray(square).convert("P")
        image.putpalette([0] * 6)
        image.save(tmp_path / "square.png", transparency=0)
    else:
        Image.fromarray(np.stack([0 * square] * (len(mode) - 1) + [255 * square], axis=2)).save(tmp_path / "square.png")
    assert (shown(tmp_path / "square.png") == 255 * (1 - square[..., None])).all()


def test_pixels_that_cannot_be_shown_are_refused_by_name(tmp_path, monkeypatch):
    white = np.full((8, 8, 4), 255, dtype=np.uint8)
    white[:4, :, 3] = 0
    Image.fromarray(white).save(tmp_path / "white.png")
    Image.fromarray(np.eye(8, dtype=np.float32)).save(tmp_path / "floats.tiff")
    for name, reason in {"white.png": "is white on a transparent ground", "floats.tiff": "holds 32-bit"}.items():
        with pytest.raises(wp.InputError, match=f"{name} {reason}"):
            shown(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(wp.InputError, match=r"white\.png has over 20 pixels"):
        shown(tmp_path / "white.png")


def test_an_image_is_never_padded_to_the_others_in_its_batch():
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 64})
    images = [np.zeros((16, width, 3), dtype=np.uint8) for width in (16, 32)]
    with pytest.raises(wp.InputError, match="Crop or pad the images to one shape"):
        pixel_values(processor, as_pictures(images))
