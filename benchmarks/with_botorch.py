"""The Matérn GP's loop in BoTorch. Runs in the peer's environment."""

import gpytorch
import measure
import torch
from botorch.models import SingleTaskGP
from rows import LENGTHSCALE, LOOP_NOISE, ROUNDS, Row


def prepare(row: Row, threads: int = 0) -> measure.Work:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(threads or torch.get_num_threads())
    x, y, candidates = map(torch.tensor, row.growing_data())

    def run():
        kernel, likelihood = (
            gpytorch.kernels.MaternKernel(2.5),
            gpytorch.likelihoods.GaussianLikelihood(),
        )
        kernel.lengthscale, likelihood.noise = LENGTHSCALE, LOOP_NOISE
        parts = {"covar_module": kernel, "mean_module": gpytorch.means.ZeroMean()}
        model = SingleTaskGP(
            x[:-ROUNDS], y[:-ROUNDS], None, likelihood, **parts, outcome_transform=None
        )
        model.requires_grad_(False).posterior(candidates)  # which makes the caches that it extends
        for k in range(row.n - ROUNDS, row.n):
            model = model.condition_on_observations(x[k : k + 1], y[k : k + 1])
            with torch.no_grad():
                prediction = model.posterior(candidates)
                found = {"mean": prediction.mean, "variance": prediction.variance}
            near = model.posterior(points := candidates[:8].clone().requires_grad_())
            found["slope"] = torch.autograd.grad(
                (near.mean + 2 * near.variance.sqrt()).sum(), points
            )[0]
        return found

    return measure.Work(run, dict)


if __name__ == "__main__":
    measure.main(prepare, lambda: measure.Device("cpu", None))
