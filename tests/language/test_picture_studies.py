"""Vision-language models and encoder-decoders by name, in studies, and with inputs that they must refuse."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import worldprobe as wp
from tests.conformance.picture_models import PICTURE_MODELS, picture
from tests.conformance.test_encoder_decoders import tiny_encoder_decoder
from tests.planted import verdicts
from tests.tiny import tiny_model
from worldprobe.analysis import Add
from worldprobe.api.models import with_prompts
from worldprobe.subjects.models import model_subject
from worldprobe.subjects.pictures import memory

THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map", "ball", "coin"]
TWO = {"images": [picture(0), picture(1)], "text": ["Is the cup above?", "Is the pen below the key?"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("llava"), PICTURE_MODELS["llava"]()
    family.model.save_pretrained(folder)
    family.processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vlm(folder):
    return wp.load_model(folder)


def scenes(count=96):
    """Each picture is dark or light, has a label that nothing in it tells, and is asked about twice."""
    generator = np.random.default_rng(0)
    is_light, labels = generator.integers(2, size=(2, count))
    images = [generator.integers(60, size=(16, 16, 3), dtype=np.uint8) + 180 * int(light) for light in is_light]
    rows = [
        {"images": image, "thing": thing, "shade": ["left", "right"][light], "label": "ab"[label]}
        for image, light, label in zip(images, is_light, labels, strict=True)
        for thing in generator.choice(THINGS, 2, replace=False)
    ]
    return pd.DataFrame(rows)


def test_the_prompts_about_one_picture_stay_in_one_split(vlm):
    table = scenes(20)
    inputs = {"images": table["images"], "text": [f"Is the {thing} here?" for thing in table["thing"]]}
    dataset = with_prompts(model_subject(vlm, inputs=inputs), wp.Dataset(inputs))
    assert set(dataset.split) == {"train", "validation", "test"}
    assert (dataset.split[::2] == dataset.split[1::2]).all()


def test_a_model_is_not_judged_on_pictures_that_it_would_not_see(vlm):
    table, options = scenes(20), {"template": "Is the {thing} here?", "dry_run": True}
    files = [f"{row}.PNG" for row in range(len(table))]
    renamed = table.rename(columns={"images": "image"})
    for given in (renamed, renamed.assign(image=files), renamed.assign(image=[picture(0)] * len(table))):
        with pytest.raises(wp.InputError, match="The column image holds pictures"):
            wp.examine(vlm, given, "shade", **options)
    for inputs in (files, table["images"].tolist()):
        with pytest.raises(wp.InputError, match="pictures in the place of its texts"):
            wp.examine(vlm, inputs, {"shade": table["shade"]}, dry_run=True)
    for text, message in [("images", "in the place of its texts"), ("thing", "The column images holds pictures")]:
        with pytest.raises(wp.InputError, match=message):
            rows = table.assign(images=files, thing=[f"box {row}" for row in range(len(table))])
            wp.probe(rows, text=text, target="shade", model=vlm, dry_run=True)
    # A model of texts alone has no use for them.
    assert len(wp.examine(tiny_model("gpt2"), renamed, "shade", **options).sites)


def test_spans_need_a_site_with_words(vlm):
    with pytest.raises(wp.InputError, match=r"the span thing cannot be read. Add one that has, such as \d"):
        wp.examine(vlm, scenes(), "shade", template="Is the {thing} here?", sites="image.1", dry_run=True)


@pytest.mark.thorough
def test_a_site_of_the_picture_is_not_said_to_lie_at_a_token(vlm, tmp_path):
    # No word has seen the picture at layer 0.
    options = {"template": "Is the {thing} here?", "sites": ["image.0", 0], "controls": False, "out": tmp_path}
    results = wp.examine(vlm, scenes(), "shade", answer="shade", experiments=["decode", "locate", "erase"], **options)
    summary = " ".join(results.summary.split())
    assert "Best at image.0. " in summary and "At image.0, a linear probe" in summary
    assert "image.0 of the" not in summary


@pytest.mark.thorough
def test_what_a_picture_shows_is_found_and_a_label_that_only_goes_with_it_is_not(folder, tmp_path):
    table = scenes()
    inputs = {"images": table["images"].tolist(), "text": [f"Is the {thing} here?" for thing in table["thing"]]}
    options = {"sites": ["vision.1", "image.1", 1], "controls": False, "experiments": "decode", "out": tmp_path}
    truth = {name: table[name].tolist() for name in ("shade", "label")}
    results = wp.examine(folder, inputs, truth, spans={"thing": table["thing"].tolist()}, **options)
    assert verdicts(results)["shade_decodable"] == "supported"
    assert verdicts(results)["label_decodable"] != "supported"
    stored = [wp.load_activations(own).sites for own in (tmp_path / "activations").glob("model-*")]
    assert sorted(stored, key=len) == [(1,), ("vision.1", "image.1", 1)]


@pytest.mark.thorough
def test_every_experiment_runs_on_pictures_with_a_ready_made_loss(vlm, tmp_path):
    options = {"template": "Is the {thing} here?", "sites": ["image.1", 2], "twins": 1, "out": tmp_path}
    found = verdicts(wp.examine(vlm, scenes(), "shade", loss=wp.answer_loss(" {shade}"), **options))
    assert found["shade_decodable"] == "supported"
    # The model is untrained, and the pixels tell the shade.
    assert "supported" not in (found["shade_learned"], found["shade_beyond_inputs"])
    assert "not run" not in (found["shade_needed"], found["shade_steerable"])


@pytest.mark.thorough
def test_a_study_takes_images_and_texts_in_its_dataset(vlm, tmp_path):
    table = scenes()
    inputs = {"images": table["images"].tolist(), "text": ["Is it here?"] * len(table)}
    study = wp.Study("shade", wp.Dataset(inputs, {"shade": table["shade"].tolist()}, sites=["image.*"]))
    results = wp.run(study, vlm, controls=False, experiments="decode", out=tmp_path)
    assert verdicts(results)["shade_decodable"] == "supported"
    assert results.verdicts["shade_decodable"]["site"].startswith("image.")


@pytest.mark.thorough
def test_an_encoder_decoder_is_examined_and_probed(tmp_path):
    model = wp.load_model(*tiny_encoder_decoder("t5"))
    table = pd.DataFrame([(one, other) for one in THINGS for other in THINGS], columns=["one", "other"])
    table["side"] = ["left" if THINGS.index(one) % 2 else "right" for one in table["one"]]
    options = {"template": "The {one} is above the {other}", "sites": ["encoder.1", "decoder.2"], "twins": 1}
    options["groups"] = range(len(table))
    results = wp.examine(model, table, "side", loss=wp.answer_loss(" {side}"), out=tmp_path / "examined", **options)
    verdict = results.verdicts["side_decodable"]
    assert (verdict["verdict"], verdict["site"], verdict["position"]) == ("supported", "encoder.1", "one")
    assert verdicts(results)["side_beyond_inputs"] != "supported"

    table["text"] = [f"The {other} is above the {one}" for one, other in zip(table["one"], table["other"], strict=True)]
    table["size"] = [float(THINGS.index(one)) for one in table["one"]]
    results = wp.probe(table, text="text", target="size", model=model, preset="smoke", out=tmp_path / "probed")
    predicted = wp.load_probe(results.path, model=model).predict(table["text"][:3].tolist())["predicted_size"]
    assert predicted.tolist() == pytest.approx(results.predictions["predicted_size"][:3], abs=1e-3)


@pytest.mark.parametrize("kind", ["pictures", "t5"])
def test_long_answers_are_scored_under_an_edit_as_score_does_it(kind, vlm):
    model, inputs, site = (vlm, TWO, 1) if kind == "pictures" else (None, TWO["text"], "decoder.1")
    model = model or wp.load_model(*tiny_encoder_decoder("t5"))
    subject, answers, vector = model_subject(model, inputs=inputs), [" in front of", " left"], torch.randn(32)
    examples = wp.Dataset(subject.as_inputs(inputs), split=["unused"] * 2)
    scorer = subject.answer_scorer(examples, answers)
    with torch.no_grad():
        scores = scorer(subject.run(examples, [wp.Intervention(wp.Site(site, -1), Add(vector))]))
    with wp.intervene(model, site, add=vector, at=-1):
        wanted = torch.stack([wp.score(model, inputs, [answer] * 2) for answer in answers], dim=1)
    assert_close(scores, wanted, atol=1e-4, rtol=1e-4)


def test_a_stored_capture_is_of_its_pictures_and_interventions(vlm, tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(2)]
    for image, file in zip(TWO["images"], files, strict=True):
        image.save(file)
    inputs = TWO | {"images": files}
    stored = wp.capture(vlm, inputs, ["image.1", 2], out=tmp_path / "states")
    assert_close(stored[2], wp.capture(vlm, TWO, 2)[2])
    assert stored.rows["images"].tolist() == list(map(str, files))
    with wp.intervene(vlm, "vision.1", scale=0), pytest.raises(wp.InputError, match="states"):
        wp.capture(vlm, inputs, ["image.1", 2], out=tmp_path / "states")
    picture(2).save(files[0])
    with pytest.raises(wp.InputError, match="states"):
        wp.capture(vlm, inputs, ["image.1", 2], out=tmp_path / "states")


def test_nothing_depends_on_what_is_remembered(vlm, monkeypatch):
    inputs = {"images": TWO["images"] * 17, "text": TWO["text"][:1] * 34}
    remembered = wp.capture(vlm, inputs, ["vision.1", 3])
    monkeypatch.setattr(memory, "_SHARE_OF_FREE", 0)
    forgotten = wp.capture(vlm, inputs, ["vision.1", 3])
    for site in remembered:
        assert_close(forgotten[site], remembered[site])


def test_a_conversation_has_its_image_in_the_first_message_of_the_users(vlm):
    messages = [{"role": "user", "content": "Where is it?"}, {"role": "assistant", "content": "The cup is"}]
    inputs = vlm.processor(picture(0), "user: <image>\nWhere is it?<|end|>\nassistant: The cup is", return_tensors="pt")
    wanted = vlm.model(**inputs, output_hidden_states=True).hidden_states[2][0, -2]
    read = wp.capture(vlm, {"images": [picture(0)], "text": [messages]}, 2, at=[(4, 7)])
    assert_close(read[2][0], wanted, atol=1e-4, rtol=1e-4)


def test_each_refusal_names_the_cause_and_the_fix(vlm):
    def under(site, call):
        with wp.intervene(vlm, site, scale=0):
            call()

    bare, text = wp.load_model(vlm.model, vlm.tokenizer), ["<image>Where is the cup?"]
    refused = {
        "has <image> and no image": [
            lambda: wp.capture(vlm, text),
            lambda: wp.generate(vlm, text, chat=True),
            lambda: wp.score(bare, text, [" left"]),
        ],
        "has <image> in it": [
            lambda: wp.capture(vlm, TWO | {"text": text * 2}),
            lambda: wp.score(vlm, TWO, ["<image>"] * 2),
        ],
        "processor=processor": [lambda: wp.capture(bare, TWO)],
        "takes no images": [lambda: wp.capture(tiny_model(), TWO)],
        "2 images and 1 texts": [lambda: wp.capture(vlm, TWO | {"text": ["Where?"]})],
        "have the keys": [lambda: wp.capture(vlm, {"images": TWO["images"], "questions": TWO["text"]})],
        "Prompt 1 has no image": [lambda: wp.capture(vlm, TWO | {"images": [picture(0), []]})],
        '"vision.0" to "vision.3"': [lambda: wp.capture(vlm, TWO, "vision.4")],
        "needs a picture": [
            lambda: wp.capture(vlm, TWO["text"], "image.1"),
            lambda: under("vision.1", lambda: wp.generate(vlm, TWO["text"])),
        ],
        "no span of the text covers": [lambda: wp.capture(vlm, TWO, "image.1", at=[(0, 2)] * 2)],
        "A direct call": [lambda: under("image.1", lambda: vlm.model(torch.ones(1, 2, dtype=torch.long)))],
    }
    for message, calls in refused.items():
        for call in calls:
            with pytest.raises(wp.InputError, match=message):
                call()


@pytest.mark.thorough
@pytest.mark.parametrize("page", ["pictures", "encoder-decoders"])
def test_the_python_of_the_manual_runs(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["kitchen", "desk", "mirrored"]):
        picture(number).save(f"{name}.png")
    for part in tiny_encoder_decoder("t5"):
        part.save_pretrained("t5")
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    text = text.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(folder)).replace("google/flan-t5-small", "t5")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    assert isinstance(names.get("vlm") or names["t5"], wp.LanguageModel | wp.EncoderDecoder)
