"""Record what laplace-torch gives for four small networks, in float64.

    python benchmarks/peers.py run laplace-torch tests/peers/record_laplace_torch.py [OUTPUT.json]

Weights and images are written in Flax's layouts, so the test needs no knowledge of PyTorch's.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from laplace import Laplace
from laplace.curvature import CurvlinopsGGN, GGNInterface
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PRIOR_PRECISION = 1.7
NOISE_STD = 0.6
TRAIN, TEST, OUTPUTS = 12, 4, 3
# The default backend passes through float32, and the plain one has no Kronecker factors.
BACKENDS = {"full": GGNInterface, "diag": GGNInterface, "kron": CurvlinopsGGN}


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def network(kind):
    """The model, and the shape of one input."""
    if kind == "mlp":
        layers = nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, OUTPUTS)
        return nn.Sequential(*layers), (3,)
    layers = nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 2, 2), nn.Tanh(), ChannelsLast()
    return nn.Sequential(*layers, nn.Linear(8, OUTPUTS)), (2, 4, 4)


def flax_params(model):
    params = {}
    for kind, name, axes in [(nn.Conv2d, "Conv", (2, 3, 1, 0)), (nn.Linear, "Dense", (1, 0))]:
        for index, layer in enumerate(layer for layer in model if isinstance(layer, kind)):
            kernel = layer.weight.permute(axes).tolist()
            params[f"{name}_{index}"] = {"kernel": kernel, "bias": layer.bias.tolist()}
    return params


def record(kind, task):
    rng = np.random.RandomState(0)

    def draw(shape):  # sixteenths, which keep the file short
        return torch.tensor(rng.randint(-16, 17, tuple(shape)) / 16)

    model, shape = network(kind)
    for weight in model.parameters():
        weight.data = draw(weight.shape)
    x = draw((TRAIN + TEST, *shape))
    y = draw((TRAIN, OUTPUTS)) if task == "regression" else torch.arange(TRAIN) % OUTPUTS
    case = {"params": flax_params(model), "x": x.movedim(1, -1).tolist(), "y": y.tolist()}
    for structure, backend in BACKENDS.items():
        posterior = Laplace(
            model,
            task,
            subset_of_weights="all",
            hessian_structure=structure,
            backend=backend,
            prior_precision=PRIOR_PRECISION,
            sigma_noise=NOISE_STD if task == "regression" else 1.0,
        )
        posterior.fit(DataLoader(TensorDataset(x[:TRAIN], y), batch_size=TRAIN))
        jacobians, mean = GGNInterface(model, task).jacobians(x[TRAIN:])
        case[structure] = {
            "mean": mean.tolist(),
            "covariance": posterior.functional_variance(jacobians).tolist(),
            "log_evidence": posterior.log_marginal_likelihood().item(),
        }
    return case


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    recorded = {
        "versions": {name: version(name) for name in ("laplace-torch", "torch")},
        "prior_precision": PRIOR_PRECISION,
        "noise_variance": NOISE_STD**2,
    }
    for kind in ("mlp", "convnet"):
        for task in ("regression", "classification"):
            recorded[f"{kind} {task}"] = record(kind, task)
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("laplace_torch.json")
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
