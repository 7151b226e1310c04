import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import gaussian_process as sk

import jaxgp
from tests.inference.oracle import KINDS, Dense, assert_moments, observed, variances
from tests.networks import ROWS, linearised, network, normal

X, NEW = normal(0, 9, 2), normal(1, 4, 2)
KERNEL = jaxgp.RBF(0.8, 2.0)
PEER_KERNEL = sk.kernels.ConstantKernel(2.0) * sk.kernels.RBF(0.8)


@given(st.integers(0, 2**16), st.floats(-4, 1))
def test_regression_equals_scikit_learn(seed, log_noise):
    y, noise = normal(seed, 9), 10**log_noise
    posterior = jaxgp.condition(KERNEL, X, y, jaxgp.Gaussian(noise))
    peer = sk.GaussianProcessRegressor(PEER_KERNEL, alpha=noise, optimizer=None).fit(X, y)
    mean, covariance = peer.predict(NEW, return_cov=True)
    assert_allclose(posterior.predict(NEW).mean, mean, rtol=1e-8)
    assert_allclose(posterior.predict(NEW).variance, np.diag(covariance), rtol=1e-8)
    assert_allclose(posterior.covariance(NEW)[:, 0, :, 0], covariance, atol=1e-10)
    assert_allclose(posterior.log_evidence(), peer.log_marginal_likelihood_value_, rtol=1e-10)


def test_binary_classification_equals_scikit_learn():
    y = X[:, 0] > 0
    posterior = jaxgp.condition(KERNEL, X, y, jaxgp.Bernoulli(), approximation="laplace")
    peer = sk.GaussianProcessClassifier(PEER_KERNEL, optimizer=None).fit(X, y)
    prediction = posterior.predict(NEW)
    assert_allclose(
        (prediction.mean, prediction.variance), peer.latent_mean_and_variance(NEW), rtol=1e-7
    )
    assert_allclose(posterior.log_evidence(), peer.log_marginal_likelihood_value_, rtol=1e-8)


def in_weight_space(kind, y, noise=0.3, variance=2.0):
    """The same GP as a linear model, whose features are a Cholesky factor of the kernel matrix."""
    gram = (sk.kernels.ConstantKernel(variance) * sk.kernels.RBF(0.8))(np.r_[X, NEW])
    features = np.kron(np.linalg.cholesky(gram), np.eye(3)).reshape(13, 3, -1)
    mode = Dense(kind, np.zeros((9, 3)), features[:9], np.zeros(39), y, 1.0, noise).refitted()
    return mode.evidence(), features[9:] @ mode.weights, mode.covariance(jacobian=features[9:])


@pytest.mark.parametrize(
    ("kind", "noise"),
    [*((kind, 0.3) for kind in KINDS), ("gaussian", np.linspace(0.1, 1, 27).reshape(9, 3))],
)
def test_a_scalar_kernel_with_several_outputs(kind, noise):
    likelihood, y = observed(kind, 9, 3)
    likelihood = jaxgp.Gaussian(noise) if kind == "gaussian" else likelihood
    posterior = jaxgp.condition(KERNEL, X, y, likelihood, approximation="laplace")
    evidence, mean, covariance = in_weight_space(kind, y, noise)
    assert_allclose(posterior.log_evidence(), evidence, rtol=1e-10)
    assert_allclose(posterior.predict(NEW).mean, mean, rtol=1e-8)
    assert_allclose(posterior.predict(NEW).variance, variances(covariance), rtol=1e-8)
    assert_allclose(posterior.covariance(NEW), covariance, atol=1e-10)


def test_a_kernel_with_correlated_outputs_classifies():
    apply_fn, params, x = network("mlp")
    likelihood, y = observed("categorical", ROWS, 3)
    kernel = jaxgp.jacobian_kernel(apply_fn, params)
    posterior = jaxgp.condition(kernel, x, y, likelihood, approximation="laplace")
    f, jacobian, weights = linearised("mlp")
    mode = Dense("categorical", 0 * f, jacobian, 0 * weights, y, 1.0).refitted()
    assert_allclose(posterior.log_evidence(), mode.evidence(), rtol=1e-10)
    assert_allclose(posterior.predict(x).variance, variances(mode.covariance()), rtol=1e-8)


def test_the_mode_is_differentiated_implicitly():
    likelihood, y = observed("categorical", 9, 3)
    evidence = lambda variance: jaxgp.condition(
        jaxgp.RBF(0.8, variance), X, y, likelihood, approximation="laplace"
    ).log_evidence()
    above, below = (in_weight_space("categorical", y, variance=v)[0] for v in (2.0001, 1.9999))
    assert_allclose(jax.jit(jax.grad(evidence))(2.0), (above - below) / 2e-4, rtol=1e-6)


def test_samples_have_the_posterior_moments_and_independent_outputs():
    posterior = jaxgp.condition(KERNEL, X, normal(2, 9, 3), jaxgp.Gaussian(0.3))
    draws = posterior.sample(jax.random.key(0), NEW, 40_000)
    assert_moments(draws, posterior.predict(NEW).mean, posterior.covariance(NEW))


def test_no_noise_interpolates():
    y = normal(2, 9)
    prediction = jaxgp.condition(KERNEL, X, y, jaxgp.Gaussian(0.0)).predict(X)
    assert_allclose(prediction.mean, y, atol=1e-9)
    assert_allclose(prediction.variance, 0, atol=1e-12)


@given(st.integers(0, 2**16))
def test_a_singular_matrix_is_a_named_error(seed):
    x = normal(seed, 2, 2)[[0, 1, 0]]
    with pytest.raises(jaxgp.NumericalError, match=r"\(3 × 3\) is singular.*jitter"):
        jaxgp.condition(jaxgp.Linear(), x, np.ones(3), jaxgp.Gaussian(0.0))
    assert (
        jaxgp.condition(jaxgp.Linear(), x, np.ones(3), jaxgp.Gaussian(0.0), jitter=1e-6).jitter
        == 1e-6
    )


def test_failure_under_jit_is_a_flag_and_nan():
    @jax.jit
    def fit(x):
        posterior = jaxgp.condition(jaxgp.Linear(), x, jnp.ones(3), jaxgp.Gaussian(0.0))
        return posterior, posterior.predict(x).mean

    posterior, mean = fit(jnp.ones((3, 2)))
    assert not posterior.ok
    assert np.isnan(mean).all()
    with pytest.raises(jaxgp.NumericalError, match="under a trace"):
        posterior.predict(np.ones((3, 2)))


def test_float32_says_when_it_cannot_cope():
    x = np.linspace(-30, 30, 200, dtype=np.float32)[:, None]
    kernel = jaxgp.nngp_kernel(
        jaxgp.MLP((8, 8), activation="relu", weight_variance=2, bias_variance=0.1)
    )
    with pytest.raises((jaxgp.NumericalError, jaxgp.PrecisionWarning), match="float32 precision"):
        jaxgp.condition(kernel, x, np.sin(x), jaxgp.Gaussian(1e-4))


@given(st.floats(-7, 0))
def test_float32_is_close_to_float64_or_says_so(log_noise):
    x = np.linspace(-3, 3, 200, dtype=np.float32)
    y, new = np.sin(x) + 10 ** (log_noise / 2) * normal(0, 200), x[::20] + np.float32(0.01)
    fit = lambda x: jaxgp.condition(KERNEL, x, y, jaxgp.Gaussian(10**log_noise)).predict(new)
    try:
        narrow = fit(x)
    except (jaxgp.NumericalError, jaxgp.PrecisionWarning):
        assert log_noise < -2
        return
    wide = fit(np.float64(x))
    assert narrow.mean.dtype == np.float32
    assert_allclose(narrow.variance, wide.variance, rtol=0.05)
    assert (np.abs(narrow.mean - wide.mean) < 0.1 * np.sqrt(wide.variance)).all()


@pytest.mark.parametrize(
    ("y", "likelihood", "message"),
    [
        (np.arange(9), jaxgp.Categorical(3), "labels 0 to 2, but row 3 holds 3"),
        (np.arange(9) - 1, jaxgp.Categorical(), "row 0 holds -1"),
        (np.eye(9), jaxgp.Categorical(3), "Soft labels have the shape of the outputs"),
        (-np.ones(9), jaxgp.Bernoulli(), "labels 0 and 1"),
        (np.ones(9) / 2, jaxgp.Poisson(), "counts"),
        (np.ones(9), jaxgp.Gaussian(-1.0), "noise_variance must be zero or positive"),
        (np.ones(9), jaxgp.Gaussian(np.ones(4)), r"noise_variance has shape \(4,\)"),
        (np.ones((9, 9)), jaxgp.Gaussian(np.ones(9)), "one an example or one an output"),
        (np.array(list("abcdefghi")), jaxgp.Categorical(), "y must hold real numbers"),
        (np.ones(9), 0.1, "likelihood must be"),
    ],
)
def test_bad_values_are_named(y, likelihood, message):
    with pytest.raises(jaxgp.InputError, match=message):
        jaxgp.condition(KERNEL, X, y, likelihood)


def test_new_inputs_must_look_like_the_training_inputs():
    posterior = jaxgp.condition(KERNEL, X, normal(2, 9), jaxgp.Gaussian(0.3))
    with pytest.raises(jaxgp.InputError, match=r"x has shape \(1,\).*\(2,\)"):
        posterior.predict(np.ones((4, 1)))


def test_noise_by_example_is_unknown_at_new_points():
    posterior = jaxgp.condition(KERNEL, X, normal(2, 9), jaxgp.Gaussian(np.linspace(0.1, 1, 9)))
    with pytest.raises(jaxgp.InputError, match="unknown at new points"):
        posterior.predict(X).interval()
    assert_allclose(posterior.predict(X, likelihood=jaxgp.Gaussian(0.5)).aleatoric, 0.5)


def test_a_gram_matrix_from_earlier_is_used_checked_and_not_kept():
    x = np.random.default_rng(0).normal(size=(9, 2))
    kernel, y, noise = jaxgp.RBF(), np.sin(x[:, 0]), jaxgp.Gaussian(0.1)
    gram = np.array(kernel(x))
    gram[1, 1] += 1  # a row that the check does not look at, which shows that the matrix is used
    posterior = jaxgp.condition(kernel, x, y, noise, gram=gram)
    expected = kernel(-x, x) @ np.linalg.solve(gram + 0.1 * np.eye(9), y)
    np.testing.assert_allclose(posterior.predict(-x).mean, expected)
    assert posterior._process.method.gram is None
    for wrong, message in [(gram[::-1, ::-1], "other rows or their order"), (gram[1:], "shape")]:
        with pytest.raises(jaxgp.InputError, match=message):
            jaxgp.condition(kernel, x, y, noise, gram=wrong)
