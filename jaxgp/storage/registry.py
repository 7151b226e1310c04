"""The only classes and functions that a file can name.

The keys below, and the saved fields of their classes, are the current format. Moving or renaming a
class changes only its address, and a new field needs only a default. For any other change, raise
`archive.container.VERSION` and add a step to `upgrades.py`.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from jaxgp.errors import InputError
from jaxgp.inference.network.linear import affine
from jaxgp.models.activations import ACTIVATIONS

MODELS = {
    "ConvNet": "jaxgp.models.convnet:ConvNet",
    "LeNet": "jaxgp.models.convnet:LeNet",
    "MLP": "jaxgp.models.mlp:MLP",
}
CLASSES = MODELS | {
    # Posteriors, and what both kinds hold
    "gp_posterior": "jaxgp.inference.gp.posterior:KernelPosterior",
    "network_posterior": "jaxgp.inference.network.posterior:NetworkPosterior",
    "batch": "jaxgp.observations.batch:Batch",
    "calibration": "jaxgp.inference.calibration:Calibration",
    "cholesky": "jaxgp.linalg.factor:Cholesky",
    "convergence": "jaxgp.linalg.iterative:Convergence",
    "options": "jaxgp.inference.options:Options",
    "prior_mean": "jaxgp.inference.gp.mean:PriorMean",
    "rounding": "jaxgp.inference.gp.posterior:Rounding",
    # A GP's solvers, and their systems
    "blocked_solver": "jaxgp.inference.gp.blocked:Blocked",
    "dense_solver": "jaxgp.inference.gp.dense:Dense",
    "inducing_solver": "jaxgp.inference.gp.inducing:Inducing",
    "iterative_solver": "jaxgp.inference.gp.iterative:Iterative",
    "dense_variational_solver": "jaxgp.inference.gp.variational:DenseVariational",
    "inducing_variational_solver": "jaxgp.inference.gp.variational:InducingVariational",
    "blocked_cholesky": "jaxgp.linalg.blocked:BlockedCholesky",
    "blocked_system": "jaxgp.inference.gp.blocked:Tiled",
    "coupled_system": "jaxgp.inference.gp.systems:Coupled",
    "independent_system": "jaxgp.inference.gp.systems:Independent",
    "iterative_system": "jaxgp.inference.gp.iterative:Implicit",
    "preconditioner": "jaxgp.inference.gp.iterative:Preconditioner",
    "projected_system": "jaxgp.inference.gp.systems:Projected",
    "softmax_system": "jaxgp.inference.gp.systems:Softmax",
    # A network, and its curvatures
    "network": "jaxgp.jacobians.network:Network",
    "view": "jaxgp.jacobians.view:View",
    "anchors": "jaxgp.inference.network.curvature.function:Anchors",
    "layer_layout": "jaxgp.tracing.discovery:Layout",
    "averaged_curvature": "jaxgp.inference.network.curvature.full:Averaged",
    "diagonal_curvature": "jaxgp.inference.network.curvature.diagonal:Diagonal",
    "full_curvature": "jaxgp.inference.network.curvature.full:Full",
    "function_curvature": "jaxgp.inference.network.curvature.function:Function",
    "inducing_curvature": "jaxgp.inference.network.curvature.inducing:Inducing",
    "kronecker_basis": "jaxgp.inference.network.curvature.factors:Basis",
    "kronecker_curvature": "jaxgp.inference.network.curvature.kronecker:Kronecker",
    "lowrank_curvature": "jaxgp.inference.network.curvature.lowrank:LowRank",
    "matrix_free_curvature": "jaxgp.inference.network.curvature.matrix_free:MatrixFree",
    # Likelihoods
    "bernoulli": "jaxgp.likelihoods.elementwise:Bernoulli",
    "categorical": "jaxgp.likelihoods.categorical:Categorical",
    "convex_likelihood": "jaxgp.likelihoods.convex:ConvexLikelihood",
    "gaussian": "jaxgp.likelihoods.elementwise:Gaussian",
    "poisson": "jaxgp.likelihoods.elementwise:Poisson",
    # Kernels
    "constant_kernel": "jaxgp.kernels.base:Constant",
    "jacobian_kernel": "jaxgp.kernels.finite:JacobianKernel",
    "linear_kernel": "jaxgp.kernels.classic:Linear",
    "matern_kernel": "jaxgp.kernels.classic:Matern",
    "monte_carlo_kernel": "jaxgp.kernels.monte_carlo:MonteCarloKernel",
    "nngp_kernel": "jaxgp.kernels.infinite.kernel:NNGP",
    "ntk_kernel": "jaxgp.kernels.infinite.kernel:NTK",
    "product_kernel": "jaxgp.kernels.base:Product",
    "rbf_kernel": "jaxgp.kernels.classic:RBF",
    "sum_kernel": "jaxgp.kernels.base:Sum",
    "evaluation_mode": "jaxgp.models.adapters:Evaluation",
    # A limit's graph, and the steps in it
    "architecture": "jaxgp.kernels.infinite.architecture:Architecture",
    "array_summary": "jaxgp.kernels.infinite.architecture:Summary",
    "formula": "jaxgp.tracing.formulas:Formula",
    "graph": "jaxgp.kernels.infinite.graph:Graph",
    "graph_constants": "jaxgp.kernels.infinite.kernel:Constants",
    "graph_entry": "jaxgp.kernels.infinite.graph:Entry",
    **{
        f"step_{name.lower()}": f"jaxgp.kernels.infinite.{module}:{name}"
        for module, names in {
            "maps": "AxisMap Mix Permute Regroup Scale Taps",
            "ordinary": "Apply Given",
            "steps": "Activate Affine Channels Concatenate Detach Flatten Lift Lookup Product "
            "Recall Split Statistic Sum",
        }.items()
        for name in names.split()
    },
    # The list of layers that stood for it in format 1
    "limit_architecture": "jaxgp.storage.format_1:LayerList",
    "limit_collapse": "jaxgp.storage.format_1:Collapse",
    "limit_norm": "jaxgp.storage.format_1:Norm",
    "limit_pool": "jaxgp.storage.format_1:Pool",
    "limit_sum": "jaxgp.storage.format_1:Sum",
    "limit_weighted": "jaxgp.storage.format_1:Weighted",
    # How a kernel of formats 1 and 2 draws its arrays
    "format_2_rules": "jaxgp.storage.format_2:Rules",
    # Activations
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
