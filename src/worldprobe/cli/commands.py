"""What every command checks of its words before it runs."""

import re
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from worldprobe.errors import InputError

_COMMA_LISTS = ("--layers", "--experiments", "--targets")


class Command(TyperCommand):
    """A command that names the fix where spaces stand in place of a list's commas, as in `--layers 1 2`."""

    allow_extra_args = True

    # Typer's releases differ in the class of `ctx`.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        unexpected = super().parse_args(ctx, args)
        # `probe` takes any further words for targets.
        loose = [*unexpected, *(ctx.params.get("more_targets") or ())]
        # `dreamer probe` takes one for its checkpoint, which a plain word is not unless a file has that name.
        if (checkpoint := str(ctx.params.get("checkpoint") or "")).isidentifier() and not Path(checkpoint).exists():
            loose.append(checkpoint)
        for option, first, second in zip(given, given[1:], given[2:], strict=False):
            if option in _COMMA_LISTS and second in loose:
                joined = re.sub(",+", ",", f"{first},{second}")
                raise InputError(f"{option} takes one word. Separate its values with commas, as in {option} {joined}.")
        if unexpected:
            ctx.fail(f"Got unexpected extra arguments ({' '.join(unexpected)})")
        return unexpected
