"""One small posterior of each kind, and the saved copies that later releases must still read.

`python tests/storage/specimens.py` saves every kind that has no file yet, with its figures:
what it predicts, and in a second file what its other methods give.
Once a release has shipped, its files are never deleted or written again.
"""

import json
import warnings
from functools import cache, partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp.inference.tuning.tune import by_evidence

SAVED = Path(__file__).parent / "saved"

X = np.array([[-1.0, 0.5], [0.0, -1.5], [0.5, 0.25], [1.5, 1.0]])
Y = np.array([0.5, -1.0, 0.25, 2.0])
NEW = np.array([[0.3, -0.2], [2.0, 1.0]])
LABELS = np.array([0, 1, 2, 1])
CATEGORICAL = jaxgp.Categorical(3)
LAPLACE = {"approximation": "laplace"}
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


def convolutional_limit():
    pooled = [jaxgp.layers.AvgPool(1), jaxgp.layers.GlobalAvgPool()]
    gelu = partial(nn.gelu, approximate=False)
    model = nn.Sequential([nn.Conv(2, (2,)), gelu, *pooled, nn.Dense(1)])
    kernel = jaxgp.nngp_kernel(model, weight_variance=1.5, bias_variance=0.1)
    return jaxgp.condition(kernel, X[..., None], Y, GAUSSIAN)


class Everything(nn.Module):
    """It has each step that a graph can hold in a file."""

    @nn.compact
    def __call__(self, x):
        h = nn.Conv(4, (2,))(x[..., None]) + self.param("places", nn.initializers.ones, (1, 2, 4))
        h = nn.LayerNorm()(x[:, None] * x[..., None] @ h + np.arange(4.0)[None, None])
        cell, states = nn.Dense(4), [h.mean(1)]
        for _ in range(3):
            states.append(nn.relu(cell(states[-1])))
        a, b = jnp.split(nn.Dense(8)(sum(states[1:])), 2, -1)
        grid = jax.lax.stop_gradient(nn.Dense(4)(h)).reshape(-1, 2, 2, 2).swapaxes(1, 2)
        return nn.Dense(1)(jnp.concatenate([jnp.tanh(a) * b, grid.reshape(len(x), -1)], -1))


def graph_limit():
    return exact(jaxgp.ntk_kernel(Everything(), weight_variance=1.5, bias_variance=0.1))


class Several(nn.Module):
    """It has each step that is sampled, and a closing sum."""

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.Dense(4)(x[..., None]) for _ in range(3))
        h = jnp.maximum((nn.sigmoid(q @ k.mT / 2) @ v).max(1), nn.Dense(4)(x))
        return (nn.Dense(4)(h) * nn.Dense(4)(x)).sum(-1)


def sampled_limit():
    kernel = jaxgp.nngp_kernel(Several(), weight_variance=1.5, bias_variance=0.1, samples=16)
    with warnings.catch_warnings(action="ignore"):  # of its nugget
        return exact(kernel)


def sampled_with_params():
    return exact(jaxgp.monte_carlo_kernel(MODEL, jax.random.key(1), params(), draws=2))


def lenet():
    model, x = jaxgp.LeNet(outputs=1), inputs_for("lenet", X)
    weights = jax.tree.map(lambda w: np.float16(w), model.init(jax.random.key(0), x))
    options = {"prior_precision": 2.0, "method": "diagonal", "subset": "last_layer"}
    return jaxgp.dnn2gp(model.apply, weights, np.float32(x), Y, GAUSSIAN, **options)


def variational():
    objective = jaxgp.training.map_objective(MODEL.apply, params(), X, Y, GAUSSIAN)
    state = jaxgp.training.variational_state(objective, 3 * np.eye(9) + 1)
    return jaxgp.variational_posterior(jaxgp.training.VariationalFit(objective, state))


def streamed():
    return jaxgp.dnn2gp(
        MODEL.apply, params(), [(X, Y)], None, GAUSSIAN, prior_precision=1.0, method="kronecker"
    )


def log_cosh(f, y):
    return jnp.log(jnp.cosh(f - y)).sum()


def trend(x):
    return 2 * x[:, 0]


def drift(f, x):
    return f(x) + jax.grad(f)(x)[0]


def unusual_layers(p, x):
    """A table, a stack and a shared layer, none of which had Kronecker factors in format 1."""
    h = p["table"][(x > 0).astype(int)].mean(1) + x @ p["shared"]
    h = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, p["stack"])[0]
    return h @ p["shared"] @ p["head"]


def unusual(method, **options):
    shapes = {"table": (2, 2), "shared": (2, 2), "stack": (2, 2, 2), "head": (2, 3)}
    weights = {name: np.random.default_rng(0).normal(size=shape) for name, shape in shapes.items()}
    problem = unusual_layers, weights, X, LABELS, CATEGORICAL
    return jaxgp.dnn2gp(*problem, prior_precision=2.0, method=method, **options)


def correlated(**options):
    model = jaxgp.MLP(hidden=(2,), outputs=2, activation="tanh")
    kernel = jaxgp.jacobian_kernel(model.apply, model.init(jax.random.key(0), X))
    return exact(kernel, np.c_[Y, -Y], **options)


KINDS = {
    "classic-kernels": classic,
    "nngp": lambda: exact(jaxgp.nngp_kernel(MODEL)),
    "ntk": deep_limit,
    "monte-carlo": lambda: exact(jaxgp.monte_carlo_kernel(MODEL, jax.random.key(1), draws=2)),
    "gp-bernoulli": lambda: exact(jaxgp.RBF(), LABELS % 2, jaxgp.Bernoulli(), **LAPLACE),
    "gp-categorical": lambda: exact(jaxgp.RBF(), LABELS, CATEGORICAL, **LAPLACE),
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
# Kinds whose inputs, targets or code are not those of the rest.
OTHER_KINDS = {
    "convolutional-limit": convolutional_limit,
    "lenet": lenet,
    "variational": variational,
    "streamed": streamed,
    "gp-convex": lambda: exact(jaxgp.RBF(), Y, jaxgp.ConvexLikelihood(log_cosh)),
    "gp-correlated": correlated,
    "unusual-layers": lambda: unusual("kronecker"),
    "gp-noise-by-example": lambda: exact(jaxgp.RBF(), Y, jaxgp.Gaussian(0.1 + Y**2), jitter=0.01),
    "gp-inducing-classifier": lambda: exact(
        jaxgp.RBF(), LABELS, CATEGORICAL, method="inducing", inducing=2, **LAPLACE
    ),
}


# Specimens are of the format that was current when they were first written. Each later format adds
# those that hold its new names.
OTHER_KINDS |= {
    "graph-limit": graph_limit,
    "limit-with-params": lambda: exact(jaxgp.nngp_kernel(MODEL, params())),
    "monte-carlo-with-params": sampled_with_params,
    "unusual-layers-2": lambda: unusual("kronecker", curvature_samples=1),
    "function-2": lambda: classifier("function", subset="last_layer"),
    "gp-dense-2": lambda: jaxgp.condition(jaxgp.RBF(), np.float32(X), Y, GAUSSIAN),
    **{f"{name}-2": KINDS[name] for name in ("gp-blocked", "gp-iterative", "gp-inducing")},
    "calibrated": lambda: jaxgp.calibrate(classifier("kronecker"), -X, LABELS),
    "saved-again-3": lambda: load("monte-carlo"),
    "monte-carlo-3": KINDS["monte-carlo"],
    "graph-limit-3": graph_limit,
    "sampled-limit": sampled_limit,
    "gp-student": lambda: exact(
        jaxgp.Periodic().on(0) + jaxgp.RationalQuadratic(), Y, jaxgp.StudentT(), weights=LABELS + 1
    ),
    "gp-heteroscedastic": lambda: exact(jaxgp.RBF(), Y, jaxgp.Heteroscedastic()),
    "negative-binomial": lambda: finite("diagonal", LABELS, jaxgp.NegativeBinomial(2.0)),
    "gp-mean": lambda: exact(jaxgp.RBF(), mean=trend),
    "gp-operator": lambda: exact(jaxgp.operator_kernel(jaxgp.RBF(), drift)),
    "gp-missing": lambda: exact(jaxgp.RBF(), np.c_[Y, np.where(Y > 0, Y, np.nan)], mean=0.5),
    "gp-variational": lambda: exact(jaxgp.RBF(), LABELS, CATEGORICAL, approximation="variational"),
    "gp-variational-inducing": lambda: exact(
        *(jaxgp.RBF(), LABELS % 2, jaxgp.Bernoulli()),
        approximation="variational",
        method="inducing",
        inducing=2,
    ),
}


def code_for(name):
    code = {"gp-convex": log_cosh, "gp-mean": trend, "unusual-layers": unusual_layers}
    code |= {"gp-operator": drift}
    return code.get(name.removesuffix("-2"))


def load(name):
    return jaxgp.load(SAVED / f"{name}.safetensors", like=code_for(name))


def inputs_for(name, x):
    if name == "lenet":
        return np.float32(np.sin(x @ np.arange(512.0).reshape(2, -1)).reshape(-1, 16, 16, 1))
    return x[..., None] if name == "convolutional-limit" else x


def tolerance(posterior):
    return 1e-9 if posterior._process.dtype == np.float64 else 1e-4


def listed(values):
    return {name: np.ravel(value).tolist() for name, value in values.items()}


def figures(name, posterior):
    prediction = posterior.predict(inputs_for(name, NEW))
    return listed({"mean": prediction.mean, "variance": prediction.variance})


def further_figures(name, posterior):
    x, y = (
        inputs_for(name, NEW),
        np.eye(2) if name in ("gp-correlated", "gp-missing") else np.array([1, 0]),
    )
    values = {"evidence": posterior.log_evidence(), "covariance": posterior.covariance(x)}
    tuned = "prior_precision" if hasattr(posterior, "params") else None
    tuned = tuned or (
        "noise_variance" if hasattr(posterior.likelihood, "noise_variance") else "variance"
    )
    with warnings.catch_warnings(action="ignore"):  # of a grid's edge
        noise = {"likelihood": GAUSSIAN} if name == "gp-noise-by-example" else {}
        updated = posterior.update(
            x, y, refit=getattr(posterior._process, "shift", None) is not None, **noise
        )
        values |= {
            "updated evidence": updated.log_evidence(),
            "updated mean": updated.predict(x).mean,
        }
        if name not in ("gp-blocked", "gp-iterative", "matrix-free"):  # which took no grid
            # Not `tune`, which refuses the approximate classifiers.
            best = by_evidence(posterior, None, {tuned: [0.3, 3.0]}, None, name != "streamed", None)
            values["tuned evidence"] = best.log_evidence()
    return listed(values)


def train(checkpoint):
    """A run whose checkpoint is kept as it was after the first 100 of its steps."""
    start = load("diagonal").params  # fresh ones differ in their last digit between JAX releases
    problem = MODEL.apply, start, X, Y, GAUSSIAN
    return jaxgp.train_map(
        *problem, steps=150, batch_size=2, key=jax.random.key(0), checkpoint=checkpoint
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is all the cost
    for name, build in (KINDS | OTHER_KINDS).items():
        if not (path := SAVED / f"{name}.safetensors").exists():
            jaxgp.save(path, build())
        for suffix, figures_fn in {".json": figures, ".further.json": further_figures}.items():
            if not (file := path.with_suffix(suffix)).exists():
                file.write_text(json.dumps(figures_fn(name, load(name))) + "\n")
                print(f"wrote {file}")
