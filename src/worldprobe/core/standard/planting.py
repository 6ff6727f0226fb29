"""Checking the control of the inputs: a probe on it must recover some of the inputs, planted as a target."""

import logging

import torch
from torch import Tensor

from worldprobe.analysis.ridge import fit_ridge
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.context import Condition, Context
from worldprobe.core.roles import is_same_subject
from worldprobe.core.steps import sample_examples

_MOST_EXAMPLES = 500
_MOST_ROWS = 2_000
_MOST_COLUMNS = 8
_SCREENED_FEATURES = 16
_RECOVERED = 0.5  # In R². A control that holds the input gives about 1, and one that misses it about 0.


def history_control(context: Context) -> Condition | None:
    """The control that reads the subject's own `history`, as a baseline of the user's does not."""
    history = context.models[-1].subject.history()
    return next((one for one in context.with_role("inputs") if is_same_subject(one.subject, history)), None)


def why_inputs_are_missed(context: Context, control: Condition, dataset: str) -> str | None:
    """An obstacle, if `control` is the subject's `history` and does not hold what its `sample_input` gives."""

    def check() -> str | None:
        score = _planted_score(context, control, dataset) if control is history_control(context) else None
        if score is None or score >= _RECOVERED:
            return None
        reason = (
            f"a probe on {control.description} does not recover a part of those very inputs (R² {score:z.2f}), so "
            "that control misses some of what the network is given, and a lead over it shows nothing"
        )
        logging.getLogger("worldprobe").warning("In the dataset %s, %s.", dataset, reason)
        return reason

    return context.once(check, (why_inputs_are_missed, control, dataset))


def _planted_score(context: Context, control: Condition, dataset: str) -> float | None:
    """The R² on test rows, over all planted columns. It is None if nothing that varies can be planted."""
    data = control.read(dataset)
    generator = generator_for(data.seed, "planted input")
    rows = sample_examples(data, data.train | data.validation | data.test, _MOST_EXAMPLES, generator)
    rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS].sort().values]
    planted = context.models[-1].subject.sample_input(control.dataset(dataset).take(rows))
    if planted is None:
        return None
    planted = torch.as_tensor(planted).cpu().double().reshape(len(rows), -1)
    test = data.test[rows]
    if min(int(test.sum()), int((~test).sum())) < 2:
        return None
    planted = planted[:, (planted[test].std(dim=0) > 0) & (planted[~test].std(dim=0) > 0)]
    if not planted.shape[1]:
        return None
    planted = planted[:, torch.randperm(planted.shape[1], generator=generator)[:_MOST_COLUMNS]]
    planted = (planted - planted[~test].mean(dim=0)) / planted.std(dim=0)
    features = data.activations.take(rows)[data.activations.sites[0]].double()
    # Few rows cannot single out an input among thousands of features. That is no fault of the control.
    score = _score(features[:, _closest_features(features[~test], planted[~test])], planted, test)
    return score if score >= _RECOVERED else max(score, _score(features, planted, test))


def _closest_features(features: Tensor, planted: Tensor) -> Tensor:
    """The numbers of the `features` (n, d) that correlate most with each centred column of `planted` (n, k)."""
    centred = features - features.mean(dim=0)
    closeness = (centred.T @ planted).abs() / centred.norm(dim=0).clamp_min(1e-30)[:, None]
    count = max(1, min(_SCREENED_FEATURES, features.shape[1], len(features) // (4 * planted.shape[1])))
    return closeness.topk(count, dim=0).indices.unique()


def _score(features: Tensor, planted: Tensor, test: Tensor) -> float:
    """The R² on the rows that `test` (n,) marks, of a probe that is fitted on the others."""
    read = fit_ridge(features[~test], planted[~test], standardize=True).predict(features[test])
    return 1 - float((read - planted[test]).square().sum() / planted[test].square().sum())
