"""The forms in which a DNN2GP posterior can hold the Gauss-Newton matrix H = Σᵢ JᵢᵀΛᵢJᵢ."""

from jaxgp.inference.network.curvature.base import Curvature, Problem
from jaxgp.inference.network.curvature.diagonal import Diagonal
from jaxgp.inference.network.curvature.full import Full
from jaxgp.inference.network.curvature.function import Function
from jaxgp.inference.network.curvature.inducing import Inducing
from jaxgp.inference.network.curvature.kronecker import Kronecker
from jaxgp.inference.network.curvature.lowrank import LowRank
from jaxgp.inference.network.curvature.matrix_free import MatrixFree
from jaxgp.inference.options import Options
from jaxgp.jacobians.view import MANY_OUTPUTS, OUTPUTS_A_TURN
from jaxgp.linalg import memory

METHODS: dict[str, type[Curvature]] = {
    "function": Function,
    "full": Full,
    "kronecker": Kronecker,
    "diagonal": Diagonal,
    "lowrank": LowRank,
    "inducing": Inducing,
    "matrix_free": MatrixFree,
}


def held(method: str, problem: Problem, options: Options) -> float:
    """The elements that a fit holds. However small a tile is, it has one example's directions."""
    c, samples = problem.outputs, options.curvature_samples
    directions = min(samples or c, OUTPUTS_A_TURN) if samples or c > MANY_OUTPUTS else c
    return METHODS[method].elements(problem, options) + 3.0 * c * directions


def workspace(problem: Problem, options: Options, choices: tuple[str, ...] = tuple(METHODS)) -> int:
    """The bytes left for tiles beside the method's arrays, or a refusal that names `choices`."""
    what = f"A posterior for {problem.network.size:,} weights and {problem.rows:,} examples"
    what += f" of {problem.outputs:,} outputs" * (problem.outputs > 1)
    account = memory.Account(options.memory_budget, problem.network.dtype)
    return account.reserve(what, options.method, lambda m: held(m, problem, options), choices)
