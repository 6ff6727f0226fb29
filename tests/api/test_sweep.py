"""Sweeps and split captures, here and on a real Dask scheduler with two worker processes on loopback."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import huggingface_hub
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from filelock import FileLock

import worldprobe as wp
from tests.marks import thorough
from tests.tables import holding, towns
from tests.tiny import save_tiny
from worldprobe.subjects.language import capture
from worldprobe.sweeps import call as sweeping
from worldprobe.sweeps.commits import with_hub_commits
from worldprobe.sweeps.files import read_jobs

OPTIONS = {"preset": "smoke", "experiments": ["decode", "inverse", "binding"], "layers": [2]}


def sweep_file(folder, models, seeds=(0,), study="spatial", options=OPTIONS):
    lines = [f'study = "{study}"', f"models = {json.dumps(list(map(str, models)))}", f"seeds = {list(seeds)}"]
    lines += ["threads = 1", "[options]", *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    (folder / "sweep.toml").write_text("\n".join(lines))
    return folder / "sweep.toml"


@pytest.fixture(scope="module")
def cluster():
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),  # It samples even an idle worker.
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as started,
    ):
        yield started


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.thorough
def test_a_cluster_gives_the_local_measurements_though_a_worker_is_killed(cluster, tiny_folder, tmp_path, one_thread):
    file, out = sweep_file(tmp_path, [tiny_folder, "./missing"], seeds=[0, 1]), tmp_path / "out"
    with ThreadPoolExecutor(1) as pool, Client(cluster, set_as_default=False) as client:
        workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
        running = pool.submit(wp.sweep, file, scheduler=cluster.scheduler_address, out=out)
        while not (begun := next(out.glob("*/activations/*/shard-*"), None)):
            assert not running.done(), running.result()
            time.sleep(0.01)
        job = begun.parents[2]
        (victim,) = [one for one in workers if any(job.name in opened.path for opened in one.open_files())]
        victim.kill()
        assert not (job / "report.html").exists()
        done = running.result()

    assert (out / "jobs" / f"{job.name}.log").read_text().count("Studying") == 2
    assert len(done.failures) == 2
    assert all("no folder ./missing" in cause for cause in done.failures.values())
    for seed, path in enumerate(done.runs.values()):
        local = wp.spatial(tiny_folder, seed=seed, out=tmp_path / f"local{seed}", **OPTIONS)
        assert (path / "measurements.csv").read_bytes() == (local.path / "measurements.csv").read_bytes()
    assert done.comparison.table["label"].unique().tolist() == ["tiny, seed 0", "tiny, seed 1"]


@pytest.mark.thorough
def test_a_worker_runs_a_job_and_its_result_comes_back(cluster, tmp_path):
    table = towns(100)
    table.to_csv(tmp_path / "towns.csv")
    np.save(tmp_path / "states.npy", holding(table["size"]))
    file = tmp_path / "sweep.toml"
    file.write_text('study = "probe"\n[options]\ntable = "towns.csv"\ntarget = "size"\nactivations = "states.npy"')
    (folder,) = wp.sweep(file, scheduler=cluster.scheduler_address, out=tmp_path / "out").runs.values()
    local = wp.probe(tmp_path / "towns.csv", target="size", activations=tmp_path / "states.npy", out=tmp_path / "local")
    pd.testing.assert_frame_equal(wp.load_run(folder).measurements, local.measurements, atol=1e-4)


@pytest.mark.parametrize("where", ["here", thorough("on a worker")])
@pytest.mark.thorough
def test_a_job_ends_with_its_killed_sweep(where, request, tmp_path):
    random = np.random.default_rng(0)
    pd.DataFrame({"y": random.normal(size=200)}).to_csv(tmp_path / "table.csv", index=False)
    # With so many layers, the job is far from done when its sweep is killed.
    np.save(tmp_path / "layers.npy", random.normal(size=(200, 300, 8)))
    file, out = tmp_path / "sweep.toml", tmp_path / "out"
    file.write_text('study = "probe"\n[options]\ntable = "table.csv"\ntarget = "y"\nactivations = "layers.npy"')
    command = [sys.executable, "-m", "worldprobe", "sweep", file, "--out", out]
    if where == "on a worker":
        command += ["--scheduler", request.getfixturevalue("cluster").scheduler_address]
    with subprocess.Popen(command) as sweep:
        while not (record := next(out.glob("*/run.json"), None)):
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.kill()
    with FileLock(record.with_name(".worldprobe.lock")):
        assert not record.with_name("report.html").exists()


@pytest.mark.thorough
def test_a_capture_split_among_workers_is_the_local_one(cluster, tiny_folder, tmp_path, monkeypatch, one_thread):
    monkeypatch.setattr(capture, "_SHARD_BYTES", 40 * 4 * 32)
    options = {"text": "name", "template": "The town of {name}", "target": "size", "model": tiny_folder, "layers": 3}
    local = wp.probe(towns(200), out=tmp_path / "local", **options)
    computed_here, compute = [], capture.compute_here
    monkeypatch.setattr(capture, "compute_here", lambda *job: computed_here.append(job) or compute(*job))
    split = wp.probe(towns(200), out=tmp_path / "split", scheduler=cluster.scheduler_address, **options)
    assert not computed_here
    assert len(list(split.path.glob("activations/untrained-*/shard-*"))) == 5
    pd.testing.assert_frame_equal(split.measurements, local.measurements)


@pytest.mark.thorough
def test_workers_with_other_weights_are_refused(cluster, tmp_path):
    lm = wp.load_model(save_tiny(tmp_path / "model"))
    save_tiny(tmp_path / "other", seed=1).joinpath("model.safetensors").replace(
        tmp_path / "model" / "model.safetensors"
    )
    with pytest.raises(wp.InputError, match="other weights"):
        wp.capture(lm, ["The cup"], out=tmp_path / "capture", scheduler=cluster.scheduler_address)


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_local_sweep_does_only_what_is_missing(tiny_folder, tmp_path, monkeypatch):
    towns(40).to_csv(tmp_path / "towns.csv")
    options = {"table": "towns.csv", "text": "name", "target": "size", "layers": [1], "controls": False}
    first = wp.sweep(sweep_file(tmp_path, [tiny_folder], study="probe", options=options), out=tmp_path / "out")
    assert (len(first.runs), first.failures) == (1, {})

    asked = []
    monkeypatch.setattr(sweeping, "run_apart", lambda job, _: asked.append(job.arguments["seed"]) or OSError("Killed."))
    file = sweep_file(tmp_path, [tiny_folder], [0, 1], "probe", options)
    second = wp.sweep(file, out=tmp_path / "out")
    assert (asked, second.runs, list(second.failures.values())) == ([1], first.runs, ["Killed."])
    assert "Failed: tiny-seed1" in repr(second)
    towns(41).to_csv(tmp_path / "towns.csv")
    wp.sweep(file, out=tmp_path / "out")
    assert asked == [1, 0, 1]


def test_a_job_is_out_of_date_once_its_models_branch_has_moved(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)

    def key_at(commit):
        shutil.copytree(tiny_folder, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return with_hub_commits(read_jobs(sweep_file(tmp_path, ["someone/tiny"])))[0].key

    assert key_at("a" * 40) == key_at("a" * 40) != key_at("b" * 40)


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_job_of_ones_own_file_notices_a_change_in_what_that_file_reads(tmp_path):
    (tmp_path / "study.py").write_text(
        f"""
import pathlib, torch, worldprobe as wp

def own(context, log):
    log.add_value("read", float(pathlib.Path({str(tmp_path / "number.txt")!r}).read_text()), 1)

def examination():
    inputs, network = torch.randn(60, 3), torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    return dict(network=network, inputs=inputs, truth=dict(x=inputs[:, 0]), further=dict(own=own), experiments="own")
"""
    )
    (tmp_path / "sweep.toml").write_text('study = "study.py"')
    for number in (1, 2):
        (tmp_path / "number.txt").write_text(str(number))
        (run,) = wp.sweep(tmp_path / "sweep.toml", out=tmp_path / "sweep").runs.values()
        assert wp.load_run(run).measurements["value"].tolist() == [number]


def test_models_revisions_and_seeds_are_crossed(tmp_path):
    (tmp_path / "s.toml").write_text(
        'study = "spatial"\nmodels = ["a/m", "b/m", { name = "c/n", revisions = ["x"] }]\n'
        'revisions = ["step1", "step2"]\nseeds = [0, 1]'
    )
    jobs = read_jobs(tmp_path / "s.toml")
    subjects = [("a/m", "step1"), ("a/m", "step2"), ("b/m", "step1"), ("b/m", "step2"), ("c/n", "x")]
    assert [tuple(job.arguments.values()) for job in jobs] == [(*one, seed) for one in subjects for seed in (0, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('study = "spacial"', "Did you mean spatial?"),
        ('study = "spatial"\nmodel = ["a"]', "Did you mean models?"),
        ('study = "spatial"\nmodels = "a"', "a list"),
        ('study = "spatial"\ncheckpoints = ["a"]', "does not apply"),
        ('study = "spatial"\n[options]\npresets = "quick"', "Did you mean preset?"),
        ('study = "probe"', "options has no table"),
    ],
)
def test_a_slip_in_the_file_is_refused_before_any_job(tmp_path, content, message):
    (tmp_path / "s.toml").write_text(content)
    with pytest.raises(wp.InputError, match=message):
        wp.sweep(tmp_path / "s.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_runs_that_asked_another_question_are_named(smoke_run, table_run, tmp_path):
    def changed(copy, section, **values):
        folder = shutil.copytree(smoke_run, tmp_path / copy, ignore=shutil.ignore_patterns("activations"))
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | {section: record[section] | values}))
        return folder

    runs = [
        table_run,
        smoke_run,
        changed("big", "model", name="=big-step3k"),
        changed("full", "settings", preset="paper"),
    ]
    compared = wp.compare([*runs, tmp_path / "nowhere"], out=tmp_path / "out")
    assert compared.left_out[str(table_run)] == "Its study is table, and that of the others spatial."
    assert compared.left_out[str(tmp_path / "full")] == "Its preset is paper, and that of the others smoke."
    assert "missing" in compared.left_out[str(tmp_path / "nowhere")]
    table = pd.read_csv(compared.path / "comparison.csv").query("claim == 'bound'")
    assert table["label"].unique().tolist() == ["tiny", "'=big-step3k"]
    assert table["step"].tolist()[-1] == 3000
    wanted = [one["effect"] for one in wp.load_run(smoke_run).verdicts["bound"]["comparisons"]]
    assert table["effect"].tolist() == pytest.approx(wanted * 2, abs=1e-6)


@pytest.mark.usefixtures("jobs_in_this_process")
def test_the_same_sweep_mends_a_job_whose_table_changed_or_whose_run_is_damaged(tmp_path):
    table, out = towns(200), tmp_path / "out"
    np.save(tmp_path / "states.npy", holding(table["size"]))
    (file := tmp_path / "sweep.toml").write_text(
        'study = "probe"\n[options]\ntable = "towns.csv"\ntarget = "size"\nactivations = "states.npy"'
    )

    def swept():
        (folder,) = wp.sweep(file, out=out).runs.values()
        return wp.load_run(folder)

    table.to_csv(tmp_path / "towns.csv")
    first = swept()
    (first.path / "directions.safetensors").write_bytes(b"cut")
    assert swept().directions
    table.assign(size=table["size"][::-1].to_numpy()).to_csv(tmp_path / "towns.csv")
    assert swept().verdicts["size_decodable"]["verdict"] != first.verdicts["size_decodable"]["verdict"] == "supported"
    assert wp.load_run(next(out.glob("replaced/*"))).verdicts == first.verdicts


def test_runs_on_the_same_test_rows_compare_under_given_names(tiny_folder, tmp_path):
    table = towns(120)
    runs = {
        "a model": wp.probe(table, model=tiny_folder, text="name", target="size", layers=[1], out=tmp_path / "model"),
        "arrays": wp.probe(
            table, activations=holding(table["size"]), text="name", target="size", out=tmp_path / "given"
        ),
        "other rows": wp.probe(
            table[:90], activations=holding(table["size"][:90]), target="size", out=tmp_path / "few"
        ),
    }
    compared = wp.compare({name: run.path for name, run in runs.items()}, out=tmp_path / "out")
    assert compared.table["label"].unique().tolist() == ["a model", "arrays"]
    assert list(compared.left_out) == [str(tmp_path / "few")]
