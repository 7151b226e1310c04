"""How far each approximation is from a small network's true posterior, on Snelson's data.

    python experiments/true_posterior.py [--out DIR] [--widths 8 32 ...] [--warmup N] [--draws N]

It needs BlackJAX: pip install ".[nuts]". The approximations are of the network of the first width.
Each width's chains are kept in DIR, so the same command resumes. After a change to the code or
the prior, give a new DIR.
"""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import nuts

import jaxgp
from jaxgp import plots

# Close to the maximum of the NNGP's evidence, which would have no bias in the read-out.
PRIOR = nuts.Model(weight_variance=(18.0, 8.0), bias_variance=(30.0, 1.0), noise_variance=0.08)
GAP = (1.5, 3.0)
GRID = np.linspace(-3, 9, 121)
CHAINS = 4
MEMBERS = 5
NETWORK_DRAWS = 2000
HIGHEST_R_HAT, LEAST_ESS = 1.05, 100


class Problem:
    """Snelson's data without the points in the gap, with x standardised."""

    def __init__(self):
        data = jaxgp.data.load_dataset("snelson")
        self.data = data.take((data.x[:, 0] < GAP[0]) | (data.x[:, 0] > GAP[1]))
        scaler = jaxgp.data.Standardizer.fit(self.data.x)
        self.x, self.y = scaler.apply(self.data.x), self.data.y
        self.new = scaler.apply(GRID[:, None])
        outside = (self.data.x.min() > GRID) | (self.data.x.max() < GRID)
        gap = (GAP[0] < GRID) & (GAP[1] > GRID)
        self.regions = {"on the data": ~outside & ~gap, "in the gap": gap, "outside": outside}

    def divergences(self, truth, other):
        """KL(truth ‖ other) between Gaussians with y's mean and variance, averaged by region."""
        noise = PRIOR.noise_variance
        ratio = (truth[1] + noise) / (other[1] + noise)
        each = 0.5 * (ratio - 1 - np.log(ratio) + (truth[0] - other[0]) ** 2 / (other[1] + noise))
        return {name: each[inside].mean() for name, inside in self.regions.items()}


def moments(prediction):
    return np.ravel(prediction.mean), np.ravel(prediction.variance)


def sampled(problem, key, folder, **sizes):
    """The chains for one width, from `folder` if they are there."""
    path = folder / "snelson-{width}-wide-{warmup}-warmup-{draws}-draws.npz".format(**sizes)
    if not path.exists():
        arguments = PRIOR, problem.x, problem.y, problem.new
        with ThreadPoolExecutor(CHAINS) as pool:
            chains = pool.map(
                lambda key: jax.device_get(nuts.chain(key, *arguments, **sizes)),
                jax.random.split(key, CHAINS),
            )
            np.savez(path, **nuts.Chains(*map(np.stack, zip(*chains, strict=True)))._asdict())
    with np.load(path) as kept:
        return nuts.Chains(**kept)


def approximations(problem, key, width):
    """The latent mean and variance on the grid, by each method, all under the true prior."""
    model = jaxgp.MLP((width,), 1, "erf", PRIOR.weight_variance, PRIOR.bias_variance)
    new, likelihood = problem.new, jaxgp.Gaussian(PRIOR.noise_variance)
    laplace_key, train_key, draw_key, average_key, *init_keys = jax.random.split(key, 4 + MEMBERS)
    starts = [model.init(k, problem.x) for k in init_keys]
    prior = jaxgp.matching_precision(model, starts[0])

    def given_data(fn, params, **options):
        data = problem.x, problem.y, likelihood
        return fn(model.apply, params, *data, prior_precision=prior, **options)

    fits = [given_data(jaxgp.train_map, start) for start in starts]
    best = min(fits, key=lambda fit: fit.loss).params
    linearised = functools.partial(given_data, jaxgp.dnn2gp, best)
    diagonal = linearised(method="diagonal")
    q = given_data(jaxgp.train_variational, best, key=train_key, steps=10_000)
    members = np.stack([model.apply(fit.params, new) for fit in fits])
    nngp, ntk = (
        jaxgp.condition(limit(model), problem.x, problem.y, likelihood)
        for limit in (jaxgp.nngp_kernel, jaxgp.ntk_kernel)
    )
    predictions = {
        "Plain network": jaxgp.Prediction.certain(model.apply(best, new), likelihood),
        "Ensemble of five": jaxgp.SampledPrediction(members, likelihood),
        "DNN2GP": linearised().predict(new),
        "DNN2GP, Kronecker": linearised(method="kronecker").predict(new),
        "DNN2GP, diagonal": diagonal.predict(new),
        "DNN2GP, last layer": linearised(subset="last_layer").predict(new),
        "DNN-Laplace": diagonal.predict_network(laplace_key, new, NETWORK_DRAWS),
        "DNN-VI": jaxgp.variational_posterior(q).predict_network(draw_key, new, NETWORK_DRAWS),
        "DNN2GP-VI": jaxgp.dnn2gp_vi(q, average_key).predict(new),
        "NNGP": nngp.predict(new),
        "NTK": ntk.predict(new),
    }
    return {name: moments(prediction) for name, prediction in predictions.items()}


def sampling_error(problem, chains):
    """What chance alone adds to a divergence: a quarter of that between halves of the chains."""
    halves = chains.moments(slice(0, None, 2)), chains.moments(slice(1, None, 2))
    return {name: value / 4 for name, value in problem.divergences(*halves).items()}


def table(title, rows):
    columns = list(next(iter(rows.values())))
    print("\n| " + " | ".join([title, *columns]) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        cells = (f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}" for value in row.values())
        print("| " + " | ".join([str(name), *cells]) + " |")


def draw_methods(problem, truth, methods, width):
    figure, axes = plt.subplots(3, 4, figsize=(12, 7.5), sharex=True, sharey=True)
    reach = 2 * np.sqrt(truth[1])
    curves = {f"NUTS, width {width}": truth} | methods
    for ax, (name, (mean, variance)) in zip(axes.flat, curves.items(), strict=True):
        plots.band(GRID, mean, np.sqrt(variance), data=(problem.data.x, problem.y), ax=ax)
        ax.plot(GRID, truth[0] - reach, GRID, truth[0] + reach, color=plots.COLORS[1], linewidth=1)
        ax.set(title=name, ylim=(min(truth[0] - reach) - 1, max(truth[0] + reach) + 1))
    figure.suptitle("f within two standard deviations: each method's (shaded) and NUTS's (lines)")
    figure.supxlabel("x")
    return figure


def draw_widths(problem, by_width, limit):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
    widths = sorted(by_width)
    for width in widths:
        left.plot(GRID, np.sqrt(by_width[width].moments()[1]), label=f"width {width}")
    left.plot(GRID, np.sqrt(limit[1]), "k--", label="NNGP")
    left.set(xlabel="x", ylabel="posterior standard deviation of f")
    for name, marker in zip(problem.regions, "os^", strict=True):
        values = [problem.divergences(by_width[w].moments(), limit)[name] for w in widths]
        right.loglog(widths, values, marker=marker, label=name)
    right.set(xlabel="width", ylabel="KL(NUTS ‖ NNGP), nats a point")
    right.set_xticks(widths, widths)
    right.set_xticks([], minor=True)
    left.legend(ncols=2, loc="upper center")
    right.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs/true_posterior"))
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 8, 32, 64, 128])
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--draws", type=int, default=300, help=f"in each of {CHAINS} chains")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", True)
    problem, key, small = Problem(), jax.random.key(0), arguments.widths[0]

    lengths = {"warmup": arguments.warmup, "draws": arguments.draws}
    by_width = {
        width: sampled(
            problem, jax.random.fold_in(key, width), arguments.out, width=width, **lengths
        )
        for width in sorted(arguments.widths)
    }
    truth, methods = by_width[small].moments(), approximations(problem, key, small)
    rows = {name: problem.divergences(truth, curve) for name, curve in methods.items()}
    table(
        f"KL at width {small}", rows | {"Sampling error": sampling_error(problem, by_width[small])}
    )
    checks = {width: chains.diagnostics() for width, chains in by_width.items()}
    rows = {
        width: problem.divergences(chains.moments(), methods["NNGP"])
        | {"sampling error": max(sampling_error(problem, chains).values())}
        | checks[width]
        for width, chains in by_width.items()
    }
    table("KL to the NNGP at width", rows)
    for width, found in checks.items():
        if not (found["R-hat"] < HIGHEST_R_HAT and found["ESS"] > LEAST_ESS):
            print(f"The chains of width {width} have not mixed. Raise --warmup and --draws.")
        if found["divergences"]:
            print(f"The chains of width {width} had divergent steps, and may be biased.")
    with plots.style():
        draw_methods(problem, truth, methods, small).savefig(arguments.out / "true-posterior.png")
        by_widths = draw_widths(problem, by_width, methods["NNGP"])
        by_widths.savefig(arguments.out / "true-posterior-widths.png")


if __name__ == "__main__":
    main()
