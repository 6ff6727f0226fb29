"""Forward passes that hooks are to watch."""

import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

import torch

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""True while worldprobe runs a model, as opposed to a user calling it directly."""


def uncompiled() -> AbstractContextManager[None]:
    """Compiled code skips the hooks that were added after it was compiled, so it is set aside while they are on."""
    # Nothing is compiled unless the compiler has been imported, which takes seconds.
    return nullcontext() if "torch._dynamo" not in sys.modules else torch.compiler.set_stance("force_eager")
