"""The causal test's steering, towards night. Does night fall in what the agent then imagines?"""

from functools import partial

import torch
from torch import Tensor

from worldprobe.core.causal.edits import Editor
from worldprobe.core.causal.own_part import OwnPart, slopes
from worldprobe.core.causal.trial import CausalTest, TestedEdit
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.papers.agent.experiments.conditions import AgentContext, sample_rows, truth
from worldprobe.papers.agent.experiments.dreams import Dream, DreamCases, Dreams, draw_moments
from worldprobe.papers.agent.experiments.pictures import png

STRENGTHS = (0.25, 0.5, 1.0, 2.0)
STEPS = (1, 3, 5, 10, 15)
# The score leaves out the first steps, so that the steering has to last.
_SCORED = slice(2, None)
_DAYTIME = 0.1  # The most darkness at a start.
_STARTS = 2
_STRIPS = 3
_REAL_FRAMES = 2_000


class _Darkening(DreamCases):
    """The `EditKind` that moves the darkness of the starts `by_day` (N,), at `strength` 1 from noon's to midnight's.

    Its effect is the fall in brightness. At stake is the `nightfall`, which is that fall in real frames.
    """

    metric = "darkening"
    control_words = "the darkest random edit"

    def __init__(self, data: Dataset, by_day: Tensor, nightfall: float, strength: float = 1) -> None:
        super().__init__(data, by_day)
        self.nightfall = nightfall
        self._strength = strength

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        darkness = part.data.truth[part.name].encoded
        return self._strength * slopes(darkness[part.fitted], part.values[part.fitted]).float().expand(len(rows), -1)

    def losses(self, outputs: Dream, split: str, cases: Tensor) -> Tensor:
        """(steps, b): the brightness of each frame."""
        return outputs.frames.flatten(2).mean(dim=2).T

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return (unedited - edited)[_SCORED].mean(dim=0)

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        return torch.full((len(self.examples(split)),), self.nightfall)


def _real_nightfall(context: AgentContext) -> float:
    rows = sample_rows(context.model.dataset().train, _REAL_FRAMES, context.seed, "brightness").nonzero()[:, 0]
    brightness = (context.model.dataset().inputs.images(rows) / 255).flatten(1).mean(1)
    covariance = torch.stack([truth(context, "darkness")[rows, 0], brightness]).cov()
    return -float(covariance[0, 1] / covariance[0, 0])


@torch.no_grad()
def run(context: AgentContext, log: MeasurementLog) -> dict[Condition, dict[str, Evidence]]:
    """The edits are fitted at all hours, and are made by day."""
    recorded = context.model.dataset()
    darkness = truth(context, "darkness")
    nightfall = _real_nightfall(context)
    by_day = draw_moments(recorded, darkness[:, 0] < _DAYTIME, STEPS[-1], _STARTS)
    moments = torch.cat([by_day, draw_moments(recorded, ~recorded.test, STEPS[-1])]).unique()
    targets = {"time": darkness[moments], "position": truth(context, "position")[moments]}
    outcomes = {}
    for model in context.models:
        dreams = Dreams(model, moments, STEPS)
        here = log.under(**model.labels, split="episodes")
        dreaming = dreams.context(targets)
        darkening = partial(_Darkening, dreaming.model.dataset(), torch.isin(moments, by_day), nightfall)
        found = CausalTest(dreaming, OwnPart.of(dreaming, "time"), darkening()).outcome(here)
        found.edit.save_directions(here, "night")
        here = here.under(variant="held" if found.edit.part.by_step else "once", site=found.edit.site)
        here = here.under(strength=1.0)
        _log_steps(found, nightfall, here)
        for strength in STRENGTHS:
            _log_dose(dreams, found, darkening(strength), here.under(strength=strength))
        _plot_strips(dreams, found, darkening(), here)
        finding = (
            f"Steering it at {found.edit.words} darkens the imagined frames by {found.share.value:z.0%} of a real "
            f"nightfall, against {found.random_share.value:z.0%} for the darkest of {RANDOM_CONTROLS} random edits of "
            f"that size. {found.scope}"
        )
        outcomes[model] = {"time": found.evidence(finding, found.obstacle)}
    return outcomes


def _log_steps(found: TestedEdit, nightfall: float, log: MeasurementLog) -> None:
    unedited, *edited = found.losses.nan_to_num(0, 0, 0)
    for condition, brightness in zip(("model", "random"), edited, strict=True):
        for step, fall in zip(STEPS, unedited - brightness, strict=True):
            log.add("darkening", found.jackknife.mean(fall / nightfall), "time", condition=condition, steps=step)


def _log_dose(dreams: Dreams, found: TestedEdit, kind: _Darkening, log: MeasurementLog) -> None:
    unedited, *edited = Editor(dreams, kind).losses(found.edit, "test", [found.control])
    for condition, brightness in zip(("model", "random"), edited, strict=True):
        share = kind.jackknife.mean(kind.effects(brightness, unedited) / kind.nightfall)
        log.add("darkening", share, "time", condition=condition)


def _plot_strips(dreams: Dreams, found: TestedEdit, kind: _Darkening, log: MeasurementLog) -> None:
    """Stores the frames that are imagined from the first start of the first few episodes, whatever their scores."""
    moments = dreams.moments[kind.examples("test")[: _STRIPS * _STARTS]]
    outputs = Editor(dreams, kind).first_outputs(found.edit, found.control, len(moments))
    for start in range(0, len(moments), _STARTS):
        lines = {"real": dreams.recorded.inputs.images(moments[start] + torch.tensor(STEPS))}
        for name, dream in zip(("unsteered", "model", "random"), outputs, strict=True):
            lines[name] = (255 * dream.frames[start]).round().byte()
        sheet = torch.cat([torch.cat(list(line), 1) for line in lines.values()])
        place = {
            name: int(dreams.recorded.rows[name].iloc[int(moments[start])]) for name in ("episode", "episode_step")
        }
        log.plot_data(
            "dreams", lines=list(lines), steps=list(STEPS), side=len(sheet) // len(lines), png=png(sheet), **place
        )
