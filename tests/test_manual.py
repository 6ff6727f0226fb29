"""The manual's code, as it is written. Only the model is swapped, for a tiny one."""

import doctest
import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

import worldprobe as wp
from worldprobe import analysis
from worldprobe.cli import app

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLAIMS = ("decodable", "linear", "learned", "beyond_output", "needed", "steerable")


def follow(page, model):
    """Runs each block in turn, and returns the names that the Python blocks define."""
    text = (ROOT / page).read_text(encoding="utf-8").replace(MODEL, str(model))
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            done = CliRunner().invoke(app, shlex.split(code.replace("\\\n", ""))[1:], catch_exceptions=False)
            assert done.exit_code == 0, done.output
    return names


def test_from_a_table_to_a_verdict(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = follow("docs/tutorial-table.md", tiny_folder)["results"]
    assert list(results.verdicts) == [f"place_{claim}" for claim in CLAIMS]
    assert results.verdicts["place_learned"]["verdict"] != "supported"
    assert wp.load_run("runs/mine-by-country").settings["group"] == "country"


def test_from_a_network_to_its_verdicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verdicts = follow("docs/tutorial-examine.md", "")["results"].verdicts
    assert list(verdicts) == [f"position_{claim}" for claim in CLAIMS]
    assert {verdicts[f"position_{claim}"]["verdict"] for claim in CLAIMS if claim != "beyond_output"} == {"supported"}


def test_from_capture_to_steering(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verdicts = follow("docs/tutorial-python.md", tiny_folder)["results"].verdicts
    assert (verdicts["x_decodable"]["verdict"], verdicts["x_learned"]["verdict"]) == ("supported", "not supported")


def test_every_public_name_has_an_example_that_holds(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared, runner = follow("docs/api.md", tiny_folder), doctest.DocTestRunner()
    for module in (wp, analysis):
        for name in module.__all__:
            text = getattr(module, name).__doc__.replace(MODEL, str(tiny_folder))
            examples = doctest.DocTestParser().get_doctest(text, shared, name, None, None)
            assert examples.examples, name
            runner.run(examples)
    assert runner.failures == 0
