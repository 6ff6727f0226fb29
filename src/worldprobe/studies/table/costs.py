"""The estimate for a table run on a language model."""

from worldprobe.language.description import Description
from worldprobe.studies.costs import Costs, distinct_words
from worldprobe.studies.table.presets import PRESETS, Settings
from worldprobe.worlds.table.dataset import Dataset

# Names are rare words, and the probes' costs are in matmul operations that would take as long.
_TOKENS_A_WORD, _RIDGE_COST, _MLP_COST = 2.2, 8, 20_000


def table_costs(dataset: Dataset, settings: Settings, shape: Description, memory: int) -> Costs:
    texts, layers, copies = dataset.rows.loc[dataset.readable, "text"], settings.layers, 1 + settings.controls
    tokens = _TOKENS_A_WORD * distinct_words(texts)
    reading = 2 * shape.block_weights * max(map(int, layers)) / shape.depth * tokens * copies
    mlps = len(dataset.targets) * len(PRESETS[settings.preset].decays)
    probing = len(layers) * len(texts) * shape.width * (_RIDGE_COST * shape.width * copies + _MLP_COST * mlps)
    return Costs(reading, probing, memory + 2**30, 4 * len(texts) * shape.width * len(layers) * copies)
