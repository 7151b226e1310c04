"""Minimising Branin's function by Thompson draws, beside random choice.

python experiments/bayesian_optimisation.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scoring import table

import jaxgp

MODEL = jaxgp.MLP((64, 64), activation="erf", weight_variance=4.0, bias_variance=1.0)
NOISE = jaxgp.Gaussian(1e-4)
LOWEST = 5 / (4 * np.pi)


def branin(x):
    """On the square from −1 to 1."""
    a, b = 7.5 * x[:, 0] + 2.5, 7.5 * x[:, 1] + 7.5
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def dnn2gp(key, x, y):
    params = MODEL.init(key, x)
    prior = jaxgp.matching_precision(MODEL, params)
    fit = jaxgp.train_map(MODEL.apply, params, x, y, NOISE, prior_precision=prior, steps=200)
    return jaxgp.dnn2gp(MODEL.apply, fit.params, x, y, NOISE, prior_precision=prior).refit()


def nngp(key, x, y):
    return jaxgp.condition(jaxgp.nngp_kernel(MODEL), x, y, NOISE)


@jax.jit
def lowest_of(path, candidates):
    """Where one drawn function is least: the best candidate, moved downhill."""
    slope_fn = jax.grad(lambda x: path(x).sum())

    def step(k, x):
        return (x - 0.05 * 0.8**k * jnp.sign(slope_fn(x))).clip(-1, 1)

    return jax.lax.fori_loop(0, 20, step, candidates[path(candidates).argmin()][None])


def regret(fit_fn, seed, rounds=45):
    """How far the best of 5 random points and `rounds` chosen ones is above the minimum."""
    rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed), rounds + 1)
    x = rng.uniform(-1, 1, (5 + rounds * (fit_fn is None), 2))
    if fit_fn is None:
        return branin(x).min() - LOWEST
    scaled_fn = lambda x: (branin(x) - 50) / 50  # about its mean and spread on the square
    posterior = fit_fn(keys[0], x, scaled_fn(x))
    for key in keys[1:]:
        path = posterior.sample_functions(key, size=256)
        new = lowest_of(path, rng.uniform(-1, 1, (500, 2)))
        posterior = posterior.update(new, scaled_fn(new))
    return float(branin(posterior.x).min() - LOWEST)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    choosers = {"random": None, "DNN2GP": dnn2gp, "NNGP": nngp}
    scores = pd.DataFrame(
        {"Choice": name, "Regret": regret(fit_fn, seed)}
        for name, fit_fn in choosers.items()
        for seed in range(20)
    )
    print(table(scores, ["Choice"], ["Regret"]))
