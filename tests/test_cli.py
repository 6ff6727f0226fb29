import logging
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import worldprobe as wp
from tests.processes import heed_ctrl_c
from tests.tables import towns
from worldprobe.cli import main
from worldprobe.papers.spatial.study import EXPERIMENTS


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs in this process, and returns the exit status, standard output and standard error."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["worldprobe", *map(str, words)])
        monkeypatch.setattr(logging.getLogger("worldprobe"), "handlers", [])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_help_loads_no_pytorch_and_names_every_experiment():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "worldprobe", "spatial", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "typer" in done.stderr
    assert "torch" not in done.stderr
    assert [name for name in EXPERIMENTS if name not in done.stdout] == []


def test_every_public_name_can_be_imported():
    assert [name for name in wp.__all__ if getattr(wp, name).__name__ != name] == []


def test_a_study_ends_with_its_summary_and_gives_a_command_that_works(command, tiny_folder, tmp_path):
    out = tmp_path / "my run"
    options = ["--model", tiny_folder, "--preset", "smoke", "--out", out]
    status, printed, _ = command("spatial", *options, "--layers", "1, 3", "--experiments", "inverse,orthogonal")
    assert status == 0
    assert printed.strip() == repr(wp.load_run(out))
    assert wp.load_run(out).settings["layers"] == [1, 3]

    assert command(*shlex.split(wp.load_run(out).verdicts["relational"]["command"])[1:])[0] == 0
    assert wp.load_run(out).verdicts["relational"]["verdict"] != "not run"


def test_an_official_checkpoint_is_probed_and_gives_a_command_that_works(command, official_run, tmp_path):
    out = tmp_path / "my run"
    options = ["--preset", "smoke", "--policy", "agent", "--experiments", "moves", "--out", out]
    status, printed, _ = command("dreamer", "probe", official_run, *options)
    assert (status, printed.strip()) == (0, repr(wp.load_run(out)))

    assert command(*shlex.split(wp.load_run(out).verdicts["position_causal"]["command"])[1:])[0] == 0
    assert wp.load_run(out).verdicts["position_causal"]["verdict"] == "inconclusive"


def test_targets_may_follow_one_option_and_a_saved_probe_reads_a_new_file(command, tiny_folder, tmp_path):
    towns(40).to_csv(tmp_path / "towns.csv", index=False)
    options = ["--text", "NAME", "--target", "lat", "lon", "size,founded", "--layers", "1", "--no-controls"]
    assert command("probe", tmp_path / "towns.csv", *options, "--model", tiny_folder, "--out", tmp_path / "run")[0] == 0
    assert list(wp.load_probe(tmp_path / "run").sites) == ["place", "size", "founded"]

    (tmp_path / "new.csv").write_text("name\n=1+1\nLeeds\n")
    status, printed, _ = command("predict", tmp_path / "run", tmp_path / "new.csv")
    assert status == 0
    assert [line.split(",")[:2] for line in printed.splitlines()] == [["row", "text"], ["1", "'=1+1"], ["2", "Leeds"]]
    assert command("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "new.csv")[0] == 2
    assert (tmp_path / "new.csv").read_text() == "name\n=1+1\nLeeds\n"


def test_a_report_is_made_again_without_the_activations(command, smoke_run, tmp_path):
    folder = shutil.copytree(smoke_run, tmp_path / "run", ignore=shutil.ignore_patterns("activations", "report.html"))
    assert command("report", folder)[0] == 0
    assert (folder / "report.html").read_bytes() == (smoke_run / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["spatial", "--layers", "nine"], "whole numbers"),
        (["spatial", "--layers", "1", "2"], "with commas, as in --layers 1,2."),
        (["spatial", "--experiments=decode,", "inverse"], "as in --experiments decode,inverse."),
        (["probe", "towns.csv", "--target", "lat", "lon", "--layers", "1", "2"], "as in --layers 1,2."),
        (["dreamer", "probe", "--experiments", "paper", "history"], "as in --experiments paper,history."),
        (["dreamer", "probe", "--experiments", "paper", "runs/nowhere"], "runs/nowhere"),
        (["probe", "--layers", "1", "nowhere.csv", "--text", "name", "--target", "size"], "no file nowhere.csv"),
        (["compare", "one", "other", "--name", "a", "--name", "a", "--name", "b"], "once for each"),
        (["spatial", "--model", "./nowhere"], "no folder ./nowhere"),
        (["spatial", "--relations", "compas"], "Did you mean compass?"),
        (["spatial", "--relations", "time", "--experiments", "inverse"], "two axes or more"),
        (["probe", "nowhere.csv", "--text", "name", "--target", "size"], "no file nowhere.csv"),
        (["probe", "nowhere.csv", "--target", "size"], "--text"),
        (["predict", "nowhere", "new.csv"], "not a saved probe"),
        (["sweep", "nowhere.toml"], "Cannot read nowhere.toml"),
        (["compare", "nowhere"], "nowhere"),
        (["report", "nowhere"], "nowhere"),
        (["dreamer", "train", "--size", "3m"], "no size '3m'"),
        (["dreamer", "evaluate", "nowhere"], "There is no nowhere"),
        (["dreamer", "probe", "nowhere"], "There is no nowhere"),
        (["dreamer", "probe", "--policy", "random"], "no policy 'random'"),
        (["dreamer", "probe", "--episodes", "3"], "6 or more"),
        (["dreamer", "probe", "--experiments", "neuron"], "Did you mean neurons?"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(command, words, message):
    status, printed, error = command(*words)
    assert (status, printed) == (2, "")
    assert error.startswith("Error: ")
    assert message in error
    assert error.count("\n") == 1


def test_a_stray_word_is_refused(command):
    status, _, error = command("report", "one", "other")
    assert status == 2
    assert "unexpected extra" in error


@pytest.mark.thorough
def test_ctrl_c_exits_with_130_and_no_traceback(tiny_folder, tmp_path):
    words = [sys.executable, "-m", "worldprobe", "spatial", "--model", tiny_folder, "--out", tmp_path / "run"]
    words += ["--preset", "smoke"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        assert any(line.startswith("[1/") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
