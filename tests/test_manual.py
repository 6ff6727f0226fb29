"""The manual's code, as it is written. Only the model is swapped for a tiny one, with layers and names to fit it."""

import doctest
import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import worldprobe as wp
from examples import walker
from tests.marks import thorough
from tests.weights import load_weights
from worldprobe import analysis
from worldprobe.cli import app

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILLED = "distilbert/distilgpt2"
LAYERS = {"[9, 17, 26]": "[1, 2]", "[17]": "[2]", "layer=17": "layer=2", '"17"': '"2"', "10.head.9": "2.head.1"}
ONE_TOKEN = {"Mary": "above", "John": "below"}
FEWER_PROMPTS = {', "reign", "voyage", "famine"': "", "range(2, 99)": "range(2, 99, 3)"}
CLAIMS = ("decodable", "linear", "learned", "beyond_inputs", "beyond_output", "needed", "steerable")


def follow(page, model, names=None, commands=True, blocks=slice(None)):
    """Runs each of the `blocks` in turn, and returns the names that the Python blocks define."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for large, tiny in (
        {MODEL: str(model), "openai-community/gpt2": str(model), DISTILLED: str(model)} | LAYERS | ONE_TOKEN
    ).items():
        text = text.replace(large, tiny)
    for many, few in FEWER_PROMPTS.items():
        text = text.replace(many, few)
    names = dict(names or {})
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)[blocks]:
        if language == "python":
            exec(code, names)
        elif commands:
            done = CliRunner().invoke(app, shlex.split(code.replace("\\\n", ""))[1:], catch_exceptions=False)
            assert done.exit_code == 0, done.output
    return names


@pytest.mark.thorough
def test_from_a_table_to_a_verdict(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = follow("docs/tutorial-table.md", tiny_folder)["results"]
    assert list(results.verdicts) == [f"place_{claim}" for claim in CLAIMS]
    assert results.verdicts["place_learned"]["verdict"] != "supported"
    assert wp.load_run("runs/mine-by-country").settings["group"] == "country"


def train_as_in_the_tutorial():
    return follow("docs/tutorial-examine.md", "", blocks=slice(2))


@pytest.mark.thorough
def test_from_a_network_to_its_verdicts(tmp_path, monkeypatch):
    """The tutorial's training runs, and the verdicts are then of the stored result of that training."""
    monkeypatch.chdir(tmp_path)
    names = train_as_in_the_tutorial()
    # Training ends near 0.004, and the best constant output has a loss of 0.42.
    assert names["loss"](names["walker"](names["moves"]), {"position": names["positions"]}).mean() < 0.1
    load_weights(names["walker"], "tutorial")
    verdicts = follow("docs/tutorial-examine.md", "", names, blocks=slice(2, None))["results"].verdicts
    assert list(verdicts) == [f"position_{claim}" for claim in (*CLAIMS, "persistent", "coherent", "lawful")]
    assert {verdicts[f"position_{claim}"]["verdict"] for claim in CLAIMS if claim != "beyond_output"} == {"supported"}


def test_from_capture_to_steering(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verdicts = follow("docs/tutorial-python.md", tiny_folder)["results"].verdicts
    assert (verdicts["x_decodable"]["verdict"], verdicts["x_learned"]["verdict"]) == ("supported", "not supported")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("capture", "examine", "interventions")),
        *(f"docs/{name}.md" for name in ("probes", "saved-probes", "spatial", "studies")),
        *(f"docs/{name}.md" for name in ("study-experiments", "study-subjects")),
        thorough("docs/dynamics.md"),
        thorough("docs/environments.md"),
        thorough("docs/geometry.md"),
        thorough("docs/policies.md"),
        thorough("docs/prompts.md"),
        thorough("docs/reports.md"),
    ],
)
def test_the_python_of_a_guide_runs(page, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    moves, xy = (one[:, :6] for one in walker.walks(120))
    given = {"wp": wp, "net": walker.Walker(), "moves": moves, "xy": xy, "loss": walker.loss}
    assert follow(page, tiny_folder, given, commands=False).keys() - given.keys() - {"__builtins__"}


@pytest.mark.parametrize("module", [wp, analysis], ids=["worldprobe", "analysis"])
def test_every_public_name_has_an_example(module):
    examples_in = doctest.DocTestParser().get_examples
    assert [name for name in module.__all__ if not examples_in(getattr(module, name).__doc__)] == []


MAIN_CALLS = (
    "examine examine_policy probe run spatial probe_dreamer train_dreamer evaluate_dreamer record_episodes "
    "fit_subspace intervene patch capture generate score steer load_model compare sweep"
)


@pytest.mark.parametrize("name", MAIN_CALLS.split())
def test_a_main_call_explains_each_of_its_arguments(name):
    call = getattr(wp, name)
    section = inspect.getdoc(call).partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+): ", section, re.MULTILINE) == list(inspect.signature(call).parameters)


@pytest.mark.parametrize("module", [thorough(wp), analysis], ids=["worldprobe", "analysis"])
def test_the_examples_of_the_public_names_hold(module, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared, runner = follow("docs/api.md", tiny_folder), doctest.DocTestRunner()
    for name in module.__all__:
        text = getattr(module, name).__doc__.replace(MODEL, str(tiny_folder))
        runner.run(doctest.DocTestParser().get_doctest(text, shared, name, None, None))
    assert runner.failures == 0


def test_the_page_on_modules_shows_what_its_code_prints(capsys):
    follow("docs/modules.md", "")
    shown = re.search(r"\n\n((?:    .*\n)+)\nThe result", (ROOT / "docs/modules.md").read_text(encoding="utf-8"))[1]
    assert capsys.readouterr().out.startswith(textwrap.dedent(shown))
