"""Does DINOv2 know where a shape is drawn, beyond its pixels and an untrained twin?

python examples/shapes.py
"""

import numpy as np
from PIL import Image, ImageDraw

import worldprobe as wp

SIDE = 256  # The processor keeps the middle 224 pixels, and every shape lies within them.


def drawing(generator):
    """A square, disc or triangle of any colour on any other, and its centre."""
    x, y = generator.uniform(50, SIDE - 50, size=2)
    radius, (background, colour) = generator.uniform(15, 30), generator.integers(256, size=(2, 3)).tolist()
    image = Image.new("RGB", (SIDE, SIDE), tuple(background))
    corners, turn = generator.choice([3, 4, 32]), generator.uniform(0, 360)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), int(corners), turn, fill=tuple(colour))
    return image, (x, y)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    images, centres = zip(*(drawing(generator) for _ in range(400)), strict=True)
    truth = {"position": wp.Target(centres, columns=["x", "y"])}
    print(wp.examine("facebook/dinov2-small", images, truth, out="runs/shapes"))
