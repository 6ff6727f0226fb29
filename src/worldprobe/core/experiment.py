"""One part of a study, which is stored and resumed as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from worldprobe.core.context import Context
from worldprobe.core.costs import Costs
from worldprobe.core.log import MeasurementLog


@dataclass(frozen=True)
class Experiment:
    """`run(context, log)` measures. It reads the `datasets` that are named, or any, and has further `costs`.

    `costs` may also be a function of the context.
    `check(context)` may refuse it before any experiment has begun. An experiment of your own is run again at every
    call. A standard one is kept while the string that its check returns stays the same.

    Examples:
        >>> slow = wp.Experiment(wp.decode, costs=wp.Costs(cpu_operations=1e9))
        >>> study = wp.Study("mine", data, experiments={"decode": slow})
    """

    run: Callable[[Context, MeasurementLog], Any]
    datasets: Sequence[str] | None = None
    costs: Costs | Callable[[Context], Costs] = field(default_factory=Costs)
    check: Callable[[Context], Any] | None = None
