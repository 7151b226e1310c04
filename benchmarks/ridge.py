"""The gradient of a kernel-ridge loss in its support points, as in data set distillation.

jaxgp and neural-tangents both run it, each with its own kernel.
"""

import jax
import jax.numpy as jnp
import measure
from rows import RIDGE, Row


def work(row: Row, kernel_fn) -> measure.Work:
    def loss(support, labels, x, y):
        gram = kernel_fn(support, None)
        gram += RIDGE * jnp.trace(gram) / row.n * jnp.eye(row.n)
        weights = jax.scipy.linalg.solve(gram, labels, assume_a="pos")
        return ((kernel_fn(x, support) @ weights - y) ** 2).mean()

    problem = jax.block_until_ready(jax.device_put(row.ridge_problem()))
    seconds, step = measure.timed(lambda: jax.jit(jax.grad(loss)).lower(*problem).compile())
    values = lambda gradient: {"gradient": gradient[:3]}
    return measure.Work(lambda: step(*problem).block_until_ready(), values, seconds)
