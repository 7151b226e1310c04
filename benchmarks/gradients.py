"""Gradients through a kernel. jaxgp and neural-tangents both run them, each with its own."""

import jax
import jax.numpy as jnp
import measure
import numpy as np
from rows import RIDGE, Row


def work(row: Row, kernel_fn) -> measure.Work:
    def weighted_sum(x1, x2, weights):
        return (kernel_fn(x1, x2) * weights).sum()

    def ridge_loss(support, labels, x, y):
        """As in data set distillation."""
        gram = kernel_fn(support, None)
        gram += RIDGE * jnp.trace(gram) / row.n * jnp.eye(row.n)
        weights = jax.scipy.linalg.solve(gram, labels, assume_a="pos")
        return ((kernel_fn(x, support) @ weights - y) ** 2).mean()

    loss = weighted_sum if row.use == "slope" else ridge_loss
    problem = (*row.sides(), _weights(row)) if row.use == "slope" else row.ridge_problem()
    problem = jax.block_until_ready(jax.device_put(problem))
    seconds, step = measure.timed(lambda: jax.jit(jax.grad(loss)).lower(*problem).compile())
    values = lambda gradient: {"gradient": np.asarray(gradient)[row.compared(row.n)]}
    return measure.Work(lambda: step(*problem).block_until_ready(), values, seconds)


def _weights(row: Row) -> np.ndarray:
    """With none on the diagonal, where the peer's slope is not exact."""
    weights = np.random.default_rng(3).standard_normal((row.n, row.m or row.n), row.dtype)
    np.fill_diagonal(weights, 0)
    return weights
