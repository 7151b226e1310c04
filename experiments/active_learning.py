"""Labelling the digits that a GP is least sure of, beside labelling at random.

    python experiments/active_learning.py

Each run starts from 20 of scikit-learn's digits and adds eight batches of 10, from a pool of 1,200.
The other 597 are the test rows. Classes are fitted as ten regressions.
"""

import jax
import numpy as np
import pandas as pd
from scoring import table
from sklearn.datasets import load_digits

import jaxgp

MODEL = jaxgp.MLP((64,), outputs=10, activation="relu", weight_variance=2.0, bias_variance=0.1)
NOISE = jaxgp.Gaussian(0.01)


def dnn2gp(key, x, y):
    params = MODEL.init(key, x)
    prior = jaxgp.matching_precision(MODEL, params)
    fit = jaxgp.train_map(MODEL.apply, params, x, y, NOISE, prior_precision=prior, steps=300)
    return jaxgp.dnn2gp(MODEL.apply, fit.params, x, y, NOISE, prior_precision=prior).refit()


def nngp(key, x, y):
    return jaxgp.condition(jaxgp.nngp_kernel(MODEL), x, y, NOISE)


def sureness(prediction):
    """The lead of the likeliest class over the next, in standard deviations."""
    ranked = np.sort(prediction.mean, 1)
    return (ranked[:, -1] - ranked[:, -2]) / np.sqrt(prediction.variance.mean(1))


def accuracy(x, labels, fit_fn, active, seed, rounds=8):
    first, pool, test = np.split(np.random.default_rng(seed).permutation(len(x)), [20, 1200])
    y, unlabelled = np.eye(10)[labels] - 0.1, np.ones(len(pool), bool)
    posterior = fit_fn(jax.random.key(seed), x[first], y[first])
    for _ in range(rounds):
        order = np.argsort(sureness(posterior.predict(x[pool]))) if active else np.arange(len(pool))
        chosen = order[unlabelled[order]][:10]
        unlabelled[chosen] = False
        posterior = posterior.update(x[pool[chosen]], y[pool[chosen]])
    return float(np.mean(posterior.predict(x[test]).mean.argmax(1) == labels[test]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    x, labels = load_digits(return_X_y=True)
    scores = pd.DataFrame(
        {"GP": name}
        | {
            choice: accuracy(x / 8 - 0.6, labels, fit_fn, choice == "least sure", seed)
            for choice in ("random", "least sure")
        }
        for name, fit_fn in {"DNN2GP": dnn2gp, "NNGP": nngp}.items()
        for seed in range(10)
    )
    print(table(scores, ["GP"], ["random", "least sure"]))
