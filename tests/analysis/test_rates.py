import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import linregress

import jaxgp
from jaxgp.analysis import convergence_rate

WIDTHS = np.array([8, 32, 64, 500])


@given(st.floats(-2, 2), st.integers(1, 5), st.integers(0, 100))
def test_the_fit_is_a_linear_regression_in_logs(exponent, seeds, seed):
    errors = WIDTHS[:, None] ** exponent * np.random.default_rng(seed).lognormal(size=(4, seeds))
    line = linregress(np.log(np.repeat(WIDTHS, seeds)), np.log(errors).ravel())
    expected = line.slope, line.stderr, np.exp(line.intercept)
    np.testing.assert_allclose(convergence_rate(WIDTHS, errors), expected, rtol=1e-8)


def test_what_the_points_cannot_settle_is_nan():
    two = convergence_rate([4, 16], [1.0, 0.5])
    assert two.exponent == pytest.approx(-0.5)
    assert np.isnan(two.standard_error)
    assert np.isnan(convergence_rate([4], [[1.0, 2.0, 3.0]])).all()
    assert np.isnan(convergence_rate([4, 8], [1.0, 0.0])).all()


def test_errors_need_a_row_a_width():
    with pytest.raises(jaxgp.InputError, match="a row for each width"):
        convergence_rate(WIDTHS, np.ones((3, 4)))
