import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import linalg, stats
from scipy.special import softmax

import jaxgp
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.jacobians import structured
from jaxgp.linalg import backend
from tests.inference.oracle import KINDS, Dense, observed, variances
from tests.networks import NAMES, ROWS, linearise, linearised, linen, network, normal

EXACT = ["function", "full"]
METHODS = [*EXACT, "kronecker", "diagonal", "lowrank"]
KEY = jax.random.key(0)


def fitted(kind="gaussian", name="mlp", precision=0.7, **options):
    apply_fn, params, x = network(name)
    likelihood, y = observed(kind, *linearised(name)[0].shape)
    targets = y.reshape(ROWS, 2, 3) if name == "attention" else y
    posterior = jaxgp.dnn2gp(
        apply_fn, params, x, targets, likelihood, prior_precision=precision, **options
    )
    return posterior, Dense(kind, *linearised(name), y, precision), x


def line(w, x):
    return x * w


def model_l(method="auto", precision=1.0, x=(1.0, 2.0), y=(1.0, 2.0), apply_fn=line):
    return jaxgp.dnn2gp(
        apply_fn,
        np.array(5 / 6),
        x,
        y,
        jaxgp.Gaussian(1.0),
        prior_precision=precision,
        method=method,
    )


@pytest.mark.parametrize("method", EXACT)
@pytest.mark.parametrize("kind", KINDS)
def test_exact_methods_equal_dense_numpy(kind, method):
    posterior, dense, x = fitted(kind, method=method)
    prediction = posterior.predict(x)
    assert_allclose(prediction.mean, dense.f, rtol=1e-12)
    assert_allclose(prediction.variance, variances(dense.covariance()), rtol=1e-9)
    assert_allclose(posterior.log_evidence(), dense.evidence(), rtol=1e-10)
    assert_allclose(posterior.log_evidence(refit=True), dense.evidence() + dense.gap, rtol=1e-9)


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.slow
def test_any_network_in_function_space_and_on_the_diagonal(name):
    posterior, dense, x = fitted(name=name, method="function")
    assert_allclose(
        posterior.predict(x).variance.reshape(ROWS, -1), variances(dense.covariance()), rtol=1e-8
    )
    posterior = fitted(name=name, method="diagonal")[0]
    assert_allclose(posterior.log_evidence(), dense.evidence(np.diag(np.diag(dense.h))), rtol=1e-10)


def kronecker_blocks(dense, x):
    """H for the two-layer network, in the order bias, kernel, bias, kernel."""
    first = network("mlp")[1]["params"]["layers_0"]
    blocks = []
    for a, columns in [
        (x, np.s_[:5]),
        (np.tanh(x @ first["kernel"] + first["bias"]), np.s_[15:18]),
    ]:
        g = dense.h[columns, columns]
        blocks += [g, np.kron(a.T @ a / len(a), g)]
    return linalg.block_diag(*blocks)


def approximate(method, dense, x):
    if method == "kronecker":
        return kronecker_blocks(dense, x)
    return np.diag(np.diag(dense.h)) if method == "diagonal" else dense.h


@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_the_gaussian_that_it_claims(method):
    posterior, dense, x = fitted("categorical", method=method)
    h = approximate(method, dense, x)
    covariance = dense.covariance(h)
    assert_allclose(posterior.covariance(x), covariance, rtol=1e-8, atol=1e-11)
    assert_allclose(
        posterior.predict(x).output_covariance, np.einsum("ncnd->ncd", covariance), rtol=1e-8
    )
    assert_allclose(posterior.log_evidence(), dense.evidence(h), rtol=1e-10)
    assert_allclose(posterior.stationarity_gap(), dense.gap, rtol=1e-8)  # always with the exact H
    assert_allclose(
        posterior.gp_mean(x), dense.jacobian @ (dense.weights - dense.sigma @ dense.g), rtol=1e-7
    )

    count = 20_000
    draws = np.asarray(posterior.sample(KEY, x, count) - dense.f[None]).reshape(count, -1)
    flat = covariance.reshape(ROWS * 3, -1)
    error = np.sqrt((np.outer(np.diag(flat), np.diag(flat)) + flat**2) / count)
    assert (np.abs(draws.T @ draws / count - flat) < 5 * error).all()


def test_kronecker_is_exact_for_one_example_and_a_filter_with_one_position():
    model = nn.Sequential([nn.Conv(3, (2, 2), padding="VALID", use_bias=False)])
    apply_fn, params, x = linen(model, normal(0, 1, 2, 2, 2))
    posterior = jaxgp.dnn2gp(
        apply_fn, params, x, [1], jaxgp.Categorical(), prior_precision=0.7, method="kronecker"
    )
    dense = Dense("categorical", *linearise(apply_fn, params, x), np.array([1]), 0.7)
    assert_allclose(posterior.weight_covariance(), dense.sigma, atol=1e-12)


def test_a_truncated_rank_keeps_the_leading_directions():
    posterior, dense, x = fitted(method="lowrank", rank=4, key=KEY)
    values, vectors = np.linalg.eigh(dense.h)
    leading = vectors[:, -4:] * values[-4:] @ vectors[:, -4:].T
    assert_allclose(posterior.predict(x).variance, variances(dense.covariance(leading)), rtol=1e-5)


@pytest.mark.parametrize("method", ["function", "full", "kronecker"])
def test_refitting_finds_the_linearised_mode(method):
    posterior, dense, x = fitted("categorical", method=method)
    posterior, mode = posterior.refit(), dense.refitted()
    assert_allclose(posterior.predict(x).mean, mode.f, rtol=1e-7)
    assert_allclose(
        posterior.log_evidence(), mode.evidence(approximate(method, mode, x)), rtol=1e-9
    )


def test_the_refitted_evidence_is_the_gp_marginal_likelihood_of_the_transformed_data():
    posterior, dense, x = fitted()
    targets = np.asarray(posterior.transformed_data().targets)
    assert_allclose(targets, dense.jacobian @ dense.weights - (dense.f - dense.y))
    j = dense.jacobian.reshape(ROWS * 3, -1)
    marginal = stats.multivariate_normal(cov=j @ j.T / 0.7 + 0.3 * np.eye(len(j)))
    assert_allclose(
        posterior.log_evidence(refit=True), marginal.logpdf(targets.ravel()), rtol=1e-10
    )
    gp = jaxgp.condition(posterior.kernel, x, targets, posterior.likelihood)
    assert_allclose(gp.predict(x).mean, posterior.gp_mean(x), rtol=1e-8)
    assert_allclose(gp.predict(x).variance, posterior.predict(x).variance, rtol=1e-8)


def test_transformed_data_of_a_classifier():
    posterior, dense, _ = fitted("categorical")
    precision, weighted, targets = posterior.transformed_data()
    assert_allclose(precision, dense.curvatures, atol=1e-14)
    assert_allclose(
        weighted,
        np.einsum("ncd,ndp,p->nc", dense.curvatures, dense.jacobian, dense.weights) - dense.r,
    )
    assert targets is None


@pytest.mark.parametrize("scale", [10, 100, 1000])
def test_a_confident_classifier_is_the_same_in_both_spaces(scale):
    apply_fn, params, x = network("mlp")
    last = jax.tree.map(lambda w: scale * w, params["params"]["layers_2"])
    params = {"params": params["params"] | {"layers_2": last}}
    function, full = (
        jaxgp.dnn2gp(
            apply_fn,
            params,
            x,
            np.arange(ROWS) % 3,
            jaxgp.Categorical(),
            prior_precision=0.7,
            method=m,
        )
        for m in EXACT
    )
    assert np.isfinite(function.predict(x).probabilities).all()
    assert_allclose(function.predict(x).variance, full.predict(x).variance, rtol=1e-8)
    assert_allclose(function.log_evidence(), full.log_evidence(), rtol=1e-10)


@given(st.integers(0, 2**16), st.floats(-3, 3))
def test_both_spaces_agree_and_data_never_adds_variance(seed, log_precision):
    apply_fn, params, _ = network("mlp")
    x, y, new = normal(seed, ROWS, 2), normal(seed + 1, ROWS, 3), 3 * normal(seed + 2, ROWS, 2)
    function, full = (
        jaxgp.dnn2gp(
            apply_fn, params, x, y, jaxgp.Gaussian(0.3), prior_precision=10**log_precision, method=m
        )
        for m in EXACT
    )
    variance = function.predict(new).variance
    assert_allclose(variance, full.predict(new).variance, rtol=1e-8)
    assert (variance.mean(1) <= function.kernel.diag(new)).all()


@pytest.mark.parametrize(
    "noise", [np.array([0.1, 0.2, 0.4]), np.linspace(0.1, 1, ROWS)], ids=["output", "example"]
)
def test_noise_by_output_and_by_example_in_tiles(noise):
    apply_fn, params, x = network("mlp")
    y = normal(0, ROWS, 3)
    posterior = jaxgp.dnn2gp(
        apply_fn,
        params,
        x,
        y,
        jaxgp.Gaussian(noise),
        prior_precision=0.7,
        method="diagonal",
        memory_budget=12_000,
    )
    assert 1 < posterior._process.model.row_limit(x, outputs=3) < ROWS
    dense = Dense(
        "gaussian", *linearised("mlp"), y, 0.7, noise if len(noise) == 3 else noise[:, None]
    )
    h = np.diag(np.diag(dense.h))
    assert_allclose(posterior.log_evidence(), dense.evidence(h), rtol=1e-10)
    assert_allclose(posterior.predict(x).variance, variances(dense.covariance(h)), rtol=1e-10)


@pytest.mark.parametrize("method", ["function", "kronecker"])
def test_batches_equal_arrays(method):
    posterior, dense, x = fitted("categorical", method=method)
    apply_fn, params, _ = network("mlp")
    batches = [(x[:4], dense.y[:4]), (x[4:], dense.y[4:])]
    options = {"prior_precision": 0.7, "method": method}
    streamed = jaxgp.dnn2gp(apply_fn, params, batches, None, jaxgp.Categorical(), **options)
    assert_allclose(
        streamed.log_evidence(True, data=batches), posterior.log_evidence(True), rtol=1e-9
    )
    with pytest.raises(jaxgp.InputError, match="data="):
        streamed.stationarity_gap()
    with pytest.raises(jaxgp.InputError, match="re-iterable"):
        jaxgp.dnn2gp(apply_fn, params, iter(batches), None, jaxgp.Categorical(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "function"])
def test_infinite_precision_and_a_subset_both_hold_weights_fixed(method):
    apply_fn, params, x = network("mlp")
    precision = {"params": {"layers_0": np.inf, "layers_2": 0.7}}
    (f, jacobian, weights), y = linearised("mlp"), normal(0, ROWS, 3)
    dense = Dense("gaussian", f, jacobian[..., 15:], weights[15:] - 0.5, y, 0.7)
    for options in (
        {"prior_precision": precision},
        {"prior_precision": 0.7, "subset": "last_layer"},
    ):
        posterior = jaxgp.dnn2gp(
            apply_fn, params, x, y, jaxgp.Gaussian(0.3), method=method, prior_mean=0.5, **options
        )
        assert_allclose(posterior.log_evidence(refit=True), dense.evidence() + dense.gap, rtol=1e-9)
        drawn = posterior.sample_weights(KEY, 2)["params"]
        assert_allclose(drawn["layers_0"]["bias"][1], params["params"]["layers_0"]["bias"])


def test_the_true_hessian_and_its_refusal():
    apply_fn, params, x = network("mlp")
    weights, unravel = ravel_pytree(params)
    posterior, dense, _ = fitted(precision=50.0, hessian=True)
    hessian = jax.jit(
        jax.hessian(lambda w: ((apply_fn(unravel(w), x) - dense.y) ** 2).sum() / 0.6)
    )(weights)
    assert_allclose(posterior.log_evidence(), dense.evidence(np.asarray(hessian)), rtol=1e-10)
    with pytest.raises(jaxgp.NumericalError, match="indefinite"):
        fitted(precision=0.01, hessian=True)


@pytest.mark.parametrize("method", EXACT)
def test_model_l(method):
    posterior = model_l(method)
    prediction = posterior.predict([3.0])
    assert_allclose([prediction.mean[0], prediction.variance[0]], [2.5, 1.5])
    assert_allclose(posterior.log_evidence(), -3.150423, atol=1e-6)
    stale = model_l(method, precision=5.0)
    assert_allclose(
        [stale.log_evidence(), stale.log_evidence(refit=True)], [-3.990006, -3.434451], atol=1e-6
    )


@pytest.mark.parametrize("x", [[1.0, 2.0], [[1.0], [2.0]]])
def test_target_shapes(x):
    for y in ([1.0, 2.0], [[1.0], [2.0]]):
        assert_allclose(model_l(x=x, y=y).log_evidence(), -3.150423, atol=1e-6)
    with pytest.raises(jaxgp.InputError, match=r"y has shape \(2, 2\)"):
        model_l(x=x, y=np.ones((2, 2)))


def test_one_logit():
    posterior = jaxgp.dnn2gp(
        line, np.array(0.0), [1.0, 1.0], [1, 0], jaxgp.Bernoulli(), prior_precision=1
    )
    prediction = posterior.predict([1.0])
    assert_allclose([prediction.variance[0], prediction.probabilities[0]], [2 / 3, 0.5])


def test_the_linearised_and_the_sampled_network_differ():
    # One observation at x = 0 says nothing, which leaves w ~ N(1, 1).
    posterior = jaxgp.dnn2gp(
        lambda w, x: w**2 * x, np.array(1.0), [0.0], [0.0], jaxgp.Gaussian(), prior_precision=1
    )
    linear, sampled = posterior.predict([1.0]), posterior.predict_network(KEY, [1.0], 200_000)
    assert_allclose([linear.mean[0], linear.variance[0]], [1, 4])
    assert_allclose([sampled.mean[0], sampled.variance[0]], [2, 6], rtol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": [1.0, np.nan]}, "x must be finite"),
        ({"y": [np.inf, 1.0]}, "y must be finite"),
        ({"precision": -1.0}, "prior_precision must be positive"),
        ({"x": np.zeros(0), "y": np.zeros(0)}, "x has no rows"),
        ({"y": [1.0]}, "y has 1 rows, but x has 2"),
        ({"method": "kfac"}, "method must be one of"),
        ({"apply_fn": lambda w, x: w * (x - x.mean())}, "rest of the batch"),
        ({"apply_fn": lambda w, x: w * x.sum()}, "one row an example"),
    ],
)
def test_bad_values_are_named(options, message):
    with pytest.raises(jaxgp.InputError, match=message):
        model_l(**options)


def test_a_loss_that_is_not_convex_is_refused():
    likelihood = jaxgp.ConvexLikelihood(lambda f, y: jnp.log1p((f - y) ** 2))
    with pytest.raises(jaxgp.NumericalError, match="convex"):
        jaxgp.dnn2gp(line, np.array(1.0), [1.0], [9.0], likelihood, prior_precision=1)


def test_what_cannot_fit_is_refused_with_the_alternatives():
    x, params = np.ones((1_000_000, 1)), (np.ones((1, 1000)), np.ones((1000, 1000)))
    with pytest.raises(jaxgp.BudgetError, match=r'24 TB.*fit: "kronecker"'):
        jaxgp.dnn2gp(
            lambda p, x: (x @ p[0] @ p[1])[:, 0], params, x, x, jaxgp.Gaussian(), prior_precision=1
        )


@pytest.mark.parametrize("method", ["function", "kronecker"])
@pytest.mark.slow
def test_under_jit_vmap_and_grad(method):
    apply_fn, params, x = network("mlp")
    likelihood, y = observed("categorical", ROWS, 3)

    def evidence(precision):
        posterior = jaxgp.dnn2gp(
            apply_fn, params, x, y, likelihood, prior_precision=precision, method=method
        )
        return posterior.refit().log_evidence()

    def expected(precision):
        mode = Dense("categorical", *linearised("mlp"), y, precision).refitted()
        return mode.evidence(approximate(method, mode, x))

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evidence)))(jnp.array([0.7, -1.0]))
    assert_allclose(values[0], expected(0.7), rtol=1e-9)
    assert_allclose(slopes[0], (expected(0.70001) - expected(0.69999)) / 2e-5, rtol=1e-6)
    assert np.isnan(values[1])


def test_new_values_do_not_recompile(compilations):
    def run(precision):
        posterior, _, x = fitted(precision=precision)
        return posterior.predict(x + precision).variance, posterior.log_evidence(refit=True)

    run(0.7)
    compilations.clear()
    run(1.3)
    assert not compilations


@pytest.mark.parametrize("method", METHODS)
def test_lowers_for_accelerators_in_full_precision(method):
    apply_fn, params, x = network("mlp")

    def variance(params, x, y):
        options = {"prior_precision": 1.0, "method": method}
        return (
            jaxgp.dnn2gp(apply_fn, params, x, y, jaxgp.Categorical(), **options).predict(x).variance
        )

    arguments = jax.tree.map(np.float32, params), np.float32(x), np.arange(ROWS) % 3
    with backend.assuming("gpu"):
        exported = jax.export.export(jax.jit(variance), platforms=["cuda", "tpu"])(*arguments)
    assert exported.out_avals[0].dtype == np.float32
    if method == "diagonal":  # the others hold the TPU's own factorisations
        products = [
            line
            for line in exported.mlir_module().splitlines()
            if "dot_general" in line and "precision" in line
        ]
        assert products
        assert all("HIGHEST" in line for line in products)


def test_bayesian_linear_regression_equals_its_gp():
    x, y, new = normal(0, 9, 3), normal(1, 9), normal(2, 4, 3)
    weight = jaxgp.bayesian_linear_regression(x, y, jaxgp.Gaussian(0.2), prior_variance=2.5)
    function = jaxgp.condition(jaxgp.Linear(2.5) + 2.5, x, y, jaxgp.Gaussian(0.2))
    assert_allclose(weight.predict(new).mean, function.predict(new).mean, rtol=1e-9)
    assert_allclose(weight.predict(new).variance, function.predict(new).variance, rtol=1e-9)
    assert_allclose(weight.log_evidence(), function.log_evidence(), rtol=1e-11)
    design = np.c_[np.ones(9), x]
    covariance = np.linalg.inv(np.eye(4) / 2.5 + design.T @ design / 0.2)
    assert_allclose(weight.weight_covariance(), covariance)
    assert_allclose(ravel_pytree(weight.weight_mean)[0], covariance @ design.T @ y / 0.2)


def test_a_negative_precision_under_jit_is_not_ok():
    assert not jax.jit(lambda precision: model_l("function", precision).ok)(-10.0)


def test_data_that_would_be_ignored_is_refused():
    with pytest.raises(jaxgp.InputError, match="holds its training data"):
        model_l().log_evidence(refit=True, data=[([1.0], [1.0])])


def test_a_variational_posterior_refits_with_the_exact_curvature():
    apply_fn, params, x = network("mlp")
    _, dense, _ = fitted()
    objective = jaxgp.training.map_objective(
        apply_fn, params, x, dense.y, jaxgp.Gaussian(0.3), prior_precision=0.7
    )
    state = jaxgp.training.variational_state(objective, 5 * jnp.eye(len(dense.weights)))
    posterior = jaxgp.variational_posterior(jaxgp.training.VariationalFit(objective, state))
    assert_allclose(posterior.stationarity_gap(), dense.gap, rtol=1e-8)


@pytest.mark.slow
def test_a_fit_in_one_pass_has_the_loss_gradient_of_autodiff():
    model = jaxgp.ConvNet((2,), outputs=3, pooling="max", hidden=(4,), activation="tanh")
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(7, 4, 4, 1)), rng.integers(3, size=7)
    params = jax.tree.map(np.float64, model.init(jax.random.key(0), x))
    subset = jax.tree.map(lambda w: w.shape != (4, 3) or w > 0, params)  # part of the read-out

    def loss_fn(params):
        return -jax.nn.log_softmax(model.apply(params, x))[np.arange(7), y].sum()

    loss, gradient = jax.jit(jax.value_and_grad(loss_fn))(params)
    leaves = zip(jax.tree.leaves(gradient), jax.tree.leaves(subset), strict=True)
    expected = np.concatenate([g[np.broadcast_to(mask, g.shape)] for g, mask in leaves])
    problem = model.apply, params, x, y, jaxgp.Categorical()
    posterior = jaxgp.dnn2gp(*problem, prior_precision=1.0, method="kronecker", subset=subset)
    assert_allclose(posterior._process.loss, loss, rtol=1e-12)
    assert_allclose(posterior._process.loss_gradient, expected, rtol=1e-10, atol=1e-13)


@given(st.lists(st.floats(-800, 800), min_size=2, max_size=5))
def test_the_thin_softmax_root_has_one_column_fewer_and_the_same_square(logits):
    f = np.array(logits)
    root = np.asarray(jaxgp.Categorical()._thin_root(f[None], np.zeros(1, int))[0])
    p = softmax(f)
    assert root.shape == (len(f), len(f) - 1)
    assert_allclose(root @ root.T, np.diag(p) - np.outer(p, p), atol=1e-14)


def test_pooled_convolutions_are_summed_in_one_loop_over_overlapping_tiles(monkeypatch):
    model, x = jaxgp.ConvNet((2, 3), 3, pooling="max"), normal(0, 7, 6, 8, 1)
    shapes = jax.eval_shape(model.init, KEY, x)
    params = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / 3, shapes)
    likelihood, y = observed("categorical", len(x), 3)
    monkeypatch.setattr(LinearModel, "row_limit", lambda *_, **__: 3)
    posterior = jaxgp.dnn2gp(
        model.apply, params, x, y, likelihood, prior_precision=0.7, method="diagonal"
    )
    assert not structured.cost(posterior.kernel.network, x).convolves
    f, jacobian, weights = linearise(model.apply, params, x)
    dense, residual = (
        Dense("categorical", f, jacobian, weights, y, 0.7),
        softmax(f, 1) - np.eye(3)[y],
    )
    assert_allclose(posterior.log_evidence(), dense.evidence(np.diag(np.diag(dense.h))), rtol=1e-10)
    gradient = np.einsum("ncp,nc->p", jacobian, residual)
    assert_allclose(posterior._process.loss_gradient, gradient, atol=1e-12)
