"""One row in jaxgp, by the plain call that a user would write, argument checks and all."""

import measure
from rows import BIAS_VARIANCE, MLP_SIZES, WEIGHT_VARIANCE, Row

from jaxgp import MLP, ConvNet, LeNet, jacobian_kernel, nngp_kernel, ntk_kernel


def build(row: Row):
    if row.kernel in ("blocks", "mean"):
        return finite(row)
    variances = {"weight_variance": WEIGHT_VARIANCE, "bias_variance": BIAS_VARIANCE}
    if row.network in ("relu", "tanh"):
        model = MLP((64,) * row.depth, activation=row.network, **variances)
    else:
        model = ConvNet((64,) * row.depth, readout=row.network, **variances)
    limit = nngp_kernel if row.kernel == "nngp" else ntk_kernel
    return limit(model, input_norm=28.0 if row.equal_norms else None)


def finite(row: Row):
    model = LeNet() if row.network == "lenet" else MLP(MLP_SIZES[1:-1], MLP_SIZES[-1])
    names = ["Conv_0", "Conv_1", "Dense_0", "Dense_1", "Dense_2"][-len(row.weights()) :]
    layers = {
        name: {"kernel": kernel, "bias": bias}
        for name, (kernel, bias) in zip(names, row.weights(), strict=True)
    }
    kernel = jacobian_kernel(model.apply, {"params": layers})
    return kernel.blocks if row.kernel == "blocks" else kernel


if __name__ == "__main__":
    measure.main(build, point_axes=(0, 2), compiled=False)
