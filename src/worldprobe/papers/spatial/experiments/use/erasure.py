"""Remove the relations' subspace (LEACE). Do the answers suffer more than from removing a random one?"""

from itertools import product

from torch.nn.functional import one_hot

from worldprobe.analysis import Whitening
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site
from worldprobe.papers.spatial.experiments.answers import ask
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, codes, world_of

# Where each kind of erasure works: the table that it is fitted on, its label, and each span with its rows there.
_PLACES = {
    "answer": ("questions", "side", {"onward": "answer"}),
    "statement": ("told", "relation", {"word": "word", "after": "after"}),
}
_KINDS = ("model", "random")


def _erasures(context: SpatialContext, kind: str, tokens: str, layer: int) -> list[Intervention]:
    table, label, spans = _PLACES[tokens]
    erasures = []
    for span, part in spans.items():
        train = context.model.read(table).where(split="train", read=part)
        whitening = Whitening.of(train.states(layer))
        eraser = whitening.concept_eraser(one_hot(codes(train.rows[label], world_of(context).names)).float())
        eraser = whitening.random_eraser(eraser.rank, context.seed) if kind == "random" else eraser
        erasures.append(Intervention(Site(layer, span), eraser))
    return erasures


def run(context: SpatialContext, log: MeasurementLog) -> None:
    corpus, layers = context.shared.corpus, context.shared.layers
    rows = corpus.questions.query("split == 'test'")[: corpus.preset.transfer_pairs * 2 * len(corpus.world.names)]
    trials: dict[tuple[str, str, int] | None, list[Intervention]] = {None: []}
    trials |= {key: _erasures(context, *key) for key in product(_KINDS, _PLACES, layers)}
    accuracy = {
        key: found.jackknife.rate(found.give(rows["side"])) for key, found in ask(context, rows, trials).items()
    }
    for tokens, layer in product(_PLACES, layers):
        here = log.under(variant="leace", site=layer, tokens=tokens)
        here.add("accuracy", accuracy[None], condition="unedited")
        for name in _KINDS:
            here.add("accuracy", accuracy[name, tokens, layer], condition=name)
            here.add("accuracy_lost", accuracy[None] - accuracy[name, tokens, layer], condition=name)
        excess = accuracy["random", tokens, layer] - accuracy["model", tokens, layer]
        here.add("lost_beyond_random", excess, condition="model")
