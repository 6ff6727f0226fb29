"""The recurrent state-space model: a block GRU, and the prior and posterior over its categorical latents."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.distributions import latent_probabilities, sample, straight_through
from worldprobe.dreamer.networks.layers import Block, Dense, NormSiLU

VisitStep = Callable[[str, Tensor, int], Tensor]
"""Sees a site, its states (B, width) and the step's number. Returns the states to go on with."""


def unchanged(site: str, states: Tensor, step: int) -> Tensor:
    return states


class State(NamedTuple):
    deter: Tensor  # (..., D); it has not seen the current image
    stoch: Tensor  # (..., S C), S one-hot groups

    def features(self) -> Tensor:
        return torch.cat([self.deter, self.stoch], -1)


class Dynamics(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        deter = shape.deter
        hidden = shape.hidden
        blocks = shape.blocks
        self.dynin0 = Dense(deter, hidden)
        self.dynin0norm = NormSiLU(hidden)
        self.dynin1 = Dense(shape.stoch, hidden)
        self.dynin1norm = NormSiLU(hidden)
        self.dynin2 = Dense(shape.actions, hidden)
        self.dynin2norm = NormSiLU(hidden)
        self.dynhid0 = Block(deter + 3 * hidden * blocks, deter, blocks)
        self.dynhid0norm = NormSiLU(deter)
        self.dyngru = Block(deter, 3 * deter, blocks)
        self.obs0 = Dense(deter + shape.tokens, hidden)
        self.obs0norm = NormSiLU(hidden)
        self.obslogit = Dense(hidden, shape.stoch)
        self.prior0 = Dense(deter, hidden)
        self.prior0norm = NormSiLU(hidden)
        self.prior1 = Dense(hidden, hidden)
        self.prior1norm = NormSiLU(hidden)
        self.priorlogit = Dense(hidden, shape.stoch)

    def blank(self, batch: int) -> State:
        zeros = self.obs0.bias.new_zeros
        return State(zeros(batch, self.shape.deter), zeros(batch, self.shape.stoch))

    def prior(self, deter: Tensor) -> Tensor:
        """(..., D) to logits (..., S, C)."""
        hidden = self.prior1norm(self.prior1(self.prior0norm(self.prior0(deter))))
        return self.priorlogit(hidden).unflatten(-1, (self.shape.latents, -1))

    def observe(
        self,
        state: State,
        tokens: Tensor,
        previous: Tensor,
        is_first: Tensor,
        noise: Tensor,
        visit: VisitStep = unchanged,
    ) -> tuple[State, Tensor]:
        """Follow real steps from `state` (B, ...), and return the states (T, B, ...) and their logits (T, B, S, C).

        `tokens` is (T, B, E), `previous` (T, B) holds the action that led to each, and `noise` is (T, B, S, C).
        `visit` sees "deter", "logits" and "stoch" (B, width) at each step, and returns what to go on with.
        """
        dtype = tokens.dtype
        advance = self._core(tokens.dtype)
        # Whatever does not depend on the state is computed for all steps at once.
        keep = (~is_first).to(dtype).unsqueeze(-1)
        acted = self._embed(F.one_hot(previous, self.shape.actions) * keep)
        kernel, bias = self.obs0.cast(dtype)
        from_deter, from_tokens = kernel.split([self.shape.deter, self.shape.tokens])
        seen = F.linear(tokens, from_tokens.T, bias)
        to_logits, logit_bias = self.obslogit.cast(dtype)

        deter = state.deter.to(dtype)
        stoch = state.stoch.to(dtype)
        steps = []
        for step, (keep_t, acted_t, seen_t, noise_t) in enumerate(zip(keep, acted, seen, noise, strict=True)):
            deter = visit("deter", advance(deter * keep_t, stoch * keep_t, acted_t), step)
            hidden = self.obs0norm(torch.addmm(seen_t, deter, from_deter))
            logits = visit("logits", torch.addmm(logit_bias, hidden, to_logits), step).view(noise_t.shape)
            stoch = visit("stoch", straight_through(latent_probabilities(logits), noise_t).flatten(1).to(dtype), step)
            steps.append((deter, stoch, logits))
        deter, stoch, logits = (torch.stack(part) for part in zip(*steps, strict=True))
        return State(deter, stoch), logits

    @torch.no_grad()
    def imagine(self, state: State, action: Tensor, noise: Tensor) -> State:
        """One step with no image, from `state` (N, ...) under `action` (N,). `noise` is (N, S, C)."""
        deter = self.advance(state, action)
        return State(deter, sample(latent_probabilities(self.prior(deter)), noise).flatten(1).to(deter.dtype))

    def advance(self, state: State, action: Tensor) -> Tensor:
        """The next `deter` (N, D)."""
        dtype = state.deter.dtype
        return self._core(dtype)(state.deter, state.stoch, self._embed(F.one_hot(action, self.shape.actions).to(dtype)))

    def _embed(self, action: Tensor) -> Tensor:
        return self.dynin2norm(self.dynin2(action))

    def _core(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """The GRU step, with its weights cast once for a whole sequence."""
        deter_kernel, deter_bias = self.dynin0.cast(dtype)
        stoch_kernel, stoch_bias = self.dynin1.cast(dtype)
        hidden_kernel, hidden_bias = self.dynhid0.cast(dtype)
        gate_kernel, gate_bias = self.dyngru.cast(dtype)
        blocks = self.shape.blocks

        def advance(deter: Tensor, stoch: Tensor, acted: Tensor) -> Tensor:
            batch = len(deter)
            own = deter.view(batch, blocks, -1).transpose(0, 1)  # (G, B, D/G)
            shared = torch.cat(
                [
                    self.dynin0norm(torch.addmm(deter_bias, deter, deter_kernel)),
                    self.dynin1norm(torch.addmm(stoch_bias, stoch, stoch_kernel)),
                    acted,
                ],
                1,
            )
            x = torch.baddbmm(hidden_bias, torch.cat([own, shared.expand(blocks, -1, -1)], 2), hidden_kernel)
            x = self.dynhid0norm(x.transpose(0, 1).reshape(batch, -1)).view(batch, blocks, -1).transpose(0, 1)
            reset, candidate, update = torch.baddbmm(gate_bias, x, gate_kernel).chunk(3, 2)
            new = torch.lerp(own, torch.tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())
            return new.transpose(0, 1).reshape(batch, -1)

        return advance
