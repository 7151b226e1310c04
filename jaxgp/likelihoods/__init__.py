"""Likelihoods: a loss ℓ(y, f), its gradient r and a root L of its Hessian Λ = L Lᵀ.

After `prepare`, the latent outputs f are (n, c) whatever shape the network gives them.
"""

from typing import Any

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import Likelihood
from jaxgp.likelihoods.categorical import Categorical
from jaxgp.likelihoods.convex import ConvexLikelihood
from jaxgp.likelihoods.elementwise import Bernoulli, Elementwise, Gaussian, Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "ConvexLikelihood",
    "Elementwise",
    "Gaussian",
    "Likelihood",
    "Poisson",
    "require_likelihood",
]


def require_likelihood(likelihood: Any, *, noiseless: bool = False) -> None:
    """Refuse what is no likelihood, and zero noise unless `noiseless` allows it."""
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            "likelihood must be Gaussian(noise_variance), Bernoulli(), Categorical(), Poisson() or "
            f"ConvexLikelihood(nll_fn), but is {likelihood!r}."
        )
    if isinstance(likelihood, Gaussian):
        checks.require_positive(
            "noise_variance", likelihood.noise_variance, zero=noiseless, inf=True
        )
