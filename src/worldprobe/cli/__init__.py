"""The command line: arguments, messages and exit codes. The calls are imported late, so that --help is instant."""

import io
import logging
import os
import sys

import typer

from worldprobe.cli import dreamer, runs, spatial, table
from worldprobe.cli.commands import Command
from worldprobe.errors import InputError, on_command_line

app = typer.Typer(
    help="Does a neural network hold a linear model of space and time, where, and does it use it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (spatial.spatial, table.probe, table.predict, runs.run, runs.sweep, runs.compare, runs.report):
    app.command(cls=Command)(command)
app.add_typer(dreamer.app, name="dreamer")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show a user's text.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("worldprobe")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    spelling = on_command_line.set(True)
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        on_command_line.reset(spelling)
