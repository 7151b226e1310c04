"""The only classes and functions that a file can name.

The keys below and the classes' field names are the file format. When a class moves or is renamed,
change its address and keep its key; give any new field a default.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from jaxgp.errors import InputError
from jaxgp.inference.linear import affine
from jaxgp.models.activations import ACTIVATIONS

MODELS = {
    "ConvNet": "jaxgp.models.convnet:ConvNet",
    "LeNet": "jaxgp.models.convnet:LeNet",
    "MLP": "jaxgp.models.mlp:MLP",
}
CLASSES = MODELS | {
    # Posteriors
    "exact_posterior": "jaxgp.inference.exact:ExactPosterior",
    "network_posterior": "jaxgp.inference.network_posterior:NetworkPosterior",
    "blocked_posterior": "jaxgp.inference.blocked:BlockedPosterior",
    "iterative_posterior": "jaxgp.inference.iterative:IterativePosterior",
    "sparse_posterior": "jaxgp.inference.sparse:SparsePosterior",
    # What they hold
    "averaged_curvature": "jaxgp.inference.curvature.full:Averaged",
    "batch": "jaxgp.inference.observations:Batch",
    "blocked_cholesky": "jaxgp.linalg.blocked:BlockedCholesky",
    "blocked_system": "jaxgp.inference.blocked:Blocked",
    "convergence": "jaxgp.linalg.iterative:Convergence",
    "inducing_curvature": "jaxgp.inference.curvature.inducing:Inducing",
    "iterative_system": "jaxgp.inference.iterative:Iterative",
    "matrix_free_curvature": "jaxgp.inference.curvature.matrix_free:MatrixFree",
    "preconditioner": "jaxgp.inference.iterative:Preconditioner",
    "projected_system": "jaxgp.inference.systems:Projected",
    "rounding": "jaxgp.inference.exact:Rounding",
    "cholesky": "jaxgp.linalg.factor:Cholesky",
    "coupled_system": "jaxgp.inference.systems:Coupled",
    "independent_system": "jaxgp.inference.systems:Independent",
    "softmax_system": "jaxgp.inference.systems:Softmax",
    "curvature_options": "jaxgp.inference.options:Options",
    "diagonal_curvature": "jaxgp.inference.curvature.diagonal:Diagonal",
    "full_curvature": "jaxgp.inference.curvature.full:Full",
    "function_curvature": "jaxgp.inference.curvature.function:Function",
    "kronecker_basis": "jaxgp.inference.curvature.diagonal:Basis",
    "kronecker_curvature": "jaxgp.inference.curvature.diagonal:Kronecker",
    "lowrank_curvature": "jaxgp.inference.curvature.lowrank:LowRank",
    "layer_layout": "jaxgp.tracing.discovery:Layout",
    "network": "jaxgp.jacobians.network:Network",
    # Likelihoods
    "bernoulli": "jaxgp.likelihoods:Bernoulli",
    "categorical": "jaxgp.likelihoods:Categorical",
    "convex_likelihood": "jaxgp.likelihoods:ConvexLikelihood",
    "gaussian": "jaxgp.likelihoods:Gaussian",
    "poisson": "jaxgp.likelihoods:Poisson",
    # Kernels
    "constant_kernel": "jaxgp.kernels.algebra:Constant",
    "jacobian_kernel": "jaxgp.kernels.finite:JacobianKernel",
    "linear_kernel": "jaxgp.kernels.classic:Linear",
    "matern_kernel": "jaxgp.kernels.classic:Matern",
    "monte_carlo_kernel": "jaxgp.kernels.monte_carlo:MonteCarloKernel",
    "nngp_kernel": "jaxgp.kernels.infinite.kernel:NNGP",
    "ntk_kernel": "jaxgp.kernels.infinite.kernel:NTK",
    "product_kernel": "jaxgp.kernels.algebra:Product",
    "rbf_kernel": "jaxgp.kernels.classic:RBF",
    "sum_kernel": "jaxgp.kernels.algebra:Sum",
    # The layers of an infinite-width kernel
    "limit_architecture": "jaxgp.kernels.infinite.architecture:Architecture",
    "limit_collapse": "jaxgp.kernels.infinite.architecture:Collapse",
    "limit_norm": "jaxgp.kernels.infinite.architecture:Norm",
    "limit_pool": "jaxgp.kernels.infinite.architecture:Pool",
    "limit_sum": "jaxgp.kernels.infinite.architecture:Sum",
    "limit_weighted": "jaxgp.kernels.infinite.architecture:Weighted",
    "limit_erf": "jaxgp.kernels.infinite.closed_forms:Erf",
    "limit_gelu": "jaxgp.kernels.infinite.closed_forms:Gelu",
    "limit_rectifier": "jaxgp.kernels.infinite.closed_forms:Rectifier",
    "limit_sinusoid": "jaxgp.kernels.infinite.closed_forms:Sinusoid",
    "limit_series": "jaxgp.kernels.infinite.activations:Series",
}
FUNCTIONS: dict[str, Any] = {**ACTIVATIONS, "affine": affine}
_NAMES = {address: name for name, address in CLASSES.items()}


def class_name(cls: type) -> str | None:
    """The name under which a class is saved, or None if it is not one of ours."""
    return _NAMES.get(f"{cls.__module__}:{cls.__qualname__}")


def function_name(value: Any) -> str | None:
    """The name under which a function is saved, or None if it is not one of ours."""
    return next((name for name, function in FUNCTIONS.items() if function is value), None)


def find_class(name: str) -> Any:
    """The class saved as `name`."""
    return pkgutil.resolve_name(_known(name, CLASSES))


def find_function(name: str) -> Any:
    """The function saved as `name`."""
    return _known(name, FUNCTIONS)


def _known(name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise InputError(f"it holds a {name!r}, which this jaxgp does not know. Upgrade jaxgp.")
    return table[name]
