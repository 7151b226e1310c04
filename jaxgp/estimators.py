"""A regressor and a classifier for scikit-learn that need no argument.

Each is the GP of an infinitely wide ReLU network, whose kernel and noise are chosen by leaving one
row out. They need the extra `sklearn`, compute in NumPy's float64, and do not import JAX.
"""

import numbers
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxgp.errors import InputError, InputWarning
from jaxgp.recipe.choice import Table, choose
from jaxgp.recipe.kernels import usual
from jaxgp.recipe.recall import Recall
from jaxgp.recipe.solution import INDUCING, Solution

__all__ = ["NeuralGPClassifier", "NeuralGPRegressor"]


class _NeuralGP(BaseEstimator):
    def __init__(self, *, exact_rows: int = 10_000, inducing: int = INDUCING) -> None:
        self.exact_rows = exact_rows
        self.inducing = inducing

    def _fit(self, x: np.ndarray, y: np.ndarray, weights: Any, classes: int = 0) -> Table:
        for name, value in self.get_params().items():
            if not isinstance(value, numbers.Integral) or int(value) < 1:
                raise InputError(f"{name} must be a whole number of at least 1, but is {value!r}.")
        table = Table.of(x, y, _checked_weights(weights, len(x)), classes)
        choice = choose(table, [*usual("nngp", table.bias), *usual("ntk", table.bias)])
        exact = (rows := len(table.x)) <= max(self.exact_rows, self.inducing)
        if not exact:
            warnings.warn(
                f"{rows:,} distinct rows are more than exact_rows={self.exact_rows:,}, so the fit "
                f"is an approximation on {self.inducing:,} inducing points. Raise either for a "
                "closer one.",
                InputWarning,
                stacklevel=3,
            )
        self.kernel_, self.n_inducing_ = choice.kernel, None if exact else self.inducing
        self._solution = Solution.of(choice, table, self.n_inducing_)
        return table

    def _read(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, x, reset=False, dtype=float)


class NeuralGPRegressor(RegressorMixin, _NeuralGP):
    """GP regression of one target, with error bars. It scales the inputs and the target itself.

    Args:
        exact_rows: The most distinct rows that are fitted exactly. That keeps 8 n² bytes.
        inducing: The inducing points that stand for more rows than that, with a warning.

    Attributes:
        kernel_: The chosen kernel: its `limit`, "nngp" or "ntk", and its `depth`.
        n_inducing_: None if the fit is exact.
        noise_variance_: In the target's units, squared.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A row of weight 2 counts as two copies. The noise is that of the median weight."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=2)
        self._fit(x, y, sample_weight)
        choice = self._solution.choice
        self.noise_variance_ = float((choice.noise * choice.targets.scale**2)[0])
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; with `return_std`, also the deviation of a new observation, noise included."""
        x, choice = self._read(X), self._solution.choice
        mean, variance = self._solution(x, variance=return_std)
        mean, spread = choice.targets.undo(mean)[:, 0], np.sqrt(variance[:, 0] + choice.noise)
        return (mean, choice.targets.scale * spread) if return_std else mean


class NeuralGPClassifier(ClassifierMixin, _NeuralGP):
    """GP regression on one-hot labels, with a temperature that makes probabilities of it.

    Its arguments, `kernel_` and `n_inducing_` are those of `NeuralGPRegressor`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A row of weight 2 counts as two copies."""
        x, y = validate_data(self, X, y, dtype=float, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        table = self._fit(x, labels, sample_weight, len(self.classes_))
        self._recall = Recall.of(table, self._log_chances)
        return self

    def _log_chances(self, x: np.ndarray) -> np.ndarray:
        return self._solution.choice.log_chances(*self._solution(x))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logs of `predict_proba`."""
        x = self._read(X)
        return self._recall(x, self._log_chances(x))

    def predict_proba(self, X: Any) -> np.ndarray:
        """(m, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        places = self.predict_log_proba(X).argmax(1)
        return self.classes_[places]


def _checked_weights(weights: Any, rows: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight must have shape ({rows},), but has {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight must hold no negative weight, and not be all zero.")
    return weights
