import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as reference

import jaxgp
from jaxgp.analysis import metrics
from jaxgp.errors import InputError

rng = np.random.default_rng(0)
PROBABILITIES = special.softmax(2 * rng.normal(size=(200, 4)), axis=1)
LABELS = rng.integers(4, size=200)


def test_multiclass_scores_equal_scikit_learn():
    assert metrics.accuracy(PROBABILITIES, LABELS) == pytest.approx(
        reference.accuracy_score(LABELS, PROBABILITIES.argmax(axis=1))
    )
    assert metrics.brier(PROBABILITIES, LABELS) == pytest.approx(
        reference.brier_score_loss(LABELS, PROBABILITIES)
    )


@pytest.mark.parametrize("score", [metrics.accuracy, metrics.brier, metrics.ece])
def test_a_binary_problem_scores_the_same_in_every_layout(score):
    p, y = PROBABILITIES[:, 0], LABELS % 2
    expected = score(np.stack([1 - p, p], axis=1), y)
    for layout in [(p, y), (p[:, None], y), (p, y[:, None]), (p, y.astype(bool))]:
        assert score(*layout) == pytest.approx(expected)
    assert jax.jit(score)(p, y) == pytest.approx(expected)


def test_binary_brier_equals_scikit_learn():
    p, y = PROBABILITIES[:, 0], LABELS % 2
    assert metrics.brier(p, y) == pytest.approx(reference.brier_score_loss(y, p))


def test_ece_weights_each_bin_by_its_share():
    # (0.5, 0.75]: confidence 0.65, accuracy 0.5. (0.75, 1]: confidence 0.9, accuracy 1.
    p, y = np.array([0.6, 0.3, 0.8, 0.1, 1.0]), np.array([1, 1, 1, 0, 1])
    assert metrics.ece(p, y, bins=4) == pytest.approx(0.4 * 0.15 + 0.6 * 0.1)


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_auroc_counts_ties_like_scikit_learn(scores):
    expected = reference.roc_auc_score([0] * 7 + [1] * 5, scores)
    assert metrics.auroc(scores[:7], scores[7:]) == pytest.approx(expected)


def test_regression_scores_of_a_gaussian_prediction():
    x, y = rng.normal(size=(2, 40, 1))
    posterior = jaxgp.condition(jaxgp.RBF(1.0, 1.0), x[:20], y[:20], jaxgp.Gaussian(0.3))
    prediction, y = posterior.predict(x[20:]), y[20:, 0]
    mean, std = np.ravel(prediction.mean), np.sqrt(np.ravel(prediction.variance) + 0.3)
    assert metrics.rmse(prediction, y) == pytest.approx(np.sqrt(np.mean((mean - y) ** 2)))
    assert metrics.nll(prediction, y) == pytest.approx(-stats.norm.logpdf(y, mean, std).mean())
    inside = np.abs(y - mean) <= stats.norm.ppf(0.9) * std
    assert 0 < inside.mean() < 1
    assert metrics.coverage(prediction, y, 0.8) == pytest.approx(inside.mean())


@pytest.mark.parametrize("likelihood", [jaxgp.Bernoulli(), jaxgp.Poisson()])
def test_regression_scores_refuse_labels_and_counts_but_take_true_latents(likelihood):
    f = np.array([-0.5, 0.2, 1.1])
    prediction = jaxgp.Prediction.certain(f, likelihood)
    for score in (metrics.rmse, metrics.coverage):
        with pytest.raises(InputError, match="labels or counts"):
            score(prediction, [0, 1, 1])
    assert metrics.rmse(prediction, f + 0.3) == pytest.approx(0.3)
    assert jax.jit(metrics.rmse)(prediction, f + 0.3) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        (metrics.rmse, (np.ones((3, 2)), np.ones((2, 3))), "shape"),
        (metrics.rmse, (np.ones(2), [1.0, np.nan]), "y must be finite"),
        (metrics.accuracy, (PROBABILITIES, LABELS + 1), "0 to 3"),
        (metrics.accuracy, (PROBABILITIES, LABELS[:50]), "shape"),
        (metrics.ece, (np.log(PROBABILITIES), LABELS), "softmax"),
        (metrics.auroc, ([], [1.0]), "familiar is empty"),
    ],
)
def test_bad_input_is_named(score, arguments, message):
    with pytest.raises(InputError, match=message):
        score(*arguments)


def test_one_hot_labels_are_not_taken_for_several_binary_ones():
    prediction = jaxgp.Prediction.certain(np.eye(3), jaxgp.Categorical())
    assert jaxgp.metrics.accuracy(prediction, np.eye(3)[[0, 2, 1]]) == pytest.approx(1 / 3)
    with pytest.raises(jaxgp.InputError, match="labels or one-hot rows"):
        jaxgp.metrics.accuracy(prediction, np.full((3, 3), 1 / 3))
