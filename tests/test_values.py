"""A kernel or posterior is a value: nothing that the caller changes afterwards changes it."""

import copy
import functools
import pickle
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxgp
from tests.inference.test_dnn2gp import line, model_l
from tests.networks import linearise, normal

X, Y, NOISE = normal(0, 5, 2), normal(1, 5), jaxgp.Gaussian(0.1)
graph, scale = None, 1.0


def through_the_global_graph(params, x):
    return nnx.merge(graph, params)(x)


@pytest.mark.slow
def test_models_that_pass_through_one_global_each_get_their_own_posterior():
    global graph
    made = []
    for activation in (jnp.tanh, jnp.sin):
        model = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), activation)
        graph, params = nnx.split(model)
        problem = through_the_global_graph, params, X, Y, NOISE
        kernel = jaxgp.jacobian_kernel(*problem[:2])
        jacobian = linearise(through_the_global_graph, jax.tree.map(np.float64, params), X)[1][:, 0]
        made.append((jaxgp.dnn2gp(*problem, prior_precision=1.0), kernel, model(X), jacobian))
    evaluate = jax.jit(lambda kernel: kernel(X))
    for posterior, kernel, outputs, jacobian in made:
        assert_allclose(posterior.predict(X).mean, outputs, rtol=1e-6)
        assert_allclose(evaluate(kernel), jacobian @ jacobian.T)


def scaled(w, x):
    return scale * w * x


@jax.custom_jvp
def steepened(f):
    return f


steepened.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))


def with_a_class_inside(w, x):
    class Settings:
        factor = scale

    return Settings.factor * w * x


@pytest.mark.parametrize(
    "apply_fn",
    [
        jax.jit(scaled),
        jax.vmap(scaled, (None, 0)),
        lambda w, x: steepened(w * x),
        with_a_class_inside,
    ],
    ids=["jit", "vmap", "derivative rule", "class"],
)
def test_a_global_is_followed_through_wrappers(apply_fn):
    global scale
    kernels = []
    for scale in (1.0, 10.0):  # noqa: B007
        kernels.append(jaxgp.jacobian_kernel(apply_fn, np.array(1.0)))
    assert_allclose([kernel([1.0])[0, 0] for kernel in kernels], [1, 100])


def test_state_that_is_bound_or_held_by_nnx_is_copied():
    factor, state = np.ones(1), nnx.State({"factor": nnx.Variable(jnp.ones(1))})
    apply_fn = functools.partial(lambda w, x, s: w * x * s * state["factor"][...], s=factor)
    kernel = jaxgp.jacobian_kernel(apply_fn, np.array(1.0))
    factor *= 10
    state["factor"][...] *= 10
    assert_allclose(kernel([1.0]), [[1.0]])


def test_closed_over_statistics_that_change_in_place():
    statistics = {"scale": np.ones(1)}
    apply_fn = lambda w, x: w * x * statistics["scale"]
    first, kernel = model_l(apply_fn=apply_fn), jaxgp.jacobian_kernel(apply_fn, np.array(1.0))
    statistics["scale"] *= 2
    assert_allclose(model_l(apply_fn=apply_fn).predict([3.0]).mean, [5.0])
    assert_allclose(first.predict([3.0]).mean, [2.5])
    assert_allclose(kernel([3.0]), [[9.0]])


def test_a_change_that_cannot_be_copied_is_refused_by_the_earlier_posterior():
    state = SimpleNamespace(scale=1.0)
    apply_fn = lambda w, x: w * x * state.scale
    first = model_l(apply_fn=apply_fn)
    assert_allclose(first.predict([3.0]).mean, [2.5])
    state.scale = 2.0
    assert_allclose(model_l(apply_fn=apply_fn).predict([3.0]).mean, [5.0])
    assert_allclose(first.predict([3.0]).mean, [2.5])
    traced_anew = jax.default_matmul_precision("float32")
    with traced_anew, pytest.raises(jaxgp.InputError, match="no longer computes"):
        first.predict([3.0, 4.0, 5.0])


def test_other_settings_of_jax_are_no_change_to_the_function():
    posterior = model_l(
        apply_fn=lambda w, x: jax.lax.fori_loop(0, 2, lambda _, f: f + w * x / 2, 0 * x)
    )
    with jax.disable_jit():
        assert_allclose(posterior.predict([3.0]).mean, [2.5])


@pytest.mark.slow
def test_training_a_loss_and_an_activation_follow_what_they_read():
    state = SimpleNamespace(scale=None)
    scaled = lambda x: state.scale * jax.nn.relu(x)
    likelihood = jaxgp.ConvexLikelihood(lambda f, y: state.scale * ((f - y) ** 2).sum() / 2)
    model, apply_fn = nn.Sequential([nn.Dense(9), scaled, nn.Dense(1)]), lambda w, x: w * scaled(x)
    variances = {"weight_variance": 1.0, "bias_variance": 0.0}
    sampled = []
    for state.scale in (1.0, 2.0):
        posterior = jaxgp.dnn2gp(line, np.array(1.0), [1.0], [1.0], likelihood, prior_precision=1)
        assert_allclose(posterior.predict([1.0]).variance, [1 / (1 + state.scale)])
        assert_allclose(jaxgp.nngp_kernel(model, **variances)([[1.0]]), state.scale**2 / 2)
        objective = jaxgp.training.map_objective(apply_fn, np.array(1.0), [1.0], [0.0], NOISE)
        assert_allclose(jax.grad(objective)(np.array(1.0)), 10 * state.scale**2 + 1)
        kernel = jaxgp.monte_carlo_kernel(model, jax.random.key(0), draws=1, **variances)
        sampled.append(kernel([[1.0]]))
    assert_allclose(sampled[1], 4 * sampled[0])


@pytest.mark.slow
def test_equal_functions_share_compiled_code(compilations):
    def fit():
        model, shift = jaxgp.MLP((3,)), np.ones((1, 2))
        params = jax.tree.map(np.float64, weights)
        for apply_fn in (model.apply, lambda params, x: model.apply(params, x - shift)):
            jaxgp.dnn2gp(apply_fn, params, X, Y, NOISE, prior_precision=1.0).predict(X)

    weights = jaxgp.MLP((3,)).init(jax.random.key(0), X)
    fit()
    compilations.clear()
    fit()
    assert not compilations


def test_a_function_may_close_over_a_tracer():
    variance_fn = lambda s: model_l(apply_fn=lambda w, x: s * w * x).predict([3.0]).variance[0]
    assert_allclose(jax.jit(jax.grad(variance_fn))(1.0), 18 / 36)  # of 9 s² / (1 + 5 s²)


def aligned(values):
    """A copy at an address where JAX would use NumPy's memory as it is."""
    memory = np.empty(values.size + 8)
    result = memory[-memory.ctypes.data % 64 // 8 :][: values.size].reshape(values.shape)
    result[...] = values
    return result


@pytest.mark.slow
def test_arrays_that_are_changed_in_place_afterwards():
    arrays = w, scales, x, y, noise = [aligned(a) for a in (X[0], np.ones(2), X, Y, 0.1 + Y**2)]
    params, apply_fn = {"w": w}, lambda params, x: jnp.tanh(x @ params["w"])
    finite, rbf = (
        jaxgp.jacobian_kernel(apply_fn, params, prior_precision={"w": scales}),
        jaxgp.RBF(scales),
    )
    gp = jaxgp.condition(rbf, x, y, jaxgp.Gaussian(noise))
    network = jaxgp.dnn2gp(apply_fn, params, x, y, NOISE, prior_precision=1.0)

    def results():
        means = [posterior.predict(X).mean for posterior in (gp, network, network.refit())]
        return [np.array(result) for result in (finite(X), rbf(X), *means)]

    before = results()
    for array in arrays:
        array /= 2
    params["w"] = network.params["w"] = np.zeros(2)
    for one, other in zip(before, results(), strict=True):
        assert_array_equal(one, other)


def test_a_posterior_can_be_copied_and_pickled():
    for twin in (copy.deepcopy(model_l()), pickle.loads(pickle.dumps(model_l()))):
        assert_allclose(twin.predict([3.0]).variance, [1.5])
