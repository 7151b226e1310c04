"""Class probabilities of four networks: plain, with a temperature, and as a calibrated DNN2GP.

    python experiments/calibration.py [--out DIR] [--networks NAME ...] [--seeds 3]

A seed picks the training rows and the held-out rows, which the temperature and `calibrate` both
get. Nothing but the scoring sees the test rows or the unfamiliar ones. Finished seeds are kept in
DIR, so the same command resumes. `resnet` and `minilm` need the extra `torch`.
"""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.optimize
from scoring import kept, parser_for, table

import jaxgp
from jaxgp import metrics
from jaxgp.data import load_dataset

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # for the pretrained models
CLASSES = jaxgp.Categorical()
EVERY = slice(None)


class Case(NamedTuple):
    posterior: Any
    held: tuple
    test: tuple
    unfamiliar: Any


def drawn_rows(seed, available, *counts):
    return np.split(np.random.default_rng(seed).permutation(available), np.cumsum(counts))[:-1]


def mnist(model, shape, seed):
    def images(name, part, rows):
        data = load_dataset(name, part).take(rows)
        return data.x.reshape(len(data), *shape), data.y

    train, held = (
        images("mnist", "train", rows) for rows in drawn_rows(seed, 50_000, 10_000, 2000)
    )
    start, key = jax.random.split(jax.random.key(seed))
    problem, prior = (*train, CLASSES), {"prior_precision": 0.1}
    params = model.init(start, train[0][:1])
    fit = jaxgp.train_map(
        model.apply, params, *problem, steps=1200, batch_size=128, key=key, **prior
    )
    posterior = jaxgp.dnn2gp(model.apply, fit.params, *problem, method="kronecker", **prior)
    unfamiliar = images("fashion-mnist", "test", slice(3000))[0]
    return Case(posterior, held, images("mnist", "test", EVERY), unfamiliar)


def resnet(seed):
    import fine_tuning as tuning

    rows = drawn_rows(seed, 10_000, 1000, 1000, 4000)
    train, held, spare = (tuning.images("cifar10", "train", part) for part in rows)
    # At this accuracy, chance alone would give 2,000 rows an ECE of about 0.025.
    test = map(
        np.concatenate, zip(tuning.images("cifar10", "test", slice(2000)), spare, strict=True)
    )
    posterior = jaxgp.dnn2gp(*tuning.resnet(*train), *train, CLASSES, **tuning.HEAD)
    unfamiliar = tuning.images("fashion-mnist", "test", slice(1000))[0]
    return Case(posterior, held, tuple(test), unfamiliar)


def minilm(seed):
    import fine_tuning as tuning

    rows = drawn_rows(seed, 6920, 1000, 1000)
    train, held = (tuning.sentences("sst2", "train", part) for part in rows)
    head = {"subset": lambda path: "classifier" in path} | tuning.ADAPTERS
    posterior = jaxgp.dnn2gp(*tuning.minilm(*train, seed), *train, CLASSES, **head)
    test, (unfamiliar, _) = (tuning.sentences(name, "test", EVERY) for name in ("sst2", "trec"))
    return Case(posterior, held, test, unfamiliar)


NETWORKS = {
    "mlp": functools.partial(mnist, jaxgp.MLP((128, 128), outputs=10, activation="relu"), [-1]),
    "lenet": functools.partial(mnist, jaxgp.LeNet(outputs=10), [28, 28, 1]),
    "resnet": resnet,
    "minilm": minilm,
}


def best_temperature(logits, y):
    def loss(log):
        return float(metrics.nll(jaxgp.Prediction.certain(logits / float(np.exp(log)), CLASSES), y))

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-4, 4)).x))


def score(case):
    """A row of scores for each predictor."""
    posterior, held, (x, y), unfamiliar = case
    calibrated = jaxgp.calibrate(posterior, *held)
    own = [calibrated.predict(part) for part in (x, unfamiliar)]
    logits = [one.mean * calibrated.calibration.temperature for one in own]
    temperature = best_temperature(posterior.predict(held[0], variance=False).mean, held[1])
    predictions = {
        "plain": [jaxgp.Prediction.certain(f, CLASSES) for f in logits],
        "temperature": [jaxgp.Prediction.certain(f / temperature, CLASSES) for f in logits],
        "calibrated DNN2GP": own,
    }
    return [
        {
            "Predictor": name,
            "Accuracy": float(metrics.accuracy(familiar, y)),
            "NLL": float(metrics.nll(familiar, y)),
            "ECE": float(metrics.ece(familiar, y)),
            "AUROC": float(metrics.auroc(familiar.entropy, other.entropy)),
        }
        for name, (familiar, other) in predictions.items()
    ]


def main():
    parser = parser_for("calibration", __doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    score_fn = lambda name, seed: score(NETWORKS[name](seed))
    scores = pd.DataFrame(
        {"Network": name} | row
        for name in arguments.networks
        for seed in range(arguments.seeds)
        for row in kept(
            arguments.out / f"{name}-{seed}.json", functools.partial(score_fn, name, seed)
        )
    )
    print(table(scores, ["Network", "Predictor"], ["Accuracy", "NLL", "ECE", "AUROC"]))


if __name__ == "__main__":
    main()
