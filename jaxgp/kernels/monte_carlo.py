"""The NNGP and NTK of any network, estimated from random initialisations at its own width."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.errors import InputError, InputWarning
from jaxgp.jacobians import structured
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.prior import checked_precision
from jaxgp.jacobians.weights import spread
from jaxgp.kernels.base import Footprint, Kernel
from jaxgp.kernels.finite import jacobian_kernel
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET, map_rows
from jaxgp.models.adapters import Evaluation, as_function
from jaxgp.models.base import chosen_prior
from jaxgp.models.precision import precision_of
from jaxgp.pytrees import PyTree, Static, one_row, pytree, static, take_rows
from jaxgp.tracing.program import Program
from jaxgp.tracing.roles import Role, find_readout, find_roles
from jaxgp.tracing.snapshot import Snapshot

KINDS = ("nngp", "ntk")


class _Survey(NamedTuple):
    """What the graph of a model shows."""

    roles: tuple[Role, ...]
    readout: tuple[int, ...]  #: the leaves that the NNGP integrates out
    size: int  #: the array elements of a forward pass, for one example
    training: tuple[str, ...]  #: the layers that had to be put in evaluation mode


@pytree
class MonteCarloKernel(Kernel):
    """The mean of `draws` finite networks' kernels; made by `monte_carlo_kernel`.

    Each network is drawn afresh from `seed` when it is needed, so that one is in memory at a time
    and every call sees the same ones. That keeps the kernel positive semidefinite across calls.

    Attributes:
        model: One that makes its own weights; or None, if they came with the `template`.
        code: What that model computes, once it is pinned.
    """

    seed: Array
    weight_variance: Any
    bias_variance: Any
    prior_precision: PyTree
    model: Any = static()
    kind: str = static()
    draws: int = static()
    code: Snapshot | None = static(default=None, saved=False)
    template: Network | None = None

    def standard_error(
        self, x1: PyTree, x2: PyTree = None, *, memory_budget: int | None = None
    ) -> Array:
        """The (n, m) standard errors of `kernel(x1, x2)`. They leave out the width's bias."""
        checks.require_count("draws, for a standard error,", self.draws, minimum=2)
        return self._evaluate("error_matrix", memory_budget, x1=x1, x2=x2)

    def pinned(self, x: PyTree) -> Self:
        if self.template is not None:
            return replace(self, template=self.template.at(x))
        code = self.code or Snapshot(functools.partial(_initial_outputs, self.model))
        return replace(self, code=code.pinned(one_row(x)))

    def check(self, x: PyTree) -> None:
        survey = self._survey(x)
        self._precision(survey, _start.eval_shape(self, one_row(x))[1])
        if survey.training:
            warnings.warn(
                f"The model has {' and '.join(survey.training)} in training mode, which would make "
                "an output depend on its batch. The kernel is that of evaluation mode.",
                InputWarning,
                stacklevel=2,
            )

    def data_leaves(self) -> PyTree:
        return self.template

    def cast_inputs(self, x: PyTree, dtype: Any) -> PyTree:
        return checks.cast(x, dtype)  # integers may index an embedding

    def footprint(self, x: PyTree) -> Footprint:
        # Every tile draws the networks again, so the largest tiles are the cheapest.
        return Footprint(pair=8, point=self._survey(x).size, tile=math.inf)

    def cross(self, a: PyTree, b: PyTree) -> Array:
        return running_moments(lambda index: self.one_network(index, a, b), self.draws)[0]

    def diagonal(self, a: PyTree) -> Array:
        return running_moments(lambda index: self.one_network(index, a, None), self.draws)[0]

    def error_matrix(self, x1: PyTree, x2: PyTree = None) -> Array:
        def errors(a: PyTree, b: PyTree) -> Array:
            squares = running_moments(lambda index: self.one_network(index, a, b), self.draws)[1]
            return jnp.sqrt(squares / (self.draws * (self.draws - 1.0)))

        return self._tiled(errors, x1, x2, 1)

    def network(self, index: Any, x: PyTree) -> tuple[Partial, PyTree, PyTree]:
        """One draw's `apply_fn` and weights, and the precision of each array of them."""
        dtype, survey = checks.common_dtype(self), self._survey(x)  # `prepare` has cast the leaves
        apply_fn, initial = checks.cast(_start(self, take_rows(x, slice(1)), index), dtype)
        precision = self._precision(survey, initial)
        # A bias of variance zero is drawn, as zero. What else is frozen keeps its initial value.
        frozen = precision_of(survey.roles, initial, 1.0, 1.0)
        kept = jax.tree.map(math.isinf, frozen)
        kept = kept if self.prior_precision is None else jax.tree.map(jnp.isinf, precision)
        # One long draw, since each call of the generator is slow to compile.
        flat, unravel_fn = ravel_pytree(initial)
        noise = unravel_fn(jax.random.normal(self._key(2 * index + 1), flat.shape, dtype))
        return apply_fn, jax.tree.map(_draw, noise, initial, precision, kept), precision

    def one_network(self, index: Any, a: PyTree, b: PyTree | None) -> Array:
        """One draw's (n, m) kernel, or with `b=None` its (n,) diagonal."""
        if self.code is not None:
            self.code.verify()
        apply_fn, params, precision = self.network(index, a)
        if self.kind == "ntk":
            kernel = jacobian_kernel(apply_fn, params, prior_precision=precision)
            kernel = kernel.with_budget(self.memory_budget // 2 + 1)
            return kernel.diag(a) if b is None else kernel(a, b)
        left, weight, bias = self._features(apply_fn, params, precision, a)
        if b is None:
            return weight * (left * left).sum(1) + bias
        return weight * matmul(left, self._features(apply_fn, params, precision, b)[0].T) + bias

    def _features(
        self, apply_fn: Partial, params: PyTree, precision: PyTree, x: PyTree
    ) -> tuple[Array, Any, Any]:
        """h, w and b, such that one draw's NNGP is w h(x)·h(x') + b."""
        readout = self._survey(x).readout
        network = Network(apply_fn, params, {}, tuple(sorted(readout)) or (0,))
        if not readout:
            return (outputs := network(x)) / math.sqrt(outputs.shape[1]), 1, 0
        weight, bias, *_ = [1 / jax.tree.leaves(precision)[leaf] for leaf in readout] + [0]
        (layer,) = structured.jacobian(network, x).layers
        return (
            layer.inputs.reshape(len(layer.inputs), -1) / math.sqrt(layer.positions),
            weight,
            bias,
        )

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """Each network's features with normal weights, which is exact for this kernel."""

        def tile_fn(x: PyTree, index: Array) -> Array:
            apply_fn, params, precision = drawn = self.network(index, x)
            keys = jax.random.split(jax.random.fold_in(key, index))
            if self.kind == "nngp":
                hidden, weight, bias = self._features(*drawn, x)
                noise = jax.random.normal(keys[0], (hidden.shape[1] + 1, outputs), hidden.dtype)
                return weight**0.5 * matmul(hidden, noise[1:]) + bias**0.5 * noise[:1]
            kernel, x = jacobian_kernel(apply_fn, params, prior_precision=precision).prepare(x=x)
            c = kernel.outputs(x)  # of which the kernel is the mean, so each has a draw of its own

            def output_fn(key: Array, k: Array) -> Array:
                return kernel.path(jax.random.fold_in(key, k), x, c, size)[:, k]

            each_fn = lambda key: lax.map(functools.partial(output_fn, key), jnp.arange(c)).sum(0)
            return lax.map(each_fn, jax.random.split(keys[1], outputs)).T / math.sqrt(c)

        def mean_fn(x: PyTree) -> Array:
            return running_moments(functools.partial(tile_fn, x), self.draws)[0]

        return map_rows(mean_fn, x, self.row_limit(x)) * math.sqrt(self.draws)

    def integrates_readout(self, x: PyTree) -> bool:
        """Whether `one_network` is the outputs' covariance given all but the last layer."""
        return bool(self._survey(x).readout)

    def _key(self, index: Any) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl="threefry2x32"), index)

    def _survey(self, x: PyTree) -> _Survey:
        return _survey.eval_shape(self, one_row(x)).value

    def _precision(self, survey: _Survey, params: PyTree) -> PyTree:
        if self.prior_precision is None:
            return precision_of(survey.roles, params, self.weight_variance, self.bias_variance)
        return spread("prior_precision", checked_precision(self.prior_precision, params), params)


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
    params, state = Evaluation(model).init(jax.random.key(0), x)
    return Evaluation(model)(state, params, x)


@jax.jit
def _start(kernel: MonteCarloKernel, x: PyTree, index: Any = 0) -> tuple[Partial, PyTree]:
    """One draw's `apply_fn`, and the weights that the model itself starts from."""
    if kernel.template is not None:
        return kernel.template.apply_fn, kernel.template.params
    params, state = Evaluation(kernel.model).init(kernel._key(2 * index), x)
    return Partial(Evaluation(kernel.model), state), params


@jax.jit
def _survey(kernel: MonteCarloKernel, x: PyTree) -> Static:
    apply_fn, params = _start(kernel, x)
    program = Program(lambda *both: apply_fn(*both), params, x)
    roles = find_roles(program, len(jax.tree.leaves(params)))
    if not roles and kernel.prior_precision is None:
        raise InputError("The model has no layers to draw by variance. Give a prior_precision.")
    # A model that makes its own weights keeps the estimator that saved kernels were fitted with.
    given = kernel.template is not None
    usual = isinstance(kernel.model, nn.Module) and kernel.prior_precision is None
    scalars = not any(map(jnp.ndim, jax.tree.leaves(kernel.prior_precision)))
    readout = find_readout(program, roles, reshaped=given) if usual or (given and scalars) else ()
    training = getattr(getattr(apply_fn.func, "original", apply_fn.func), "training", ())
    size = sum(operation.size() for operation in program.operations)
    return Static(_Survey(roles, readout, size, tuple(sorted(training))))


def _draw(noise: Array, initial: Array, precision: Any, kept: Any) -> Array:
    drawn = noise * lax.rsqrt(jnp.asarray(precision, noise.dtype))
    # Where no initial value is kept, the model's own initialiser is never compiled.
    return drawn if kept is False else jnp.where(kept, initial, drawn)


def monte_carlo_kernel(
    model: Any,
    key: Array,
    params: PyTree = None,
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
    Where a dense layer gives the outputs, the NNGP's expectation over its weights is taken
    exactly. The noise then falls as (draws × width)^(−1/2); `kernel.standard_error(x)` measures it.
    A bias of order 1/width remains, so pass a wide model. Each call costs `draws` passes over its
    inputs. The draws are fixed by `key`, and the kernel is differentiable in the variances.

    Args:
        model: A Linen, NNX or Equinox module; anything with `init(key, x)` and `apply(params, x)`;
            or, with `params`, any `apply_fn`.
        key: Chooses the networks.
        params: Its weights. They give the shapes, and the values of what is not drawn.
        kind: `"nngp"` or `"ntk"`.
        draws: How many networks to average.
        weight_variance: σw², as for `nngp_kernel`. Weights are drawn from N(0, σw²/fan-in) whatever
            the model's own initialisers are; normalisation layers keep their initial values.
        bias_variance: σb², likewise.
        prior_precision: In place of the two variances, a
            number or a pytree prefix of the weights, which are drawn from N(0, 1/precision). Those
            with an infinite precision keep their initial values.
        memory_budget: Bytes of working memory, beside one network's weights.
    """
    checks.require_choice("kind", kind, KINDS)
    draws = checks.require_count("draws", draws)
    fn, params = as_function(model, params)
    return MonteCarloKernel(
        seed=jax.random.bits(key, (2,), jnp.uint32),
        model=fn if params is None else None,
        kind=kind,
        draws=draws,
        code=Snapshot(functools.partial(_initial_outputs, fn)) if params is None else None,
        template=None if params is None else Network.create(fn, params),
        **chosen_prior(model, weight_variance, bias_variance, prior_precision),
    ).with_budget(memory_budget)
