"""Which runs asked the same question, and what to call each."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path, PurePath
from typing import Any

from worldprobe.report.figures import figures_of
from worldprobe.report.provenance import ContentKey
from worldprobe.report.styles import PALETTE, SHAPES, Series
from worldprobe.store.files import readable
from worldprobe.store.folder import Run


@dataclass(frozen=True, eq=False)
class ComparedRun:
    run: Run
    series: Series

    @property
    def label(self) -> str:
        return self.series.name

    @property
    def parameters(self) -> int | None:
        return self.run.record["model"].get("parameters")

    @property
    def step(self) -> int | None:
        """Of training: the one that was given, an agent's newest, or the number in a name such as step1000."""
        model = self.run.record["model"]
        settings = self.run.record["settings"]
        if "steps" in model:
            return model["steps"][-1]
        if isinstance(settings.get("checkpoint"), int):
            return settings["checkpoint"]
        named = step_in(settings.get("revision") or PurePath(model["name"]).name)
        return step_in(self.run.path.name) if named is None else named


def step_in(name: str) -> int | None:
    named = re.search(r"(?:step|checkpoint|ckpt|epoch|iter)s?[-_=]?(\d+)(k?)", name, re.IGNORECASE)
    return int(named[1]) * (1000 if named[2] else 1) if named else None


@dataclass(frozen=True)
class RunSet:
    compared: list[ComparedRun]
    left_out: dict[str, str]

    @property
    def study(self) -> str:
        return self.compared[0].run.record["study"]

    def over_training(self) -> dict[ComparedRun, Series]:
        """Runs on checkpoints of one network, with one seed, share a series, and so make one curve."""
        families: dict[tuple, list[ComparedRun]] = defaultdict(list)
        for member in self.compared:
            record = member.run.record
            # An agent's run has several checkpoints of its own.
            name = member.label if "steps" in record["model"] else re.sub(r"\d+", "", record["model"]["name"])
            families[name, member.parameters, record["seed"]].append(member)
        looks: dict[ComparedRun, Series] = {}
        for (*_, seed), members in families.items():
            name = PurePath(members[0].run.record["model"]["name"] or "").name
            shared = replace(members[0].series, name=name if len(families) == 1 else f"{name}, seed {seed}")
            is_one_curve = len({member.step for member in members}) == len(members) > 1
            looks |= {member: shared if is_one_curve else member.series for member in members}
        return looks


def _terms(run: Run) -> dict[str, Any]:
    return {"study": run.record["study"]} | figures_of(run).terms(run)


def _labels(runs: Sequence[Run]) -> list[str]:
    """The subject's name, and as much else as it takes to tell the runs apart."""
    labels = [PurePath(run.record["model"]["name"] or "The agent in the package").name for run in runs]
    for detail in (
        lambda run: run.record["settings"].get("revision"),
        lambda run: isinstance(step := run.record["settings"].get("checkpoint"), int) and f"step {step:,}",
        lambda run: f"seed {run.record['seed']}",
        lambda run: run.record["settings"].get("dtype"),
        lambda run: str(run.path),
    ):
        pairs = [(label, detail(run)) for label, run in zip(labels, runs, strict=True)]
        kinds = Counter(label for label, _ in set(pairs))
        labels = [f"{label}, {own}" if own and kinds[label] > 1 else label for label, own in pairs]
    return [readable(label) for label in labels]


def comparable_runs(runs: Sequence[Run], names: Mapping[Path, str], unreadable: Mapping[str, str]) -> RunSet:
    """The largest set that asked one question, or that was tested on the same rows. `names` are the user's own."""
    terms = [_terms(run) for run in runs]
    tested = [figures_of(run).test_rows(run) for run in runs]

    def alike(one: int) -> list[int]:
        return [at for at in range(len(runs)) if terms[at] == terms[one] or tested[at] == (tested[one] or "")]

    centre = max(range(len(runs)), key=lambda one: len(alike(one)))
    kept = [runs[at] for at in alike(centre)]
    usual = terms[centre]
    left_out = dict(unreadable)
    for at in set(range(len(runs))) - set(alike(centre)):
        # Two runs of one study need not have the same terms: only some agent runs name their targets.
        name = next(name for name in usual | terms[at] if terms[at].get(name) != usual.get(name))
        own, theirs = (one.get(name, "not given") for one in (terms[at], usual))
        if isinstance(own, ContentKey):
            reason = f"Its {name} differ from those of the others. Run it on the same data."
        else:
            reason = f"Its {name} is {own}, and that of the others {theirs}."
        left_out[str(runs[at].path)] = reason
    looks = zip(kept, _labels(kept), cycle(PALETTE), cycle(SHAPES))
    compared = [
        ComparedRun(run, Series(names.get(run.path, label), colour, symbol, meaning=readable(str(run.path))))
        for run, label, colour, symbol in looks
    ]
    return RunSet(compared, left_out)
