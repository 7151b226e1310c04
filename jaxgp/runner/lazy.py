"""Slow modules that load on first use, so that checking a config never waits for them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["analysis", "jax", "jnp", "optax", "plots"]


class _Deferred:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._module_name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import optax

    from jaxgp import analysis, plots
else:
    analysis = _Deferred("jaxgp.analysis")
    jax = _Deferred("jax")
    jnp = _Deferred("jax.numpy")
    optax = _Deferred("optax")
    plots = _Deferred("jaxgp.plots")
