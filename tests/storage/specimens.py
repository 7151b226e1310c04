"""One small posterior of each kind, and the saved copies that later releases must still read.

`python tests/storage/specimens.py` saves every kind that has no file yet, with what it predicts.
Once a release has shipped, its files are never deleted or written again.
"""

import json
from functools import cache, partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxgp

SAVED = Path(__file__).parent / "saved"

X = np.array([[-1.0, 0.5], [0.0, -1.5], [0.5, 0.25], [1.5, 1.0]])
Y = np.array([0.5, -1.0, 0.25, 2.0])
NEW = np.array([[0.3, -0.2], [2.0, 1.0]])
LABELS = np.array([0, 1, 2, 1])
CATEGORICAL = jaxgp.Categorical(3)
GAUSSIAN = jaxgp.Gaussian(noise_variance=0.1)
MODEL = jaxgp.MLP(hidden=(2,), activation="tanh")


@cache
def params():
    return MODEL.init(jax.random.key(0), X)


def finite(method, y=Y, likelihood=GAUSSIAN, **options):
    prior = jaxgp.matching_precision(MODEL, params())
    return jaxgp.dnn2gp(
        MODEL.apply, params(), X, y, likelihood, prior_precision=prior, method=method, **options
    )


def exact(kernel, y=Y, likelihood=GAUSSIAN, **options):
    return jaxgp.condition(kernel, X, y, likelihood, **options)


def classifier(method, **options):
    model = jaxgp.ConvNet(channels=(1,), outputs=3, kernel_size=(2,))
    weights = model.init(jax.random.key(0), X)
    return jaxgp.dnn2gp(
        model.apply, weights, X, LABELS, CATEGORICAL, prior_precision=2.0, method=method, **options
    )


def classic():
    return exact(jaxgp.RBF(np.array([1.0, 2.0]), 1.5) * jaxgp.Matern() + jaxgp.Linear(0.5) + 0.1)


def deep_limit():
    dense = partial(nn.Dense, 4)
    branch = [jax.lax.erf, dense(), nn.LayerNorm(), jnp.sin, dense()]
    model = nn.Sequential([dense(), jaxgp.layers.Residual(branch), nn.relu, nn.Dense(1)])
    return exact(jaxgp.ntk_kernel(model, weight_variance=1.5, bias_variance=0.1))


KINDS = {
    "classic-kernels": classic,
    "nngp": lambda: exact(jaxgp.nngp_kernel(MODEL)),
    "ntk": deep_limit,
    "monte-carlo": lambda: exact(jaxgp.monte_carlo_kernel(MODEL, jax.random.key(1), draws=2)),
    "gp-bernoulli": lambda: exact(jaxgp.RBF(), LABELS % 2, jaxgp.Bernoulli()),
    "gp-categorical": lambda: exact(jaxgp.RBF(), LABELS, CATEGORICAL),
    "linear-regression": lambda: jaxgp.bayesian_linear_regression(X, Y, GAUSSIAN),
    "function": lambda: finite("function").refit(),
    "full": lambda: finite("full", LABELS, jaxgp.Poisson(), subset="last_layer"),
    "diagonal": lambda: finite("diagonal"),
    "kronecker": lambda: classifier("kronecker"),
    "lowrank": lambda: finite("lowrank", rank=2),
    "inducing": lambda: finite("inducing", inducing=2),
    "matrix-free": lambda: finite("matrix_free", draws=2, max_iterations=20),
    "gp-blocked": lambda: exact(jaxgp.RBF(), method="blocked"),
    "gp-iterative": lambda: exact(jaxgp.RBF(), method="iterative", draws=2, max_iterations=20),
    "gp-inducing": lambda: exact(jaxgp.RBF(), method="inducing", inducing=2),
}


def figures(posterior):
    prediction = posterior.predict(NEW)
    values = {"mean": prediction.mean, "variance": prediction.variance}
    return {name: np.ravel(value).tolist() for name, value in values.items()}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is all the cost
    SAVED.mkdir(exist_ok=True)
    for name, build in KINDS.items():
        if not (path := SAVED / f"{name}.safetensors").exists():
            posterior = build()
            jaxgp.save(path, posterior)
            path.with_suffix(".json").write_text(json.dumps(figures(posterior)) + "\n")
            print(f"wrote {path}")
