"""An agent's evaluation, for a terminal."""

import pandas as pd


def describe_evaluation(measurements: pd.DataFrame) -> str:
    """The table as text: a line for each figure, with the model beside its baselines."""
    blocks = []
    for _, block in measurements.groupby(["experiment", measurements["metric"] == "success"], sort=False):
        digits = 4 if block["metric"].iloc[0] == "mse" else 2
        cells: dict[str, dict[str, str]] = {}
        for row in block.itertuples():
            label = {"success": row.item, "mse": f"pixel error, {row.item}"}.get(row.metric, row.metric)
            text = f"{row.value:.{digits}f} [{row.low:.{digits}f}, {row.high:.{digits}f}]"
            cells.setdefault(row.condition, {})[label] = text
        blocks.append(pd.DataFrame(cells).to_string())
    return "\n\n".join([*blocks, "Brackets hold 95% intervals over episodes."])
