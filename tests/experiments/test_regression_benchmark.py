import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import jaxgp
from experiments import regression_benchmark as study


def test_scores_are_in_the_targets_own_units(monkeypatch):
    def the_mean(key, x, y, new):
        return {"network": jaxgp.Prediction.certain(np.zeros((len(new), 1)), jaxgp.Gaussian(1.0))}

    monkeypatch.setattr(study, "FAMILIES", [the_mean])
    (scores,) = study.score_split("waves", 3, 0)
    train, test = (jaxgp.data.load_dataset("waves", part, split=3).y for part in ("train", "test"))
    errors = test - train.mean()
    assert scores["RMSE"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert scores["NLL"] == pytest.approx(-norm.logpdf(errors, scale=train.std()).mean())
    assert scores["coverage"] == pytest.approx(100 * np.mean(abs(errors) < 1.96 * train.std()))


def test_the_report_pairs_each_split_with_its_own_network():
    nlls = {"network": [1.0, 5.0], "DNN2GP": [0.9, 4.5]}
    rows = [
        {"set": "s", "split": split, "method": method, "RMSE": 2, "NLL": nll, "coverage": 95}
        for method, values in nlls.items()
        for split, nll in enumerate(values)
    ]
    assert study.report(pd.DataFrame(rows)).splitlines()[2:] == [
        "| s | network | 2 | 3.0 ± 2.0 | 95 |  |",
        "|  | DNN2GP | 2 | 2.7 ± 1.8 | 95 | -0.30 ± 0.20 |",
    ]
