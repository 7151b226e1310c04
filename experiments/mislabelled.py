"""How well leaving one out finds flipped labels, beside the training loss.

    python experiments/mislabelled.py

A tenth of the labels of scikit-learn's digits are changed at random.
"""

import jax
import numpy as np
import pandas as pd
from scoring import table
from sklearn.datasets import load_digits

import jaxgp

CLASSES = jaxgp.Categorical()
MODEL = jaxgp.MLP((50,), outputs=10, activation="relu")


def aurocs(x, y, seed):
    rng = np.random.default_rng(seed)
    flipped = rng.permutation(len(y)) < len(y) // 10
    y = np.where(flipped, (y + rng.integers(1, 10, len(y))) % 10, y)
    start = MODEL.init(jax.random.key(seed), x)
    params = jaxgp.train_map(MODEL.apply, start, x, y, CLASSES, prior_precision=1.0).params
    predictions = {"training loss": jaxgp.Prediction.certain(MODEL.apply(params, x), CLASSES)}
    for method in ("full", "kronecker"):
        gp = jaxgp.dnn2gp(MODEL.apply, params, x, y, CLASSES, prior_precision=1.0, method=method)
        predictions[f"leaving one out, {method}"] = gp.leave_one_out()
    for name, prediction in predictions.items():
        loss = -prediction.log_prob(y)
        yield {"Score": name, "AUROC": float(jaxgp.metrics.auroc(loss[~flipped], loss[flipped]))}


if __name__ == "__main__":
    x, y = load_digits(return_X_y=True)
    scores = pd.DataFrame(row for seed in range(5) for row in aurocs(np.float32(x / 16), y, seed))
    print(table(scores, ["Score"], ["AUROC"]))
