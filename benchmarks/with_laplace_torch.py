"""One row in laplace-torch, at one of its settings. Runs in the peer's environment."""

import math
import os

import laplace.curvature
import measure
import torch
from laplace import Laplace
from rows import PRETRAINED, PRIOR_PRECISION, Row, same_curvature
from searches import brent
from torch import nn

STRUCTURES = {"function": "gp", "kronecker": "kron", "diagonal": "diag", "full": "full"}
ADAM = {"n_steps": 35, "lr": 0.05}  # enough to settle within 5% of the peak; its default is 100
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Batches(list):
    """Slices of tensors, as a loader. A `DataLoader` would spend its time collating rows."""

    def __init__(self, x, y, size):
        super().__init__(zip(x.split(size), y.split(size), strict=True))
        self.dataset = x


def prepare(row: Row, backend: str, batch: int, threads: int = 0, tuner: str = ""):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    torch.set_num_threads(threads or cores)
    torch.set_default_dtype(getattr(torch, row.dtype))
    torch.backends.cudnn.allow_tf32 = False  # jaxgp computes in full precision too
    inputs = torch.tensor(row.inputs(), device=DEVICE).movedim(-1, 1).contiguous()
    x, new, y = inputs[: row.n], inputs[row.n :], torch.tensor(row.targets(), device=DEVICE)
    model, chosen = network(row), getattr(laplace.curvature, backend)
    task = "regression" if row.outputs == 1 else "classification"
    # An untimed fit takes a quick backend, and hands over to the chosen one for predicting.
    fitting = backend if "fit" in row.timed else same_curvature(row)[-1]
    options = {"backend": getattr(laplace.curvature, fitting)}
    loader = Batches(x, y, batch if "fit" in row.timed else 50)
    if row.work == "function":  # which draws its own batches from the data set
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch)
        options["n_subset"] = row.n

    def fit():
        posterior = Laplace(
            model, task, "all", STRUCTURES[row.work], prior_precision=PRIOR_PRECISION, **options
        )
        posterior.fit(loader)
        return posterior

    ready = None if "fit" in row.timed else fit()
    if ready:
        ready._backend = chosen(model, task)

    def run():
        posterior = ready or fit()
        if "tune" in row.timed:
            tune(posterior, tuner)
        # This is what its public call does before the link function, and gives the latent moments.
        parts = [posterior._glm_predictive_distribution(b) for b in new.split(batch) if len(b)]
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return posterior, parts

    def values(result):
        if row.network == "resnet":
            return in_float64(row, x, y, new)
        posterior, parts = result
        found = {}
        if row.m:
            mean, covariance = (
                torch.cat(part)[row.compared()] for part in zip(*parts, strict=True)
            )
            found = {"mean": mean, "variance": covariance.diagonal(dim1=1, dim2=2)}
        if row.work == "function":
            found["variance"] = exact_variance(posterior, new[row.compared()])
        elif "fit" in row.timed:
            found["evidence"] = posterior.log_marginal_likelihood()
        return {name: value.detach().cpu() for name, value in found.items()}

    return measure.Work(run, values, compiling=0)


def in_float64(row: Row, x, y, new):
    """The peer's results again. Over 11 million weights, its float32 keeps only three digits."""
    model, options = network(row).double(), {"backend": laplace.curvature.AsdlGGN}
    torch.set_default_dtype(torch.float64)
    posterior = Laplace(
        model, "classification", "all", "kron", prior_precision=PRIOR_PRECISION, **options
    )
    posterior.fit(Batches(x.double(), y, 50))
    found = {"evidence": posterior.log_marginal_likelihood()}
    if row.m:
        points = new[row.compared()].double().split(1)
        parts = zip(*map(posterior._glm_predictive_distribution, points), strict=True)
        mean, covariance = map(torch.cat, parts)
        found |= {"mean": mean, "variance": covariance.diagonal(dim1=1, dim2=2)}
    torch.set_default_dtype(torch.float32)
    return {name: value.detach().cpu() for name, value in found.items()}


def exact_variance(posterior, x):
    """From the peer's own kernel. Its prediction keeps only the diagonal of the softmax's Λ."""
    jacobians, inputs = posterior._jacobians(x)[0], [x for x, _ in posterior.train_loader]
    cross = torch.cat([posterior._kernel_batch_star(jacobians, batch) for batch in inputs], 1)
    cross = cross.permute(0, 2, 1, 3).flatten(2).flatten(0, 1).double() / PRIOR_PRECISION
    gram = posterior.K_MM.double() / PRIOR_PRECISION
    probabilities = posterior.model(torch.cat(inputs)).double().softmax(1)
    curvature = torch.block_diag(*(p.diag() - p.outer(p) for p in probabilities))
    system = torch.eye(len(gram), device=DEVICE) + curvature @ gram
    explained = (cross.T * torch.linalg.solve(system, curvature @ cross.T)).sum(0)
    return (jacobians.double() ** 2).sum(-1) / PRIOR_PRECISION - explained.reshape(len(x), -1)


def tune(posterior, tuner: str) -> None:
    if tuner == "own":
        posterior.optimize_prior_precision(
            "glm", init_prior_prec=PRIOR_PRECISION, prior_structure="scalar", **ADAM
        )
    else:
        posterior.prior_precision = brent(lambda d: -float(posterior.log_marginal_likelihood(d)))


def network(row: Row) -> nn.Module:
    if row.network in PRETRAINED:
        from pretrained_models import for_both_sides

        return for_both_sides(row.network).to(DEVICE)
    layers, channels = [], None
    for kernel, bias in row.weights():
        kernel = torch.tensor(kernel)
        if kernel.ndim == 4:
            channels = kernel.shape[3]
            layer = nn.Conv2d(kernel.shape[2], channels, kernel.shape[0])
            kernel, after = kernel.permute(3, 2, 0, 1), [nn.ReLU(), nn.MaxPool2d(2)]
        else:
            if channels:  # PyTorch flattens with the channels first
                side = math.isqrt(len(kernel) // channels)
                kernel = kernel.reshape(side, side, channels, -1).movedim(2, 0).flatten(0, 2)
                layers, channels = [*layers, nn.Flatten()], None
            layer, kernel, after = nn.Linear(*kernel.shape), kernel.T, [nn.ReLU()]
        layer.weight.data, layer.bias.data = kernel.contiguous(), torch.tensor(bias)
        layers += [layer, *after]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def device() -> measure.Device:
    if DEVICE.type == "cuda":
        return measure.Device("gpu", torch.cuda.max_memory_allocated())
    return measure.Device("cpu", None)


if __name__ == "__main__":
    measure.main(prepare, device)
