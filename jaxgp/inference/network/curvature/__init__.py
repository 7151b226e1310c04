"""The forms in which a DNN2GP posterior can hold the Gauss-Newton matrix H = Σᵢ JᵢᵀΛᵢJᵢ."""

from jaxgp.inference.network.curvature.base import Curvature, Problem
from jaxgp.inference.network.curvature.diagonal import Diagonal, Kronecker
from jaxgp.inference.network.curvature.full import Full
from jaxgp.inference.network.curvature.function import Function
from jaxgp.inference.network.curvature.inducing import Inducing
from jaxgp.inference.network.curvature.lowrank import LowRank
from jaxgp.inference.network.curvature.matrix_free import MatrixFree
from jaxgp.inference.options import Options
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


def workspace(problem: Problem, options: Options, choices: tuple[str, ...] = tuple(METHODS)) -> int:
    """The bytes left for tiles beside the method's arrays, or a refusal that names `choices`."""

    def held(method: str) -> float:
        # However small a tile is, it holds a few c × c roots of one example's curvature.
        return METHODS[method].elements(problem, options) + 3.0 * problem.outputs**2

    what = f"A posterior for {problem.network.size:,} weights and {problem.rows:,} examples"
    what += f" of {problem.outputs:,} outputs" * (problem.outputs > 1)
    account = memory.Account(options.memory_budget, problem.network.dtype)
    return account.reserve(what, options.method, held, choices)
