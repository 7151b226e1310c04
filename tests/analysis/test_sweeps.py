import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy import stats

import jaxgp
from jaxgp.analysis import sweep

rng = np.random.default_rng(0)
X = rng.normal(size=(24, 2))
Y = X @ [1.0, -0.5] + 0.7 * rng.normal(size=24)
LINEAR = nn.Dense(1, use_bias=False)
OPTIONS = {"key": jax.random.key(0), "optimizer": optax.sgd(0.01), "steps": 800}


@pytest.mark.parametrize("over", ["prior_precision", "noise_variance"])
def test_a_linear_model_gets_its_closed_form_evidence_and_errors(over):
    x, y, values = X[:16], Y[:16], [0.3, 1.0, 4.0]
    data = x, y, jaxgp.Gaussian(0.5)
    result = sweep(
        LINEAR,
        *data,
        over=over,
        values=values,
        prior_precision=2.0,
        test=(X[16:], Y[16:]),
        **OPTIONS,
    )
    expected = []
    for value in values:
        prior, noise = (value, 0.5) if over == "prior_precision" else (2.0, value)
        errors = (X @ np.linalg.solve(x.T @ x + prior * noise * np.eye(2), x.T @ y) - Y) ** 2
        evidence = stats.multivariate_normal(cov=x @ x.T / prior + noise * np.eye(16)).logpdf(y)
        expected.append([evidence, errors[:16].mean(), errors[16:].mean()])
    found = np.stack([result.log_evidence, result.train_error, result.test_error], axis=1)
    np.testing.assert_allclose(found, expected, rtol=1e-8)
    assert result.best == np.argmax(expected, axis=0)[0]


@pytest.mark.slow
def test_a_width_sweep_of_a_classifier_reports_the_share_misclassified():
    model, labels = jaxgp.MLP(hidden=(1,), activation="tanh"), Y > 0
    result = sweep(model, X, labels, jaxgp.Bernoulli(), over="width", values=[3], **OPTIONS)
    logits = model.clone(hidden=(3,)).apply(result.params[0], X)[:, 0]
    assert result.train_error[0] == pytest.approx(np.mean((logits > 0) != labels))
    assert result.test_error is None


@pytest.mark.parametrize(
    ("over", "values", "message"),
    [
        ("depth", [1], "over must be"),
        ("noise_variance", [1.0], "Bernoulli likelihood has no"),
        ("width", [2.5], "whole number"),
        ("prior_precision", [1.0, -1.0], "positive"),
        ("prior_precision", [], "at least one"),
    ],
)
def test_bad_sweeps_are_refused_before_training(over, values, message):
    with pytest.raises(jaxgp.InputError, match=message):
        sweep(LINEAR, X, Y > 0, jaxgp.Bernoulli(), over=over, values=values, **OPTIONS)
