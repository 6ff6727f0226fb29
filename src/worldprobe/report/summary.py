"""The report in plain words."""

from worldprobe.runs.folder import Run


def summary_text(run: Run) -> str:
    return "\n".join(f"{k}: {v['verdict']}. {v['sentence']}" for k, v in run.record["verdicts"].items())
