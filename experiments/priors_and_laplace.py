"""Two pictures behind DNN2GP: what GP priors look like, and how good a Gaussian posterior is.

python experiments/priors_and_laplace.py [FOLDER]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax.flatten_util import ravel_pytree

import jaxgp
from jaxgp import plots


def prior_samples(key):
    """Draws from RBF priors, and from the priors of infinitely wide networks."""
    kernels = {
        f"RBF, length scale {scale}, variance {variance}": jaxgp.RBF(scale, variance)
        for scale, variance in [(0.3, 1.0), (1.0, 1.0), (3.0, 1.0), (1.0, 0.1)]
    }
    networks = [("relu", 1, 2.0), ("relu", 5, 2.0), ("erf", 1, 4.0), ("erf", 8, 4.0)]
    for activation, depth, variance in networks:
        model = jaxgp.MLP((1,) * depth, 1, activation, weight_variance=variance, bias_variance=0.3)
        kernels[f"NNGP, {activation}, depth {depth}, σw² = {variance}"] = jaxgp.nngp_kernel(model)

    x = jnp.linspace(-3, 3, 300)[:, None]
    figure, axes = plt.subplots(2, 4, figsize=(13, 5.5), sharex=True, sharey="row")
    for ax, (title, kernel) in zip(axes.flat, kernels.items(), strict=True):
        plots.draws(x, kernel.sample(key, x, 5), ax=ax).set_title(title)
    return figure


def log_posterior_slices(key):
    """A trained network's log posterior along axes of its Laplace approximation."""
    data_key, noise_key, init_key = jax.random.split(key, 3)
    x = jax.random.uniform(data_key, (40, 1), minval=-3, maxval=3)
    y = jnp.sin(x) + 0.2 * jax.random.normal(noise_key, x.shape)
    model, likelihood = jaxgp.MLP((3,), activation="tanh"), jaxgp.Gaussian(0.2**2)
    fit = jaxgp.train_map(model.apply, model.init(init_key, x), x, y, likelihood)
    mode, unravel = ravel_pytree(fit.params)

    def outputs(weights):
        return model.apply(unravel(weights), x).ravel()

    def log_posterior(weights):
        misfit = jnp.sum((outputs(weights) - y.ravel()) ** 2) / likelihood.noise_variance
        return -(misfit + weights @ weights) / 2

    jacobian = jax.jacobian(outputs)(mode)
    precision = jacobian.T @ jacobian / likelihood.noise_variance + jnp.eye(len(mode))
    curvatures, directions = jnp.linalg.eigh(precision)

    steps = jnp.linspace(-3, 3, 121)
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True)
    picks = {"stiffest": -1, "middle": len(mode) // 2, "softest": 0}
    for ax, (name, index) in zip(axes, picks.items(), strict=True):
        line = mode[None] + jnp.outer(steps, directions[:, index] / jnp.sqrt(curvatures[index]))
        ax.plot(steps, jax.vmap(log_posterior)(line) - log_posterior(mode), label="log posterior")
        ax.plot(steps, -(steps**2) / 2, "--", label="Gauss-Newton quadratic")
        ax.set(
            title=f"{name} direction", xlabel="standard deviations from the mode", ylim=(-8, 0.5)
        )
    axes[0].legend()
    return figure


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/priors_and_laplace")
    folder.mkdir(parents=True, exist_ok=True)
    with plots.style():
        for draw in (prior_samples, log_posterior_slices):
            path = folder / f"{draw.__name__}.png"
            draw(jax.random.key(0)).savefig(path)
            print(path)
