"""Other runs, made from the smoke run without computing anything."""

import copy
from dataclasses import replace

CONTROLS = ["untrained", "embeddings", "antonyms", "shuffled"]


def _kept(run, keep):
    exhibits = {name: table[keep(table)] for name, table in run.exhibits.items()}
    measurements = run.measurements[keep(run.measurements)].reset_index(drop=True)
    exhibits = {name: table for name, table in exhibits.items() if len(table)}
    return replace(run, record=copy.deepcopy(run.record), measurements=measurements, exhibits=exhibits)


def not_run(verdict):
    command = f"worldprobe spatial --model {'some/' * 20}model --experiments {verdict['experiment']}"
    kept = {name: verdict[name] for name in ("claim", "experiment")}
    return kept | {"verdict": "not run", "sentence": "This needs another experiment.", "command": command}


def with_verdicts(run, verdicts):
    changed = {
        name: not_run(old) if verdict == "not run" else old | {"verdict": verdict}
        for (name, old), verdict in zip(run.record["verdicts"].items(), verdicts, strict=True)
    }
    return replace(run, record=run.record | {"verdicts": changed})


def only(run, *experiments):
    run = _kept(run, lambda table: table["experiment"].isin(experiments))
    run.record["experiments"] = list(experiments)
    verdicts = run.record["verdicts"].values()
    return with_verdicts(run, [one["verdict"] if one["experiment"] in experiments else "not run" for one in verdicts])


def without_intervals(run):
    return replace(run, measurements=run.measurements.assign(low=float("nan"), high=float("nan")))


def bare(run):
    """No controls, no intervals, and one layer."""
    run = _kept(run, lambda table: ~table.reindex(columns=["condition"])["condition"].isin(CONTROLS))
    run.record["settings"] |= {"controls": False, "layers": run.record["settings"]["layers"][:1]}
    return without_intervals(run)
