"""The estimators and their recipe, against scikit-learn's checks, refits and jaxgp's own GPs."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxgp import InputWarning
from jaxgp.estimators import NeuralGPClassifier, NeuralGPRegressor
from jaxgp.recipe import choice, kernels, relevance
from jaxgp.recipe.solution import Solution
from tests.marks import quick_only


def wave(rows, seed):
    """Only the first of three inputs matters."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 3)) * [1, 1000, 1] + [0, 5000, 0]
    return x, 100 + 10 * np.sin(3 * x[:, 0]) + rng.normal(size=rows)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [NeuralGPRegressor, NeuralGPClassifier])
def test_scikit_learn_s_checks(cls):
    results = check_estimator(cls(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("rows", [10_000, 100])
def test_the_regressor_finds_the_curve_and_the_noise(rows, recwarn):
    model, (new, truth) = NeuralGPRegressor(exact_rows=rows, inducing=60), wave(2000, 1)
    mean, deviation = pickle.loads(pickle.dumps(model.fit(*wave(300, 0)))).predict(new, True)
    assert np.sqrt(np.mean((mean - truth) ** 2)) < 1.1
    assert 0.92 < np.mean(abs(mean - truth) < 1.96 * deviation) < 0.98
    assert 0.7 < model.noise_variance_ < 1.4
    assert model.n_inducing_ == (60 if rows == 100 else None)
    assert [one.category for one in recwarn] == [InputWarning] * (rows == 100)


def test_the_classifier_works_in_a_pipeline_and_knows_the_classes_frequencies():
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), NeuralGPClassifier())
    labels = np.array(["a", "b", "c"])[y]
    assert cross_val_score(pipeline, x, labels, scoring="neg_log_loss").mean() > -0.15
    unrelated = np.random.default_rng(0).uniform(size=150) < 0.8
    assert_allclose(pipeline.fit(x, unrelated).predict_proba(x)[:, 1], unrelated.mean(), atol=0.1)


@pytest.mark.parametrize("how", ["weights", "bootstrap"])
def test_weights_and_copies_do_not_pass_for_a_lack_of_noise(how):
    (x, y), (new, truth), rng = wave(200, 0), wave(2000, 1), np.random.default_rng(2)
    rows = rng.integers(200, size=200)
    data = (x, y, rng.uniform(0.5, 1.5, 200)) if how == "weights" else (x[rows], y[rows])
    mean, deviation = NeuralGPRegressor().fit(*data).predict(new, True)
    assert 0.9 < np.mean(abs(mean - truth) < 1.96 * deviation) < 0.98


@pytest.mark.parametrize(("levels", "flips"), [(2, 0), (30, 0.2)])
def test_copies_in_a_discrete_table_are_observations(levels, flips):
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(levels, size=3000), rng.integers(2, size=3000)]
    rule = (x[:, 0] < levels / 2) == x[:, 1]
    chances = NeuralGPClassifier().fit(x, rule ^ (rng.random(3000) < flips)).predict_proba(x)[:, 1]
    assert abs(chances - np.where(rule, 1 - flips, flips)).mean() < 0.05


def test_a_label_is_recalled_only_where_the_copies_of_an_input_agree():
    rng = np.random.default_rng(0)
    x, (y, other) = rng.normal(size=(120, 3)), rng.integers(2, size=(2, 120))
    twice = np.r_[x, x[:60]]
    same = NeuralGPClassifier().fit(twice, np.r_[y, y[:60]])
    assert (same.predict_proba(x)[np.arange(120), y] > 0.9).all()
    assert abs(same.predict_proba(x + 0.01) - 0.5).mean() < 0.1
    unrelated = NeuralGPClassifier().fit(twice, np.r_[y, other[:60]])
    assert abs(unrelated.predict_proba(x) - 0.5).mean() < 0.15


def test_a_precise_target_does_not_hide_the_inputs_of_another():
    x, y = wave(100, 0)
    scales = choice.Table.of(x, np.c_[y, x[:, 2]]).inputs.scale / x.std(0)
    assert 10 * max(scales[0], scales[2]) < scales[1]


def test_a_fit_does_not_even_import_jax():
    code = "import sys, jaxgp; jaxgp.estimators.NeuralGPRegressor().fit([[0], [1], [2]], [0, 1, 0])"
    done = subprocess.run([sys.executable, "-c", f"{code}; sys.exit('jax' in sys.modules)"])
    assert done.returncode == 0


def test_leaving_one_copy_out_equals_a_fit_without_it():
    rng = np.random.default_rng(0)
    root, y, weights = rng.normal(size=(5, 5)), rng.normal(size=(5, 2)), np.array([1, 3, 0.5, 2, 1])
    gram, counts = root @ root.T, np.array([1, 3, 1, 1, 2])
    errors, variances = choice._left_out(gram, y, weights, counts, np.array([0.3]))
    for k in range(5):
        rest = np.diag(weights - np.eye(5)[k] * weights / counts) / 0.3
        covariance = np.linalg.inv(np.linalg.inv(gram) + rest)
        assert_allclose(errors[0, k], (y - covariance @ rest @ y)[k])
        assert_allclose(variances[0, k], covariance[k, k])


def test_the_search_for_relevance_has_the_right_gradient(monkeypatch):
    def minimize(loss_fn, start, **_):
        place = start + np.random.default_rng(0).normal(size=4) / 2
        slope = scipy.optimize.approx_fprime(place, lambda logs: loss_fn(logs)[0], 1e-7)
        assert_allclose(loss_fn(place)[1], slope, 1e-4)
        return scipy.optimize.OptimizeResult(x=start)

    monkeypatch.setattr(scipy.optimize, "minimize", minimize)
    x, y = np.split(np.random.default_rng(1).normal(size=(20, 4)), [3], 1)
    assert_allclose(relevance.input_factors(x, y[:, 0], np.linspace(0.5, 2, 20)), 1)


@pytest.mark.parametrize("name", quick_only(["ntk", "nngp", "rbf"], "rbf"))
def test_a_solution_is_the_posterior_that_condition_gives(name):
    (x, y), new = wave(30, 0), wave(5, 1)[0]
    x, y, classes = np.r_[x, x[:4]], np.r_[y, y[:4]], 3 * (name == "ntk")
    y = np.digitize(y, [95, 105]) if classes else np.c_[y, x[:, 2] ** 2 + y / 100]
    table = choice.Table.of(x, y, classes=classes)
    chosen = choice.choose(table, kernels.usual(name, table.bias)[-1:], least=1e-2)
    chosen = replace(chosen, kernel=kernels.Rbf(0.7)) if name == "rbf" else chosen
    solution = Solution.of(chosen, table, 6 if name == "nngp" else None)
    posterior, (mean, variance) = solution.posterior(table, float), solution(new)
    prediction = posterior.predict(chosen.inputs.apply(new))
    assert_allclose(posterior.log_evidence(), sum(fit.evidence for fit in solution.fits), 1e-4)
    if classes:
        assert_allclose(prediction.probabilities, np.exp(chosen.log_chances(mean, variance)), 1e-6)
    else:
        assert_allclose([prediction.mean, prediction.variance], [mean, variance], 1e-4)
