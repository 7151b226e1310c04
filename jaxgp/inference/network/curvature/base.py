"""The contract of a curvature."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.jacobians.network import Network
from jaxgp.linalg.factor import Cholesky
from jaxgp.linalg.iterative import Convergence
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, is_traced


class Problem(NamedTuple):
    """The sizes from which a curvature's memory follows."""

    network: Network
    example: PyTree
    rows: int
    outputs: int
    inducing: int = 100
    ragged: bool = False


class Curvature:
    """Σ = (H + Δ)⁻¹, or an approximation of it, factorised for one prior.

    Methods take the `LinearModel` that it was fitted to. Weight vectors are rows of (k, p) arrays.
    """

    exact: ClassVar[bool] = False
    """Whether it holds H itself at the model's weights, unless the model samples that."""

    def is_exact(self, model: LinearModel) -> bool:
        return self.exact and model.sampling is None

    @property
    def rows_an_example(self) -> int:
        """What each example adds to its factor."""
        return 0

    @property
    def reads_no_data(self) -> bool:
        """Whether a prediction is free of passes over the training rows."""
        return True

    def rearranged(self, rows: Array) -> Self:
        """See `room`."""
        return self

    def restored(self, model: LinearModel) -> Self:
        """After loading, with whatever it keeps but does not save."""
        return self

    @classmethod
    def fit(cls, model: LinearModel, data: Observations, options: Options) -> Self:
        raise NotImplementedError

    @classmethod
    def fit_with_loss(
        cls, model: LinearModel, data: Observations, options: Options
    ) -> tuple[Self, tuple[Array, Array]]:
        """`fit` and `model.loss_and_gradient`, which a subclass may find in one pass."""
        return cls.fit(model, data, options), model.loss_and_gradient(data)

    def refitted(self, model: LinearModel, data: Observations, options: Options) -> Self:
        """A curvature like this one, fitted afresh."""
        return self.fit(model, data, options)

    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self | None:
        """With new examples after `rows` old ones, or None if that needs the old ones again."""
        return None

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        """The array elements that fitting holds, beside tiles."""
        raise NotImplementedError

    @property
    def error(self) -> Array:
        """The relative rounding error; NaN or at least 1 if the factorisation failed."""
        log_det: Any = self.log_det()
        log_det = log_det if is_traced(log_det) else np.asarray(log_det)
        with np.errstate(invalid="ignore"):
            return 0 * log_det

    def doubt(self, model: LinearModel) -> Array:
        """`error`, with any further rounding that can spoil a result but not make it fail."""
        return self.error

    def log_det(self) -> Array:
        """log det(H + Δ) − log det Δ."""
        raise NotImplementedError

    @property
    def pool(self) -> int | None:
        """How many exact draws it holds, if its results are estimated from those."""
        return None

    @property
    def ending(self) -> Convergence | None:
        """How the iterative solve that made it ended, if one did."""
        return None

    def log_det_error(self) -> Array:
        """The standard error of `log_det`."""
        return jnp.zeros_like(self.log_det())

    def is_direct(self, model: LinearModel) -> bool:
        """Whether `solve` is accurate enough to step to a mode without reading the data."""
        return False

    def whitened(self) -> Cholesky | None:
        """If it has one, the factor of I plus a matrix with the eigenvalues of Δ^(−½) H Δ^(−½)."""
        return None

    def mode_projections(self, model: LinearModel, values: Array, vectors: Array, y: Any) -> Array:
        """The squares of Δ^½ w along `whitened`'s eigenvectors, at a mode under Gaussian noise.

        The targets `y` are given unless it `is_direct`.
        """
        raise NotImplementedError

    def rescaled(self, model: LinearModel, factor: Array) -> Self | None:
        """The curvature of `factor` · H under the model's prior, or None if that needs the data."""
        return None

    def solve(self, model: LinearModel, vectors: Array) -> Array:
        """Σ v."""
        raise NotImplementedError

    def variance_along(self, model: LinearModel, vector: Array) -> Array:
        """vᵀ Σ v."""
        return jnp.vdot(vector, self.solve(model, vector[None])[0])

    def covariance(self, model: LinearModel) -> Array:
        """Σ, (p, p)."""
        return self.solve(model, jnp.eye(model.network.size, dtype=model.network.dtype))

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        """Draws from N(0, Σ)."""
        raise NotImplementedError

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, Array | None]:
        """J Σ Jᵀ for each point, (m, c, c), and its variances' rounding error if they cancel."""
        raise NotImplementedError

    def joint(self, model: LinearModel, x1: PyTree, x2: PyTree) -> Array:
        """J(x1) Σ J(x2)ᵀ, (m, c, l, d). The work is shared if `x2 is x1`."""
        raise NotImplementedError

    def row_limit(self, model: LinearModel, x: PyTree, outputs: int) -> float:
        """How many points `marginals` can take at once, with so many outputs each."""
        return model.row_limit(x, outputs=outputs)


def white_noise(model: LinearModel, key: Array, count: int) -> Array:
    return jax.random.normal(key, (count, model.network.size), model.network.dtype)
