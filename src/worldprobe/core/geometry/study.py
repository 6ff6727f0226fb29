"""The experiments and claims about a code's shape, and about whether it holds elsewhere."""

from collections.abc import Collection, Mapping
from functools import partial

from worldprobe.core.claims import Claim, Evidence
from worldprobe.core.context import Context, targets_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.experiment import Experiment
from worldprobe.core.geometry.angles import measure_angles
from worldprobe.core.geometry.conditions import measure_conditions
from worldprobe.core.geometry.harmonics import circles_found, spectrum
from worldprobe.core.geometry.over_steps import measure_steps
from worldprobe.core.geometry.shape import measure_shape
from worldprobe.core.geometry.tuning import tuning
from worldprobe.core.geometry.values import FewValues
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.estimates import shape_costs, transfer_costs
from worldprobe.core.standard.step_choice import judged_scan
from worldprobe.core.targets import Target
from worldprobe.errors import listed

_RULE = 1


def shape(context: Context, log: MeasurementLog) -> dict[str, Evidence]:
    found = {}
    for name in targets_of(context):
        scan = judged_scan(context, context.model, name)
        if scan.target.kind == "angle":
            here = log.under(site=scan.site, **context.model.labels)
            for harmonic, score in spectrum(scan).items():
                here.add("r2", score, name, variant="harmonics", harmonic=harmonic)
            used = list(circles_found(context, name).harmonics)
            here.plot_data("circles", target=name, site=str(scan.site), harmonics=used)
        if FewValues.of(scan.target):
            found[name] = measure_shape(context, name, log)
    measure_angles(context, log)
    return found


def transfer(across: Mapping[str, Target], context: Context, log: MeasurementLog) -> dict[str, Evidence]:
    for name in targets_of(context):
        measure_steps(context, name, log)
    return {name: measure_conditions(context, name, across, log) for name in targets_of(context) if across}


def _evidence(target: str, context: Context) -> Evidence:
    return context.outcome[target]


def geometry_of(
    examples: Dataset, across: Mapping[str, Target], taken: Collection[str]
) -> tuple[dict[str, Experiment], dict[str, Claim]]:
    """`across` holds the conditions, as checked. An experiment gives way to a user's own whose name is `taken`."""
    experiments = {"shape": Experiment(shape, costs=shape_costs), "tuning": Experiment(tuning)}
    if across or examples.mask is not None:
        experiments["transfer"] = Experiment(partial(transfer, across), costs=partial(transfer_costs, len(across)))

    def claim(statement: str, target: str, experiment: str) -> Claim:
        lacks = f"the standard experiment {experiment}, whose name one of your own has taken"
        return Claim(
            statement, partial(_evidence, target), experiment, lacks=lacks if experiment in taken else None, rule=_RULE
        )

    claims = {}
    for name, target in examples.truth.items():
        if FewValues.of(examples.by_step(targets=[name]).truth[name] if target.per_step else target):
            frame = "circle" if target.kind == "angle" else "line"
            statement = f"Values of {name} that the probe never saw are put in their places on a {frame}."
            claims[f"{name}_ordered"] = claim(statement, name, "shape")
        if across:
            statement = f"A probe of {name} carries over from one {listed(across).replace(' and ', ' or ')} to another."
            claims[f"{name}_general"] = claim(statement, name, "transfer")
    return experiments, claims
