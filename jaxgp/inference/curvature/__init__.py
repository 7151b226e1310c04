"""The forms in which a DNN2GP posterior can hold the Gauss-Newton matrix H = Σᵢ JᵢᵀΛᵢJᵢ."""

from jaxgp.inference.curvature.base import Curvature
from jaxgp.inference.curvature.diagonal import Diagonal, Kronecker
from jaxgp.inference.curvature.full import Full
from jaxgp.inference.curvature.function import Function
from jaxgp.inference.curvature.inducing import Inducing
from jaxgp.inference.curvature.lowrank import LowRank
from jaxgp.inference.curvature.matrix_free import MatrixFree

METHODS: dict[str, type[Curvature]] = {
    "function": Function,
    "full": Full,
    "kronecker": Kronecker,
    "diagonal": Diagonal,
    "lowrank": LowRank,
    "inducing": Inducing,
    "matrix_free": MatrixFree,
}
