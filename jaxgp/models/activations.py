"""The activation functions that can be given by name."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxgp.errors import InputError

ActivationFn = Callable[[jax.Array], jax.Array]

ACTIVATIONS: dict[str, ActivationFn] = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "abs": jnp.abs,
    "erf": jax.lax.erf,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
}


def activation_fn(activation: str | ActivationFn) -> ActivationFn:
    """The function that a name stands for; a function is returned as it is."""
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise InputError(
            f"activation must be a function or one of {', '.join(ACTIVATIONS)}; got {activation!r}."
        )
    return ACTIVATIONS[activation]
