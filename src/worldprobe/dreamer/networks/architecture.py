"""The widths of an agent's networks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    actions: int
    deter: int
    hidden: int
    classes: int
    depth: int
    units: int
    latents: int = 32
    blocks: int = 8

    @property
    def channels(self) -> tuple[int, int, int, int]:
        """The channels of the four convolution stages, from the image inwards."""
        return 2 * self.depth, 3 * self.depth, 4 * self.depth, 4 * self.depth

    @property
    def tokens(self) -> int:
        return 4 * 4 * self.channels[-1]

    @property
    def stoch(self) -> int:
        return self.latents * self.classes


# deter, hidden, classes, depth, units. All but "tiny", which is for tests, are the official sizes.
SIZES = {
    "tiny": (64, 32, 4, 2, 32),
    "1m": (512, 64, 4, 4, 64),
    "12m": (2048, 256, 16, 16, 256),
    "25m": (3072, 384, 24, 24, 384),
    "50m": (4096, 512, 32, 32, 512),
    "100m": (6144, 768, 48, 48, 768),
    "200m": (8192, 1024, 64, 64, 1024),
    "400m": (12288, 1536, 96, 96, 1536),
}


def architecture_of(size: str, actions: int) -> Architecture:
    return Architecture(actions, *SIZES[size])
