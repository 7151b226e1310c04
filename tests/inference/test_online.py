import numpy as np
import optax
import pytest

import jaxgp
from jaxgp.inference.tuning.retraining import train_and_tune

X, Y = np.ones((4, 1)), np.array([1.0, 1.0, 3.0, 3.0])
DESCENT = optax.sgd(0.1)


def linear(w, x):
    return x @ w


@pytest.mark.parametrize("data", [(X, Y), ([(X, Y)], None)])
def test_the_rounds_climb_to_the_evidence_maximum_of_a_linear_model(data):
    posterior, evidences = train_and_tune(
        linear, np.zeros(1), *data, jaxgp.Gaussian(1.0), optimizer=DESCENT, steps=60, rounds=12
    )
    assert posterior.prior_precision == pytest.approx(3 / 11, rel=1e-4)
    assert posterior.likelihood.noise_variance == pytest.approx(4 / 3, rel=1e-4)
    assert posterior.params == pytest.approx(11 / 6, rel=1e-4)
    assert evidences[-1] == pytest.approx(-7.493572, abs=1e-6)
    assert (np.diff(evidences) > -1e-9).all()


def test_a_prior_too_stiff_for_the_optimiser_is_passed_over():
    problem = linear, np.ones(1), X, Y, jaxgp.Gaussian(1.0)
    options = {"optimizer": DESCENT, "steps": 200, "over": "prior_precision", "rounds": 1}
    fit = train_and_tune(*problem, prior_scales=[1e4, 1, 0.25, 0.01], **options)
    assert fit.posterior.prior_precision == 0.25  # the rung nearest the maximum, 1 / 3.75
    with pytest.raises(jaxgp.NumericalError, match="diverged"):
        train_and_tune(*problem, prior_scales=[1e4], **options)


def test_only_the_named_hyperparameters_move_and_unknown_names_are_refused():
    problem = linear, np.zeros(1), X, Y, jaxgp.Gaussian(1.0)
    fit = train_and_tune(*problem, over="prior_precision", optimizer=DESCENT, steps=60)
    assert fit.posterior.likelihood.noise_variance == 1.0
    assert fit.posterior.prior_precision == pytest.approx(1 / 3.75, rel=1e-4)
    with pytest.raises(jaxgp.InputError, match="lengthscale"):
        train_and_tune(*problem, over="lengthscale")
