"""Options that several commands share."""

from typing import Annotated

import typer

Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps.", show_default="cuda if present, else cpu")]
DeviceMap = Annotated[str | None, typer.Option(help="auto shards the model over all GPUs, and then the CPU.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16, float16 or float64.", show_default="float32")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the hub model.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Preset = Annotated[str, typer.Option(help="smoke (seconds), quick (minutes) or paper (its full size).")]
Controls = Annotated[bool, typer.Option(help="Run the controls beside the model.")]


def words(values: list[str]) -> list[str]:
    return [word for value in values for word in value.replace(",", " ").split()]
