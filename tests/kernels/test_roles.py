"""Every array is drawn, fixed by a stated rule, or refused, however the network is written."""

import re
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgp
from tests.limits.zoo import IMAGES, SEQUENCES, TOKENS, Net, dense
from tests.marks import quick_only

KEY, VARIANCES = jax.random.key(0), {"weight_variance": 2.0, "bias_variance": 0.5}
X, WIDTH = np.array([[1.0, 0.0], [0.6, -1.3], [-0.4, 0.2]]), 6


def zeros(**shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def rows(kernel, x):
    """The table of `describe`, as each array's role, variance and status."""
    heading, *lines = (re.split(r"\s{2,}", line) for line in kernel.describe(x).splitlines())
    assert heading == ["Array", "Shape", "Role", "Layer", "Fan-in", "Variance", "Status"]
    return {row[0].removeprefix("params/"): (row[2], float(row[-2]), row[-1]) for row in lines}


def variances(apply_fn, params, x):
    precision = jaxgp.matching_precision(apply_fn, params, x, **VARIANCES)
    return jax.tree.map(lambda one: 1 / one, precision)


# One network, relu(x A − x B + b) V + c, and ways to write each of its parts.

PRODUCTS = {
    "@": lambda h, w: h @ w,
    "einsum": lambda h, w: jnp.einsum("io,ni->no", w, h),
    "transposed": lambda h, w: (w.T @ h.T).T,
    "vmap": lambda h, w: jax.vmap(partial(jnp.dot, w.T))(h),
    "negated": lambda h, w: -(h @ -w),
    "rows": lambda h, w: h[:, :1] @ w[:1] + h[:, 1:] @ w[1:],
    "reordered": lambda h, w: h[:, ::-1] @ w[np.arange(len(w))[::-1]],
    "row by row": lambda h, w: sum(h[:, k, None] @ w[k][None] for k in range(len(w))),
    "einsum, then sum": lambda h, w: jnp.einsum("ni,io->nio", h, w).sum(1),
    "sum": lambda h, w: (h[:, :, None] * w[None]).sum(1),
}
SUMS = {
    "in order": lambda dot, x, p, b: dot(x, p["A"]) - dot(x, p["B"]) + b,
    "bias first": lambda dot, x, p, b: b - dot(x, p["B"]) + dot(x, p["A"]),
    "negated": lambda dot, x, p, b: -(dot(x, p["B"]) - dot(x, p["A"])) + b,
    "subtracted": lambda dot, x, p, b: dot(x, p["A"]) - (dot(x, p["B"]) - b),
    "sum": lambda dot, x, p, b: sum([b, dot(-x, p["B"]), dot(x, p["A"])]),
    "where": lambda dot, x, p, b: jnp.where(x[:, :1] < 9, dot(x, p["A"]) - dot(x, p["B"]), 0.0) + b,
    "stacked": lambda dot, x, p, b: jnp.stack([dot(x, p["A"]), -dot(x, p["B"])], 1).sum(1) + b,
    "all stacked": lambda dot, x, p, b: jnp.stack(
        jnp.broadcast_arrays(dot(x, p["A"]), b, -dot(x, p["B"]))
    ).sum(0),
    "repeated": lambda dot, x, p, b: (
        dot(x, p["A"]) - dot(x, p["B"]) + jnp.einsum("n,w->nw", jnp.ones(len(x)), b[0])
    ),
    "halves": lambda dot, x, p, b: dot(x, p["A"]) + b / 2 - dot(x, p["B"]) + b / 2,
    "cumsum": lambda dot, x, p, b: (
        jnp.stack([dot(x, p["A"]), -dot(x, p["B"])], 1).cumsum(1)[:, 1] + b
    ),
    "concatenated": lambda dot, x, p, b: (
        dot(jnp.concatenate([x, -x], 1), jnp.concatenate([p["A"], p["B"]])) + b
    ),
    "side by side": lambda dot, x, p, b: (
        jnp.subtract(*jnp.split(dot(x, jnp.concatenate([p["A"], p["B"]], 1)), 2, 1)) + b
    ),
    "one matrix": lambda dot, x, p, b: dot(x, p["A"] - p["B"]) + b,
}
ACTIVATIONS = {
    "relu": jax.nn.relu,
    "maximum": partial(jnp.maximum, 0),
    "negated": lambda h: -jnp.minimum(-h, 0),
    "where": lambda h: jnp.where(h > 0, h, 0),
}
CALLS = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda fn: lambda p, x: jax.vmap(partial(fn, p))(x[:, None])[:, 0],
}
PARAMS = zeros(A=(2, WIDTH), B=(2, WIDTH), b=WIDTH, V=(WIDTH, 1), c=1)
PARTS = PRODUCTS, SUMS, ACTIVATIONS, PRODUCTS, CALLS
# The ways in which each part may be refused. All others must work, in any combination.
RECUT = {"sum", "einsum, then sum", "rows", "row by row", "reordered"}
UNUSUAL = RECUT, {"concatenated", "side by side", "one matrix", "repeated"}, (), RECUT, ()


def closed_form():
    """The NNGP and the NTK, from the arc-cosine formulas."""
    k = 2 * X @ X.T + 0.5
    scale = np.sqrt(np.outer(np.diag(k), np.diag(k)))
    angle = np.arccos(np.clip(k / scale, -1, 1)) * (1 - np.eye(len(X)))
    nngp = scale * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / np.pi + 0.5
    return nngp, nngp + (np.pi - angle) / np.pi * k


def assert_one_limit(ways):
    first, total, activation, last, call = (
        part[way] for part, way in zip(PARTS, ways, strict=True)
    )

    def network(p, x):
        return last(activation(total(first, x, p, p["b"][None])), p["V"]) + p["c"][None]

    expected = {"A": 1.0, "B": 1.0, "b": 0.5, "V": 2 / WIDTH, "c": 0.5}
    try:
        # A Monte Carlo kernel draws by these, and it takes ways that have no limit.
        assert variances(call(network), PARAMS, X) == pytest.approx(expected)
        limits = jaxgp.ntk_kernel(call(network), PARAMS, **VARIANCES).with_nngp(X)
    except jaxgp.InputError:
        if not any(way in unusual for way, unusual in zip(ways, UNUSUAL, strict=True)):
            raise
    else:
        assert_allclose(limits, closed_form(), rtol=1e-10)


@pytest.mark.parametrize("count", quick_only([3, 30], 3))
def test_equivalent_networks_have_one_limit_or_are_refused(count):
    ways = st.tuples(*(st.sampled_from(list(part)) for part in PARTS))
    settings(max_examples=count)(given(ways)(assert_one_limit))()


@pytest.mark.slow
def test_each_way_of_writing_a_part_has_that_limit():
    plain = [next(iter(part)) for part in PARTS]
    for k, part in enumerate(PARTS):
        for way in list(part)[1:]:
            assert_one_limit([*plain[:k], way, *plain[k + 1 :]])


def test_the_bias_of_a_difference_is_drawn():
    def network(p, x):
        return jax.nn.relu(x @ p["A"] - x @ p["B"] + p["b"][None]) @ p["V"]

    kernel = jaxgp.nngp_kernel(network, PARAMS, **VARIANCES)
    assert_allclose(kernel(X[:1]), 2.5)
    assert rows(kernel, X) == {
        "A": ("weights", 1, "drawn"),
        "B": ("weights", 1, "drawn"),
        "b": ("bias", 0.5, "drawn"),
        "V": ("weights", 0.3333, "drawn"),
        "c": ("unused", 0, "dead"),
    }


def rms(h):
    return h / jnp.sqrt((h * h).mean(-1, keepdims=True) + 1e-6)


DEGREES = np.arange(1.0, 5.0)[None, :, None]
# What happens between a layer h, a gain g and an added vector b; and the variance of b.
BETWEEN = {
    "pooling": (lambda h, g: nn.avg_pool(h, (2,)), 0.5),
    "max pooling": (lambda h, g: h.max(1, keepdims=True), 0.5),
    "concatenation": (lambda h, g: jnp.concatenate([h, h], 1), 0.5),
    "gain": (lambda h, g: h * g, 0.5),
    "gain by einsum": (lambda h, g: jnp.einsum("ntw,w->ntw", h, g[0, 0]), 0.5),
    "activation": (lambda h, g: jnp.tanh(h), 0.5),
    "width": (lambda h, g: h * g / jnp.sqrt(3.0), 0.5),
    "fixed degrees": (lambda h, g: h * jax.lax.rsqrt(DEGREES), 0.5),
    "fixed units": (lambda h, g: h * jnp.sqrt(np.ones((1, 1, 4))), 0.5),
    "normalisation": (lambda h, g: rms(h) * g, 0),
    "scale first": (lambda h, g: g * h / h.std(-1, keepdims=True), 0),
    "no scale": (lambda h, g: jax.nn.standardize(h), 0),
    "stored statistics": (lambda h, g: (h - 1) * (jax.lax.rsqrt(np.ones((1, 1, 4))) * g), 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_an_added_vector_is_a_bias_unless_it_follows_a_normalisation(name):
    fn, expected = BETWEEN[name]
    network = lambda p, x: fn(x @ p["W"], p["g"][None, None]) + p["b"][None, None]
    found = variances(network, zeros(W=(3, 4), g=4, b=4), SEQUENCES)
    assert found == pytest.approx({"W": 2 / 3, "g": 0, "b": expected})


def test_slices_of_a_stack_are_layers_with_biases():
    def network(p, x):
        for weights, bias in zip(p["W"], p["b"], strict=True):
            x = jnp.tanh(x @ weights + bias[None])
        return x

    assert variances(network, zeros(W=(3, 2, 2), b=(3, 2)), X) == {"W": 1, "b": 0.5}


def test_a_table_that_starts_at_zero_is_drawn_after_a_normalisation():
    def body(net, x, w):
        places = net.param("places", nn.initializers.zeros, (1, 4, w))
        return (nn.RMSNorm(epsilon=0)(dense(x, w)) + places)[:, 0]

    kernel = jaxgp.nngp_kernel(Net(body, 8), **VARIANCES)
    assert_allclose(kernel.diag(SEQUENCES), 2 * (1 + 2) + 0.5)
    table = rows(kernel, SEQUENCES)
    assert table["places"] == ("table", 2, "drawn")
    assert table["RMSNorm_0/scale"] == ("scale", 0, "fixed at 1")


def test_a_graph_attention_vector_is_drawn_again():
    def scores(p, x):
        return ((x @ p["W"]) * p["a"][None]).sum(-1)

    params = {"W": np.ones((2, 4)), "a": np.array([9.0, -7, 8, 5])}
    kernel = jaxgp.monte_carlo_kernel(scores, KEY, params, draws=4000, **VARIANCES)
    assert rows(kernel, X)["a"] == ("weights", 0.5, "drawn")
    np.testing.assert_array_less(abs(kernel(X) - 2 * X @ X.T), 4.5 * kernel.standard_error(X))


@pytest.mark.parametrize("order", [1, -1])
def test_an_embedding_that_is_also_the_read_out_is_drawn_as_weights(order):
    uses = [lambda p, x: p["E"][x].mean(1)[:, :5], lambda p, x: (x @ p["W"]) @ p["E"].T]
    network = lambda p, x: sum(use(p, x) for use in uses[::order])
    assert variances(network, zeros(E=(5, 8), W=(4, 8)), TOKENS) == {"E": 2 / 8, "W": 2 / 4}


@pytest.mark.parametrize("last", [jnp.dot, lambda h, v: (h * v).sum()])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda u: jax.jit(jax.hessian(u))])
def test_a_derivative_s_arrays_have_the_roles_of_its_function_s(derivative, last):
    def network(p, x):
        return jax.vmap(derivative(lambda t: last(jnp.tanh(t * p["w"] + p["b"]), p["v"])))(x)

    assert variances(network, zeros(w=8, b=8, v=8), X[:, 0]) == {"w": 2, "b": 0.5, "v": 2 / 8}


def test_a_scale_is_not_taken_for_the_vector_after_it():
    network = lambda p, x: (rms(x @ p["W"]) * p["g"][None] * p["a"][None]).sum(-1)
    assert variances(network, zeros(W=(2, 4), g=4, a=4), X) == {"W": 1, "g": 0, "a": 0.5}


def test_learned_queries_and_first_states_are_tokens():
    def body(net, x, w):
        probe, state = (net.param(name, nn.initializers.zeros, (1, 1, w)) for name in "ps")
        h = nn.MultiHeadAttention(2, name="pool")(jnp.tile(probe, (len(x), 1, 1)), dense(x, w))
        cell = nn.Dense(w, use_bias=False, name="cell")
        return cell(jnp.tanh(cell(state) + h))[:, 0]

    model = Net(body, 8)
    found = variances(model, jax.eval_shape(model.init, KEY, SEQUENCES), SEQUENCES)["params"]
    assert found["p"] == found["s"] == 2
    assert found["pool"]["query"] == {"kernel": 2 / 8, "bias": 0.5}


UNCLEAR = {
    "factors": (lambda p, x: x @ (p["A"] @ p["B"]), zeros(A=(2, 3), B=(3, 1))),
    "flat": (lambda p, x: x @ p["A"][:4].reshape(2, 2) + p["A"][None, 4:], zeros(A=6)),
    "thresholds": (lambda p, x: jnp.maximum(x @ p["B"], p["A"][None]), zeros(A=3, B=(2, 3))),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_array_without_a_role_is_refused_unless_it_has_a_precision(name):
    network, params = UNCLEAR[name]
    with pytest.raises(jaxgp.InputError, match=r"how to draw A.*prior_precision"):
        variances(network, params, X)
    with pytest.raises(jaxgp.InputError, match=r"how to draw A.*prior_precision"):
        jaxgp.monte_carlo_kernel(network, KEY, params, **VARIANCES)(X)
    kernel = jaxgp.monte_carlo_kernel(network, KEY, params, prior_precision=4.0)
    assert rows(kernel, X)["A"] == ("unknown", 0.25, "drawn")


@pytest.mark.slow
def test_a_gain_is_fixed_only_if_it_does_not_start_at_random():
    def model(start):
        gain = lambda net, w: net.param("g", start, (1, w))
        return Net(lambda net, x, w: jnp.sin(dense(x, w) * gain(net, w)), 4)

    ramp = model(lambda key, shape: jnp.arange(4.0)[None])
    kernel = jaxgp.monte_carlo_kernel(ramp, KEY, **VARIANCES)
    assert rows(kernel, X)["g"] == ("gain", 0, "fixed at 0 to 3")
    random = model(nn.initializers.normal())
    for params in (None, random.init(KEY, X)):
        with pytest.raises(jaxgp.InputError, match=r"params/g is used as a gain.*random"):
            jaxgp.monte_carlo_kernel(random, KEY, params, **VARIANCES)(X)


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _=None):
        branch = nn.relu(nn.BatchNorm(True, name="first")(nn.Conv(4, (3, 3), name="in")(h)))
        last = nn.BatchNorm(True, scale_init=nn.initializers.zeros, name="last")
        return h + last(nn.Conv(4, (3, 3), name="out")(branch)), None


@pytest.mark.parametrize("looped", quick_only([False, True], False))
def test_branches_behind_a_scale_of_zero_are_dead(looped):
    axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
    block = nn.scan(Block, length=2, **axes) if looped else Block
    model = Net(lambda net, x, w: block(name="b")(dense(x, w), None)[0].mean((1, 2)), 4)
    limit, pooled = jaxgp.nngp_kernel(model, **VARIANCES), IMAGES.mean((1, 2))
    assert_allclose(limit(IMAGES), 2 * (pooled @ pooled.T + 0.5) + 0.5)
    dead = {f"b/{layer}/{array}" for layer in ("in", "out") for array in ("kernel", "bias")}
    for kernel in (limit, jaxgp.monte_carlo_kernel(model, KEY, **VARIANCES)):
        table = rows(kernel, IMAGES)
        assert {k for k in table if table[k][2] == "dead"} == dead | {
            "b/first/scale",
            "b/first/bias",
        }
        assert table["b/last/scale"] == ("scale", 0, "fixed at 0")
        assert table["b/last/bias"] == ("offset", 0, "fixed at 0")


def test_a_posterior_s_kernel_is_described_at_its_model_s_own_widths():
    for width in (8, 16):
        kernel = jaxgp.nngp_kernel(jaxgp.MLP((width,)))
        fitted = jaxgp.condition(kernel, X, X[:, 0], jaxgp.Gaussian()).kernel
        assert rows(kernel, X) == rows(fitted, X)
        assert rows(kernel, X)["Dense_1/kernel"] == ("weights", 2 / width, "drawn")
    with pytest.raises(jaxgp.InputError, match="outside jit"):
        jax.jit(kernel.describe)(X)


@pytest.mark.slow
def test_a_file_describes_its_limit_if_it_holds_the_model(tmp_path):
    def loaded(model):
        kernel = jaxgp.nngp_kernel(model, **VARIANCES)
        jaxgp.save(tmp_path / "file", jaxgp.condition(kernel, X, X[:, 0], jaxgp.Gaussian()))
        return jaxgp.load(tmp_path / "file").kernel

    assert rows(loaded(jaxgp.MLP((16,))), X)["Dense_1/kernel"] == ("weights", 2 / 16, "drawn")
    with pytest.raises(jaxgp.InputError, match="Make the kernel again"):
        loaded(nn.Dense(1)).describe(X)


def test_without_inputs_the_weights_must_give_their_shape():
    deep = nn.Sequential([nn.LayerNorm(), nn.Dense(5), nn.relu, nn.Dense(3)])
    convolutional = jaxgp.ConvNet((2,) * 11, hidden=(3,))
    by_layer = {"weight_variance": 1 + np.arange(13.0), "bias_variance": 2 + np.arange(13.0)}
    for model, x, prior in [(deep, X, VARIANCES), (convolutional, IMAGES, by_layer)]:
        params = jax.eval_shape(model.init, KEY, x)
        read = jaxgp.matching_precision(model, params, x, **prior)
        assert jaxgp.matching_precision(model, params, **prior) == read
    for first, x in [(nn.Embed(5, 4), TOKENS), (nn.Conv(4, (3, 3)), IMAGES)]:
        model = nn.Sequential([first, nn.Dense(1)])
        with pytest.raises(jaxgp.InputError, match="Pass a batch of inputs"):
            jaxgp.matching_precision(model, jax.eval_shape(model.init, KEY, x), **VARIANCES)


def test_a_precision_is_read_at_the_model_s_own_widths():
    model = jaxgp.MLP((16,))
    prior = jaxgp.matching_precision(model, model.init(KEY, X), X)
    assert_allclose(jaxgp.nngp_kernel(model, prior_precision=prior)(X), jaxgp.nngp_kernel(model)(X))


def test_plain_descent_trains_biases_that_start_at_zero():
    model = jaxgp.MLP((WIDTH,), weight_variance=2.0, bias_variance=0.0)
    prior = jaxgp.matching_precision(model, params := model.init(KEY, X), X)
    k = X @ X.T
    scale = np.sqrt(np.outer(np.diag(k), np.diag(k)))
    angle = np.arccos(np.clip(k / scale, -1, 1)) * (1 - np.eye(len(X)))
    values = scale * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
    expected = (k + 1) * (np.pi - angle) / np.pi + WIDTH * values + 1  # E[J Jᵀ], layer by layer
    for options in ({}, {"prior_precision": prior}):
        assert_allclose(
            jaxgp.ntk_kernel(model, params, learning_rates=prior, **options)(X), expected
        )
    with pytest.raises(jaxgp.InputError, match=r"Dense_0/bias, whose variance is not zero"):
        jaxgp.ntk_kernel(model, learning_rates=prior, bias_variance=1.0)(X)


def test_plain_descent_of_a_normalisation_s_scale_is_refused():
    model = nn.Sequential([nn.Dense(4), nn.RMSNorm(), nn.Dense(1)])
    prior = jaxgp.matching_precision(model, model.init(KEY, X), X, **VARIANCES)
    with pytest.raises(jaxgp.InputError, match=r"layers_1/scale.*rates to zero"):
        jaxgp.ntk_kernel(model, prior_precision=prior, learning_rates=prior)(X)


GAIN, SETTINGS = 1.0, SimpleNamespace(gain=1.0, more={"gain": 1.0})


def amplified(h):
    return GAIN * SETTINGS.gain * SETTINGS.more["gain"] * h


class Inner(nn.Module):
    def __call__(self, h):
        return amplified(h)


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(Inner()(x))


class InNnx(nnx.Module):
    def __init__(self):
        self.last = nnx.Linear(2, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.last(amplified(x))


class InEquinox(eqx.Module):
    last: eqx.nn.Linear

    def __call__(self, x):
        return self.last(amplified(x))


READERS = {
    "linen": lambda: (InLinen(), None),
    "linen with params": lambda: (InLinen().apply, InLinen().init(KEY, X)),
    "nnx": lambda: (InNnx(), None),
    "equinox": lambda: (InEquinox(eqx.nn.Linear(2, 1, key=KEY)), None),
    "function": lambda: (lambda p, x: amplified(x) @ p["W"] + p["b"][None], zeros(W=(2, 1), b=1)),
}


@pytest.mark.parametrize("name", READERS)
def test_a_limit_reads_the_numbers_of_when_it_was_made(name, monkeypatch):
    model, params = READERS[name]()
    before = jaxgp.nngp_kernel(model, params, **VARIANCES)
    sampled = jaxgp.monte_carlo_kernel(model, KEY, params, **VARIANCES)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    monkeypatch.setattr(SETTINGS, "gain", 3.0)
    monkeypatch.setitem(SETTINGS.more, "gain", 5.0)
    after = jaxgp.nngp_kernel(model, params, **VARIANCES)
    assert_allclose(before(X), X @ X.T + 0.5)
    assert_allclose(after(X), 900 * X @ X.T + 0.5)
    assert amplified(1) == 30
    with pytest.raises(jaxgp.InputError, match="something that it reads has changed"):
        sampled(X)


def test_a_limit_keeps_the_lists_and_functions_of_its_config():
    config = {"widths": [8], "activation": nn.relu}

    class Configured(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in config["widths"]:
                x = config["activation"](nn.Dense(width)(x))
            return nn.Dense(1)(x)

    kernel = jaxgp.nngp_kernel(Configured(), weight_variance=2.0, bias_variance=0.5)
    config.update(widths=[8, 8, 8], activation=jnp.abs)
    assert_allclose(kernel(np.array([[1.0, 0.0]])), [[2.0]])


def test_a_limit_keeps_an_array_and_a_list_that_are_changed_in_place():
    mask, widths = np.array([[1.0, 0.0]]), [8]

    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x * mask
            for width in widths:
                x = nn.relu(nn.Dense(width)(x))
            return nn.Dense(1)(x)

    kernel = jaxgp.nngp_kernel(Masked(), **VARIANCES)
    mask *= 3
    widths.append(8)
    assert_allclose(kernel(np.ones((1, 2))), [[2.0]])
    assert (mask.tolist(), widths) == ([[3, 0]], [8, 8])


def test_dir_shows_only_what_the_manual_names():
    model, prior = jaxgp.MLP((4,)), {"weight_variance", "bias_variance", "prior_precision"}
    limit = prior | {"describe", "learning_rates", "series_error"}
    sampled = prior | {"describe", "standard_error", "cross_blocks", "diagonal_blocks"}
    for kernel, expected in [
        (jaxgp.nngp_kernel(model), limit),
        (jaxgp.nngp_kernel(model, samples=16), limit | {"standard_error", "nugget"}),
        (jaxgp.ntk_kernel(model), limit | {"with_nngp"}),
        (jaxgp.monte_carlo_kernel(model, KEY), sampled),
    ]:
        own = set(dir(kernel)) - set(dir(jaxgp.Kernel))
        assert {name for name in own if not name.startswith("_")} == expected
