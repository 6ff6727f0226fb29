"""The commands for DreamerV3 agents."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from worldprobe.cli.commands import Command
from worldprobe.cli.options import Device, Preset, words

_EXPERIMENTS = (
    "all; or any of erase, swap, splice, match, drive. Crafter also has paper, history, protocols, neurons, moves, "
    "blocked, starts, players, steer. Other environments have decode, and the dark room paper too."
)

_Checkpoint = Annotated[
    Path | None,
    typer.Argument(
        help="A run folder or a checkpoint, ours or official, or dark-room for the packaged agent of that room.",
        show_default="the Crafter agent in the package",
    ),
]

_Environment = Annotated[
    str | None,
    typer.Option(help="A Gymnasium id, or MODULE:ID if your module registers it.", show_default="the checkpoint's"),
]

app = typer.Typer(help="Train, evaluate and probe DreamerV3 agents.", no_args_is_help=True)


def _overrides(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default="the preset's")


@app.command()
def train(
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="runs/dreamer-ENVIRONMENT-SIZE-PRESET")
    ] = None,
    preset: Annotated[
        str,
        typer.Option(
            help="smoke (seconds), quick (under an hour), long (1.6 million steps, overnight on one core), "
            "paper (the official settings, for a GPU) or room (the dark room, in under an hour)."
        ),
    ] = "quick",
    environment: Annotated[
        str | None,
        typer.Option(
            help="crafter, dark-room (a small test of a map), recall (a small test of memory), or a Gymnasium id "
            "such as MiniGrid-FourRooms-v0.",
            show_default="the preset's, or the checkpoint's",
        ),
    ] = None,
    size: Annotated[str | None, _overrides("1m, 12m, 25m, 50m, 100m, 200m or 400m; or tiny.")] = None,
    steps: Annotated[int | None, _overrides("Steps of the environment. More extend a finished run.")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the maps and every draw.")] = 0,
    device: Device = None,
    batch_size: Annotated[int | None, _overrides("Sequences in an update.")] = None,
    batch_length: Annotated[int | None, _overrides("Steps in a sequence.")] = None,
    train_ratio: Annotated[float | None, _overrides("Replayed steps for each step of the environment.")] = None,
    learning_rate: Annotated[float | None, _overrides("After the warm-up.")] = None,
    entropy_bonus: Annotated[float | None, _overrides("More keeps the policy exploring.")] = None,
    reward_weight: Annotated[float | None, _overrides("Of the reward's loss, where the image's is 1.")] = None,
    replay_gib: Annotated[float | None, _overrides("The most memory for the replay. Old steps leave first.")] = None,
    checkpoint_every: Annotated[int | None, _overrides("Steps between the checkpoints that are kept.")] = None,
    start_from: Annotated[
        Path | None,
        typer.Option(
            help="A run folder or a checkpoint, ours or official, to train further. --steps includes its steps.",
            show_default="new weights",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32 or bfloat16, for the update. The weights stay float32.",
            show_default="bfloat16 on a recent GPU, else float32",
        ),
    ] = None,
) -> None:
    """Train an agent. Run it again to carry on after an interruption."""
    options = dict(locals())
    from worldprobe.dreamer.call import train_dreamer

    folder = train_dreamer(**options)
    print(f"\nTo see how well it plays: worldprobe dreamer evaluate {shlex.quote(str(folder))}")


@app.command()
def evaluate(
    checkpoint: _Checkpoint = None,
    episodes: Annotated[int, typer.Option(help="For the agent, and as many for a random policy.")] = 100,
    seed: Annotated[int, typer.Option(help="Fixes the maps and every draw.")] = 0,
    device: Device = None,
    environment: _Environment = None,
    steps: Annotated[int | None, typer.Option(help="The most in an episode. Without a time limit, 1,000.")] = None,
) -> None:
    """Print an agent's score, return and prediction error on fresh episodes, beside their baselines."""
    options = dict(locals())
    from worldprobe.cli.evaluation import describe_evaluation
    from worldprobe.dreamer.call import evaluate_dreamer

    print(f"\n{describe_evaluation(evaluate_dreamer(**options))}")


@app.command(cls=Command)
def probe(
    checkpoint: _Checkpoint = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/agent-NAME-PRESET-KEY")] = None,
    preset: Preset = "quick",
    policy: Annotated[str, typer.Option(help="Who plays: wander (covers more of the map) or agent.")] = "wander",
    episodes: Annotated[int | None, _overrides("To record. Verdicts need 80 or more.")] = None,
    checkpoints: Annotated[int | None, _overrides("The most of a run's checkpoints to study.")] = None,
    experiments: Annotated[list[str] | None, typer.Option(help=_EXPERIMENTS, show_default="all")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the maps, the splits, the probes and the controls.")] = 0,
    device: Device = None,
    environment: _Environment = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            help="What to read: names in the environment's info, or of its attributes. Separate them with commas.",
            show_default="Crafter's position and time, or the dark room's position",
        ),
    ] = None,
) -> None:
    """Find where an agent keeps space and time. Run it again to resume, or to add experiments."""
    options: dict[str, Any] = locals() | {
        "experiments": words(experiments or ["all"]),
        "targets": targets and words(targets),
    }
    from worldprobe.papers.agent.call import probe_dreamer

    print(f"\n{probe_dreamer(**options)}")
