"""A row of weight w is w copies of it, and a soft label is a row for each class, weighted."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxgp
from jaxgp import Bernoulli, Categorical, Gaussian, InputError
from jaxgp.inference.tuning.kernel import _retuned
from tests.marks import quick_only

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(7, 2)), RNG.normal(size=(3, 2))
Y, LABELS = np.sin(2 * X) + 0.2 * RNG.normal(size=X.shape), np.arange(7) % 2
WEIGHTS = np.array([1, 3, 0, 2, 1, 1, 4])
MODEL = jaxgp.MLP((3,), 2, "tanh")
KERNEL = jaxgp.RBF(1.5, 2.0)
OBSERVED = {
    "gaussian": (Y, Gaussian(0.2)),
    "categorical": (LABELS, Categorical()),
    "student": (Y, jaxgp.StudentT(4.0, 0.5)),
    "heteroscedastic": (Y[:, 0], jaxgp.Heteroscedastic()),
}


@pytest.fixture(scope="module")
def params():
    return MODEL.init(jax.random.key(0), X)


def both(fit_fn, y, weights=WEIGHTS):
    return fit_fn(X, y, weights=weights), fit_fn(X.repeat(weights, 0), y.repeat(weights, 0))


def assert_alike(a, b, tolerance=1e-8):
    assert_allclose(a.log_evidence(), b.log_evidence(), tolerance)
    ours, theirs = a.predict(NEW), b.predict(NEW)
    assert_allclose(ours.mean, theirs.mean, tolerance, tolerance)
    assert_allclose(ours.variance, theirs.variance, tolerance)


NETWORKS = ["kronecker gaussian", "function categorical", "full student", "lowrank gaussian"]


@pytest.mark.parametrize("case", quick_only([*NETWORKS, "diagonal heteroscedastic"], NETWORKS[0]))
def test_networks(params, case):
    method, (y, likelihood) = case.split()[0], OBSERVED[case.split()[1]]
    fit_fn = lambda x, y, **given: jaxgp.dnn2gp(
        MODEL.apply, params, x, y, likelihood, prior_precision=2.0, method=method, **given
    )
    assert_alike(*both(fit_fn, y))


KERNELS = {
    "dense": ("gaussian", {}),
    "inducing": ("gaussian", {"method": "inducing", "inducing": X[:4]}),
    "laplace": ("categorical", {"approximation": "laplace"}),
    "variational": ("categorical", {}),
    "student": ("student", {}),
}


@pytest.mark.parametrize("name", quick_only(KERNELS, "dense"))
def test_kernels(name):
    (y, likelihood), options = OBSERVED[KERNELS[name][0]], KERNELS[name][1]
    fit_fn = lambda x, y, **given: jaxgp.condition(KERNEL, x, y, likelihood, **options, **given)
    assert_alike(*both(fit_fn, y), 1e-5 if name in ("student", "variational") else 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["blocked", "iterative"])
def test_solvers_with_a_gradient_of_their_own_agree_with_the_dense_one(method):
    fit_fn = lambda **given: jaxgp.condition(KERNEL, X, Y, Gaussian(0.2), **given)
    options, found = {"method": method} | ({"draws": 256} if method == "iterative" else {}), []
    for given in (options, {}):
        process = fit_fn(weights=WEIGHTS + 0.5, **given)._process
        objective_fn = process.method.objective(Partial(_retuned, process.problem))
        found.append(jax.tree.leaves(objective_fn({"noise_variance": np.zeros(())})))
    # A random probe's slope has a standard deviation of at most √14.
    assert_allclose(*found, atol=3 * (14 / 256) ** 0.5 if method == "iterative" else 1e-8)
    with pytest.raises(InputError, match="weights of zero"):
        fit_fn(weights=WEIGHTS, **options)


@pytest.mark.slow
def test_leaving_a_row_out_takes_all_its_weight_and_an_update_takes_weights():
    whole = jaxgp.condition(KERNEL, X, Y, Gaussian(0.2), weights=WEIGHTS)
    rest = jaxgp.condition(KERNEL, X[:6], Y[:6], Gaussian(0.2), weights=WEIGHTS[:6])
    left_out, expected = whole.leave_one_out(), rest.predict(X[6:])
    assert_allclose(left_out.mean[6:], expected.mean)
    assert_allclose(left_out.variance[6:], expected.variance)
    grown = jaxgp.condition(KERNEL, X[:1], Y[:1], Gaussian(0.2))
    for rows in np.split(np.arange(1, 7), 3):
        grown = grown.update(X[rows], Y[rows], weights=WEIGHTS[rows])
    assert_alike(grown, whole)


@pytest.mark.slow
def test_batches_bring_their_weights_to_tuning(params):
    batches = [(X[:4], Y[:4], WEIGHTS[:4] * 1.0), (X[4:], Y[4:], WEIGHTS[4:] * 1.0)]
    fit_fn = lambda x, y, **given: jaxgp.dnn2gp(
        MODEL.apply, params, x, y, Gaussian(0.2), prior_precision=2.0, method="full", **given
    )
    streamed = jaxgp.tune(fit_fn(batches, None), data=batches)
    for posterior in both(fit_fn, Y):
        assert_alike(jaxgp.tune(posterior), streamed, 1e-4)
    with pytest.raises(InputError, match="as floating numbers"):
        fit_fn([(X, Y, np.arange(7))], None)


@pytest.mark.slow
def test_trainers(params):
    def map_fn(x, y, **given):
        return jaxgp.train_map(MODEL.apply, params, x, y, Gaussian(0.2), steps=5, **given).losses

    def vogn_fn(x, y, **given):
        options = {"key": jax.random.key(0), "steps": 5, "initial_curvature": 1.0} | given
        return jaxgp.train_variational(MODEL.apply, params, x, y, Gaussian(0.2), **options).losses

    assert_allclose(*both(map_fn, Y))
    assert_allclose(*both(vogn_fn, Y))


@pytest.mark.parametrize("name", quick_only(["categorical", "bernoulli"], "categorical"))
def test_soft_labels(params, name):
    chances = np.linspace(0, 1, 7)
    soft, twice = np.c_[1 - chances, chances], (np.r_[X, X], np.arange(14) // 7)
    if name == "bernoulli":
        fit_fn = lambda x, y, **given: jaxgp.condition(KERNEL, x, y, Bernoulli(), **given)
        return assert_alike(fit_fn(X, chances), fit_fn(*twice, weights=soft.T.ravel()), 1e-5)
    fit_fn = lambda x, y, **given: jaxgp.dnn2gp(
        MODEL.apply, params, x, y, Categorical(), prior_precision=2.0, method="full", **given
    )
    expected = fit_fn(*twice, weights=soft.T.ravel())
    assert_alike(fit_fn(X, soft), expected)
    mixed = fit_fn(X[:1], np.array([0])).update(X[1:], soft[1:], refit=False)
    assert_alike(mixed, expected)
    assert_allclose(mixed.y, soft)
    with pytest.raises(InputError, match="whose sum is 1, but row 0 holds 2"):
        fit_fn(X, 2 * soft)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS[1:], "each of the 7 rows"),
        (-WEIGHTS, "zero or positive"),
        (X[:, 0] * np.nan, "nan"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(InputError, match=message):
        jaxgp.condition(KERNEL, X, Y, Gaussian(), weights=weights)
