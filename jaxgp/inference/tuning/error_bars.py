"""`error_bars`: from any trained network to a posterior, with no prior or noise to guess."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import BudgetError, InputError
from jaxgp.inference.network import modes, narrowing
from jaxgp.inference.network.dnn2gp import dnn2gp
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.inference.tuning import starts
from jaxgp.inference.tuning.calibrate import calibrate, fitted
from jaxgp.inference.tuning.network import candidate_at
from jaxgp.inference.tuning.spectral import loss_parts
from jaxgp.inference.tuning.tune import by_evidence
from jaxgp.jacobians.network import Network
from jaxgp.likelihoods import Gaussian, Heteroscedastic, Likelihood
from jaxgp.linalg import backend
from jaxgp.observations import Batch, Stream, observe, placed
from jaxgp.pytrees import PyTree, under_trace

_LARGEST_EXACT = 6000  # rows of the matrix whose eigenvectors tuning needs
_CHECKED_ROWS = 500
_WIDTH = 0.4  # of the prior on the log of a tuned covariance's factor
_LEAST_NOISE = 0.01
_REACH = 7  # of the log of the prior precision, from the one that the weights' size suggests


def error_bars(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood | None = None,
    *,
    held_out: tuple[Any, Any] | None = None,
    weights: Any = None,
    subset: Any = None,
    method: str | None = None,
    over: str | Sequence[str] | None = None,
    **options: Any,
) -> NetworkPosterior:
    """The posterior of a network however it was trained. Its mean is the network's own output.

    The prior and the noise are chosen by the evidence. A network that stopped early lies some way
    from the posterior's centre, so under Gaussian noise its variance includes that distance's
    square. A classifier is calibrated instead, with a temperature on its logits if there are
    held-out rows. This is a host-side driver.

    Args:
        apply_fn, params, x, y, subset: As in `dnn2gp`, which takes any other options.
        likelihood: What the loss assumed, such as `Categorical()`. By default Gaussian noise.
        held_out: (x, y) of rows that were not trained on, on which it is then calibrated. A
            classifier needs them if its posterior is approximate, or is fitted from batches.
        weights: For the rows. A noise that is chosen is that of a row of their mean weight.
        method: By default an exact one if there are up to 6,000 weights, or rows × outputs, and
            otherwise "kronecker".
        over: What to choose, as in `tune`. With "prior_precision" the likelihood stays as given.
    """
    if under_trace(params, x, y):
        raise InputError("error_bars runs on the host. Inside jit, vmap or grad, call dnn2gp.")
    if held_out is not None and not (isinstance(held_out, tuple | list) and len(held_out) == 2):
        raise InputError("held_out must be a pair (x, y).")
    network = Network.create(apply_fn, params, subset)
    network, data = _observed(network, x, y, likelihood, weights)
    rows = _some_rows(data, network.dtype)
    start = _start(network, rows, likelihood, over)
    size = min(network.size, data.rows * math.prod(network.output_shape(rows.x)))
    free = method is None and "memory_budget" not in options
    method = method or ("auto" if size <= _LARGEST_EXACT else "kronecker")
    exact = method in ("auto", "function", "full") and "curvature_samples" not in options
    if start._classifies and held_out is None and (not exact or isinstance(data, Stream)):
        raise InputError(
            f'A classifier from batches, or with method="{method}", is calibrated on rows that it '
            "was not trained on. Pass a few hundred as held_out=(x, y)."
        )
    noise = start._noise[0] if start._noise and not rows.likelihood._per_example else None
    noise = noise if over is None or noise in np.atleast_1d(over) else None  # if it is chosen
    if noise and isinstance(data, Batch):
        weights = _rescaled_weights(data, network.size * exact)
    if noise and start._quadratic and held_out is not None and not exact:
        start = _with_noise_of(start, network, observe(network, *held_out, start)[1])
    precision = 1 / (np.mean(np.square(_weights(network), dtype=float)) or 1.0)
    options = {"prior_precision": float(precision), **options}
    options |= {"weights": weights, "subset": subset, "method": method}
    fit_fn: Any = functools.partial(dnn2gp, apply_fn, x=x, y=y, likelihood=start, **options)
    again = x if y is None else None
    if y is not None and "mesh" in options:  # which keeps no rows
        again = [(x, y) if weights is None else (x, y, np.asarray(weights, float))]

    if start._classifies:
        posterior = by_evidence(fit_fn(params), over or "prior_precision", None, again, False, None)
        return calibrate(posterior, *held_out or ())
    widths = {"variance": _WIDTH}
    if held_out is not None and not exact:
        over = "prior_precision" if start._quadratic else over
        posterior = by_evidence(fit_fn(params), over, None, again, False, None)
        widths |= {"noise": _WIDTH} if noise else {}
        return fitted(posterior, posterior.predict(held_out[0]), held_out[1], widths)
    tune_fn, wide = _around_network if start._quadratic else _by_one_step, None
    if exact and network.dtype == np.float32 and backend.platform() != "tpu":
        expected = np.asarray(_outputs(network, rows.x))
        # A network may insist on float32. Any other fault is raised by the second attempt too.
        with jax.enable_x64(True), contextlib.suppress(InputError, BudgetError):
            posterior = fit_fn(checks.cast(params, np.float64))
            if _computes(posterior._process.model.network, rows.x, expected):
                process = tune_fn(posterior, over, again)._process
                small = free and network.size <= _LARGEST_EXACT
                wide = narrowing.in_weight_space(process, again) if small else process
    if wide is None:
        posterior = tune_fn(fit_fn(params), over, again)
    else:
        posterior = NetworkPosterior(narrowing.narrowed(wide, network))
    if held_out is None:
        return posterior
    return fitted(posterior, posterior.predict(held_out[0]), held_out[1], widths)


def _computes(network: Network, x: PyTree, expected: np.ndarray) -> bool:
    """Whether it is the same function in float64. One that draws constants from a key is not."""
    found = np.asarray(_outputs(network, checks.cast(x, np.float64)))
    return np.allclose(found, expected, 1e-5, 1e-3 * expected.std(0).max())


def _around_network(posterior: NetworkPosterior, over: Any, data: Any) -> NetworkPosterior:
    """Tuned at the linearised model's mode, and then centred on the network's weights again.

    Where that model fits every row, the evidence is flat towards no noise at all. A prior then
    keeps the noise from falling far below the network's own squared error.
    """
    least = _least_noise(posterior._process)
    prior_fn = lambda values: _log_prior(values["noise_variance"], least)
    if posterior.likelihood._per_example:  # whose noises have one factor, and may be infinite
        prior_fn = None  # type: ignore[assignment]
    process = by_evidence(posterior, over, None, data, True, None, prior_fn)._process
    rows = process.observations(data)
    process = process.at(replace(process.model, shift=None), rows, process.method)
    return NetworkPosterior(modes.with_offset(process, rows))


@compiled
def _least_noise(process: Any) -> jax.Array:
    squares, half = loss_parts(process)
    return _LEAST_NOISE * process.likelihood.noise_variance * (squares / half).clip(1e-12)


@compiled
def _log_prior(noise: jax.Array, least: jax.Array) -> jax.Array:
    return -(jnp.log(noise / least).clip(max=0) ** 2)


def _by_one_step(posterior: NetworkPosterior, over: Any, data: Any) -> NetworkPosterior:
    """With the prior whose evidence is highest one Newton step from the network's weights.

    At the weights themselves it would count all that is left of their initial values as learnt.
    """
    numbers = list(posterior.likelihood._hyperparameters())
    names = ["prior_precision", *numbers] if over is None else np.atleast_1d(over).tolist()
    if others := [name for name in names if name != "prior_precision"]:
        posterior = by_evidence(posterior, others, None, data, False, None)
    if "prior_precision" not in names:
        return posterior
    base = posterior._process

    def at_fn(log: float) -> NetworkPosterior:
        factors = {"prior_precision": np.asarray(log, base.dtype)}
        return NetworkPosterior(candidate_at(factors, None, base, data, False))

    def loss_fn(log: float) -> float:
        evidence = float(at_fn(log).log_evidence(True, data=data))
        # Where it fails, the slope leads towards a stronger prior.
        return -evidence if np.isfinite(evidence) else 1e12 * (1 + _REACH - log)

    found = scipy.optimize.minimize_scalar(
        loss_fn, bounds=(-_REACH, _REACH), options={"xatol": 0.1}
    )
    return NetworkPosterior(at_fn(found.x)._process.reported())


def _rescaled_weights(data: Any, size: int) -> Any:
    """With a mean of 1; or a sum of the number of distinct rows, if so many weights can fit those.

    Copies of a row agree perfectly, so their evidence would rise for ever as the noise falls.
    """
    x = np.hstack([np.asarray(leaf).reshape(data.rows, -1) for leaf in jax.tree.leaves(data.x)])
    weights = np.ones(data.rows) if data.weights is None else np.asarray(data.weights, float)
    total = int(np.count_nonzero(weights))
    if size:
        places, rows = (
            len({row.tobytes() for row in one[weights > 0]}) for one in (x, np.c_[x, data.y])
        )
        total = rows if places == rows and rows * data.y.shape[1] <= size else total
    return data.weights if weights.sum() == total else weights * (total / weights.sum())


def _with_noise_of(likelihood: Any, network: Network, held_out: Any) -> Likelihood:
    """The network's mean squared error on those rows, or on each output's, as the noise."""
    rows = _some_rows(held_out, network.dtype)
    squares = np.nanmean((np.asarray(_outputs(network, rows.x)) - np.asarray(rows.y)) ** 2, 0)
    shape = np.shape(likelihood.noise_variance)
    noise = squares.reshape(shape) if math.prod(shape) > 1 else squares.mean()
    return replace(likelihood, noise_variance=noise) if np.all(noise > 0) else likelihood


def _some_rows(data: Any, dtype: Any) -> Any:
    """From all over the arrays, or over a stream's first batch."""
    first: Any = next(iter(data)) if isinstance(data, Stream) else data
    return placed(first.take(np.arange(0, first.rows, -(-first.rows // _CHECKED_ROWS))), dtype)


def _observed(network: Network, x: Any, y: Any, likelihood: Any, weights: Any) -> tuple[Any, Any]:
    """`observe`, which without a likelihood refuses targets that may be no real numbers."""
    if likelihood is not None:
        return observe(network, x, y, likelihood, weights)
    advice = "pass the likelihood of your loss: Gaussian(), Categorical(), Bernoulli() or Poisson()"
    try:
        network, data = observe(network, x, y, Gaussian(), weights)
    except InputError as error:
        raise InputError(f"{error} For labels or counts, {advice}.") from error
    targets = np.nan_to_num(_some_rows(data, network.dtype).y)
    shares = targets.shape[1] > 1 and targets.min() >= 0 and np.allclose(targets.sum(1), 1, 0.02)
    if shares or not (targets % 1).any():
        raise InputError(f"y holds whole numbers or shares, which may be labels. So {advice}.")
    return network, data


def _start(network: Network, rows: Any, given: Any, over: Any) -> Likelihood:
    """The user's likelihood, with a noise in the targets' units if that is to be chosen."""
    likelihood = given or Gaussian()
    if isinstance(likelihood, Heteroscedastic):
        _require_log_variances(network, rows)
    elif likelihood._noise and over is None and not rows.likelihood._per_example:
        name = likelihood._noise[0]
        noise = getattr(starts.signal_and_noise(rows.likelihood, rows)[1][0], name)
        return replace(likelihood, **{name: noise})
    return likelihood


def _require_log_variances(network: Network, rows: Batch) -> None:
    """Training on that loss leaves the squared errors near the variances, on average."""
    ratio = float(_standard_squares(network, rows))
    if not 0.25 < ratio < 4:
        raise InputError(
            f"The squared errors on training rows are {ratio:.2g} times the variances that the "
            "outputs would stand for. Heteroscedastic needs the means and then the logs of the "
            "variances, not deviations or their logs, from a network that is trained."
        )


@compiled
def _standard_squares(network: Network, rows: Batch) -> jax.Array:
    mean, variance = rows.likelihood.moments(network(rows.x))
    return rows.weighted(((rows.y - mean) ** 2 / variance).mean(1)).sum() / rows.copies()


_outputs, _weights = compiled(Network.__call__), compiled(Network.weights)
