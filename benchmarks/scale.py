"""Time and peak memory on large problems.

    python benchmarks/scale.py mnist      # inducing and Kronecker posteriors on all of MNIST
    python benchmarks/scale.py resnet     # matrix-free draws for a ResNet-18, for 20 minutes
    python benchmarks/scale.py accuracy   # the error as draws or inducing points are added
    python benchmarks/scale.py growth     # each method at one size and at ten times it
    python benchmarks/scale.py refusal    # a request that cannot fit

The first two need the MNIST, Fashion-MNIST and CIFAR-10 data sets.
"""

import argparse
import functools
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import optax
import resnet as residual
from measure import jax_device, process_peak, timed

import jaxgp
from jaxgp import metrics

KEY = jax.random.key(0)


def table(columns, rows):
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def alone(fn, *arguments):
    """`fn` in a new process, so that the peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def peak():
    return f"{(jax_device().peak or process_peak()) / 1e9:.1f} GB"


MNIST_MODEL, MNIST_PRECISION = jaxgp.MLP((256, 256), outputs=10), 100.0


def mnist_weights():
    train, steps = jaxgp.data.load_dataset("mnist", "train"), 3000
    return jaxgp.train_map(
        *(MNIST_MODEL.apply, MNIST_MODEL.init(KEY, train.x[:1].reshape(1, -1))),
        *(train.x.reshape(-1, 784), train.y, jaxgp.Categorical()),
        prior_precision=MNIST_PRECISION,
        optimizer=optax.adam(optax.cosine_decay_schedule(2e-3, steps)),
        steps=steps,
        batch_size=128,
        key=KEY,
    ).params


def mnist_row(params, method, options):
    train, test = (jaxgp.data.load_dataset("mnist", part) for part in ("train", "test"))
    start = time.perf_counter()
    if method == "network":
        predict = lambda x: jaxgp.Prediction.certain(
            MNIST_MODEL.apply(params, x), jaxgp.Categorical()
        )
    else:
        predict = jaxgp.dnn2gp(
            *(MNIST_MODEL.apply, params, train.x.reshape(-1, 784), train.y, jaxgp.Categorical()),
            prior_precision=MNIST_PRECISION,
            method=method,
            **options,
        ).predict
    prediction = jax.block_until_ready(predict(test.x.reshape(-1, 784)))
    cost = f"{time.perf_counter() - start:.0f} s", peak()
    unfamiliar = predict(jaxgp.data.load_dataset("fashion-mnist", "test").x.reshape(-1, 784))
    scores = [score(prediction, test.y) for score in (metrics.accuracy, metrics.nll, metrics.ece)]
    scores.append(metrics.auroc(prediction.entropy, unfamiliar.entropy))
    name = ", ".join([method, *(f"{value} points" for value in options.values())])
    return [name, *cost, *(f"{score:.4f}" for score in scores)]


def mnist():
    params = jax.device_get(mnist_weights())
    cases = [
        ("network", {}),
        ("kronecker", {}),
        *(("inducing", {"inducing": m}) for m in (100, 200)),
    ]
    columns = ["Posterior", "Fit and predict", "Peak", "Accuracy", "NLL", "ECE", "AUROC"]
    table(columns, (alone(mnist_row, params, *case) for case in cases))


def resnet(minutes=20.0):
    data = jaxgp.data.load_dataset("cifar10", "train").take(np.arange(1000))
    x = (data.x - data.x.mean()) / data.x.std()
    apply_fn, params = residual.train(x, data.y, epochs=2)
    logits = jax.jit(lambda fn, params, x: fn(params, x))(apply_fn, params, x)
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(
        f"{weights:,} weights; training accuracy {(logits.argmax(1) == data.y).mean():.2f}",
        flush=True,
    )
    start = time.perf_counter()
    posterior = jaxgp.dnn2gp(
        *(apply_fn, params, x, data.y, jaxgp.Categorical()),
        prior_precision=2000.0,  # near the inverse of the initial variances
        method="matrix_free",
        draws=4,
        time_limit=60 * minutes,
    )
    convergence, spent = posterior.convergence, time.perf_counter() - start
    row = [
        f"{spent / 60:.1f} min",
        peak(),
        str(convergence.iterations),
        f"{convergence.residual:.2g}",
    ]
    table(["Time", "Peak", "Iterations", "Relative residual"], [row])


def regression(n, hidden):
    """A float32 problem with eight inputs, and an untrained network for it."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, 8), np.float32)
    y = np.sin(x[:, 0] + x[:, 1]) + 0.5 * rng.standard_normal(n, np.float32)
    model = jaxgp.MLP(hidden, activation="tanh")
    params = model.init(KEY, x[:1])
    return model.apply, params, x, y, jaxgp.Gaussian(0.25), jaxgp.matching_precision(model, params)


def accuracy():
    jax.config.update("jax_enable_x64", True)
    apply_fn, params, x, y, likelihood, prior = regression(700, (20, 20))
    x, new, y = np.float64(x[:500]), x[500:], y[:500]
    fit = functools.partial(jaxgp.dnn2gp, apply_fn, params, x, y, likelihood, prior_precision=prior)
    exact = fit().predict(new).variance

    def row(method, option, count):
        variance = fit(method=method, **{option: count}).predict(new).variance
        return [f"`{method}`", f"{option}={count}", f"{np.abs(variance / exact - 1).mean():.2g}"]

    rows = [("matrix_free", "draws", k) for k in (4, 32, 256)]
    rows += [("inducing", "inducing", m) for m in (20, 100, 300, 500)]
    table(["Method", "Setting", "Mean relative error of the variances"], (row(*r) for r in rows))


FIXED_ITERATIONS = {"max_iterations": 10, "tolerance": 1e-12}
GROWTH = [  # entry point, method, options, the usual n, and the power of n in time
    ("condition", "dense", {}, 1500, 3),
    ("condition", "blocked", {}, 1500, 3),
    ("condition", "iterative", FIXED_ITERATIONS, 1500, 2),
    ("condition", "inducing", {}, 50_000, 1),
    ("dnn2gp", "function", {}, 1500, 3),
    ("dnn2gp", "full", {}, 4000, 1),
    ("dnn2gp", "kronecker", {}, 50_000, 1),
    ("dnn2gp", "diagonal", {}, 50_000, 1),
    ("dnn2gp", "lowrank", {"rank": 20}, 4000, 1),
    ("dnn2gp", "inducing", {}, 50_000, 1),
    ("dnn2gp", "matrix_free", {"draws": 8} | FIXED_ITERATIONS, 4000, 1),
]


def growth_row(entry, method, options, n, power):
    warnings.simplefilter("ignore", jaxgp.ConvergenceWarning)  # the iterations are cut on purpose
    apply_fn, params, x, y, likelihood, prior = regression(10 * n, (50, 50))

    def fit(rows):
        data = x[:rows], y[:rows], likelihood
        if entry == "condition":
            return jaxgp.condition(jaxgp.RBF(2.0), *data, method=method, **options)
        return jaxgp.dnn2gp(
            apply_fn, params, *data, prior_precision=prior, method=method, **options
        )

    figures = [
        (min(timed(lambda r=rows: jax.block_until_ready(fit(r)))[0] for _ in range(2)), peak())
        for rows in (n, 10 * n)
    ]
    (small, small_peak), (large, large_peak) = figures
    times = f"{small:.2g} → {large:.2g} s", f"{large / small:.0f}×", f"{10**power}×"
    return [f"`{entry}`, {method}", f"{n:,}", *times, f"{small_peak} → {large_peak}"]


def growth():
    columns = ["Method", "n", "Warm fit at n → 10n", "Growth", "Growth by its cost", "Peak"]
    table(columns, (alone(growth_row, *case) for case in GROWTH))


def refusal():
    apply_fn, params, x, y, likelihood, _ = regression(1_000_000, (1000, 1000))
    start = time.perf_counter()
    try:
        jaxgp.dnn2gp(apply_fn, params, x, y, likelihood, prior_precision=1.0)
    except jaxgp.BudgetError as error:
        print(f"Refused after {time.perf_counter() - start:.2f} s, at a peak of {peak()}: {error}")
    else:
        raise SystemExit("It was not refused.")


if __name__ == "__main__":
    works = {work.__name__: work for work in (mnist, resnet, accuracy, growth, refusal)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=works)
    works[parser.parse_args().work]()
