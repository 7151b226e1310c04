"""The estimators on real tables, beside scikit-learn's usual choices. It needs the extra `sklearn`.

    python experiments/tables.py classification [--out DIR] [--sets NAME ...] [--methods NAME ...]
    python experiments/tables.py regression [--splits 5]

Classification reads the sets in $JAXGP_DATA/uci-classification. Each is a .npz file with `x`, `y`,
and `test`, a mask of the test rows for each split. Finished scores are kept in DIR.
"""

import functools
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scoring import kept, parser_for, table
from sklearn import ensemble
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from jaxgp.data import load_dataset
from jaxgp.estimators import NeuralGPClassifier, NeuralGPRegressor

REGRESSIONS = ("yacht", "energy", "concrete", "wine-quality-red", "kin8nm", "power-plant")
LEAST_CHANCE = 1e-3  # a forest's zeros would otherwise make its NLL infinite
SEARCH_ROWS = 1000
GP_ROWS = 2000  # beyond which scikit-learn's GP takes many minutes a fit, and is left out
FOLDS = KFold(3, shuffle=True, random_state=0)


class TunedSVM:
    """An RBF machine with C and gamma cross-validated, and Platt's probabilities."""

    def fit(self, x, y):
        grid = {"C": [0.3, 3, 30, 300], "gamma": np.array([0.1, 0.3, 1, 3]) / x.shape[1]}
        rows = np.random.default_rng(0).permutation(len(x))[:SEARCH_ROWS]
        best = GridSearchCV(SVC(), grid, cv=FOLDS, refit=False).fit(x[rows], y[rows]).best_params_
        self.machine = SVC(**best, probability=True, random_state=0).fit(x, y)
        self.classes_, self.predict = self.machine.classes_, self.machine.predict
        self.predict_proba = self.machine.predict_proba
        return self


CLASSIFIERS = {
    "jaxgp": NeuralGPClassifier,
    "forest": lambda: ensemble.RandomForestClassifier(random_state=0),
    "boosting": lambda: ensemble.HistGradientBoostingClassifier(random_state=0),
    "SVM": TunedSVM,
}
REGRESSORS = {
    "jaxgp": NeuralGPRegressor,
    "forest": lambda: ensemble.RandomForestRegressor(random_state=0),
    "default GP": lambda: make_pipeline(
        StandardScaler(), GaussianProcessRegressor(normalize_y=True)
    ),
}


def fitted(model, x, y):
    with warnings.catch_warnings(action="ignore"):  # of classes too rare for every fold
        return model.fit(x, y)


def classify(path, method):
    """The means over a set's splits."""
    data, scores = np.load(path), []
    x, y = data["x"], data["y"]
    for test in data["test"]:
        model = fitted(CLASSIFIERS[method](), x[~test], y[~test])
        truth = model.classes_[None] == y[test][:, None]
        chances = (model.predict_proba(x[test]) * truth).sum(1).clip(LEAST_CHANCE)
        accuracy = 100 * (model.predict(x[test]) == y[test]).mean()
        scores.append({"Accuracy": accuracy, "NLL": -np.log(chances).mean()})
    return pd.DataFrame(scores).mean().to_dict()


def regress(name, method, split):
    train, test = (load_dataset(name, part, split=split) for part in ("train", "test"))
    if method == "default GP" and len(train) > GP_ROWS:
        return {}
    model = fitted(REGRESSORS[method](), train.x, train.y)
    if method != "jaxgp":
        return {method: float(np.sqrt(np.mean((model.predict(test.x) - test.y) ** 2)))}
    mean, deviation = model.predict(test.x, return_std=True)
    covered = 100 * np.mean(abs(mean - test.y) < 1.96 * deviation)
    return {method: float(np.sqrt(np.mean((mean - test.y) ** 2))), "95% coverage": float(covered)}


def classification(arguments):
    """Sets at even places in alphabetical order are for choosing the recipe."""
    paths = sorted(Path(os.environ["JAXGP_DATA"], "uci-classification").glob("*.npz"))
    scores = pd.DataFrame(
        {"Set": path.stem, "Half": ("for choosing", "apart")[k % 2], "Method": method}
        | kept(arguments.out / f"{path.stem}-{method}.json", lambda: classify(path, method))  # noqa: B023
        for k, path in enumerate(paths)
        if path.stem in (arguments.sets or [path.stem])
        for method in arguments.methods or CLASSIFIERS
    )
    columns = ["Accuracy", "NLL"]
    ours = scores[columns].where(scores.Method == "jaxgp").groupby(scores.Set).transform("max")
    gaps = (scores[columns] - ours).add_suffix(" less jaxgp's")
    scores = scores.join(gaps).sort_values("Half", ascending=False, kind="stable")
    scores.to_csv(arguments.out / "classification.csv", index=False)
    return table(scores, ["Half", "Method"], [*columns, *gaps])


def regression(arguments):
    rows = []
    for name in arguments.sets or REGRESSIONS:
        for split in range(arguments.splits):
            rows.append({"Set": name})
            for method in arguments.methods or REGRESSORS:
                path = arguments.out / f"{name}-{split}-{method}.json"
                rows[-1] |= kept(path, functools.partial(regress, name, method, split))
    scores = pd.DataFrame(rows)
    return table(scores, ["Set"], scores.columns[1:])


def main():
    parser = parser_for("tables", __doc__)
    parser.add_argument("task", choices=("classification", "regression"))
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--methods", nargs="+", choices=CLASSIFIERS | REGRESSORS)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    print((regression if arguments.task == "regression" else classification)(arguments))


if __name__ == "__main__":
    main()
