"""The command for the spatial study."""

from pathlib import Path
from typing import Annotated, Any

import typer

from worldprobe.api import DEFAULT_MODEL
from worldprobe.cli.options import Controls, Device, DeviceMap, Dtype, Preset, Revision, Trust, words
from worldprobe.errors import InputError

_EXPERIMENTS = (
    "default, paper or all; or any of decode, inverse, orthogonal, compose, objects, wording, binding, steer, edit, "
    "erase, and (not in the default) scenes, trace, align, readings, steer_every, dose, steer100, further. "
    "Separate them with commas."
)


def spatial(
    model: Annotated[str, typer.Option(help="A hub id, or a folder.")] = DEFAULT_MODEL,
    relations: Annotated[str, typer.Option(help="space, compass, time, or a TOML file of your own.")] = "space",
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/spatial-MODEL-PRESET")] = None,
    preset: Preset = "quick",
    layers: Annotated[
        list[str] | None, typer.Option(help="Such as 9,18,27.", show_default="the paper's depths, scaled")
    ] = None,
    experiments: Annotated[list[str] | None, typer.Option(help=_EXPERIMENTS, show_default="default")] = None,
    controls: Controls = True,
    seed: Annotated[int, typer.Option(help="Fixes the split of objects, the probes and the controls.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Test a language model for a linear model of space. Run it again to resume, or to add experiments."""
    options: dict[str, Any] = locals() | {"experiments": words(experiments or ["default"])}
    try:
        options["layers"] = None if layers is None else [int(word) for word in words(layers)]
    except ValueError:
        raise InputError(f"--layers is {' '.join(layers or [])!r}. Give whole numbers, such as 9,18,27.") from None
    from worldprobe.papers.spatial.call import spatial as run

    print(f"\n{run(**options)}")
