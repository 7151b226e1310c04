"""The linear system at the heart of a function-space posterior.

With Λ = L Lᵀ the curvature of the loss, the latent covariance is

    k(x*, x*) − k(x*, X) R k(X, x*),    R = L B⁻¹ Lᵀ,    B = I + Lᵀ K L.

Every eigenvalue of B is at least 1 and Λ is never inverted, so this holds however confident a
classifier is. Gaussian noise may take the form L = I, B = K + σ²I instead, which allows σ² = 0.
"""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.inference.room import by_row
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.linalg.factor import Cholesky, add_diagonal, as_blocks, each_matrix, einsum, matmul
from jaxgp.linalg.rounding import LARGEST_ERROR
from jaxgp.linalg.spectral import whitening
from jaxgp.pytrees import PyTree, is_traced, pytree, static


class System:
    """R, factorised. `cross` is k(X, x*): (n, m) from a scalar kernel, else (n, c, m, c)."""

    factor: Any  #: of B, unless a subclass gives its own `error` and `log_det`
    copies: ClassVar[int] = 4  #: of `cross`, that `reduction` holds at once

    @property
    def error(self) -> Array:
        """The relative rounding error; NaN or at least 1 if the factorisation failed."""
        return self.factor.error

    def whole_error(self) -> Array:
        """`error`, with any further rounding that can spoil a result but not make the fit fail."""
        return self.error

    def reduction_error(self, cross: Array) -> Array | float:
        """The rounding error of `reduction`'s variances, if it is more than their last digit."""
        return 0.0

    def log_det(self) -> Array:
        """log det B."""
        return self.factor.log_det()

    def apply(self, v: Array) -> Array:
        """R v, for v of shape (n, c)."""
        raise NotImplementedError

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        """crossᵀ R other, (m, c, l, c). With no other, each point's own: (m, c, c) or (m, c)."""
        raise NotImplementedError


def inner_products(columns_fn: Callable[[Any], Array], a: Any, b: Any = None) -> Array:
    """The sums over k of products of `columns_fn`, (k, m, c): within each point of a, or with b."""
    left = columns_fn(a)
    if b is None:
        return einsum("kmc,kmd->mcd", left, left)
    right = left if b is a else columns_fn(b)
    products = matmul(left.reshape(len(left), -1).T, right.reshape(len(right), -1))
    return products.reshape(left.shape[1:] + right.shape[1:])


@pytree
class Coupled(System):
    """Any kernel and likelihood: one factor of size nc. `root` is L, (n, c, c)."""

    root: Array = by_row()
    factor: Cholesky = by_row()

    @classmethod
    def of(cls, gram: Array, root: Array, noise: Any = 1.0) -> "Coupled":
        return cls(root, Cholesky.of(_congruent(gram, root, noise)))

    def push(self, v: Array) -> Array:
        """Lᵀ v, from (n, c, ...) to (nc, k)."""
        return _left(self.root, v)

    def apply(self, v: Array) -> Array:
        return matmul(self.root, self.factor.solve(self.push(v)).reshape(*v.shape, 1))[..., 0]

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        return inner_products(self._whitened, cross, other)

    def _whitened(self, cross: Array) -> Array:
        n, c, _ = self.root.shape
        if cross.ndim == 2:
            pushed = (self.root.mT[:, :, None, :] * cross[:, None, :, None]).reshape(n * c, -1)
        else:
            pushed = self.push(cross)
        return self.factor.whiten(pushed).reshape(n * c, -1, c)

    def extended(self, cross: Array, gram: Array, root: Array, noise: Array) -> "Coupled":
        """The system with further points, given k(X, new) and k(new, new) as blocks."""
        root = as_blocks(root)
        beside = _left(root, self.push(cross).T.reshape(*root.shape[:2], -1)).T
        factor = self.factor.extended(beside, _congruent(gram, root, noise))
        return Coupled(jnp.concatenate([self.root, root]), factor)


def _congruent(gram: Array, root: Array, noise: Any) -> Array:
    """Lᵀ K L + noise · I."""
    n, c, _ = root.shape
    if gram.ndim == 2:
        flat = root.mT.reshape(n * c, c)
        matrix = gram[:, None, :, None] * matmul(flat, flat.T).reshape(n, c, n, c)
    else:
        matrix = _left(root, _left(root, gram).T.reshape(n, c, n * c))
    return add_diagonal(matrix.reshape(n * c, n * c), jnp.ravel(noise))


def _left(root: Array, v: Array) -> Array:
    n, c, _ = root.shape
    v = v.reshape(n, c, -1)
    return (root * v if c == 1 else matmul(root.mT, v)).reshape(n * c, -1)


@pytree
class Independent(System):
    """A scalar kernel and a diagonal Λ: a factor of size n for each output, or one for all.

    `scale` is the diagonal of L, (g, n), with g = c or 1.
    """

    repeats: Array  #: c / g
    scale: Array = by_row(axis=1)
    factors: Cholesky = by_row()

    @classmethod
    def of(cls, gram: Array, root: Array, noise: Any = 1.0, repeats: int = 1) -> "Independent":
        """`root` is the diagonal of L, (n, g)."""
        factor_fn = lambda s, noise: Cholesky.of(add_diagonal(_scaled(s, gram, s), noise))
        factors = each_matrix(factor_fn, root.T, jnp.full_like(root, noise).T)
        return cls(jnp.asarray(repeats, gram.dtype), root.T, factors)

    def extended(self, cross: Array, gram: Array, root: Array, noise: Array) -> "Independent":
        """The system with further points, given k(X, new) and k(new, new)."""

        def factor_fn(factor: Cholesky, old: Array, new: Array, noise: Array) -> Cholesky:
            corner = add_diagonal(_scaled(new, gram, new), noise)
            return factor.extended(_scaled(old, cross, new), corner)

        factors = each_matrix(factor_fn, self.factors, self.scale, root.T, noise.T)
        return Independent(self.repeats, jnp.concatenate([self.scale, root.T], 1), factors)

    @property
    def error(self) -> Array:
        errors = self.factors.error
        return errors.max() if is_traced(errors) else np.asarray(errors).max()

    def log_det(self) -> Array:
        return self.repeats * jax.vmap(Cholesky.log_det)(self.factors).sum()

    def solve(self, v: Array) -> Array:
        """Each group's R applied to its own columns, (g, n, k)."""
        scale = self.scale[..., None]
        return scale * each_matrix(Cholesky.solve, self.factors, scale * v)

    def apply(self, v: Array) -> Array:
        columns = v.reshape(len(v), len(self.scale), -1).swapaxes(0, 1)
        return self.solve(columns).swapaxes(0, 1).reshape(v.shape)

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        """As the contract says, but with g in the place of c."""
        white = self._whitened(cross)
        if other is None:
            return (white**2).sum(1).T
        products = matmul(white.mT, white if other is cross else self._whitened(other))
        identity = jnp.eye(len(white), dtype=white.dtype)
        return products.transpose(1, 0, 2)[..., None] * identity[None, :, None, :]

    def _whitened(self, cross: Array) -> Array:
        return each_matrix(Cholesky.whiten, self.factors, self.scale[..., None] * cross[None])


def _scaled(rows: Array, gram: Array, columns: Array) -> Array:
    return rows[:, None] * gram * columns[None, :]


@pytree
class Projected(System):
    """R = Wᵀ (I − A⁻¹) W on M inducing inputs, with W k(Z, Z) Wᵀ = I and A = I + Σᵢ φᵢ Λᵢ φᵢᵀ.

    The features φ = W k(Z, x) have Mg rows, for g outputs that are coupled.

    Attributes:
        feature_errors: The relative rounding error of each feature's square, which is large where
            inducing inputs nearly repeat each other.
    """

    whitener: Array
    factor: Cholesky
    outputs: int = static()
    feature_errors: Any = 0.0

    @classmethod
    def prior(cls, gram: Array, outputs: int) -> "Projected":
        """Before any data, from k(Z, Z)."""
        if gram.ndim == 2:
            whitener, errors = whitening(gram)
            whitener = jnp.kron(whitener, jnp.eye(outputs, dtype=gram.dtype))
            errors = jnp.repeat(errors, outputs)
        else:
            whitener, errors = whitening(gram.reshape(len(gram) * outputs, -1))
        identity = jnp.eye(len(whitener), dtype=gram.dtype)
        return cls(whitener, Cholesky(identity, jnp.zeros((), gram.dtype)), outputs, errors)

    @compiled
    def observing(self, curvature: Array) -> "Projected":
        """With more terms in the sum. It costs (Mg)³, whatever the data so far."""
        return replace(self, factor=Cholesky.of(self.factor.matrix() + curvature))

    @compiled
    def whole_error(self) -> Array:
        learnt = self._learnt()
        share = (self.feature_errors * learnt).sum() / learnt.sum().clip(1)
        return jnp.maximum(self.error, share.clip(max=LARGEST_ERROR))

    def reduction_error(self, cross: Array) -> Array | float:
        # An unresolved feature stands for finer ones too, which rounding has hidden altogether.
        errors, learnt = self.feature_errors, self._learnt()
        weights = jnp.where(errors < 1, errors * learnt, 100 * learnt.clip(max=0.1))
        return einsum("r,rmg->mg", weights, self.features(cross) ** 2)

    def _learnt(self) -> Array:
        """The share of each feature's prior variance that the data takes away.

        An error in a feature does harm only in that measure.
        """
        return 1 - 1 / (self.factor.lower**2).sum(1)

    def features(self, cross: Array) -> Array:
        """φ, (Mg, m, g)."""
        size, g = len(self.whitener), self.outputs
        if cross.ndim == 2:
            return einsum("rzg,zm->rmg", self.whitener.reshape(size, -1, g), cross)
        return matmul(self.whitener, cross.reshape(size, -1)).reshape(size, *cross.shape[2:])

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        prior = inner_products(self.features, cross, other)
        return _squeezed(prior - self.remaining(cross, other))

    def remaining(self, cross: Array, other: Array | None = None) -> Array:
        """φᵀA⁻¹φ: the posterior covariance of what the inducing inputs span."""
        return inner_products(lambda side: self.factor.whiten(self.features(side)), cross, other)

    def explain(self, values: Array, key: Array | None) -> Array:
        """R v for each v in (M, c, k); with a key, what makes a prior draw a posterior one."""
        u = matmul(self.whitener, values.reshape(len(self.whitener), -1))
        left = (
            self.factor.solve(u)
            if key is None
            else self.factor.colour(jax.random.normal(key, u.shape, u.dtype))
        )
        return matmul(self.whitener.T, u - left).reshape(values.shape)


def _squeezed(reduction: Array) -> Array:
    """(m, 1, 1) as (m, 1), the form for outputs that are independent and alike."""
    return reduction[:, 0] if reduction.shape[1:] == (1, 1) and reduction.ndim == 3 else reduction


@pytree
class NoiseSystem(System):
    """R = (K + σ²I)⁻¹ for a large n.

    Attributes:
        repeats: The outputs that share the matrix: c for a scalar kernel, and otherwise 1.
        factor: The `BlockedCholesky` of K + σ²I, unless a subclass has another way to solve.
    """

    repeats: int = static()
    factor: Any = field(default=None, kw_only=True)

    def solve(self, columns: Array) -> Array:
        """R times columns, by default from the `factor` of K + σ²I."""
        return self.factor.solve(columns)

    def split(self, columns: Array) -> tuple[Array, Array]:
        """Two arrays whose product aᵀb is columnsᵀ R columns."""
        return (self.factor.whiten(columns),) * 2

    def log_det(self) -> Array:
        return self.repeats * self.factor.log_det()

    def apply(self, v: Array) -> Array:
        return self.solve(v.reshape(-1, self.repeats)).reshape(v.shape)

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        g = 1 if cross.ndim == 2 else cross.shape[1]
        flat_fn = lambda side: side.reshape(len(side) * g, -1)
        if other is None or other is cross:
            pair = self.split(flat_fn(cross))
        else:
            pair = self.solve(flat_fn(cross)), flat_fn(other)
        a, b = (part.reshape(len(part), -1, g) for part in pair)
        return _squeezed(einsum("kmc,kmd->mcd" if other is None else "kmc,kld->mcld", a, b))


@pytree
class Softmax(System):
    """A scalar kernel and the whole softmax Λ, from c + 1 factors of size n and not one of size nc.

    Λ = diag π − ππᵀ is a diagonal less one rank a point. With E the `Independent` system for
    diag π, R = E − E (Σ_c E_c)⁻¹ E (Rasmussen and Williams, 2006, section 3.5).
    """

    classes: Independent
    total: Cholesky = by_row()

    @classmethod
    def of(cls, gram: Array, f: Array, counted: Array) -> "Softmax":
        """`counted` is the root of a row's weight, or 0 for padding."""
        classes = Independent.of(gram, jnp.exp(0.5 * jax.nn.log_softmax(f)) * counted[:, None])

        def add(total: Array, group: tuple[Cholesky, Array]) -> tuple[Array, None]:
            half = group[0].whiten(jnp.diag(group[1]))
            return total + matmul(half.T, half), None

        total = jax.lax.scan(
            add, jnp.diag(jnp.asarray(counted == 0, f.dtype)), (classes.factors, classes.scale)
        )[0]
        return cls(classes, Cholesky.of(total))

    @property
    def error(self) -> Array:
        return jnp.maximum(self.classes.error, self.total.error)

    def log_det(self) -> Array:
        weights = (self.classes.scale**2).sum(0)
        of_weights = jnp.log(jnp.where(weights > 0, weights, 1)).sum()
        return self.classes.log_det() + self.total.log_det() - of_weights

    def apply(self, v: Array) -> Array:
        first = self.classes.apply(v)
        shared = self.total.solve(first.sum(1, keepdims=True))
        return first - self.classes.apply(jnp.broadcast_to(shared, v.shape))

    def reduction(self, cross: Array, other: Array | None = None) -> Array:
        solved_fn = lambda side: self.classes.solve(side[None]).transpose(1, 2, 0)
        left = solved_fn(cross)
        identity = jnp.eye(left.shape[-1], dtype=left.dtype)
        if other is None:
            right, own = None, (cross[..., None] * left).sum(0)[..., None] * identity[None]
        else:
            right = left if other is cross else solved_fn(other)
            own = einsum("nm,nkc->mck", cross, right)[..., None] * identity[None, :, None, :]
        return own - inner_products(self.total.whiten, left, right)


def gram_matrix(kernel: Kernel, x1: PyTree, x2: PyTree = None) -> Array:
    """The kernel in the form that systems take: k for a scalar kernel, else its blocks."""
    return tiled.matrix(kernel, x1, x2) if kernel.scalar else tiled.block_matrix(kernel, x1, x2)


def times(gram: Array, v: Array) -> Array:
    """K v, (n, c), for either form of K."""
    return matmul(gram, v) if gram.ndim == 2 else einsum("ncmd,md->nc", gram, v)


def factorised(gram: Array, root: Array, noise: Any = 1.0, repeats: int = 1) -> Any:
    """The system with B = Lᵀ K L + noise · I, in the cheapest form that is exact.

    Args:
        root: L, (n, c, c); or its diagonal, (n, c).
        repeats: The outputs that share each column of a diagonal, under a scalar kernel.
    """
    if root.ndim == gram.ndim == 2:
        return Independent.of(gram, root, noise, repeats)
    return Coupled.of(gram, as_blocks(root), noise)
