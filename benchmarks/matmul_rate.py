"""Print this machine's rate for a large matrix product, in operations a second."""

import sys

import jax
import jax.numpy as jnp
from measure import warm_seconds

SIZE = 2048

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", sys.argv[1] == "float64")
    a = jax.random.normal(jax.random.key(0), (SIZE, SIZE), sys.argv[1])
    product = lambda: jnp.matmul(a, a, precision="highest").block_until_ready()
    print(2 * SIZE**3 / warm_seconds(product))
