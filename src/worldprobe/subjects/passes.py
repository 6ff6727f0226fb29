"""Forward passes that hooks are to watch."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""True while worldprobe runs a model, as opposed to a user calling it directly."""


def uncompiled() -> AbstractContextManager[None]:
    """Compiled code skips the hooks that were added after it was compiled, so it is set aside while they are on."""
    return torch.compiler.set_stance("force_eager")
