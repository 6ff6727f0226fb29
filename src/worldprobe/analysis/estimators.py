"""The probes as scikit-learn estimators, for pipelines, cross-validation and searches. `probe_` is the fitted probe."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from worldprobe.analysis.inputs import as_floats
from worldprobe.analysis.ridge import fit_ridge
from worldprobe.analysis.trained import fit_mlp, fit_softmax


def _plain(values: Any) -> Any:
    """scikit-learn takes no tensor that is in bfloat16, on a GPU or part of a graph."""
    return as_floats(values, "X").cpu().numpy() if isinstance(values, Tensor) else values


def _queries(estimator: BaseEstimator, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return validate_data(estimator, _plain(X), reset=False)


class RidgeEstimator(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`fit_ridge` for scikit-learn. Once fitted, it has `coef_`, `intercept_` and `alpha_`, as `RidgeCV` does.

    Examples:
        >>> wp.RidgeEstimator().fit(X, Y).coef_.shape
        (2, 16)
    """

    def __init__(self, alphas: Any = None, *, standardize: bool = False) -> None:
        self.alphas = alphas
        self.standardize = standardize

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit `y` (n,) or (n, k) from `X` (n, d). The penalty is chosen by leaving out whole `groups` (n,)."""
        X, y = validate_data(self, _plain(X), _plain(y), multi_output=True, y_numeric=True)
        self.probe_ = fit_ridge(X, y, self.alphas, groups, standardize=self.standardize)
        self.coef_ = self.probe_.weights.numpy().T
        self.intercept_ = self.probe_.bias.numpy()[()]
        self.alpha_ = self.probe_.alpha
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns the predictions for `X` (m, d), with shape (m,) or (m, k) as the fitted target had."""
        rows = _queries(self, X)
        return self.probe_.predict(rows)


class _TrainedEstimator(ClassifierMixin, BaseEstimator):
    _train: ClassVar[Any]

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, _plain(X), y, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self.probe_ = type(self)._train(X, codes, **self.get_params())
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = _queries(self, X)
        return self.probe_.probabilities(rows)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


class SoftmaxEstimator(_TrainedEstimator):
    """`fit_softmax` for scikit-learn, on `X` (n, d) and `y` (n,). Its `probe_` predicts places in `classes_`.

    Examples:
        >>> wp.SoftmaxEstimator(learning_rate=0.1).fit(X, side).classes_.tolist()
        ['left', 'right']
    """

    _train = fit_softmax

    def __init__(
        self,
        *,
        bias: bool = True,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        max_epochs: int = 100,
        patience: int = 5,
        seed: int = 0,
    ) -> None:
        self.bias = bias
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_epochs = max_epochs
        self.patience = patience
        self.seed = seed


class MLPEstimator(_TrainedEstimator):
    """`fit_mlp` for scikit-learn, on `X` (n, d) and `y` (n,). Its `probe_` predicts places in `classes_`.

    Examples:
        >>> wp.MLPEstimator(hidden=32).fit(X, side).predict_proba(X).shape
        (400, 2)
    """

    _train = fit_mlp

    def __init__(
        self,
        *,
        hidden: int = 256,
        weight_decay: float = 0.0,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        max_epochs: int = 100,
        patience: int = 5,
        seed: int = 0,
    ) -> None:
        self.hidden = hidden
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_epochs = max_epochs
        self.patience = patience
        self.seed = seed
