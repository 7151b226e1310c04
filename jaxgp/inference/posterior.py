"""What users call on every posterior.

Each method checks its arguments, refuses work that has no room, and hands over to the posterior's
`Process` or to a function of it.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks, inputs
from jaxgp.errors import InputError, InputWarning
from jaxgp.inference import leaving_out, predicting, room
from jaxgp.inference.calibration import Calibration
from jaxgp.inference.draws import Drawn
from jaxgp.inference.prediction import Prediction
from jaxgp.inference.process import Process
from jaxgp.jacobians.view import View, plain
from jaxgp.kernels import arguments, tiled
from jaxgp.likelihoods import Likelihood, require_likelihood
from jaxgp.linalg import memory
from jaxgp.linalg.derivatives import first_order_only
from jaxgp.linalg.iterative import Convergence
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, is_traced, pytree, row_count

_SLOW_OUTPUTS = 20_000
_FEWER = "Take fewer at a time, or call predict for each point's own variance."
_ESTIMATED = (
    'The evidence of method="{}" is estimated from random probes, which give its gradient but no '
    "second derivative. For those use a method that factorises its matrix, as the default does."
)


@pytree
class Posterior:
    """A Gaussian process after it has seen data: an immutable pytree."""

    _process: Process

    @property
    def kernel(self) -> Any:
        """The prior kernel."""
        return self._process.kernel

    @property
    def likelihood(self) -> Any:
        """How the training rows were observed."""
        return self._process.likelihood

    @property
    def method(self) -> str:
        """The name of the method that fitted it."""
        return self._process.method.name

    @property
    def ok(self) -> Array:
        """Whether the fit succeeded. Outside `jit` a failure raises. Inside, results are NaN."""
        return self._process.ok

    @property
    def calibration(self) -> Calibration | None:
        """None, or `calibrate`'s `variance`, `temperature` and `noise`; `conformal`'s `scores`."""
        return self._process.calibration

    @property
    def convergence(self) -> Convergence | None:
        """For "iterative" and "matrix_free": a solve's `residual`, `iterations` and `converged`."""
        return self._process.method.convergence

    @property
    def evidence_error(self) -> Array:
        """The standard error of `log_evidence`, which only those two estimate at random."""
        if (draws := self._process.method.evidence_draws()) is None:
            return jnp.zeros((), self._process.dtype)
        return jnp.std(draws, ddof=1) / len(draws) ** 0.5

    @property
    def x(self) -> PyTree:
        """The training inputs, or None if they came in batches or were not kept."""
        data = self._process.data
        return data and room.real_rows(self._process, plain(data.whole().x))

    @property
    def y(self) -> Any:
        """The training targets, one flat row for each input; or None, as for `x`."""
        data = self._process.data
        return data and room.real_rows(self._process, data.whole().y)

    def predict(
        self,
        x: PyTree,
        variance: bool = True,
        *,
        likelihood: Likelihood | None = None,
        outputs: Any = None,
        exact: bool = False,
        data: Any = None,
    ) -> Prediction:
        """The latent mean and variance at each row of x.

        Args:
            likelihood: How the new points are observed, if not as the training points were.
            outputs: The only outputs to predict, which gives (m, k) arrays: their indices among
                one example's flattened outputs, (k,) or for each row (m, k). For outputs with
                several axes, a tuple of such indices, one for each axis, will do too.
            exact: Give what an exact method would, by conjugate gradients. That costs many passes
                over the training rows for each output of each point, so ask for a few.
            data: For that, the batches again, if this posterior did not keep them.
        """
        process, x, variance = self._process, self._inputs(x), bool(variance)
        if exact or outputs is not None:
            process.refuse_conformal("exact=True" if exact else "outputs=")
        if data is not None and not exact:
            raise InputError("predict reads data only with exact=True.")
        view, likelihood = View(x), self._predicting(x, likelihood)
        if outputs is not None:
            view = View(x, inputs.output_numbers(outputs, row_count(x), process.shape_at(x)))
            likelihood = likelihood and likelihood._of_outputs(view.outputs)  # type: ignore[arg-type]
        if exact:
            rows = self._exact_rows(view, variance, data)
            return Prediction(rows.mean, rows.variance, likelihood, rows.covariance, ok=rows.ok)
        if deferred := variance and process.defers_covariance(view):
            remedy = "Choose some with outputs=, or estimate them all from sample(key, x, count)."
            warn_of_passes(tiled.outputs(self.kernel, view), remedy)
        coupled = likelihood if deferred else None  # which then says what is needed of them
        rows = predicting.predicted(process, view, coupled, variance, refine=variance)
        covariance: Any = rows.covariance
        if deferred:
            covariance = Partial(predicting.deferred_covariance, process, view)
        rest = rows.coupling, rows.ok, process.correction.scores
        return Prediction(rows.mean, rows.variance, likelihood, covariance, *rest)

    def covariance(self, x: PyTree, x2: PyTree = None) -> Array:
        """The joint latent covariance, (m, c, m, c); or that with other points, (m, c, l, c)."""
        process, sides = self._process, [self._inputs(x)]
        sides += [] if x2 is None else [self._inputs(x2)]
        sizes = list(map(self._values, sides))
        what = f"A covariance of {' × '.join(f'{size:,}' for size in sizes)} values"
        memory.require_room(what, 2.0 * sizes[0] * sizes[-1], process.dtype, _FEWER)
        for side in sides:
            process = predicting.resolving(process, side)
        return process.finite(predicting.covariance(process, *sides))

    def sample(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """Joint draws of the latent function, (count, m, ...)."""
        x, count = self._inputs(x), self._draw_count(count)
        what = f"Drawing {count:,} functions at {row_count(x):,} points"
        elements = 2.0 * count * self._values(x) + self._elements_to_sample(x)
        memory.require_room(what, elements, self._process.dtype, _FEWER)
        return self._process.finite(self._sample(key, x, count))

    def sample_functions(self, key: Array, count: int = 1, *, size: int = 1024) -> "Paths":
        """Draws of the latent function that can be evaluated, and differentiated, anywhere.

        Args:
            size: The Fourier features, or the width of the random network, that stand for a
                kernel's prior. A network's own posterior needs none, and its draws are exact.
        """
        self._process.require_finite(self.ok)
        size, count = checks.require_count("size", size), self._draw_count(count)
        return Paths(self, Drawn.of(self._process, key, count, size))

    def leave_one_out(self, *, data: Any = None) -> Prediction:
        """For each training row, the prediction from all the others.

        It is exact for Gaussian noise at the mode of an exact posterior, and otherwise one Newton
        step. `data` gives the batches again to a posterior that did not keep them.
        """
        return leaving_out.predictions(*leaving_out.with_rows(self._process, data))

    def influence(self, x: PyTree, *, exact: bool = False, data: Any = None) -> Array:
        """How the latent mean at x changes when each training row is removed, (m, c, n).

        It is exact where `leave_one_out` is. With `exact`, whatever the method, it is that change
        to first order in the row's weight under the exact covariance, at `predict`'s cost.
        """
        x, (process, batch) = self._inputs(x), leaving_out.with_rows(self._process, data)
        what = f"The influence of {batch.rows:,} rows on {self._values(x):,} values"
        elements = self._values(x) * 2.0 * batch.rows
        memory.require_room(what, elements, process.dtype, "Take fewer at a time.")
        return process.finite(self._influence(process, batch, x, exact))

    def log_evidence(self, refit: bool = False) -> Array:
        """log p(y | x) with all its constants, or a variational fit's lower bound on it.

        `refit` matters only to a network's posterior.
        """
        evidence = self._process.log_evidence()
        if self.convergence is None:
            return evidence
        return first_order_only(evidence, _ESTIMATED.format(self.method))

    def update(
        self,
        x: PyTree,
        y: Any,
        *,
        weights: Any = None,
        likelihood: Likelihood | None = None,
        refit: bool | None = None,
    ) -> Self:
        """The posterior that has seen these rows too. It equals a fit to all the rows at once.

        A network is not retrained. Factorisations are extended rather than made again wherever the
        old rows' share of them stays the same. Any calibration is kept.

        Args:
            weights: How many copies each new row stands for.
            likelihood: The new rows' Gaussian noise, if not that of the old.
            refit: Whether a network's mean moves to the linearised model's new mode. By default it
                does if it was refitted before, or if the new rows contradict it. A kernel's mean
                always moves.
        """
        self._process.require_finite(self.ok)
        self._process.refuse_conformal("update")
        old = room.before_update(self._process, x := self._inputs(x))
        self = type(self)(old)
        both = likelihood, self.likelihood
        if likelihood is not None and not all(getattr(one, "_quadratic", False) for one in both):
            raise InputError(
                "update takes a likelihood only to give Gaussian noise to a regression."
            )
        if (likelihood := self._observing(x, None if _same_noise(*both) else likelihood)) is None:
            raise InputError(
                "The noise was given by example: pass likelihood=Gaussian(...) for the new rows."
            )
        y = likelihood._targets(y, (row_count(x), *old.shape_at(x)), old.dtype)
        rows = Batch(x, y, likelihood).weighing(weights, old.dtype)
        new = room.after_update(old, self._updated(old, rows, refit))
        return type(self)(replace(new, calibration=self.calibration, grown=True).reported())

    def compact(self) -> Self:
        """Without the spare rows that repeated updates leave."""
        return type(self)(room.compact(self._process))

    # Where the posteriors of kernels and of networks differ.

    def _updated(self, process: Any, new: Batch, refit: bool | None) -> Process:
        raise NotImplementedError

    def _sample(self, key: Array, x: PyTree, count: int) -> Array:
        raise NotImplementedError

    def _elements_to_sample(self, x: PyTree) -> float:
        """The array elements that `_sample` holds beside its tiles and its result."""
        return 0.0

    def _exact_rows(self, view: View, variance: bool, data: Any) -> predicting.Rows:
        raise NotImplementedError

    def _influence(self, process: Any, batch: Batch, x: PyTree, exact: bool) -> Array:
        return leaving_out.influence(process, batch, x)

    def _draw_count(self, count: int) -> int:
        return checks.require_count("count", count)

    def _try_fn(self) -> Callable[[PyTree], Any] | None:
        """What tries an example of another length than the training ones, if any can serve."""
        return arguments.try_fn(self.kernel)

    # Reading arguments.

    def _inputs(self, x: PyTree) -> PyTree:
        """New inputs, checked and in the posterior's floating type."""
        process = self._process
        x = inputs.new_inputs("x", x, process.example, process.columns, try_fn=self._try_fn())
        return arguments.further(self.kernel, x, process.dtype)

    def _values(self, x: PyTree) -> int:
        """The latent values of all the rows together."""
        return row_count(x) * math.prod(self._process.shape_at(x))

    def _observing(self, x: PyTree, likelihood: Likelihood | None) -> Likelihood | None:
        """The likelihood at new points, or None if only the training points' noise is known."""
        process, own = self._process, self.likelihood
        shape = row_count(x), *process.shape_at(x)
        if likelihood is not None:
            require_likelihood(likelihood, noiseless=True)
            return replace(likelihood._fitted_to(shape, process.dtype), columns=own.columns)
        if shape[1:] != process.output_shape and not own._per_example:
            own._fitted_to(shape, process.dtype)  # which may refuse them
        return None if own._per_example else own

    def _predicting(self, x: PyTree, likelihood: Likelihood | None) -> Likelihood | None:
        """`_observing`, with the posterior's own noise calibrated."""
        observing = self._observing(x, likelihood)
        if likelihood is None and self.calibration is not None:
            return self.calibration.likelihood(observing)
        return observing


@pytree
class Paths:
    """Functions drawn from a posterior. `paths(x)` is (count, m, ...), whatever else x holds."""

    _posterior: Posterior
    _drawn: Drawn

    def __call__(self, x: PyTree) -> Array:
        posterior, count = self._posterior, self._drawn.count
        process, x = posterior._process, posterior._inputs(x)
        what = f"Evaluating {count:,} functions at {row_count(x):,} points"
        elements = 3.0 * count * posterior._values(x)
        memory.require_room(what, elements, process.dtype, "Take fewer points at a time.")
        return process.finite(self._drawn.values(process, x))


def warn_of_passes(outputs: int, remedy: str) -> None:
    """Warn if a network has so many outputs that a backward pass for each will take very long."""
    if outputs > _SLOW_OUTPUTS:
        message = f"Each example has {outputs:,} outputs, and each of those takes a backward pass."
        warnings.warn(f"{message} {remedy}", InputWarning, stacklevel=3)


def _same_noise(new: Any, old: Any) -> bool:
    """Whether a Gaussian likelihood is known to repeat the one noise that all old rows share."""
    if new is None or old._per_example:
        return False
    if is_traced(new, old):
        return new is old
    present = np.asarray(old.noise_variance)
    given = np.asarray(checks.as_array("noise_variance", new.noise_variance), present.dtype)
    by_output = given.shape in (present.shape, present.shape[1:])
    return (given.size == 1 or by_output) and bool((given.ravel() == present.ravel()).all())
