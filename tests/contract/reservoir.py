"""An adapter for a kind of network that worldprobe does not know. docs/development.md quotes it."""

from dataclasses import dataclass

import torch

from worldprobe.core.fingerprints import content_key
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo
from worldprobe.subjects.pooling import Pooling


@dataclass(frozen=True)
class Reservoir:
    """An echo-state network: state = tanh(inputs @ drive + state @ recurrence), and outputs = state @ readout."""

    drive: torch.Tensor  # (features, units)
    recurrence: torch.Tensor  # (units, units)
    readout: torch.Tensor  # (units, outputs)

    name = "A reservoir"
    device = torch.device("cpu")
    dtype = torch.float32
    batch_size = 256

    @classmethod
    def drawn(cls, features, units, outputs, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = [(features, units), (units, units), (units, outputs)]
        return cls(*(0.7 * torch.randn(shape, generator=generator) / units**0.5 for shape in shapes))

    @property
    def key(self):
        return content_key([self.drive, self.recurrence, self.readout])

    def sites(self):
        units = Pooling((len(self.recurrence),))
        return {"driven": SiteInfo(units, STEPS), "state": SiteInfo(units, STEPS, carried=True)}

    def encode(self, examples):
        """The inputs are (examples, steps, features)."""
        everywhere = torch.ones(examples.inputs.shape[:2], dtype=torch.bool)
        return Batch(examples.inputs, len(examples), {STEPS: everywhere if examples.mask is None else examples.mask})

    def forward(self, batch, sites, visit, *, reads_only=False):
        """Returns the outputs, with shape (examples, steps, outputs)."""
        driven = visit("driven", batch.inputs @ self.drive, 0)
        state = torch.zeros_like(driven[:, :1])
        states = []
        for step, driven_now in enumerate(driven.split(1, dim=1)):
            # The visit is inside the loop, so that a changed state reaches the next step.
            state = visit("state", torch.tanh(driven_now + state @ self.recurrence), step)
            states.append(state)
        return torch.cat(states, dim=1) @ self.readout

    def redrawn(self, seed):
        return self.drawn(*self.drive.shape, self.readout.shape[1], seed)
