"""The estimate for a spatial run."""

from collections.abc import Sequence

from worldprobe.language.description import Description
from worldprobe.studies.costs import Costs, distinct_words
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.experiments import EXPERIMENTS, tables_of
from worldprobe.studies.spatial.presets import Settings
from worldprobe.studies.spatial.study import EVERY_LAYER

# A probe's cost is in matmul operations that would take as long.
_TOKENS_A_WORD, _RIDGE_COST = 1.15, 12


def spatial_costs(
    corpus: Corpus, settings: Settings, experiments: Sequence[str], shape: Description, memory: int
) -> Costs:
    copies, states, tokens = 1 + settings.controls * (1 + bool(corpus.world.antonyms)), 0, 0.0
    for table in tables_of(experiments):
        rows, layers = getattr(corpus, table), range(shape.depth + 1) if table in EVERY_LAYER else settings.layers
        states += copies * len(rows) * len(layers)
        tokens += copies * _TOKENS_A_WORD * distinct_words(rows["text"]) * max(layers) / shape.depth
    asking = sum(EXPERIMENTS[name].asking for name in experiments)
    tokens += asking * len(corpus.question_pairs["test"]) * corpus.world.axes / 3
    probing = _RIDGE_COST * states * shape.width**2
    return Costs(2 * shape.block_weights * tokens, probing, memory + 2**29, 4 * shape.width * states)
