"""The command line: arguments, messages and exit codes. The api is imported late, so that --help is instant."""

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from worldprobe.errors import InputError

app = typer.Typer(
    help="Does a neural network hold a linear model of space and time, where, and does it use it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_EXPERIMENTS = (
    "default, paper or all; or any of decode, inverse, orthogonal, compose, objects, wording, binding, steer, edit, "
    "erase, and (not in the default) scenes, dose, steer100. Separate them with commas."
)
_AGENT_EXPERIMENTS = (
    "all; or any of paper, history, protocols, neurons, moves, steer, erase. Separate them with commas."
)

_Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the best present")]
_Checkpoint = Annotated[
    Path | None,
    typer.Argument(help="A run folder or a checkpoint, ours or official.", show_default="the agent in the package"),
]


def _words(values: list[str]) -> list[str]:
    return [word for value in values for word in value.replace(",", " ").split()]


@app.command()
def spatial(
    model: Annotated[str, typer.Option(help="A hub id, or a folder.")] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/spatial-MODEL-PRESET")] = None,
    preset: Annotated[str, typer.Option(help="smoke (seconds), quick (minutes) or paper (its full size).")] = "quick",
    layers: Annotated[
        list[str] | None, typer.Option(help="Such as 9,18,27.", show_default="the paper's depths, scaled")
    ] = None,
    experiments: Annotated[list[str] | None, typer.Option(help=_EXPERIMENTS, show_default="default")] = None,
    controls: Annotated[bool, typer.Option(help="Run the four controls beside the model.")] = True,
    seed: Annotated[int, typer.Option(help="Fixes the split of objects, the probes and the controls.")] = 0,
    device: _Device = None,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16.")] = "float32",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the hub model.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Test a language model for a linear model of space. Run it again to resume, or to add experiments."""
    try:
        numbers = None if layers is None else [int(word) for word in _words(layers)]
    except ValueError:
        raise InputError(f"--layers is {' '.join(layers or [])!r}. Give whole numbers, such as 9,18,27.") from None
    from worldprobe.api.spatial import spatial as run

    results = run(
        model,
        out=out,
        preset=preset,
        layers=numbers,
        experiments=_words(experiments or ["default"]),
        controls=controls,
        seed=seed,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    print(f"\n{results}")


@app.command()
def report(run: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Write a run's report again, from its folder alone."""
    from worldprobe.api.results import write_report

    print(write_report(run))


dreamer = typer.Typer(help="Train, evaluate and probe DreamerV3 agents.", no_args_is_help=True)
app.add_typer(dreamer, name="dreamer")


def _overrides(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default="the preset's")


@dreamer.command()
def train(
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="runs/dreamer-ENVIRONMENT-SIZE-PRESET")
    ] = None,
    preset: Annotated[
        str, typer.Option(help="smoke (seconds), quick (under an hour) or paper (the official settings, for a GPU).")
    ] = "quick",
    environment: Annotated[str, typer.Option(help="crafter, or recall (a small test of memory).")] = "crafter",
    size: Annotated[str | None, _overrides("1m, 12m, 25m, 50m, 100m, 200m or 400m; or tiny.")] = None,
    steps: Annotated[int | None, _overrides("Steps of the environment. More extend a finished run.")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the maps and every draw.")] = 0,
    device: _Device = None,
    batch_size: Annotated[int | None, _overrides("Sequences in an update.")] = None,
    batch_length: Annotated[int | None, _overrides("Steps in a sequence.")] = None,
    train_ratio: Annotated[float | None, _overrides("Replayed steps for each step of the environment.")] = None,
    learning_rate: Annotated[float | None, _overrides("After the warm-up.")] = None,
    entropy_bonus: Annotated[float | None, _overrides("More keeps the policy exploring.")] = None,
    reward_weight: Annotated[float | None, _overrides("Of the reward's loss, where the image's is 1.")] = None,
    replay_gib: Annotated[float | None, _overrides("The most memory for the replay. Old steps leave first.")] = None,
    checkpoint_every: Annotated[int | None, _overrides("Steps between the checkpoints that are kept.")] = None,
) -> None:
    """Train an agent. Run it again to carry on after an interruption."""
    from worldprobe.api.dreamer import train_dreamer

    folder = train_dreamer(
        out=out,
        preset=preset,
        environment=environment,
        size=size,
        steps=steps,
        seed=seed,
        device=device,
        batch_size=batch_size,
        batch_length=batch_length,
        train_ratio=train_ratio,
        learning_rate=learning_rate,
        entropy_bonus=entropy_bonus,
        reward_weight=reward_weight,
        replay_gib=replay_gib,
        checkpoint_every=checkpoint_every,
    )
    print(f"\nTo see how well it plays: worldprobe dreamer evaluate {shlex.quote(str(folder))}")


@dreamer.command()
def evaluate(
    checkpoint: _Checkpoint = None,
    episodes: Annotated[int, typer.Option(help="For the agent, and as many for a random policy.")] = 100,
    seed: Annotated[int, typer.Option(help="Fixes the maps and every draw.")] = 0,
    device: _Device = None,
) -> None:
    """Print an agent's score, return and prediction error on fresh episodes, beside their baselines."""
    from worldprobe.api.dreamer import describe_evaluation, evaluate_dreamer

    print(f"\n{describe_evaluation(evaluate_dreamer(checkpoint, episodes=episodes, seed=seed, device=device))}")


@dreamer.command()
def probe(
    checkpoint: _Checkpoint = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/agent-NAME-PRESET-KEY")] = None,
    preset: Annotated[str, typer.Option(help="smoke (seconds), quick (minutes) or paper (its full size).")] = "quick",
    policy: Annotated[str, typer.Option(help="Who plays: wander (covers more of the map) or agent.")] = "wander",
    episodes: Annotated[int | None, _overrides("To record. Verdicts need 80 or more.")] = None,
    checkpoints: Annotated[int | None, _overrides("The most of a run's checkpoints to study.")] = None,
    experiments: Annotated[list[str] | None, typer.Option(help=_AGENT_EXPERIMENTS, show_default="all")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the maps, the splits, the probes and the controls.")] = 0,
    device: _Device = None,
) -> None:
    """Find where a Crafter agent keeps space and time. Run it again to resume, or to add experiments."""
    from worldprobe.api.agent import probe_dreamer

    results = probe_dreamer(
        checkpoint,
        out=out,
        preset=preset,
        policy=policy,
        episodes=episodes,
        checkpoints=checkpoints,
        experiments=_words(experiments or ["all"]),
        seed=seed,
        device=device,
    )
    print(f"\n{results}")


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("worldprobe")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
