"""One small posterior of each kind, and the saved copies that later releases must still read.

`python tests/storage/specimens.py` saves every kind that has no file yet, with what it predicts.
Once a release has shipped, its files are never deleted or written again.
"""

import json
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np

import jaxgp

SAVED = Path(__file__).parent / "saved"

X = np.array([[-1.0, 0.5], [0.0, -1.5], [0.5, 0.25], [1.5, 1.0]])
Y = np.array([0.5, -1.0, 0.25, 2.0])
NEW = np.array([[0.3, -0.2], [2.0, 1.0]])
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


def exact(kernel, y=Y, likelihood=GAUSSIAN):
    return jaxgp.condition(kernel, X, y, likelihood)


KINDS = {}


def figures(posterior):
    prediction = posterior.predict(NEW)
    values = {"mean": prediction.mean, "variance": prediction.variance}
    return {name: np.ravel(value).tolist() for name, value in values.items()}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    SAVED.mkdir(exist_ok=True)
    for name, build in KINDS.items():
        if not (path := SAVED / f"{name}.safetensors").exists():
            posterior = build()
            jaxgp.save(path, posterior)
            path.with_suffix(".json").write_text(json.dumps(figures(posterior)) + "\n")
            print(f"wrote {path}")
