"""Tables as the examples of `examine`."""

import inspect

import pandas as pd
import pytest
import torch

import worldprobe as wp
from worldprobe.api.frames import GivenExamples

TABLE = pd.DataFrame(
    {"first": ["Ann", "Bo"], "year": [5.0, 32.0], "city": ["Rome", "San José"], "x": [1.0, 2.0], "y": [3.0, 4.0]},
    index=[7, 3],
)


def given(table, truth, text=None, template=None, answer=None, **others):
    parts = dict.fromkeys(["loss", "spans", "groups", "split", "time"]) | others
    return GivenExamples(table, truth, **parts).from_columns(text, template, answer)


def test_each_slot_of_a_template_is_a_span():
    found = given(TABLE, "year", template="{first} left {city} in 17{year:02}. {{{first}}} is in", answer="city")
    assert found.inputs == ["Ann left Rome in 1705. {Ann} is in", "Bo left San José in 1732. {Bo} is in"]
    words = {name: found.inputs[1][slice(*pairs[1])] for name, pairs in found.spans.items()}
    assert words == {"first column": "Bo", "city": "San José", "year": "32", "first column 2": "Bo"}
    assert found.loss.right == (" Rome", " San José")
    assert given(TABLE, "year", text="first", answer="{year:02}").loss.right == ("05", "32")


def test_arguments_name_columns():
    table = TABLE.assign(day=pd.to_datetime(["1970-01-01", "2000-07-02"]))
    found = given(table, {"place": ["x", "y"], "when": "day"}, text="city", groups="first", spans={"name": "city"})
    assert found.truth["place"].values.tolist() == [[1, 3], [2, 4]] and found.truth["place"].columns == ["x", "y"]
    assert found.truth["when"].tolist() == pytest.approx([1970, 2000.5], abs=0.01)
    assert found.inputs == found.spans["name"] == ["Rome", "San José"] and found.groups.tolist() == ["Ann", "Bo"]


def test_pictures_and_begun_answers_go_with_the_texts():
    pictured = TABLE.assign(images=["a.png", "b.png"])
    found = given(pictured, "year", template="When was {{this}}?")
    assert found.inputs == {"images": ["a.png", "b.png"], "text": ["When was {this}?"] * 2} and found.spans is None
    begun = {"decoder_text": ["In", ""], "text": ["Rome", "Oslo"]}
    assert given(begun | {"year": [5, 32]}, "year").inputs == begun
    assert given(pd.DataFrame(begun).assign(year=[5, 32]), "year", text="text").inputs == begun


def test_a_module_reads_the_columns_that_are_left(tmp_path):
    table = pd.DataFrame(torch.randn(200, 2).numpy(), columns=["a", "b"]).eval("total = a + b").assign(id=range(200))
    net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 1))
    results = wp.examine(net, table, "total", groups="id", controls=False, experiments="decode", out=tmp_path)
    assert results.verdicts["total_decodable"]["effect"] > 0.99
    assert results.verdicts["total_learned"]["verdict"] == "not run"


def test_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"sentence": ["Go left", "Go right"], "label": [1, 0], "at": [[3, 7], [3, 8]]})
    table = table.cast_column("label", datasets.ClassLabel(names=["right", "left"]))
    for formatted in (table, table.with_format("numpy")):
        found = given(formatted, "label", spans={"side": "at"})
        assert found.inputs == ["Go left", "Go right"] and list(found.truth["label"]) == ["left", "right"]
        assert list(map(list, found.spans["side"])) == [[3, 7], [3, 8]]
    many = datasets.concatenate_datasets([table] * 20)
    assert wp.probe(many, target="label", activations=torch.randn(40, 3), dry_run=True).costs.cpu_operations > 0
    with pytest.raises(wp.InputError, match="has the splits train"):
        given(datasets.DatasetDict(train=table), "label")
    with pytest.raises(wp.InputError, match="is streamed"):
        given(table.to_iterable_dataset(), "label")


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (TABLE, {}, "The other columns are first, city, x, y. Name the one"),
        (TABLE, {"template": "In {town}"}, "no column 'town' for the template"),
        (TABLE, {"template": "In Rome"}, "names no column"),
        (TABLE.assign(images="a.png"), {"template": "When was {images}?"}, "Leave {images} out"),
        (TABLE, {"text": "first", "answer": "cty"}, "no column 'cty' for the answer. Did you mean city"),
        (TABLE, {"template": "In {city:02d}"}, "cannot hold 'Rome'"),
        (TABLE.assign(city=["Rome", None]), {"template": "In {city}"}, "Row 1 has no city"),
        (["a", "b"], {"template": "In {city}"}, "the inputs are a list"),
    ],
)
def test_refusals(table, arguments, message):
    with pytest.raises(wp.InputError, match=message):
        given(table, "year", **arguments)


def test_the_three_calls_take_the_same_options():
    examine, probe, run = (set(inspect.signature(call).parameters) for call in (wp.examine, wp.probe, wp.run))
    assert run - {"study", "subject"} <= examine & probe
    assert {"text", "template", "answer", "loss", "at", "sites", "groups", "split", "time", "twins"} <= examine & probe
