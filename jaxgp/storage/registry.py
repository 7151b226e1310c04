"""The only classes and functions that a file can name.

The keys below, and the saved fields of their classes, are the current format. Moving or renaming a
class changes only its address, and a new field needs only a default. For any other change, raise
`archive.container.VERSION` and add a step to `upgrades/`.
"""

import pkgutil
from typing import Any

from jaxgp.errors import InputError
from jaxgp.inference.network.linear import affine
from jaxgp.models.activations import ACTIVATIONS

_STEPS = {
    "steps.maps": "AxisMap Mix Permute Regroup Scale Taps",
    "steps.ordinary": "Apply Constant Given Logits Statistic",
    "steps.several": "Combine Greatest",
    "steps.units": "Activate Affine Channels Concatenate Detach Flatten Lift Lookup Product "
    "Recall Split Sum Total",
    "activations.formulas": "Function",
}
MODELS = {
    "ConvNet": "jaxgp.models.convnet:ConvNet",
    "LeNet": "jaxgp.models.convnet:LeNet",
    "MLP": "jaxgp.models.mlp:MLP",
}
CLASSES = MODELS | {
    # Posteriors, and what both kinds hold
    "gp_posterior": "jaxgp.inference.gp.process:KernelProcess",
    "calibration": "jaxgp.inference.calibration:Calibration",
    "prior_mean": "jaxgp.inference.gp.mean:PriorMean",
    "batch": "jaxgp.observations.batch:Batch",
    "cholesky": "jaxgp.linalg.factor:Cholesky",
    "convergence": "jaxgp.linalg.iterative:Convergence",
    "blocked_cholesky": "jaxgp.linalg.blocked:BlockedCholesky",
    # A GP's solvers, and their systems
    "blocked_solver": "jaxgp.inference.gp.blocked:Blocked",
    "dense_solver": "jaxgp.inference.gp.dense:Dense",
    "inducing_solver": "jaxgp.inference.gp.inducing:Inducing",
    "iterative_solver": "jaxgp.inference.gp.iterative:Iterative",
    "dense_variational_solver": "jaxgp.inference.gp.variational:DenseVariational",
    "inducing_variational_solver": "jaxgp.inference.gp.variational:InducingVariational",
    "blocked_system": "jaxgp.inference.gp.systems:NoiseSystem",
    "coupled_system": "jaxgp.inference.gp.systems:Coupled",
    "independent_system": "jaxgp.inference.gp.systems:Independent",
    "iterative_system": "jaxgp.inference.gp.iterative:Implicit",
    "preconditioner": "jaxgp.inference.gp.iterative:Preconditioner",
    "projected_system": "jaxgp.inference.gp.systems:Projected",
    "softmax_system": "jaxgp.inference.gp.systems:Softmax",
    # A network, and its curvatures
    "network": "jaxgp.jacobians.network:Network",
    "view": "jaxgp.jacobians.view:View",
    "layer_layout": "jaxgp.tracing.discovery:Layout",
    "network_posterior": "jaxgp.inference.network.process:NetworkProcess",
    "stopping": "jaxgp.inference.method:Stopping",
    "anchors": "jaxgp.inference.network.curvature.function:Anchors",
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
    "heteroscedastic": "jaxgp.likelihoods.noise:Heteroscedastic",
    "negative_binomial": "jaxgp.likelihoods.counts:NegativeBinomial",
    "poisson": "jaxgp.likelihoods.counts:Poisson",
    "student_t": "jaxgp.likelihoods.noise:StudentT",
    # Kernels
    "constant_kernel": "jaxgp.kernels.base:Constant",
    "jacobian_kernel": "jaxgp.kernels.finite:JacobianKernel",
    "linear_kernel": "jaxgp.kernels.classic:Linear",
    "matern_kernel": "jaxgp.kernels.classic:Matern",
    "on_columns_kernel": "jaxgp.kernels.base:OnColumns",
    "operator": "jaxgp.kernels.stencils:Operator",
    "operator_kernel": "jaxgp.kernels.operators:OperatorKernel",
    "periodic_kernel": "jaxgp.kernels.classic:Periodic",
    "product_kernel": "jaxgp.kernels.base:Product",
    "rational_quadratic_kernel": "jaxgp.kernels.classic:RationalQuadratic",
    "rbf_kernel": "jaxgp.kernels.classic:RBF",
    "sum_kernel": "jaxgp.kernels.base:Sum",
    "evaluation_mode": "jaxgp.models.adapters:Evaluation",
    "monte_carlo_kernel": "jaxgp.limits.monte_carlo:MonteCarloKernel",
    "nngp_kernel": "jaxgp.limits.kernel:NNGP",
    "ntk_kernel": "jaxgp.limits.kernel:NTK",
    # What was read from their models
    "architecture": "jaxgp.limits.reading.architecture:Architecture",
    "array_role": "jaxgp.tracing.roles:Role",
    "array_summary": "jaxgp.models.summaries:Summary",
    "graph": "jaxgp.limits.graph.nodes:Graph",
    "graph_constants": "jaxgp.limits.pinning:Constants",
    "nugget": "jaxgp.kernels.contract:Nugget",
    "readout": "jaxgp.limits.readout:Readout",
    "survey": "jaxgp.limits.monte_carlo:Survey",
    **{
        f"step_{name.lower()}": f"jaxgp.limits.{module}:{name}"
        for module, names in _STEPS.items()
        for name in names.split()
    },
    # Activations
    "limit_erf": "jaxgp.limits.activations.closed_forms:Erf",
    "limit_gelu": "jaxgp.limits.activations.closed_forms:Gelu",
    "limit_rectifier": "jaxgp.limits.activations.closed_forms:Rectifier",
    "limit_sinusoid": "jaxgp.limits.activations.closed_forms:Sinusoid",
    "limit_series": "jaxgp.limits.activations.recognition:Series",
    # Only in the outlines of earlier formats, once they are upgraded
    "limit_architecture": "jaxgp.storage.upgrades.format_1:LayerList",
    "format_1_architecture": "jaxgp.storage.upgrades.format_1:Architecture",
    "format_2_architecture": "jaxgp.storage.upgrades.format_2:Architecture",
    "format_2_monte_carlo": "jaxgp.storage.upgrades.format_2:MonteCarloKernel",
    "format_1_layer": "jaxgp.storage.upgrades.limits:layer",
    "format_2_kernel": "jaxgp.storage.upgrades.limits:settled",
    "formula": "jaxgp.storage.upgrades.limits:formula",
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
