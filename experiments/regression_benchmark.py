"""The standard regression benchmark: six methods, on six data sets' standard splits.

    python experiments/regression_benchmark.py [--out DIR] [--sets NAME ...] [--splits 5] [--jobs 2]

Each split's scores are kept in DIR as soon as they are known, so the same command resumes; after a
change to the code, give a new DIR. Nothing but the scoring sees the test rows.
"""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pandas as pd
from scoring import kept, parser_for, summary

import jaxgp
from jaxgp.data import Standardizer, load_dataset

SETS = ("yacht", "energy", "concrete", "wine-quality-red", "kin8nm", "power-plant")
MODEL = jaxgp.MLP(hidden=(50,), activation="relu")
# Tuning starts with all the targets' variance as noise, so that the first fit cannot overfit.
NOISE = jaxgp.Gaussian(1.0)
MEMBERS = 5
TUNING_ROWS = 1000  # for the kernel GPs, whose every candidate costs the cube of this


def networks(key, x, y, new):
    """One network with its prior and noise chosen by evidence, its DNN2GP, and an ensemble."""
    first, *others = (MODEL.init(k, x) for k in jax.random.split(key, MEMBERS))
    start = jaxgp.matching_precision(MODEL, first)
    tuned = jaxgp.train_and_tune(MODEL.apply, first, x, y, NOISE, prior_precision=start).posterior
    prior, members = tuned.prior_precision, [tuned.params]
    for params in others:  # each starts from a draw of the tuned prior
        draw = jax.tree.map(lambda w, old, new: w * (old / new) ** 0.5, params, start, prior)
        fit = jaxgp.train_map(MODEL.apply, draw, x, y, tuned.likelihood, prior_precision=prior)
        members.append(fit.params)
    outputs = np.stack([MODEL.apply(params, new) for params in members])
    return {
        "network": jaxgp.Prediction.certain(outputs[0], tuned.likelihood),
        "ensemble": jaxgp.SampledPrediction(outputs, tuned.likelihood),
        "DNN2GP": tuned.predict(new),
    }


def kernel_gps(key, x, y, new):
    """GPs tuned by evidence on a random share of the rows, and then conditioned on all."""
    each_layer = {"weight_variance": np.ones(2), "bias_variance": np.ones(2)}
    kernels = {
        "NNGP": jaxgp.nngp_kernel(MODEL, **each_layer),
        "NTK": jaxgp.ntk_kernel(MODEL, **each_layer),
        "RBF": jaxgp.RBF(np.full(x.shape[1], math.sqrt(x.shape[1])), 1.0),
    }
    # A row that is repeated, target and all, would let the evidence rise without bound as the
    # noise falls. Such rows are tuned on once.
    order = np.asarray(jax.random.permutation(key, len(x)))
    distinct = np.sort(np.unique(np.hstack([x, y])[order], axis=0, return_index=True)[1])
    rows = order[distinct[:TUNING_ROWS]]
    predictions = {}
    for name, kernel in kernels.items():
        tuned = jaxgp.tune(jaxgp.condition(kernel, x[rows], y[rows], NOISE))
        predictions[name] = jaxgp.condition(tuned.kernel, x, y, tuned.likelihood).predict(new)
    return predictions


FAMILIES = (networks, kernel_gps)


def score_split(name, split, family):
    """Each method's test scores, in the target's own units."""
    train, test = (load_dataset(name, part, split=split) for part in ("train", "test"))
    inputs, target = Standardizer.fit(train.x), Standardizer.fit(train.y)
    x, y = inputs.apply(train.x), target.apply(train.y)[:, None]
    new, truth = inputs.apply(test.x), target.apply(test.y)[:, None]
    key = jax.random.split(jax.random.key(split))[family]
    predictions = FAMILIES[family](key, x, y, new)
    return [
        {
            "set": name,
            "split": split,
            "method": method,
            "RMSE": float(jaxgp.metrics.rmse(prediction, truth) * target.scale),
            "NLL": float(jaxgp.metrics.nll(prediction, truth) + np.log(target.scale)),
            "coverage": 100 * float(jaxgp.metrics.coverage(prediction, truth, 0.95)),
        }
        for method, prediction in predictions.items()
    ]


def kept_scores(folder, name, split, family):
    jax.config.update("jax_enable_x64", True)
    path = folder / f"{name}-{split}-{FAMILIES[family].__name__}.json"
    return kept(path, lambda: score_split(name, split, family))


def report(scores):
    """A Markdown table, in which DNN2GP's gain over its own network is paired split by split."""
    lines = [
        "| Set | Method | RMSE | NLL | 95% coverage | NLL less the network's |",
        "|---" * 6 + "|",
    ]
    plain = scores.NLL.where(scores.method == "network").groupby([scores.set, scores.split])
    scores = scores.assign(gain=scores.NLL - plain.transform("max"))
    for (name, method), rows in scores.groupby(["set", "method"], sort=False):
        cells = [summary(rows[column]) for column in ("RMSE", "NLL", "coverage", "gain")]
        gain = cells[3] if method in ("ensemble", "DNN2GP") else ""
        cells = [name if method == "network" else "", method, *cells[:3], gain]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main():
    parser = parser_for("regression_benchmark", __doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", type=int, choices=range(1, 21), default=5, metavar="1..20")
    parser.add_argument("--jobs", type=int, default=2, help="processes, each of up to 3 GB")
    arguments = parser.parse_args()
    if arguments.jobs > 1:  # OpenBLAS's idle threads spin, and would starve the other processes
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(1, os.cpu_count() // arguments.jobs)))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(kept_scores, arguments.out, name, split, family)
            for name in arguments.sets
            for split in range(arguments.splits)
            for family in range(len(FAMILIES))
        ]
        scores = pd.DataFrame([row for future in futures for row in future.result()])
    scores.to_csv(arguments.out / "scores.csv", index=False)
    print(report(scores))


if __name__ == "__main__":
    main()
