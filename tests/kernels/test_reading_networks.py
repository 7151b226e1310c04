"""What is read from a user's network: whether its rows are independent, and how it ends."""

import functools
import runpy
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp.tracing import inspection
from jaxgp.tracing.program import Program
from jaxgp.tracing.snapshot import Snapshot
from tests.marks import quick_only
from tests.networks import normal

X, W, LABELS = normal(0, 6, 4), normal(1, 4, 2), np.arange(6) % 2
KEY = jax.random.key(0)


def one(w, row):
    return row @ w


class Doubling(functools.partial):
    def __call__(self, *arguments):
        return 2 * super().__call__(*arguments)


def test_a_network_may_name_partial_or_hold_a_subclass_of_it():
    apply_fn = lambda w, x: jax.vmap(partial(one, w))(x)
    assert_allclose(jaxgp.jacobian_kernel(apply_fn, W)(X), X @ X.T)
    assert_allclose(jaxgp.jacobian_kernel(jax.tree_util.Partial(partial(apply_fn)), W)(X), X @ X.T)
    doubled = Doubling(one)
    assert_allclose(jaxgp.jacobian_kernel(lambda w, x: doubled(w, x), W)(X), 4 * X @ X.T)


@pytest.mark.parametrize(
    ("folder", "copied"),
    [(".local/lib/python3/site-packages", False), ("dist-packages", False), ("project", True)],
)
def test_only_the_users_own_functions_are_copied(tmp_path, folder, copied):
    (tmp_path / folder).mkdir(parents=True)
    (file := tmp_path / folder / "library.py").write_text("def act(x):\n    return x\n")
    act = runpy.run_path(str(file))["act"]
    assert isinstance(Snapshot.if_changeable(act), Snapshot) == copied


def in_a_loop(x):
    return jax.lax.scan(lambda h, _: (h - h.mean(0)[None], None), x, length=2)[0]


SHOWN = {
    "mean": lambda x: x - x.mean(0)[None],
    "size": lambda x: x / len(x),
    "root of the size": lambda x: x * len(x) ** -0.5,
    "size as an array": lambda x: x / jnp.sqrt(len(x)),
    "maximum": lambda x: x / x.max(),
    "product": lambda x: x @ (x.T @ x),
    "median": lambda x: x - jnp.median(x, 0)[None],
    "folded": lambda x: x.ravel().cumsum().reshape(x.shape),
    "reversed": lambda x: x[::-1],
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_dependence_on_the_batch_is_refused_however_far_below_rounding(name):
    kernel = jaxgp.jacobian_kernel(lambda w, x: (x + 1e-30 * SHOWN[name](x)) @ w, W)
    with pytest.raises(jaxgp.InputError, match=r"rest of the batch \(see `.*test_reading_networks"):
        kernel(X)


MOVED = {
    "first row": lambda x: x - x[:1],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "reshaped for transposed": lambda x: x.reshape(-1, len(x)).T,
    "attention over rows": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "maximum in an exponent": lambda x: jnp.exp(x - x.max()),
}


@pytest.mark.parametrize("name", quick_only(MOVED, "reshaped for transposed"))
def test_a_tiny_output_that_reads_other_rows_is_refused(name):
    kernel = jaxgp.jacobian_kernel(lambda w, x: (x @ w, 1e-12 * MOVED[name](x) @ w), W)
    with pytest.raises(jaxgp.InputError, match="rest of the batch"):
        kernel(X)


def along_the_rows(x):
    return jax.lax.conv_general_dilated(
        x[:, None], np.ones((3, 1, 1)), (1,), "SAME", dimension_numbers=("WCN", "WIO", "WCN")
    )[:, 0]


UNPROVEN = {
    "by position": lambda x: x + x[0, :1].repeat(40)[: len(x), None],
    "from a table": lambda x: x + jnp.asarray(np.arange(40.0))[: len(x), None],
    "by size": lambda x: x**2 if len(x) > 1 else x**3,
    "pooled": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (2, 1), (1, 1), "SAME"),
    "convolved": along_the_rows,
}


@pytest.mark.parametrize(("name", "fn"), (SHOWN | MOVED | UNPROVEN).items())
def test_no_network_that_mixes_rows_is_spared_the_trial(name, fn):
    many, one = (Program(lambda x: fn(x) @ W, normal(0, n, len(W))) for n in (inspection.BATCH, 1))
    assert not inspection.keeps_rows_apart(many, one)


def test_a_plain_network_is_checked_without_compiling(compilations):
    model, x = jaxgp.ConvNet((2,), 3, pooling="max", hidden=(37,)), normal(0, 4, 5, 5, 1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda shape: np.ones(shape.shape), shapes)
    compilations.clear()
    assert jaxgp.jacobian_kernel(model.apply, params).network.at(x).check(x)
    assert not compilations


def test_dropout_in_training_mode_is_refused():
    kernel = jaxgp.jacobian_kernel(lambda w, x: x * jax.random.bernoulli(KEY, 0.5, x.shape) @ w, W)
    with pytest.raises(jaxgp.InputError, match="rest of the batch"):
        kernel(X)


def with_unused_statistics(x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h), h.mean()), x, length=2)[0]


def printing(x):
    jax.debug.callback(lambda mean: None, x.mean())
    return x


def attention(x):
    tokens = x.reshape(len(x), 2, 1, 2)
    return nn.dot_product_attention(tokens, tokens, tokens).reshape(x.shape)


SEPARATE = {
    "folded": lambda x: jax.nn.softmax(x.reshape(-1, 2)).reshape(x.shape),
    "time first": lambda x: jax.lax.scan(lambda h, u: (h + u, h * u), x[:, 0], x.T)[1].T,
    "mapped": lambda x: jax.lax.map(jnp.cumsum, x, batch_size=3),
    "listed": lambda x: jnp.stack([row / row.sum() for row in x]),
    "indexed": lambda x: x * x[jnp.arange(len(x)), x.argmax(1)][:, None],
    "diagonal": lambda x: jnp.diag(x[:, 0]) @ x,
    "twins": lambda x: jnp.subtract(*jnp.split(jnp.tanh(jnp.concatenate([x, 2 * x])), 2)),
    "gradient of a sum": jax.grad(lambda x: jnp.sin(x).sum()),
    "37 wide": lambda x: jnp.tile(x, 37).cumsum(1)[:, -4:] / 37,
    "branch not taken": lambda x: jax.lax.cond(False, lambda: x - x.mean(), lambda: x),
    "unused statistics": with_unused_statistics,
    "printing": printing,
    "assertion": lambda x: eqx.error_if(x, jnp.abs(x).max() > 1e6, "too large"),
    "attention": attention,
}


@pytest.mark.parametrize("name", quick_only(SEPARATE, "folded", "indexed", "37 wide"))
def test_networks_that_keep_their_rows_apart_are_accepted(name):
    x, w = np.float32(X), np.float32(W)
    features = SEPARATE[name](jnp.asarray(x))
    kernel = jaxgp.jacobian_kernel(lambda w, x: SEPARATE[name](x) @ w, w)
    assert_allclose(kernel(x), features @ features.T, rtol=1e-4, atol=1e-5)


def both_chances(z):
    p = jax.nn.sigmoid(z[:, :1])
    return jnp.concatenate([1 - p, p], 1)


@pytest.mark.parametrize(
    ("ending", "likelihood", "name"),
    [
        (jax.nn.softmax, jaxgp.Categorical(), "softmax"),
        (lambda z: jnp.exp(z) / jnp.exp(z).sum(1, keepdims=True), jaxgp.Categorical(), "softmax"),
        (lambda z: jax.nn.softmax(z)[:, 1], jaxgp.Bernoulli(), "softmax"),
        (lambda z: jax.lax.map(jax.nn.softmax, z), jaxgp.Categorical(), "softmax"),
        (lambda z: jax.nn.sigmoid(z[:, :1]).ravel(), jaxgp.Bernoulli(), "sigmoid"),
        (lambda z: jax.nn.sigmoid(z[:, 0]).clip(0.01, 0.99), jaxgp.Bernoulli(), "sigmoid"),
        (lambda z: 1 / (1 + jnp.exp(-z[:, 0])), jaxgp.Bernoulli(), "sigmoid"),
        (lambda z: jnp.exp(z[:, 0]), jaxgp.Poisson(), "exp"),
        (lambda z: jnp.exp(z[:, 0]) + 1e-6, jaxgp.Poisson(), "exp"),
        (
            lambda z: jax.nn.softmax(jnp.stack([z, 2 * z], 1)).mean(1),
            jaxgp.Categorical(),
            "softmax",
        ),
        (both_chances, jaxgp.Categorical(), "sigmoid"),
    ],
)
def test_a_network_that_already_ends_in_the_link_is_refused(ending, likelihood, name):
    problem = lambda w, x: ending(x @ w), W, X, LABELS, likelihood
    for fit_fn in (jaxgp.train_map, jaxgp.dnn2gp):
        with pytest.raises(jaxgp.InputError, match=f"already ends in {name}"):
            fit_fn(*problem, prior_precision=1.0)


@pytest.mark.parametrize(
    "ending",
    [jax.nn.log_softmax, lambda z: z / jnp.exp(z[:, :1]), lambda z: z / (1 + jnp.exp(-z))],
    ids=["log_softmax", "learnt temperature", "swish"],
)
def test_endings_that_only_resemble_a_link_are_accepted(ending):
    problem = lambda w, x: ending(x @ w), W, X, LABELS, jaxgp.Categorical()
    loss = -jax.nn.log_softmax(ending(X @ W))[np.arange(6), LABELS].sum() + (W**2).sum() / 2
    assert_allclose(jaxgp.training.map_objective(*problem)(W), loss)
