"""The numbers of Tehenan, Moya, Long and Lin, "Linear Spatial World Models Emerge in Large Language Models".

They are as printed, under our names for the relations.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from worldprobe.report.citations import Citation
from worldprobe.report.rows import Mark
from worldprobe.report.styles import INK, Series

CITATION = Citation(
    ["Tehenan, Matthieu", "Moya, Christian Bolivar", "Long, Tenghai", "Lin, Guang"],
    "Linear Spatial World Models Emerge in Large Language Models",
    "2506.02996",
)


@dataclass(frozen=True)
class Model:
    name: str
    depth: int
    symbol: str

    def series(self, layer: int | None = None) -> Series:
        return Series(f"Paper: {self.name}" + (f", layer {layer}" if layer else ""), INK, self.symbol)

    def nearest(self, layers: Iterable[int], share: float) -> int:
        """Of its published layers, the one that lies nearest to this share of the way through."""
        return min(layers, key=lambda layer: abs(layer / self.depth - share))


LLAMA_3B = Model("Llama-3.2-3B-Instruct", 28, "star")
LLAMA_1B = Model("Llama-3.2-1B-Instruct", 16, "star-open")
# Table 7 calls it Qwen3-1B, and the appendix that describes it Qwen3-1.7B.
QWEN = Model("Qwen3-1.7B", 28, "bowtie-open")


class Alignment(NamedTuple):
    raw_cosine: float
    raw_angle: float | None  # None where the copy that we read is illegible.
    pca_cosine: float
    pca_angle: float
    raw_distance: float | None = None
    pca_distance: float | None = None


Alignments = Mapping[int, Mapping[str, Alignment]]

# Table 4: by layer, the linear and the non-linear probe.
ACCURACY = {8: (1.00, 1.00), 16: (1.00, 1.00), 24: (1.00, 0.97)}

PAIRS: dict[Model, Alignments] = {
    # Table 1. Its PCA has all three axes.
    LLAMA_3B: {
        8: {
            "above/below": Alignment(0.5370, 57.52, 0.7291, 43.19),
            "left/right": Alignment(0.8235, 34.56, 0.9990, 2.54),
            "front/behind": Alignment(0.1228, 82.95, 0.8773, 28.69),
        },
        16: {
            "above/below": Alignment(0.3862, 67.28, 0.7889, 37.92),
            "left/right": Alignment(0.9656, 15.07, 0.9993, 2.12),
            "front/behind": Alignment(0.0736, 85.78, 0.9554, 17.18),
        },
        24: {
            "above/below": Alignment(0.4465, 63.48, 0.9779, 12.06),
            "left/right": Alignment(0.9640, 15.41, 0.9969, 4.55),
            "front/behind": Alignment(0.1130, 83.51, 0.9950, 5.75),
        },
    },
    # Tables 6 and 7. Their PCA is of the plane.
    LLAMA_1B: {
        8: {
            "above/below": Alignment(0.6376, 50.38, 0.9991, 2.42),
            "left/right": Alignment(0.7249, 43.54, 0.9989, 2.73),
            "above/left": Alignment(0.0699, 85.99, -0.0527, 93.02),
            "below/right": Alignment(0.0982, 84.36, 0.0371, 87.87),
        },
        16: {
            "above/below": Alignment(0.6408, 50.15, 0.9998, 1.03),
            "left/right": Alignment(0.8422, 32.63, 1.0000, 0.27),
            "above/left": Alignment(0.0606, 86.53, -0.0104, 90.59),
            "below/right": Alignment(0.0742, 85.75, 0.0123, 89.30),
        },
    },
    QWEN: {
        16: {
            "above/below": Alignment(0.5006, 59.96, 0.9983, 3.35),
            "left/right": Alignment(0.3433, 62.92, 0.9946, 5.94),
            "above/left": Alignment(0.1201, 83.10, 0.1452, 81.65),
            "below/right": Alignment(0.1336, 82.32, -0.0165, 90.95),
        },
        20: {
            "above/below": Alignment(0.2047, 78.19, 0.9999, 0.59),
            "left/right": Alignment(0.1682, 80.32, 0.9802, 11.43),
            "above/left": Alignment(0.1024, 84.12, -0.0055, 90.31),
            "below/right": Alignment(0.1171, 83.27, 0.1827, 79.47),
        },
    },
}
PCA_DIMENSIONS = {LLAMA_3B: 3, LLAMA_1B: 2, QWEN: 2}

# By the number of dimensions, all for LLAMA_3B.
COMPOSITION: dict[int, Alignments] = {
    2: {
        # Table 2.
        24: {
            "above+right": Alignment(0.3920, 66.92, 0.9917, 7.39, 15.11, 9.08),
            "above+left": Alignment(0.4083, 65.90, 0.9999, 0.90, 14.48, 7.52),
            "below+right": Alignment(0.3757, 67.93, 0.9917, 7.40, 14.90, 7.90),
            "below+left": Alignment(0.4050, 66.11, 0.9893, 8.38, 14.85, 8.13),
            "all": Alignment(0.3952, 66.72, 0.9931, 6.02, 14.84, 8.16),
        }
    },
    3: {
        # Table 5.
        16: {
            "above+right": Alignment(0.4452, 63.56, 0.8761, 28.82, 34.21, 20.42),
            "above+left": Alignment(0.4286, 64.62, 0.8386, 33.01, 33.95, 21.39),
            "below+right": Alignment(0.3876, 67.19, 0.8239, 34.53, 34.97, 21.75),
            "below+left": Alignment(0.4270, 64.73, 0.8334, 33.55, 35.04, 22.29),
            "above+behind": Alignment(0.4092, 65.85, 0.9845, 10.12, 27.20, 8.81),
            "above+front": Alignment(0.4503, 63.24, 0.9813, 11.09, 28.02, 12.72),
            "below+behind": Alignment(0.4470, 63.45, 0.9971, 4.35, 25.36, 7.21),
            "below+front": Alignment(0.3892, 67.10, 0.9907, 7.83, 28.00, 10.75),
            "left+behind": Alignment(0.4373, 64.07, 0.9248, 22.36, 32.04, 16.75),
            "left+front": Alignment(0.4311, 64.46, 0.9460, 18.91, 32.49, 14.97),
            "right+behind": Alignment(0.4695, 62.00, 0.9532, 17.59, 32.09, 15.34),
            "right+front": Alignment(0.4097, 65.81, 0.9306, 21.48, 34.16, 17.50),
        },
        # Table 3.
        24: {
            "above+right": Alignment(0.3947, 66.76, 0.8799, 28.36),
            "above+left": Alignment(0.3864, None, 0.9183, 23.32),
            "below+right": Alignment(0.3700, 68.28, 0.9187, 23.26),
            "below+left": Alignment(0.3508, 69.46, 0.9139, 23.94),
            "above+behind": Alignment(0.2501, 75.52, 0.9586, 16.55),
            "above+front": Alignment(0.3037, 72.32, 0.9716, 13.69),
            "below+behind": Alignment(0.3173, 71.50, 0.9977, 3.87),
            "below+front": Alignment(0.2542, 75.27, 0.9785, 11.92),
            "left+behind": Alignment(0.2938, 72.92, 0.8249, 34.42),
            "left+front": Alignment(0.3540, 69.27, 0.9631, 15.61),
            "right+behind": Alignment(0.4097, 65.81, 0.9824, 10.76),
            "right+front": Alignment(0.3837, 67.44, 0.8453, 32.30),
        },
    },
}

# Section 5.3, in the plane. The variance is given only as close to 100%.
OBJECTS_LAYER = 24
OBJECT_ABOVE_COSINE = 0.97
OBJECT_PURITY = 0.775

# Figure 4, which names no layer.
STEERING = {
    "above": Mark(1.0, 0.963, 1.0, 100),
    "below": Mark(1.0, 0.963, 1.0, 100),
    "left": Mark(1.0, 0.963, 1.0, 100),
    "right": Mark(0.79, 0.700, 0.858, 100),
    "front": Mark(0.62, 0.522, 0.709, 100),
    "behind": Mark(0.05, 0.022, 0.112, 100),
    "all": Mark(0.743, 0.708, 0.778, 600),
}


def alignments(
    model: Model, layers: Alignments, share: float, space: str, metric: str
) -> tuple[Series, dict[str, Mark]]:
    """One column of a table, by item, at the published layer nearest to this share of the model's depth."""
    layer = model.nearest(layers, share)
    values = {item: getattr(numbers, f"{space}_{metric}") for item, numbers in layers[layer].items()}
    return model.series(layer), {item: Mark(value) for item, value in values.items() if value is not None}
