"""The contract behind every posterior: a Gaussian process that has seen data.

Users hold a `Posterior`, which checks their arguments and reports failure. It holds a `Process`,
which does the mathematics on inputs that are already checked and cast.
"""

from dataclasses import field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks, frames
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference.calibration import Calibration
from jaxgp.inference.method import Method
from jaxgp.inference.removal import Removal
from jaxgp.jacobians.view import View
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import rounding
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch, Observations, refuse_data
from jaxgp.pytrees import PyTree, is_traced, pytree, static


class Moments(NamedTuple):
    """The latent distribution of the k outputs at each of m points, before any calibration."""

    mean: Array
    marginals: Array  #: (m, k, k), or just the variances (m, k) if the outputs are independent
    errors: Array | None  #: the variances' rounding errors, if they come from a difference
    coupling: Array | None = None  #: see `Likelihood._coupling`, if `marginals` leaves it out


@pytree
class Process:
    """A subclass gives the six methods that come first.

    Attributes:
        kernel: The prior kernel.
        data: The training rows, as a `Batch` or `Shards`; or None if they were not kept.
        method: The solver or curvature, with what it has fitted.
        ok: False if fitting failed under a trace, where nothing can raise. Results are then NaN.
        example: One training input, as a batch, against which new inputs are checked.
        output_shape: The shape of that example's latent outputs.
        columns: If the training inputs were a data frame, the names by which new ones are read.
        calibration: What `calibrate` has fitted, if it has. It acts on every result at an input.
        grown: Whether it came from `update`, so that another one will make `room`.
        careful: Whether `moments` takes the slower route that `refines` tells of.
    """

    kernel: Kernel
    likelihood: Likelihood
    data: Any
    method: Method
    ok: Array
    example: PyTree
    output_shape: tuple[int, ...] = static()
    columns: frames.Columns = static(default=None, kw_only=True)
    calibration: Calibration | None = field(default=None, kw_only=True)
    grown: bool = static(default=False, kw_only=True, saved=False)
    careful: bool = static(default=False, kw_only=True, saved=False)

    def mean(self, x: PyTree) -> Array:
        """(m, c), on one tile of inputs."""
        raise NotImplementedError

    def moments(self, view: View, likelihood: Likelihood | None) -> Moments:
        """Those of the outputs that the view chooses, on one tile, as that likelihood needs."""
        raise NotImplementedError

    def joint(self, x1: PyTree, x2: PyTree) -> Array:
        """The covariance, (m, c, l, c). The work is shared if `x2 is x1`."""
        raise NotImplementedError

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        """How many points make a tile, for `moments` or for `mean`."""
        raise NotImplementedError

    def log_evidence(self) -> Array:
        raise NotImplementedError

    def reported(self) -> Self:
        """This process, after raising or warning if the arithmetic of its fit went wrong."""
        raise NotImplementedError

    # One more pair of methods gives it draws, and another `leave_one_out` and `influence`.

    def drawn(self, key: Array, count: int, size: int) -> PyTree:
        """What fixes `count` random functions. `size` is as in `Posterior.sample_functions`."""
        raise NotImplementedError

    def deviations(self, drawn: PyTree, x: PyTree, size: int) -> Array:
        """Those functions at x, less the mean: (count, m, c)."""
        raise NotImplementedError

    def removal(self, tile: Batch) -> Removal:
        """The process without each of some training rows, which know their numbers."""
        raise NotImplementedError

    def shifts(self, x: PyTree, tile: Batch, weights: Array) -> Array:
        """The change of the mean at x without each of those rows, (m, c, n)."""
        raise NotImplementedError

    # The rest have defaults that a subclass may improve on.

    def draw_limit(self) -> float:
        """How many functions can be `drawn` at once within the memory budget."""
        return jnp.inf

    def shape_at(self, x: PyTree) -> tuple[int, ...]:
        """The shape of one example's outputs."""
        return self.output_shape

    def predicts_in_tiles(self) -> bool:
        """Whether a few padded rows cost less than compiling for each size of batch would."""
        return False

    def defers_covariance(self, x: PyTree) -> bool:
        """Whether there are so many outputs that `moments` leaves out their correlations."""
        return False

    def refines(self) -> bool:
        """Whether it has a slower route, when `careful`, for variances that rounding has lost."""
        return False

    def mean_error(self) -> Array | float:
        """The rounding error of a mean, beyond that of its own last digit."""
        return 0.0

    def largest_doubt(self) -> Array | float:
        """A limit on the doubts of its results. `rounding.GROSS` lets them warn but not fail."""
        return jnp.inf

    def observations(self, data: Any = None) -> Observations:
        """The training rows. One that did not keep them takes them again as `data`."""
        refuse_data(data)
        return replace(self.data, likelihood=self.likelihood)

    def restored(self) -> Self:
        """After loading, with whatever it keeps but does not save."""
        return self

    # What follows from those.

    @property
    def dtype(self) -> Any:
        return tiled.dtype(self.kernel, self.example)

    @property
    def correction(self) -> Calibration:
        """The calibration, or one that changes nothing."""
        return self.calibration or Calibration()

    def refuse_conformal(self, what: str) -> None:
        """Raise if it came from `conformal`, whose scores `what` would leave out of date."""
        if self.correction.scores is not None:
            raise InputError(
                f"{what} would void the guarantee of conformal, whose scores are those of the "
                "posterior as it was. Use the posterior from before, and call conformal last."
            )

    def means(self, x: PyTree) -> Array:
        """`mean`, for any number of rows."""
        return map_rows(self.mean, x, self.row_limit(x, variance=False))

    def shaped(self, flat: Array, x: PyTree) -> Array:
        """(..., c) in the shape of the latent outputs at x, and NaN if fitting failed."""
        view = View.of(x)
        shape = self.shape_at(view.x) if view.outputs is None else flat.shape[-1:]
        return checks.nan_unless(self.ok, flat.reshape(flat.shape[:-1] + shape))

    def judged(self, error: Array, what: str, remedy: str) -> Self:
        """Itself, if the rounding `error` of its factorisation allows. Traced, it fails instead."""
        rounding.report_factorisation(error, what, remedy)
        if not is_traced(error):
            return self
        return replace(self, ok=self.ok & (error < rounding.REFUSED_ERROR).all())

    def finite(self, result: Any) -> Any:
        """`result`, unless it is known not to be finite."""
        self.require_finite(_all_finite(result))
        return result

    def require_finite(self, finite: Array) -> None:
        """Raise, with the likeliest cause, if this flag of a result is known to be false."""
        if checks.known_false(self.ok):
            raise NumericalError(
                "This posterior failed while it was fitted under a trace (its `ok` is false). Fit "
                "it outside jit to learn why."
            )
        if checks.known_false(finite):
            raise NumericalError(
                f"The result is not finite at {self.dtype} precision. Check that x is on the scale "
                "of the training inputs."
            )


@compiled
def _all_finite(tree: PyTree) -> Array:
    leaves = filter(checks.is_floating, jax.tree.leaves(tree))
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all()
