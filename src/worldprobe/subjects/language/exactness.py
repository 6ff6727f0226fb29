"""Holding a model, as it is loaded, to its own outputs. What cannot be read exactly is refused."""

import torch
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.subjects.language.blocks import plain_inputs
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.precision import is_coarse
from worldprobe.subjects.language.refusals import NOT_CAUSAL

# Two texts that start alike. The second is also read without its last tokens, which then stand in for padding.
_TOKENS = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 6, 7, 8]])
_SHARED = 2
_UNPADDED = 3


def require_exact(lm: LanguageModel) -> None:
    """A text's last layer in a batch must be what it is alone. Notes whether the logits follow from that layer."""
    states = lm._blocks.run(plain_inputs(_TOKENS.to(lm.device)), lambda _, states: states, 0, lm.depth).float()
    if not states.isfinite().all():  # A capture names the layer at fault, and may not need it.
        return
    # BERT and its kin load as "causal" models, but their tokens see the ones that follow.
    one, other = states[:, _SHARED - 1]
    if (one - other).norm() > (2e-2 if is_coarse(lm) else 1e-4) * one.norm():
        raise InputError(NOT_CAUSAL.format(lm.name))

    alone: dict[int, Tensor] = {}
    with lm._blocks.visiting(alone.setdefault, range(lm.depth, lm.depth + 1)):
        own_logits = lm._blocks.own_logits(_TOKENS[1:, :_UNPADDED])[0].float()
    if error := error_beyond_rounding(lm, states[1, :_UNPADDED], alone[lm.depth][0].float()):
        raise InputError(
            f"{lm.name} cannot be read exactly: a text's states in a padded batch are {error:.1%} off its states "
            "alone. Remove any hook, wrapper or dynamic quantiser that looks at the whole batch or its last position."
        )

    lm._head_error = logit_error(lm, lm._blocks.logits(alone[lm.depth][0], skip_blocks=False), own_logits)


def logit_error(lm: LanguageModel, logits: Tensor, own_logits: Tensor) -> float | None:
    """How far `logits` (n, vocabulary) are from the model's own, or None if that is only rounding."""
    # Some models forbid tokens by a huge negative logit, and a shift of all logits changes no probability.
    allowed = (own_logits > -1e4).all(dim=0)
    got, wanted = (rows[:, allowed].float() for rows in (logits, own_logits))
    return error_beyond_rounding(lm, *(rows - rows.mean(dim=1, keepdim=True) for rows in (got, wanted)))


def require_exact_head(lm: LanguageModel, fix: str = "Use capture alone, or choose another model.") -> None:
    if lm._head_error:
        raise InputError(
            f"{lm.name} cannot generate or score exactly: more than a token's last layer reaches its head, and the "
            f"logits from that layer alone are {lm._head_error:.1%} off its own. {fix}"
        )


def error_beyond_rounding(lm: LanguageModel, got: Tensor, wanted: Tensor) -> float | None:
    """Returns the distance between rows (n, d) as a share of their norms, or None if it is only rounding."""
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
    # In coarse arithmetic, rounding alone can send a single token to another expert.
    error, tolerance = (errors.median(), 0.2) if is_coarse(lm) else (errors.max(), 1e-3)
    return float(error) if error > tolerance else None
