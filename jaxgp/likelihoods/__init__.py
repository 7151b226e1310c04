"""Likelihoods: a loss ℓ(y, f), its gradient r and a root L of its Hessian Λ = L Lᵀ.

`base` has the contract, and the other modules have the likelihoods that come with jaxgp.
"""

from jaxgp.likelihoods.base import Likelihood as Likelihood
from jaxgp.likelihoods.base import require_likelihood as require_likelihood
from jaxgp.likelihoods.categorical import Categorical as Categorical
from jaxgp.likelihoods.convex import ConvexLikelihood as ConvexLikelihood
from jaxgp.likelihoods.counts import NegativeBinomial as NegativeBinomial
from jaxgp.likelihoods.counts import Poisson as Poisson
from jaxgp.likelihoods.elementwise import Bernoulli as Bernoulli
from jaxgp.likelihoods.elementwise import Elementwise as Elementwise
from jaxgp.likelihoods.elementwise import Gaussian as Gaussian
from jaxgp.likelihoods.noise import Heteroscedastic as Heteroscedastic
from jaxgp.likelihoods.noise import StudentT as StudentT
