import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import worldprobe as wp


def test_equal_inputs_and_groups_stay_in_one_split():
    texts = [f"text {row % 150}" for row in range(300)]
    data = wp.Dataset(texts, groups=[row // 2 for row in range(300)])
    for together in (texts, np.arange(300) // 2):
        assert (pd.Series(data.split).groupby(np.array(together)).nunique() == 1).all()
    assert set(data.split) == {"train", "validation", "test"}
    assert (data.split != data.replace(seed=1).split).any()


def test_a_part_keeps_its_rows_splits_and_truth():
    data = wp.Dataset(
        np.arange(100.0)[:, None], {"double": 2 * np.arange(100.0)}, rows=pd.DataFrame({"odd": [0, 1] * 50})
    )
    part = data.where(odd=1, split=["train", "test"])
    assert part.numbers.tolist() == [row for row in range(1, 100, 2) if data.split[row] != "validation"]
    assert part.split.tolist() == data.split[part.numbers].tolist()
    assert part.truth["double"].encoded[:, 0].tolist() == (2 * part.inputs[:, 0]).tolist()


def test_a_key_follows_the_content():
    def key(last="c", truth=3.0, **options):
        return wp.Dataset(["a", "b", last], {"y": [1.0, 2.0, truth]}, **options).key

    assert key() == key()
    assert len({key(), key(last="d"), key(truth=4.0), key(at="mean"), key(groups=[0, 0, 1]), key(sites=[1])}) == 6


def test_targets_of_each_kind_are_scored_as_their_kind():
    data, draw = wp.Dataset(list(range(200))), np.random.default_rng(0)
    numbers = wp.Target(draw.normal(size=(200, 2)), columns=["x", "y"])
    output = numbers.encoded + torch.tensor(draw.normal(size=(200, 2)))
    scores = numbers.scores(output, data.test, data.jackknife)
    assert scores[None, "r2"].value == pytest.approx(r2_score(numbers.encoded[data.test], output[data.test]))
    assert scores["y", "r2"].value == pytest.approx(r2_score(numbers.encoded[data.test, 1], output[data.test, 1]))

    hours = np.arange(200) % 24
    late = wp.Target(hours + 1, period=24).encoded
    assert wp.Target(hours, period=24).scores(late, data.test, data.jackknife)[None, "angle"].value == pytest.approx(15)

    classes = wp.Target(["b", None, "a"])
    assert (classes.classes, classes.known.tolist(), classes.metric) == (
        ["a", "b"],
        [True, False, True],
        "balanced_accuracy",
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wp.Dataset("one text"), "not one string"),
        (lambda: wp.Dataset(["a", "b"], {"y": [1.0]}), "inputs has 2, y has 1"),
        (lambda: wp.Dataset(["a"], split=["tset"]), "Did you mean test"),
        (lambda: wp.Dataset(["a", "b"]).split, "only 2 clusters"),
        (lambda: wp.Dataset(["a"], spans={"read": [0]}), r"Give \(start, end\)"),
        (lambda: wp.Dataset(["a"], [1.0]), "by name"),
        (lambda: wp.Dataset(["a"]).replace(group=[1]), "Did you mean groups"),
        (lambda: wp.Dataset(["a"], split=["test"]).where(split="val"), "no split"),
        (lambda: wp.Target(["a", "b"], classes=["a", "B"]), "'b', which is not among"),
        (lambda: wp.Target(np.zeros((3, 2)), columns="xyz"), "2 columns and 3 names"),
        (lambda: wp.Target(["a"], kind="number"), "Give numbers"),
        (lambda: wp.Target([1.0], kind="angle"), "period"),
        (lambda: wp.Target(np.zeros((3, 2, 2))), "shape"),
    ],
)
def test_bad_data_is_refused(make, message):
    with pytest.raises(wp.InputError, match=message):
        make()


def test_missing_values_do_not_change_a_targets_kind():
    numbers, classes = wp.Target([None, 1.5, 2]), wp.Target([np.nan, "a", "b"])
    assert (numbers.kind, classes.classes) == ("number", ["a", "b"])
    assert numbers.known.tolist() == classes.known.tolist() == [False, True, True]
    assert wp.Target(pd.Series([3, 1, 3], dtype="category")).classes == [1, 3]


def test_equal_inputs_count_once_whatever_the_groups():
    texts = [f"text {row % 40}" for row in range(240)]
    assert len(wp.Dataset(texts, groups=range(240)).jackknife.kept) == 1 + 10
    regrouped = wp.Dataset(list(range(240))).replace(groups=[None, *(f"group {row // 4}" for row in range(1, 240))])
    assert len(np.unique(regrouped.clusters)) == 61


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, pd.DataFrame, lambda rows: {"x": rows, "again": rows}])
def test_inputs_of_any_form_are_split_and_taken_by_row(form):
    rows = np.arange(60.0)[:, None] % 30
    data = wp.Dataset(form(rows), pd.DataFrame({"y": rows[:, 0]}))
    assert data.split[:30].tolist() == data.split[30:].tolist()
    part = data.take([7, 3]).inputs
    assert np.asarray(part["x"] if isinstance(part, dict) else part).tolist() == [[7], [3]]


@pytest.mark.parametrize(("name", "options"), [("time", {}), ("year", {"spans": {"year": [(0, 1)] * 3}})])
def test_a_target_of_the_wrong_length_is_refused_whatever_else_has_its_name(name, options):
    with pytest.raises(wp.InputError, match=f"inputs has 3, {name} has 2"):
        wp.Dataset(["a", "b", "c"], {name: [1.0, 2.0]}, **options)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"groups": np.arange(60) // 3}, {"blocks": 5}, {"inputs": np.arange(60) // 2}, {"at": "mean"}],
)
def test_a_changed_copy_does_not_depend_on_what_was_worked_out_before(change):
    def derived(data):
        return data.clusters.tolist(), data.split.tolist(), data.test.tolist(), data.jackknife.kept.tolist(), data.key

    used, fresh = (wp.Dataset(np.arange(60)) for _ in range(2))
    before = derived(used)
    assert derived(used.replace(**change)) == derived(fresh.replace(**change)) != before
