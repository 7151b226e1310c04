"""A posterior that was fitted in float64, for use in float32.

A closely fitted regression is too ill-conditioned to be tuned or factorised in float32. But
rounding the finished factor costs only the root of that condition number.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgp import checks
from jaxgp.inference.network.curvature.full import Full
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.jacobians.network import Network


def in_weight_space(process: NetworkProcess, data: Any) -> NetworkProcess:
    """The same exact posterior, whose variances are sums of squares in which nothing cancels."""
    if isinstance(process.method, Full):
        return process
    full = replace(process, method=Full(seed=process.method.seed))
    return replace(full.at(process.model, process.observations(data)), offset=process.offset)


def narrowed(process: Any, network: Network) -> NetworkProcess:
    """An exact one in float32, with the network as it is there."""

    def narrow(leaf: Any) -> Any:
        values = np.asarray(leaf)
        return checks.cast(values.astype(np.int32) if values.dtype == int else values, np.float32)

    factor = process.method.factor
    condition = np.asarray(factor.error) / np.finfo(np.float64).eps
    factor = replace(factor, error=np.finfo(np.float32).eps * np.sqrt(condition))
    bare, method = replace(process.kernel, network=None), replace(process.method, factor=factor)
    process = jax.tree.map(narrow, replace(process, kernel=bare, method=method))
    return replace(process, kernel=replace(process.kernel, network=network)).restored().reported()
