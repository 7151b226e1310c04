"""The NNGP and NTK of any network, estimated from random initialisations at its own width."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians.network import spread
from jaxgp.jacobians.prior import checked_precision
from jaxgp.kernels.base import Footprint, Kernel
from jaxgp.kernels.finite import jacobian_kernel
from jaxgp.linalg.factor import in_full_precision, matmul
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET
from jaxgp.models import matching_precision
from jaxgp.pytrees import PyTree, one_row, pytree, static, take_rows
from jaxgp.tracing.snapshot import Snapshot

KINDS = ("nngp", "ntk")


@pytree
class MonteCarloKernel(Kernel):
    """The mean of `draws` finite networks' kernels; made by `monte_carlo_kernel`.

    Each network is drawn afresh from `seed` when it is needed, so that one is in memory at a time
    and every call sees the same ones. That keeps the kernel positive semidefinite across calls.
    """

    seed: Array
    weight_variance: Any
    bias_variance: Any
    prior_precision: PyTree
    model: Any = static()
    kind: str = static()
    draws: int = static()
    code: Snapshot | None = static(default=None, saved=False)  #: what the model computes, if pinned

    def standard_error(
        self, x1: PyTree, x2: PyTree = None, *, memory_budget: int | None = None
    ) -> Array:
        """The (n, m) standard errors of `kernel(x1, x2)`. They leave out the width's bias."""
        checks.require_count("draws, for a standard error,", self.draws, minimum=2)
        return self._evaluate("error_matrix", memory_budget, x1=x1, x2=x2)

    def pinned(self, x: PyTree) -> Self:
        code = self.code or Snapshot(functools.partial(_initial_outputs, self.model))
        return replace(self, code=code.pinned(one_row(x)))

    def check(self, x: PyTree) -> None:
        self._precision(_initialise.eval_shape(self, one_row(x)))

    def cast_inputs(self, x: PyTree, dtype: Any) -> PyTree:
        return checks.cast(x, dtype)  # integers may index an embedding

    def footprint(self, x: PyTree) -> Footprint:
        params = _initialise.eval_shape(self, one_row(x))
        program = jax.make_jaxpr(self.model.apply)(params, one_row(x))
        sizes = (getattr(value.aval, "size", 0) for step in program.eqns for value in step.outvars)
        # Every tile draws the networks again, so the largest tiles are the cheapest.
        return Footprint(pair=8, point=sum(sizes), tile=math.inf)

    def cross(self, a: PyTree, b: PyTree) -> Array:
        return running_moments(lambda index: self.one_network(index, a, b), self.draws)[0]

    def diagonal(self, a: PyTree) -> Array:
        return running_moments(lambda index: self.one_network(index, a, None), self.draws)[0]

    def error_matrix(self, x1: PyTree, x2: PyTree = None) -> Array:
        def errors(a: PyTree, b: PyTree) -> Array:
            squares = running_moments(lambda index: self.one_network(index, a, b), self.draws)[1]
            return jnp.sqrt(squares / (self.draws * (self.draws - 1.0)))

        return self._tiled(errors, x1, x2, 1)

    def network(self, index: Any, x: PyTree) -> tuple[PyTree, PyTree]:
        """The weights of one draw, and the precision of each array of them."""
        dtype = checks.common_dtype(self)  # `prepare` has cast the variances
        initial = checks.cast(_initialise(self, take_rows(x, slice(1)), index), dtype)
        precision = self._precision(initial)
        # One long draw, since each call of the generator is slow to compile.
        flat, unravel_fn = ravel_pytree(initial)
        noise = unravel_fn(jax.random.normal(self._key(2 * index + 1), flat.shape, dtype))
        return jax.tree.map(_draw, noise, initial, precision, self._kept(initial)), precision

    def one_network(self, index: Any, a: PyTree, b: PyTree | None) -> Array:
        """One draw's (n, m) kernel, or with `b=None` its (n,) diagonal."""
        if self.code is not None:
            self.code.verify()
        params, precision = self.network(index, a)
        if self.kind == "ntk":
            kernel = jacobian_kernel(self.model.apply, params, prior_precision=precision)
            kernel = kernel.with_budget(self.memory_budget // 2 + 1)
            return kernel.diag(a) if b is None else kernel(a, b)
        left, scale, offset = self._readout(params, precision, a)
        if b is None:
            return scale * (left * left).sum(1) + offset
        return scale * matmul(left, self._readout(params, precision, b)[0].T) + offset

    def integrates_readout(self, x: PyTree) -> bool:
        """Whether `one_network` is the outputs' covariance given all but the last layer."""

        def last_inputs(x: PyTree) -> Array | None:
            last = _final_dense(self.model, _initialise(self, x), x)[1]
            return last and last[1]

        return jax.eval_shape(last_inputs, one_row(x)) is not None

    @in_full_precision
    def _readout(self, params: PyTree, precision: PyTree, x: PyTree) -> tuple[Array, Any, Any]:
        """Features h, and s and t such that s·h(x)·h(x') + t is one draw's NNGP estimate."""
        if self.prior_precision is not None or not isinstance(self.model, nn.Module):
            outputs, last = self.model.apply(params, x), None
        else:
            outputs, last = _final_dense(self.model, params, x)
        if last is None:
            return outputs.reshape(len(outputs), -1), len(outputs) / outputs.size, 0
        path, inputs = last
        for name in ("params", *path):
            precision = precision[name]
        scale = 1 / (precision["kernel"] * math.prod(inputs.shape[1:-1]))
        return inputs.reshape(len(inputs), -1), scale, 1 / precision.get("bias", math.inf)

    def _key(self, index: Any) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl="threefry2x32"), index)

    def _precision(self, params: PyTree) -> PyTree:
        if self.prior_precision is None:
            given = {"weight_variance": self.weight_variance, "bias_variance": self.bias_variance}
            return matching_precision(self.model, params, **given)
        return spread("prior_precision", checked_precision(self.prior_precision, params), params)

    def _kept(self, params: PyTree) -> PyTree:
        """Which weights keep their initial values. A bias of variance zero is drawn, as zero."""
        if self.prior_precision is not None:
            return jax.tree.map(jnp.isinf, self._precision(params))
        ones = matching_precision(self.model, params, weight_variance=1.0, bias_variance=1.0)
        return jax.tree.map(math.isinf, ones)


def running_moments(draw_fn: Callable[[Array], Array], draws: int) -> tuple[Array, Array]:
    """The mean of the draws and their summed squared deviations, by Welford's updates."""
    draw_fn = jax.jit(jax.checkpoint(draw_fn, prevent_cse=False))

    def update(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        mean, squares = state
        value = draw_fn(index)
        moved = mean + (value - mean) / (index + 1).astype(mean.dtype)
        return (moved, squares + (value - mean) * (value - moved)), None

    indices = jnp.arange(draws)
    zeros = jnp.zeros_like(jax.eval_shape(draw_fn, indices[0]))
    return lax.scan(update, (zeros, zeros), indices)[0]


def _initial_outputs(model: Any, x: PyTree) -> PyTree:
    return model.apply(model.init(jax.random.key(0), x), x)


@jax.jit
def _initialise(kernel: MonteCarloKernel, x: PyTree, index: Any = 0) -> PyTree:
    return kernel.model.init(kernel._key(2 * index), x)


def _draw(noise: Array, initial: Array, precision: Any, kept: Any) -> Array:
    drawn = noise * lax.rsqrt(jnp.asarray(precision, noise.dtype))
    # Where no initial value is kept, the model's own initialiser is never compiled.
    return drawn if kept is False else jnp.where(kept, initial, drawn)


def _final_dense(
    model: nn.Module, params: PyTree, x: PyTree
) -> tuple[Any, tuple[tuple[str, ...], Array] | None]:
    """The outputs and, if a `Dense` used nowhere else gives them, its path and its inputs."""
    calls = []

    def record(call_fn: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = call_fn(*args, **kwargs)
        if type(context.module) is nn.Dense and context.method_name == "__call__":
            calls.append((context.module.path, args[0] if args else kwargs["inputs"], result))
        return result

    with nn.intercept_methods(record):
        outputs = model.apply(params, x)
    if not calls or calls[-1][2] is not outputs:
        return outputs, None
    path, inputs, _ = calls.pop()
    return outputs, None if any(path == other for other, *_ in calls) else (path, inputs)


def monte_carlo_kernel(
    model: Any,
    key: Array,
    *,
    kind: str = "nngp",
    draws: int = 100,
    weight_variance: Any = None,
    bias_variance: Any = None,
    prior_precision: PyTree = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> MonteCarloKernel:
    """The NNGP or NTK of any network, as the mean over random draws of its weights.

    The NNGP is the mean over outputs of E[f(x) f(x')], and the NTK that of E[J(x) Δ⁻¹ J(x')ᵀ].
    Where a `flax.linen.Dense` gives the outputs, the NNGP's expectation over its weights is taken
    exactly. The noise then falls as (draws × width)^(−1/2); `kernel.standard_error(x)` measures it.
    A bias of order 1/width remains, so pass a wide model. Each call costs `draws` passes over its
    inputs. The draws are fixed by `key`, and the kernel is differentiable in the variances.

    Args:
        model: A Linen module, or anything with `init(key, x)` and `apply(params, x)`.
        key: Chooses the networks.
        kind: `"nngp"` or `"ntk"`.
        draws: How many networks to average.
        weight_variance: σw², as for `nngp_kernel`. Weights are drawn from N(0, σw²/fan-in) whatever
            the model's own initialisers are; normalisation layers keep their initial values.
        bias_variance: σb², likewise.
        prior_precision: In place of the two variances, for a model with other kinds of weights: a
            number or a pytree prefix of the weights, which are drawn from N(0, 1/precision). Those
            with an infinite precision keep their initial values.
        memory_budget: Bytes of working memory, beside one network's weights.
    """
    checks.require_choice("kind", kind, KINDS)
    draws = checks.require_count("draws", draws)
    if not (hasattr(model, "init") and hasattr(model, "apply")):
        raise InputError(
            f"model must have init and apply methods, but is a {type(model).__name__}."
        )
    given = {"weight_variance": weight_variance, "bias_variance": bias_variance}
    if prior_precision is None:
        given = {name: _variance(model, name, value) for name, value in given.items()}
    elif any(value is not None for value in given.values()):
        raise InputError(
            "Give prior_precision, or weight_variance and bias_variance, but not both."
        )
    return MonteCarloKernel(
        seed=jax.random.bits(key, (2,), jnp.uint32),
        prior_precision=prior_precision,
        model=model,
        kind=kind,
        draws=draws,
        code=Snapshot(functools.partial(_initial_outputs, model)),
        **given,
    ).with_budget(memory_budget)


def _variance(model: Any, name: str, value: Any) -> Any:
    value = getattr(model, name, None) if value is None else value
    if value is None:
        raise InputError(
            f"{name} must be given for a {type(model).__name__}, unless prior_precision is. Flax's "
            "default initialisers are close to weight_variance=1.0 and bias_variance=0.0."
        )
    checks.require_positive(name, value, zero=True)
    return checks.as_array(name, value) * 1.0
