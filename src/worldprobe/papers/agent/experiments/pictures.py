"""Pixels as text, for a run's exhibits."""

import base64
import io

from torch import Tensor


def png(image: Tensor) -> str:
    """uint8 (rows, columns, 3) as a base64 PNG."""
    from PIL import Image  # comes with the extra `crafter`, whose absence has a message of its own

    file = io.BytesIO()
    Image.fromarray(image.contiguous().numpy()).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
