"""A paragraph of methods that states the run's own splits, controls and rules, with what to cite."""

from collections.abc import Sequence

from worldprobe.report.prose import listed
from worldprobe.report.view import RunView


def methods_paragraph(view: RunView, splits: str, citations: Sequence[str]) -> str:
    """`splits` is a sentence of the study's own."""
    record, scans = view.record, view.scans()
    sentences = [splits]
    if scans:
        sites = max(len(scan.rows.where(condition="model").distinct("site")) for scan in scans)
        sentences.append(
            f"Linear probes were fitted at {sites} {'site' if sites == 1 else 'sites'}. Their penalties and the best "
            "site were chosen on the validation data, and every reported score is on the test data."
        )
    rows = [row for scan in scans for row in scan.rows]
    if controls := list(dict.fromkeys(filter(None, (view.controls.rival(row["condition"]) for row in rows)))):
        sentences.append(f"The same probes were fitted to these controls: {listed(controls, 'and')}.")
    if rules := [_rule(name, verdict) for name, verdict in record["verdicts"].items() if "comparisons" in verdict]:
        sentences.append(
            "A claim counted as supported when the one-sided 99% jackknife bound on each of its leads exceeded the "
            f"smallest lead that counts, and as not supported when one lay wholly below it: {'; '.join(rules)}."
        )
    version = record["versions"].get("worldprobe", "")
    tool = f"The analysis used worldprobe {version}".strip()
    sentences.append(
        f"{tool}, with seed {record['seed']}. Please cite it{''.join(f', and {one}' for one in citations)}."
    )
    return " ".join(filter(None, sentences))


def _rule(name: str, verdict: dict) -> str:
    first = verdict["comparisons"][0]
    return f"{name.replace('_', ' ')} (rule {verdict.get('rule', 1)}), {first['smallest']:g} over {first['comparator']}"
