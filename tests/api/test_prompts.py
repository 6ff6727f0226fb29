"""Spans, on language models whose answers are known."""

import logging

import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertForMaskedLM
from typer.testing import CliRunner

import worldprobe as wp
from tests import handset
from tests.handset import copier, quarter
from tests.tiny import tiny_model
from worldprobe.api.prompts import with_spans
from worldprobe.cli import app
from worldprobe.core.standard.position_choice import PositionScore, best_position
from worldprobe.subjects.language.answers import answer_tokens

TABLE = handset.prompts(240)
SPANS = {kind: [f"{kind}{value}" for value in TABLE[kind]] for kind in "nm"}
OF_N = wp.answer_loss(lambda truth: quarter(truth["n"]))


def verdicts_of(results, target="n"):
    named = {name.removeprefix(f"{target}_"): one for name, one in results.verdicts.items() if name.startswith(target)}
    return {name: (one["verdict"], one.get("position")) for name, one in named.items()}


def cell(results, metric, position, site, condition="model"):
    rows = results.measurements.query("variant in ['by site', 'by position']")
    labels = (rows[["metric", "position", "condition"]] == [metric, position, condition]).all(axis=1)
    (value,) = rows[labels & (rows["site"].astype(str) == str(site))]["value"]
    return value


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    out = tmp_path_factory.mktemp("user")
    return wp.examine(copier("n"), TABLE, "n", text="text", spans={"n": SPANS["n"]}, loss=OF_N, out=out)


def test_a_model_that_reads_a_word_holds_and_uses_it_there(user):
    found = verdicts_of(user)
    assert {found[claim] for claim in ("decodable", "needed", "steerable")} == {("supported", "n")}
    # The word's embedding is the value, and the answer shows it.
    assert found["beyond_inputs"] == found["beyond_output"] == ("not supported", "n")

    # The second block copies it from the word to the end.
    for metric in ("share_lost", "share_followed"):
        assert min(cell(user, metric, "n", 1), cell(user, metric, "last", 2)) > 0.8
        assert abs(cell(user, metric, "n", 2)) < 0.01
    assert cell(user, "r2", "last", 1) < 0.05 and cell(user, "r2", "last", 2) > 0.99

    summary = " ".join(user.summary.split())
    assert "at the span n. Of 2 other layers" in summary and "At the last token, layer 2 gives 1.00" in summary
    assert "N, by site and position" in user.report.read_text(encoding="utf-8")
    assert "also read at n" in user.methods


@pytest.mark.thorough
def test_the_map_is_drawn_for_a_paper(user):
    assert len([axes for axes in user.plot("map-1").axes if axes.get_xlabel() == "Layer"]) == 4


@pytest.mark.thorough
def test_a_model_that_only_holds_a_word_is_not_said_to_use_it(tmp_path):
    loss = wp.answer_loss(lambda truth: quarter(truth["m"]))
    results = wp.examine(copier("m"), TABLE, ["n", "m"], text="text", spans=SPANS, loss=loss, out=tmp_path)
    held, used = verdicts_of(results), verdicts_of(results, "m")
    assert held["decodable"] == held["beyond_output"] == ("supported", "n")
    assert held["needed"] == ("not supported", "n")
    assert used["decodable"] == used["needed"] == used["steerable"] == ("supported", "m")


@pytest.mark.thorough
def test_a_swap_of_a_word_that_is_not_read_is_not_followed(tmp_path):
    """The answers fit `n` only because `m` mostly goes with it."""
    table = handset.prompts(1_200)
    table["m"] = table["m"].where(table.index % 3 == 0, table["n"])
    arguments = {"template": "{opening} n{n} {middle} m{m} ?", "controls": False, "experiments": ["decode", "swap"]}
    results = wp.examine(copier("m"), table, ["n", "m"], loss=OF_N, out=tmp_path, **arguments)
    assert verdicts_of(results)["decodable"] == ("supported", "n")
    assert results.verdicts["n_steerable"]["verdict"] != "supported"
    assert abs(results.verdicts["n_steerable"]["effect"]) < 0.02


def test_a_span_of_unequal_length_is_edited_in_the_token_that_is_used(tmp_path):
    """Its last token holds an echo that nothing reads. The word that is read lies one to three tokens before that."""
    arguments = {"text": "long_text", "spans": {"phrase": "phrase"}, "sites": [1], "controls": False}
    results = wp.examine(copier("n"), TABLE, "n", loss=OF_N, experiments=["erase", "swap"], out=tmp_path, **arguments)
    for claim in ("needed", "steerable"):
        assert verdicts_of(results)[claim] == ("supported", "phrase")


@pytest.mark.thorough
def test_use_at_a_word_that_no_span_names_is_found(tmp_path):
    table = TABLE.assign(echo=[f"e{n}" for n in TABLE["n"]], n_word=SPANS["n"])
    table["text"] = [f"{row.opening} {row.echo} f0 {row.n_word} {row.middle} ?" for row in table.itertuples()]
    arguments = {"text": "text", "spans": {"echo": "echo"}, "sites": [1], "controls": False}
    results = wp.examine(copier("n"), table, "n", loss=OF_N, out=tmp_path, **arguments)
    assert verdicts_of(results)["decodable"] == ("supported", "echo")
    assert verdicts_of(results)["needed"] == verdicts_of(results)["steerable"] == ("supported", None)
    assert results.verdicts["n_needed"]["site"] == "all steps of layer 1"


@pytest.mark.thorough
@pytest.mark.parametrize("at", ["last", "mean"])
def test_an_untrained_model_earns_nothing_for_a_word_that_states_the_target(at, tmp_path):
    lm, sides = tiny_model(hidden_size=256, num_hidden_layers=1), ["left", "right", "above", "below"]
    words = ["cup", "book", "lamp", "chair", "table", "box", "pen", "key"]
    generator = torch.Generator().manual_seed(0)
    rows = []
    for _ in range(200):
        side, *others = torch.randint(8, (14,), generator=generator).tolist()
        opening, rest = (" ".join(words[at] for at in part) for part in (others[: 4 + side % 3], others[8:]))
        rows.append({"opening": opening, "phrase": f"{sides[side % 4]} {rest}", "side": sides[side % 4]})
    results = wp.examine(
        lm, pd.DataFrame(rows), "side", template="The {opening} {phrase} is", at=at, experiments="decode", out=tmp_path
    )
    found = verdicts_of(results, "side")
    assert found["decodable"][0] == "supported"
    assert "supported" not in (found["learned"][0], found["beyond_inputs"][0])
    assert {"own token", "own span"} <= set(results.measurements["condition"])


@pytest.mark.thorough
def test_copying_a_word_to_the_end_of_a_long_text_does_not_go_beyond_the_inputs(tmp_path):
    """The history of the inputs at the last token no longer tells the two numbers apart."""
    template, lm = "{opening} n{n} {middle} m{m}" + " f0" * 17 + " ?", copier("n")
    results = wp.examine(lm, TABLE, "n", template=template, sites=[2], twins=1, experiments="decode", out=tmp_path)
    assert verdicts_of(results)["beyond_inputs"] == ("not supported", "n")


def test_examine_keeps_the_spans_and_sites_of_a_dataset_as_run_does(tmp_path):
    spans = [
        (text.index(word), text.index(word) + len(word)) for text, word in zip(TABLE["text"], SPANS["n"], strict=True)
    ]
    for name in ("read", "n"):
        data, lm = wp.Dataset(TABLE["text"], {"n": TABLE["n"]}, spans={name: spans}, sites=[0]), copier("n")
        ran = wp.run(wp.Study("n", data), lm, controls=False, out=tmp_path / f"run {name}")
        examined = wp.examine(lm, data, "n", controls=False, experiments="decode", out=tmp_path / name)
        assert ran.verdicts["n_decodable"] == examined.verdicts["n_decodable"]
        assert ran.verdicts["n_decodable"]["effect"] > 0.99


@pytest.mark.thorough
def test_the_head_that_copies_is_found_among_heads_and_mlps(tmp_path):
    arguments = {"text": "text", "spans": {"n": SPANS["n"]}, "sites": ["2.head.*", "*.mlp"], "twins": 1}
    results = wp.examine(copier("n"), TABLE, "n", loss=OF_N, out=tmp_path, **arguments)
    for claim in ("decodable", "needed", "steerable"):
        assert (results.verdicts[f"n_{claim}"]["site"], results.verdicts[f"n_{claim}"]["verdict"]) == (
            "2.head.0",
            "supported",
        )
    assert verdicts_of(results)["needed"][1] == "last"
    assert results.plot("map-1").axes


@pytest.mark.thorough
def test_a_baseline_with_steps_is_read_at_the_span(tmp_path):
    words = [text.split() for text in TABLE["text"]]
    values = torch.zeros(len(words), max(map(len, words)), 1)
    for row, (own, word, value) in enumerate(zip(words, SPANS["n"], TABLE["n"], strict=True)):
        values[row, own.index(word)] = value
    arguments = {"text": "text", "spans": {"n": SPANS["n"]}, "sites": [0], "twins": 1, "experiments": "decode"}
    results = wp.examine(copier("n"), TABLE, "n", baselines={"value": values}, out=tmp_path, **arguments)
    assert results.measurements.query("condition == 'baseline value' and metric == 'r2'")["value"].min() > 0.99


@pytest.mark.thorough
def test_a_subject_of_ones_own_is_read_and_edited_at_its_spans(tmp_path):
    class Digits(wp.Subject):
        """Its state at a character is that digit. It answers with the first."""

        key, sites = "digits", ["digit"]

        def _states(self, dataset):
            ends = dataset.spans["read"][:, 1] if "read" in dataset.spans else [3] * len(dataset)
            digits = [float(text[end - 1]) for text, end in zip(dataset.inputs, ends, strict=True)]
            return torch.tensor([[digit, float(text[1])] for digit, text in zip(digits, dataset.inputs, strict=True)])

        def read(self, dataset):
            return {"digit": self._states(dataset)}

        def run(self, dataset, interventions=()):
            states = self._states(dataset)
            for one in interventions:
                states = torch.cat([one.change_for(row)(own[None]) for row, own in enumerate(states)])
            is_first = "read" in dataset.spans and dataset.spans["read"][0, 1] == 1
            return states[:, :1] if is_first else torch.tensor([[float(text[0])] for text in dataset.inputs])

    texts = [f"{number:03}" for number in torch.randperm(1_000)[:400].tolist()]
    data = wp.Dataset(
        texts, {"n": [int(text[0]) for text in texts]}, spans={"hundreds": [(0, 1)] * 400}, groups=range(400)
    )
    experiments = wp.standard_experiments(lambda outputs, truth: (outputs[:, 0] - truth["n"]).square())
    found = verdicts_of(wp.run(wp.Study("digits", data, experiments=experiments), Digits(), out=tmp_path))
    assert found["decodable"] == found["needed"] == found["steerable"] == ("supported", "hundreds")


@pytest.mark.thorough
def test_spans_in_an_encoder_and_in_a_conversation(tmp_path):
    things = ["cup", "book", "lamp", "chair"]
    rows = [(one, other, count) for one in things for other in things for count in range(8)]
    texts = [f"The{' big' * count} {one} is by a {other}s" for one, other, count in rows]
    truth, lm = {"thing": [one for one, _, _ in rows]}, tiny_model()
    spans = {"phrase": [(0, text.index(" is")) for text in texts]}
    config = BertConfig(vocab_size=len(lm.tokenizer), hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    encoder = wp.load_model(BertForMaskedLM(config).eval(), tokenizer=lm.tokenizer)

    def loss(outputs, truth):
        return (outputs.logits[:, 0, 5] - truth["thing"]).square()

    chats = [[{"role": "user", "content": text}] for text in texts]
    for name, model, inputs, own in [("encoder", encoder, texts, loss), ("chat", lm, chats, wp.answer_loss("{thing}"))]:
        arguments = {"spans": spans, "sites": [0], "twins": 1, "loss": own, "groups": range(len(texts))}
        found = verdicts_of(wp.examine(model, inputs, truth, out=tmp_path / name, **arguments), "thing")
        assert found["decodable"] == ("supported", "phrase")
        assert "supported" not in [found[claim][0] for claim in ("learned", "beyond_inputs", "needed")]


def test_truth_at_chosen_places_is_read_at_their_last_tokens(tmp_path):
    truth = {"value": wp.Target([[row.n, row.m][: 1 + row.Index % 2] for row in TABLE.itertuples()], per_step=True)}
    texts = [text if number % 2 else text.partition(" m")[0] for number, text in enumerate(TABLE["text"])]
    arguments = {"sites": [0], "controls": False, "experiments": "decode"}
    results = wp.examine(copier("n"), texts, truth, places=r"f\d+ [nm]\d+", out=tmp_path, **arguments)
    assert results.verdicts["value_decodable"]["effect"] > 0.99
    with pytest.raises(wp.InputError, match="has 0 places, and value has 1 values"):
        wp.examine(copier("n"), texts, truth, places=r"\.", **arguments)


@pytest.mark.thorough
def test_a_column_of_answers_tests_use_from_the_command_line(tmp_path, caplog):
    lm = copier("n")
    lm.model.save_pretrained(tmp_path / "model")
    lm.tokenizer.save_pretrained(tmp_path / "model")
    TABLE.to_csv(tmp_path / "table.csv")
    command = ["probe", str(tmp_path / "table.csv"), "--target", "n", "--text", "phrase", "--layers", "1"]
    command += ["--template", "{opening} {phrase} {middle} ?", "--model", str(tmp_path / "model")]
    with caplog.at_level(logging.INFO, "worldprobe"):
        done = CliRunner().invoke(app, [*command, "--answer", "answer", "--out", str(tmp_path / "run")])
    assert done.exit_code == 0, done.output
    found = verdicts_of(wp.load_run(tmp_path / "run"))
    assert found["needed"] == found["steerable"] == ("supported", "read")
    planned = CliRunner().invoke(app, [*command, "--dry-run"])
    assert planned.output.count("would be read at 1 site") == 1


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [
        ({"last": (0.99, 0.99), "word": (0.97, 0.99)}, "word"),
        ({"last": (0.99, 0.99), "word": (0.5, 0.5)}, "last"),
        ({"last": (0.6, 0.1), "word": (0.99, 0.99)}, "last"),
        ({"last": (0.3, 0.0), "one": (0.9, 0.2), "other": (0.99, 0.99)}, "one"),
        ({"last": (0.9, 0.9), "word": (0.9, 0.9)}, "last"),
        ({"last": (-0.1, 0.0), "word": (0.02, 0.0)}, "last"),
    ],
)
def test_the_position_that_is_judged(scores, chosen):
    assert best_position({name: PositionScore(*score) for name, score in scores.items()}, 0.1) == chosen


def test_one_pair_serves_all_texts():
    examples = with_spans(wp.Dataset(["On a hill", "In a dell"], {"x": [0.0, 1.0]}), {"word": (0, 2)})
    assert examples.spans["word"].tolist() == [[0, 2], [0, 2]]


@pytest.mark.parametrize(
    ("prompt", "answers", "is_warned"),
    [
        ("It is", ["left", "right"], True),
        ("It is", [" left", " right"], False),
        ("It is:", ["left", "right"], False),
        ("From 1732 to 17", ["33", "34"], False),
    ],
)
def test_answers_that_run_into_the_last_word_are_warned_of(prompt, answers, is_warned, caplog):
    with caplog.at_level(logging.WARNING, "worldprobe"):
        answer_tokens(tiny_model("gpt2"), prompt, answers)
    assert ("as in 'isleft'" in caplog.text) == is_warned


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spans": [(0, 1)] * 240}, "Give the spans by name"),
        ({"spans": {"n": [(0, 1)]}}, "has 1 entries, for 240 texts"),
        ({"spans": {"n": [(3, 99)] * 240}}, "empty or outside"),
        ({"spans": {"n": "n99"}}, "has 0 times"),
        ({"spans": {"n": "f"}}, r"has \d times"),
        ({"spans": {"last": "?"}}, "another name"),
        ({"sites": "*.gate"}, "No site of .* matches"),
        ({"places": r"\?"}, "needs truth for each"),
        ({"answer": "answer", "loss": OF_N}, "not both"),
        ({"controls": False, "twins": 2}, "are controls"),
        ({"device_map": "auto"}, "this one is loaded"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(wp.InputError, match=message):
        wp.examine(copier("n"), TABLE, "n", text="text", **arguments)
