"""A scale for each input of a regression, by the evidence of a one-layer ReLU network's NNGP."""

import numpy as np
import scipy.linalg
import scipy.optimize
import threadpoolctl

from jaxgp.recipe.kernels import directions, rectified

_PRIOR_WIDTH = 2.0  # the standard deviation of each log scale
_EVALUATIONS = 25


def input_factors(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(d,) factors on inputs of mean squared norm 1, beside a bias of 1. y is standardised."""
    (n, d), roots = x.shape, np.sqrt(weights)
    y, diagonal = roots * y, np.diag_indices(n)

    def loss_fn(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """At the amplitude that suits y best. The last log is that of the noise."""
        scaled, share = x * np.exp(logs[:d]), np.exp(logs[d])
        norms, units = directions(scaled, 1.0)
        after, slopes = rectified(cosines := units @ units.T)
        sizes, power = roots * norms, (norms**2).mean()
        matrix = after * np.outer(sizes, sizes)
        matrix[diagonal] += share * power
        lower = scipy.linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
        inverse = scipy.linalg.lapack.dpotri(lower, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        fit = y @ (alpha := inverse @ y) + 1e-12
        loss = n / 2 * np.log(fit) + np.log(lower.diagonal()).sum()
        pull = inverse / 2 - np.outer(alpha * (n / 2 / fit), alpha)  # ∂loss / ∂matrix
        of_noise = share * np.trace(pull)
        along = ((pull * (after - slopes * cosines)) @ sizes)[:, None] * units[:, :d]
        of_rows = roots[:, None] * (along + (pull * slopes) @ (roots[:, None] * scaled))
        of_logs = 2 * ((of_rows + of_noise / n * scaled) * scaled).sum(0)
        prior = logs[:d] / _PRIOR_WIDTH**2
        return loss + prior @ logs[:d] / 2, np.r_[of_logs + prior, of_noise * power]

    with threadpoolctl.threadpool_limits(1):  # or NumPy's and SciPy's threads wait for each other
        found = scipy.optimize.minimize(
            loss_fn,
            np.r_[np.zeros(d), -3.0],
            jac=True,
            method="L-BFGS-B",
            bounds=[(-7, 4)] * d + [(-14, 2)],
            options={"maxfun": _EVALUATIONS, "ftol": 1e-5},
        )
    return np.exp(found.x[:d])
