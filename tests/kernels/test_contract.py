"""What every kernel must do."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp.kernels import arguments, tiled
from jaxgp.linalg import backend
from tests.inference.oracle import assert_moments
from tests.networks import network, normal

X = normal(0, 7, 2)


def finite():
    apply_fn, params, _ = network("mlp")
    return jaxgp.jacobian_kernel(apply_fn, jax.tree.map(np.float32, params))


BUILDERS = {
    "rbf": lambda: jaxgp.RBF(np.array([0.5, 2.0]), 1.5),
    "matern": lambda: jaxgp.Matern(0.7, 1.5, nu=0.5),
    "linear": lambda: jaxgp.Linear(2.0),
    "nngp": lambda: jaxgp.nngp_kernel(jaxgp.MLP((4, 4), outputs=2, activation="erf")),
    "ntk": lambda: jaxgp.ntk_kernel(jaxgp.MLP((4, 4), activation="relu")),
    "columns": lambda: (
        jaxgp.Periodic(0.8, 1.3).on(0) * jaxgp.RationalQuadratic(0.5, 2.0).on([1, 0])
    ),
    "finite": finite,
    "combined": lambda: 2 * finite() * jaxgp.Matern() + jaxgp.RBF(),
}
built = functools.cache(lambda name: BUILDERS[name]())
every_kernel = pytest.mark.parametrize("name", BUILDERS)


@every_kernel
@given(seed=st.integers(0, 2**16))
def test_is_a_covariance_and_its_forms_agree(name, seed):
    kernel, x = built(name), normal(seed, 7, 2)
    matrix, blocks = np.asarray(kernel(x)), np.asarray(kernel.blocks(x))
    flat = blocks.reshape(7 * blocks.shape[1], -1)
    assert_allclose(flat, flat.T, atol=1e-13)
    assert np.linalg.eigvalsh(flat).min() > -1e-12
    assert_allclose(np.einsum("ncmc->nm", blocks) / blocks.shape[1], matrix, atol=1e-13)
    assert_allclose(kernel.diag(x), np.diag(matrix), rtol=1e-12)


@every_kernel
@pytest.mark.slow
def test_tiles_under_jit_vmap_and_grad_on_duplicate_rows(name):
    kernel = built(name)

    def total(kernel, x):
        matrix = kernel(x, x[:5], memory_budget=2000)
        return matrix.sum(), matrix

    transformed = jax.vmap(jax.grad(total, (0, 1), has_aux=True), (None, 0))
    gradients, matrices = jax.jit(transformed)(kernel, np.stack([X, X[[0, 0, 1, 1, 2, 2, 3]]]))
    assert_allclose(matrices[0], kernel(X)[:, :5], rtol=1e-10, atol=1e-13)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@every_kernel
def test_keeps_float32_and_lowers_for_accelerators(name):
    with backend.assuming("gpu"):
        exported = jax.export.export(jax.jit(lambda x: built(name)(x)), platforms=["cuda", "tpu"])(
            np.float32(X)
        )
    assert exported.out_avals[0].dtype == np.float32


@every_kernel
def test_new_values_do_not_recompile(name, compilations):
    first, second = (jax.tree.map(lambda leaf, s=s: s * leaf, built(name)) for s in (1.5, 2.0))
    first(X)
    compilations.clear()
    second(2 * X)
    assert not compilations


@every_kernel
def test_shows_at_most_twenty_names(name):
    assert len([one for one in dir(built(name)) if not one.startswith("_")]) <= 20


@pytest.mark.parametrize("inputs", [2, 20])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_stationary_kernels_equal_scikit_learn(nu, inputs):
    x, scales = 100 + normal(0, 6, inputs), np.linspace(1, 4, inputs)
    kernel = jaxgp.RBF(scales, 1.5) if nu == np.inf else jaxgp.Matern(scales, 1.5, nu)
    assert_allclose(kernel(x), 1.5 * sk.Matern(scales, nu=nu)(x), rtol=1e-11)


def test_periodic_and_rational_quadratic_kernels_on_columns_equal_scikit_learn():
    periodic = sk.ExpSineSquared(0.8, 1.3)
    expected = periodic(X[:, :1]) * sk.RationalQuadratic(0.5, 2.0)(X)
    assert_allclose(built("columns")(X), expected, rtol=1e-11)
    both = 3 * periodic(X[:, :1]) * sk.ExpSineSquared(2, 5)(X[:, 1:])
    assert_allclose(jaxgp.Periodic([0.8, 2], [1.3, 5], 3)(X), both, rtol=1e-11)
    far = np.float32(1e7 + np.arange(4)[:, None])  # as timestamps are
    assert_allclose(jaxgp.Periodic(1, 7)(far), sk.ExpSineSquared(1, 7)(far - 1e7), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["left", "right"])
def test_their_random_functions_have_that_covariance(part):
    kernel, x = arguments.prepare(getattr(built("columns"), part), x=X[:3])
    keys = jax.random.split(jax.random.key(0), 20_000)
    assert_moments(jax.vmap(lambda key: kernel.path(key, x, 1, 8))(keys), np.zeros(3), kernel(x))


def test_sums_and_products_of_blocks():
    scale, own = np.asarray(jaxgp.Matern()(X))[:, None, :, None], np.asarray(finite().blocks(X))
    added = np.einsum("nm,cd->ncmd", jaxgp.RBF()(X), np.eye(3))
    assert_allclose(built("combined").blocks(X), expected := 2 * own * scale + added, atol=1e-13)
    variances = jax.jit(tiled.block_variances)(*arguments.prepare(built("combined"), x=X))
    assert_allclose(variances, np.einsum("ncnd->ncd", expected), atol=1e-13)


@pytest.mark.parametrize("name", ["nngp", "finite"])
def test_prior_draws_have_the_kernel_as_covariance(name):
    x = X[[0, 1, 1]]  # singular
    draws = np.asarray(built(name).sample(jax.random.key(0), x, 40_000)).reshape(40_000, -1)
    expected = built(name).blocks(x).reshape(draws.shape[1], -1)
    variances = np.diag(expected)
    standard_errors = np.sqrt((np.outer(variances, variances) + expected**2) / len(draws))
    assert (abs(draws.T @ draws / len(draws) - expected) < 4 * standard_errors).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxgp.RBF(-1.0)(X), "lengthscale must be positive"),
        (lambda: jaxgp.RBF(np.ones(3))(X), "each of the 2 inputs"),
        (lambda: jaxgp.RBF().on([0, 2])(X), r"columns \[0, 2\], but x has 2"),
        (lambda: jaxgp.RBF().on(["age"]), "get_indexer"),
        (lambda: jaxgp.Matern(nu=2)(X), "nu must be one of"),
        (lambda: jaxgp.RBF()(X, np.ones((2, 3))), r"x2 has shape \(3,\)"),
        (lambda: jaxgp.RBF()(X, [[1, np.nan]]), "x2 must be finite"),
        (lambda: (-1 * jaxgp.RBF())(X), "must be zero or positive"),
        (lambda: jaxgp.RBF()(X, memory_budget=0), "memory_budget must be positive"),
    ],
)
def test_bad_values_are_named(call, message):
    with pytest.raises(jaxgp.InputError, match=message):
        call()


def test_float64_data_warns_when_64_bit_mode_is_off():
    with jax.enable_x64(False), pytest.warns(jaxgp.PrecisionWarning, match="64-bit mode"):
        assert jaxgp.RBF()(X).dtype == np.float32


def test_classes_with_the_same_fields_never_share_compiled_code():
    assert jax.tree.structure(jaxgp.Bernoulli()) != jax.tree.structure(jaxgp.Poisson())
    assert jax.tree.structure(jaxgp.RBF() + 1) != jax.tree.structure(jaxgp.RBF() * 1)


def by_decorators(cls):
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@pytest.mark.parametrize(
    "recipe", [lambda cls: cls, dataclasses.dataclass(frozen=True), by_decorators]
)
def test_sixty_users_kernels_with_the_same_fields_each_give_their_own_matrix(recipe):
    def kernel_of(offset):
        @recipe
        class Shifted(jaxgp.Kernel):
            variance: float

            def cross(self, a, b):
                return self.variance * a @ b.T + offset

        return Shifted(2.0)

    kernels = [kernel_of(offset) for offset in range(60)]
    first, *others = map(jax.tree.structure, kernels)
    assert all(first != other for other in others)
    for offset, kernel in enumerate(kernels if recipe is by_decorators else kernels[:3]):
        assert_allclose(kernel(X), 2 * X @ X.T + offset)


@pytest.mark.filterwarnings("ignore::jaxgp.ConvergenceWarning")  # one row looks like noise
def test_a_plain_subclass_inherits_fields_and_is_tuned_and_saved(tmp_path):
    class Scaled(jaxgp.Kernel):
        variance: float

        def diagonal(self, a):
            return self.cross(a, a).diagonal()

    class Power(Scaled):
        power: int = dataclasses.field(default=1, metadata={"static": True})

        def cross(self, a, b):
            return self.variance * (a @ b.T) ** self.power

    assert jax.tree.leaves(Power(3.0, 2)) == [3.0]
    posterior = jaxgp.condition(Power(1, power=2), [[1.0]], [3.0], jaxgp.Gaussian(1.0))
    jaxgp.save(path := tmp_path / "own.safetensors", jaxgp.tune(posterior, over="variance"))
    assert_allclose(jaxgp.load(path, like=Power(1.0, 2)).kernel.variance, 3**2 - 1, rtol=1e-3)


def test_users_likelihoods_with_the_same_fields_differ_too():
    plain, decorated = (
        [recipe(type(name, (jaxgp.Gaussian,), {}))() for name in "AB"]
        for recipe in (lambda cls: cls, by_decorators)
    )
    for first, second in (plain, decorated):
        assert jax.tree.structure(first) != jax.tree.structure(second)
        assert jax.tree.leaves(first) == [1.0]


def test_a_subclass_that_hides_its_numbers_in_an_init_is_refused():
    class Hidden(jaxgp.Kernel):
        def __init__(self, variance):
            self.variance = variance

    with pytest.raises(jaxgp.InputError, match="declare each as a field"):
        Hidden(1.0)


def test_large_integers_neither_wrap_nor_merge_silently():
    with jax.enable_x64(False):
        assert_allclose(jaxgp.Linear()([3_000_000_000, 1])[0, 1], 3e9)
        with pytest.warns(jaxgp.PrecisionWarning, match="Subtract an offset"):
            jaxgp.RBF(1e6)([1_700_000_000, 1_701_000_050])
        with pytest.raises(jaxgp.NumericalError, match="varies by only 50"):
            jaxgp.RBF()([1_700_000_000, 1_700_000_050])


def test_float32_distances_survive_an_unscaled_column():
    x = np.float32(normal(0, 6, 20) * np.r_[3000, np.ones(19)])
    assert_allclose(np.diag(jaxgp.RBF()(x)), 1, rtol=1e-6)


def test_64_bit_mode_may_be_turned_on_after_a_call():
    kernel = jaxgp.nngp_kernel(jaxgp.MLP((4,) * 5, activation="relu"))
    x = np.random.default_rng(0).normal(size=(3, 7))
    with jax.enable_x64(False):
        narrow = np.asarray(kernel(x.astype(np.float32)))
    wide = kernel(x)
    assert wide.dtype == np.float64
    assert_allclose(narrow, wide, rtol=1e-5)


def test_a_users_words_and_counts_need_not_be_marked_static():
    class Polynomial(jaxgp.Kernel):
        variance: float
        degree: int = 2
        kind: str = "plain"

        def cross(self, a, b):
            powers = range(self.kind != "plain", self.degree + 1)
            return self.variance * sum(jnp.outer(a, b) ** k for k in powers)

        def diagonal(self, a):
            return jnp.diagonal(self.cross(a, a))

    assert_allclose(Polynomial(3.0)(np.array([2.0])), [[3 * (1 + 4 + 16)]])
    assert_allclose(Polynomial(3.0, 1, "no constant")(np.array([2.0])), [[3 * 4]])
