"""Where to begin tuning, judged from the data, and how to tell that it ended on noise alone.

A length scale far below the spacing of the inputs, or a variance far below that of the targets,
gives a flat evidence: everything is noise, and no slope leads away. Values in the data's own units
avoid that plateau, and make the search the same whatever those units are.
"""

import dataclasses
import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxgp import inputs
from jaxgp.compiling import compiled
from jaxgp.inference.process import Process
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel, Product, Sum
from jaxgp.kernels.classic import Periodic
from jaxgp.likelihoods import Likelihood
from jaxgp.limits import NNGP
from jaxgp.linalg.tiling import from_host
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, row_count

REACHES = (1.0, 0.25, 0.0625)  #: length scales to try, as shares of the spread of the inputs
_AMPLITUDES = ("variance", "weight_variance", "prior_precision")
_LOGIT_VARIANCE = 4.0
_ROWS = 256
_TILE = 8


def sample_of(x: PyTree) -> PyTree:
    """Enough rows to judge the units of x by."""
    return inputs.spread_rows(jax.device_get(x), min(row_count(x), _ROWS))


def signal_and_noise(likelihood: Any, data: Any) -> tuple[float, list[Likelihood]]:
    """A prior variance that suits the targets, and likelihoods with much noise and with little."""
    if likelihood._noise is None:
        return _LOGIT_VARIANCE, [likelihood]
    name, exponent = likelihood._noise
    y, noise = _masked(likelihood, data), np.asarray(getattr(likelihood, name)) ** exponent
    power, spreads = float((y**2).mean()) or 1.0, y.var(0).filled(0)
    spreads, usual = np.where(spreads > 0, spreads, power), noise[np.isfinite(noise)].mean()
    by_output = noise.ndim == 2 and not likelihood._per_example
    unit = noise * (spreads / noise[0] if by_output else spreads.mean() / (usual or 1))
    noises = ({name: (share * unit) ** (1 / exponent)} for share in (0.3, 0.01))
    return power, [replace(likelihood, **noise) for noise in noises]


def _masked(likelihood: Any, data: Any) -> np.ma.MaskedArray:
    """The targets, without those that are missing, spare or of no weight."""
    y, *factors = jax.device_get((data.y, getattr(data, "fresh", None), data.weights))
    seen = likelihood._observed(y)
    for factor in factors:
        seen = seen if factor is None else seen & (factor[:, None] > 0)
    return np.ma.array(np.nan_to_num(y.astype(float)), mask=~seen)


def in_units(kernel: Any, x: PyTree, power: float, reach: float = 1.0) -> Kernel:
    """`kernel` with a variance of `power` on x, and length scales of `reach` times its spread.

    Fields are known by their names, so this serves a user's kernel too.
    """
    if isinstance(kernel, Sum):  # equal terms would stay equal, so the second looks closer
        left = in_units(kernel.left, x, power / 2, reach)
        return replace(kernel, left=left, right=in_units(kernel.right, x, power / 2, reach / 2))
    if isinstance(kernel, Product):
        left = in_units(kernel.left, x, math.sqrt(power), reach)
        right = in_units(kernel.right, x, power / _power(left, x), reach)
        return replace(kernel, left=left, right=right)
    if kernel._inner_inputs:  # whose result may be in other units than that of the kernel inside
        points = jax.device_get(kernel._inner_inputs(x))
        trial = replace(kernel, kernel=in_units(kernel.kernel, points, power, reach))
        power *= power / _power(trial, x)
        return replace(kernel, kernel=in_units(kernel.kernel, points, power, reach))
    fields = _input_scales(kernel, _as_rows(x), power, reach)
    for name, value in fields.items():
        present = getattr(kernel, name)
        value = np.where(np.asarray(present) > 0, value, 0)
        kernel = replace(kernel, **{name: jnp.asarray(value, present.dtype)})
    amplitudes = [name for name in _AMPLITUDES if _is_leaf(kernel, name, trees=True)]
    return _amplified(kernel, amplitudes[0], x, power) if amplitudes else kernel


def _as_rows(x: PyTree) -> np.ndarray:
    """The inputs as one (n, d) matrix of floats."""
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], dtype=float)


def _input_scales(kernel: Any, x: np.ndarray, power: float, reach: float) -> dict[str, Any]:
    """New values for the fields that carry the units of the inputs."""
    spreads, squares = (np.where(v > 0, v, v.max() or 1) for v in (x.var(0), (x**2).mean(0)))
    fields: dict[str, Any] = {}
    if isinstance(kernel, Periodic):  # whose length scale is a share of a turn
        fields["lengthscale"] = 2 * reach * math.sqrt(len(spreads))
    elif _is_leaf(kernel, "lengthscale"):
        # Distances add up over the inputs, so each scale grows as the root of their number.
        by_input = kernel.lengthscale.shape == spreads.shape
        fields["lengthscale"] = reach * np.sqrt(
            len(spreads) * spreads if by_input else x.var(0).sum() or 1
        )
    elif _is_leaf(kernel, "variance") and kernel.variance.shape == squares.shape:
        fields["variance"] = 1 / squares
    elif isinstance(kernel, NNGP) and np.size(kernel.weight_variance) > 1:
        # One value a layer: the first meets the inputs, and the last the targets.
        hidden = np.full(kernel.weight_variance.size - 2, 2.0)
        fields["weight_variance"] = np.r_[1 / (squares.mean() * reach**2), hidden, power]
        biases = np.r_[1 / reach**2, hidden / 20, power / 10]
        fields["bias_variance"] = biases if kernel.bias_variance.ndim else min(1.0, power)
    return fields


def _is_leaf(kernel: Any, name: str, *, trees: bool = False) -> bool:
    """Whether `kernel` has a field of this name that holds an array or, with `trees`, several."""
    fields = {field.name for field in dataclasses.fields(kernel) if field.init}
    value = getattr(kernel, name) if name in fields else None
    leaves = jax.tree.leaves(value) if trees else [value]
    return bool(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)


def _amplified(kernel: Any, name: str, x: PyTree, power: float) -> Kernel:
    """The kernel with that field scaled to give a variance of `power`, by secant steps in logs."""

    def scaled(log_factor: float) -> Any:
        value = jax.tree.map(lambda leaf: leaf * math.exp(log_factor), getattr(kernel, name))
        return replace(kernel, **{name: value})

    def miss(log_factor: float) -> float:
        return math.log(_power(scaled(log_factor), x)) - math.log(power)

    (a, at_a), (b, at_b) = (1.0, miss(1.0)), (0.0, miss(0.0))
    for _ in range(8):
        if abs(at_b) < 0.01 or at_a == at_b:
            break
        step = float(np.clip(-at_b * (b - a) / (at_b - at_a), -30, 30))
        (a, at_a), (b, at_b) = (b, at_b), (b + step, miss(b + step))
    return scaled(b)


_variances = compiled(tiled.variances)


def _power(kernel: Kernel, x: PyTree) -> float:
    """The mean prior variance, kept positive and finite."""
    variances = np.asarray(from_host(functools.partial(_variances, kernel), x, _TILE), float)
    return float(np.clip(np.nan_to_num(variances.mean()), 1e-300, 1e300))


def _blind_fits(data: Batch, outputs: int) -> tuple[float, float]:
    """The log likelihood of latent values that are all zero, and of the best constant ones."""

    def loss_fn(constant: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _constant_loss(constant, data)
        return float(loss), np.asarray(gradient, float)

    zeros = np.zeros(outputs)
    best = scipy.optimize.minimize(loss_fn, zeros, jac=True, method="L-BFGS-B")
    return -loss_fn(zeros)[0], -best.fun


@compiled
@jax.value_and_grad
def _constant_loss(constant: jax.Array, data: Batch) -> jax.Array:
    """The loss of the data if every row has the same outputs, (c,), and its gradient in those."""
    return data.loss(jnp.broadcast_to(constant, (data.rows, len(constant))))


def is_all_noise(process: Process) -> bool:
    """Whether the evidence is no more than a model gets that takes no notice of the inputs.

    Two such models are tried: latent values that are all zero, and the best constant ones. Under a
    Gaussian likelihood each gets the multiple of the noise that suits it best.
    """
    evidence, data = float(process.log_evidence()), process.observations().whole()
    likelihood: Any = data.likelihood
    outputs = math.prod(process.output_shape)
    margin = min(2.0, 0.05 * data.copies() * outputs)  # nats: what tuning finds in noise by chance
    if not likelihood._quadratic:
        zero, best = _blind_fits(replace(data, x=None), outputs)
        # The prior that a constant needs costs a few nats an output.
        return abs(evidence - zero) < margin or 0 < best - evidence < 2 * margin * outputs
    y = _masked(likelihood, data)
    noise = np.broadcast_to(np.asarray(likelihood.noise_variance, float), y.shape)
    noise = np.ma.array(np.where(y.mask, 1, noise), mask=y.mask)
    if not noise.all():
        return False
    copies = np.ones(len(y)) if data.weights is None else np.asarray(data.weights, float)
    copies = np.broadcast_to(copies[:, None], y.shape)

    def white(residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """The log likelihood of residuals that are pure noise, and that noise's variance."""
        fitted = noise * max(np.ma.average(residuals**2 / noise, weights=copies), 1e-300)
        return -0.5 * float((copies * (np.log(2 * np.pi * fitted) + 1)).sum()), fitted

    means = np.ma.average(y, axis=0, weights=copies / noise)
    centred, fitted = white(y - means)
    # A constant is paid for by the width of the prior that it needs.
    constant = centred - 0.5 * np.log1p(np.e * means**2 * (copies / fitted).sum(0)).sum()
    return min(abs(evidence - white(y)[0]), abs(evidence - constant)) < margin
