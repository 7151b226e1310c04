"""The one switch between code that is written for a CPU and code for an accelerator."""

from contextlib import AbstractContextManager
from typing import Any

import jax

_assumed = jax.make_user_context(None)  # part of jit's key, so each value compiles its own code


def platform() -> str:
    """ "cpu", "gpu" or "tpu": JAX's default backend, unless another is assumed."""
    return _assumed.value or jax.default_backend()


def on_cpu() -> bool:
    return platform() == "cpu"


def assuming(name: str) -> AbstractContextManager[Any]:
    """Take the branches of that platform, wherever the code runs: for tests, and for exporting."""
    return _assumed(name)
