"""Small classification problems by `jaxgp run`, beside two of scikit-learn's classifiers.

    python experiments/classification_benchmark.py [--out DIR] [--sets NAME ...] [--splits 5]

Each run holds out 30% of the rows, and the baselines are fitted to that run's own training rows.
Finished splits are kept in DIR, so the same command resumes. It needs scikit-learn.
"""

import functools
import json
import warnings

import numpy as np
import pandas as pd
from scoring import kept, parser_for, table
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from jaxgp.data import load_dataset
from jaxgp.runner.cli import main as command

SETS = ("moons", "ionosphere", "sonar", "iris", "wine", "breast_cancer")
METHODS = {"dnn2gp": "DNN2GP", "nngp": "NNGP", "ntk": "NTK", "rbf": "RBF"}


def arrays(name):
    if name in SETS[:3]:
        return (data := load_dataset(name)).x, data.y
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def baselines(x, y, new):
    """Class probabilities. The penalty is cross-validated, and the GP tuned by its evidence."""
    scaler = StandardScaler().fit(x)
    penalties = {"C": np.geomspace(1e-3, 1e4, 15)}
    models = {
        "logistic": GridSearchCV(
            LogisticRegression(max_iter=5000), penalties, scoring="neg_log_loss"
        ),
        "scikit-learn GP": GaussianProcessClassifier(1.0 * kernels.RBF(x.shape[1] ** 0.5)),
    }
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = {name: model.fit(scaler.transform(x), y) for name, model in models.items()}
    return {name: fit.predict_proba(scaler.transform(new)) for name, fit in fits.items()}


def score_split(folder, name, split):
    """Each method's test NLL."""
    (x, y), run = arrays(name), folder / f"{name}-{split}"
    frame = pd.DataFrame(x).add_prefix("x").assign(label=[f"class {k}" for k in y])
    frame.to_csv(folder / f"{name}.csv", index=False)
    config = folder / f"{name}.toml"
    config.write_text(
        f'task = "classification"\nseed = {split}\nmethods = {json.dumps(list(METHODS))}\n'
        f'[data]\npath = "{name}.csv"\ntest_fraction = 0.3\n'
    )
    if command(["run", str(config), "--out", str(run), "--overwrite"]):
        raise SystemExit(f"The run of {name} failed.")
    metrics = json.loads((run / "metrics.json").read_text())
    test = np.isin(np.arange(len(y)) + 2, pd.read_csv(run / "predictions.csv").row)  # as numbered
    others = baselines(x[~test], y[~test], x[test])
    return {title: metrics[method]["nll"] for method, title in METHODS.items()} | {
        title: log_loss(y[test], chances, labels=np.unique(y)) for title, chances in others.items()
    }


def main():
    parser = parser_for("classification_benchmark", __doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--first", type=int, default=0, help="the number of the first split")
    arguments = parser.parse_args()
    (folder := arguments.out).mkdir(parents=True, exist_ok=True)
    scores = pd.DataFrame(
        {"Set": name}
        | kept(folder / f"{name}-{k}.json", functools.partial(score_split, folder, name, k))
        for name in arguments.sets
        for k in range(arguments.first, arguments.first + arguments.splits)
    )
    print(table(scores, ["Set"], scores.columns[1:]))


if __name__ == "__main__":
    main()
