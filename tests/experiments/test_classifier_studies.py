"""The scripts behind the manual's studies of classifiers and of choosing points, in miniature."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

import jaxgp
from experiments import active_learning, bayesian_optimisation, calibration, mislabelled
from tests.networks import normal

pytestmark = pytest.mark.slow


def test_the_plain_network_is_scored_on_its_own_logits():
    weights, (train, held, test) = 3 * normal(0, 2, 3), normal(1, 3, 200, 2)
    label = lambda x: np.argmax(x @ weights / 3 + normal(2, 200, 3), 1)
    problem = lambda w, x: x @ w, weights, train, label(train), jaxgp.Categorical()
    posterior = jaxgp.dnn2gp(*problem, prior_precision=1.0)
    case = calibration.Case(posterior, (held, label(held)), (test, label(test)), 10 * test)
    plain, *others = calibration.score(case)
    chances = np.exp(test @ weights)
    assert plain["NLL"] == pytest.approx(log_loss(label(test), chances / chances.sum(1)[:, None]))
    assert all(other["NLL"] < plain["NLL"] for other in others)


def test_leaving_one_out_finds_flipped_labels():
    x, y = load_digits(return_X_y=True)
    scores = {row["Score"]: row["AUROC"] for row in mislabelled.aurocs(x[:200] / 16, y[:200], 0)}
    assert scores["leaving one out, full"] > max(0.9, scores["training loss"])


def test_thompson_draws_come_near_branin_s_minimum():
    minimiser = np.array([[np.pi - 2.5, 2.275 - 7.5]]) / 7.5
    assert bayesian_optimisation.branin(minimiser) == pytest.approx(bayesian_optimisation.LOWEST)
    assert bayesian_optimisation.regret(bayesian_optimisation.nngp, 0) < 0.1


def test_choosing_rows_to_label_beats_chance():
    x, labels = load_digits(return_X_y=True)
    random, chosen = (
        active_learning.accuracy(x / 8 - 0.6, labels, active_learning.nngp, active, 0)
        for active in (False, True)
    )
    assert chosen > random
