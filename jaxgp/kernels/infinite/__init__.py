"""The NNGP and NTK of a Flax model's infinitely wide twin.

`architecture` reads the model, `planning` works out which covariances each layer must carry, and
`steps` sends them through. `activations` supplies each nonlinearity's Gaussian expectations.
"""

from jaxgp.kernels.infinite.kernel import nngp_kernel, ntk_kernel

__all__ = ["nngp_kernel", "ntk_kernel"]
