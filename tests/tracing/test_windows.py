"""The faster forms of convolution and pooling, against the XLA operations that they replace."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose

from jaxgp.tracing.program import Program, run_quickly
from tests.networks import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are for the CPU")


def replaced(fn, *arguments):
    return any(operation.faster_form() for operation in Program(fn, *arguments).operations)


def both_ways(fn, *arguments, faster=None):
    """The value and its gradients, from the faster form and from XLA's own."""

    def results(fn):
        value, pull_fn = jax.vjp(fn, *arguments)
        return value, *pull_fn(normal(9, *value.shape))

    faster = faster or (lambda *a: run_quickly(fn, *a))
    return zip(*jax.jit(lambda: (results(faster), results(fn)))(), strict=True)


small, step = st.integers(1, 4), st.integers(1, 2)
axis = st.tuples(small, small, step, step, step, st.tuples(st.integers(-1, 2), st.integers(0, 3)))


@settings(max_examples=12)
@given(st.lists(axis, min_size=1, max_size=3), st.booleans())
def test_folded_convolutions(axes, channels_first):
    sizes, window, strides, spacing, dilation, padding = zip(*axes, strict=True)
    assume(all((n - 1) * s + 1 + sum(p) > (w - 1) * d for n, w, _, s, d, p in axes))
    names = "XYZ"[: len(axes)]
    layout = "NC" + names if channels_first else "N" + names + "C"
    x = normal(0, 2, 3, *sizes) if channels_first else normal(0, 2, *sizes, 3)

    def convolve(x, w):
        numbers = layout, "O" + names + "I", layout
        return lax.conv_general_dilated(x, w, strides, padding, spacing, dilation, numbers)

    arguments = x, normal(1, 2, *window, 3)
    assume(replaced(convolve, *arguments))
    for faster, plain in both_ways(convolve, *arguments):
        assert_allclose(faster, plain, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("numbers", "strides", "padding", "spacing", "dilation"),
    [
        (("NCHW", "OIHW", "NCHW"), (2, 1), [(1, 1), (0, 2)], None, None),
        (("NHWC", "HWIO", "NCHW"), (1, 3), [(-1, 2), (1, 0)], (2, 1), (1, 2)),
    ],
)
def test_convolutions_as_products_of_patches(numbers, strides, padding, spacing, dilation):
    x = normal(0, *({"N": 2, "C": 12, "H": 7, "W": 9}[axis] for axis in numbers[0]))
    w = normal(1, *({"O": 5, "I": 12, "H": 3, "W": 2}[axis] for axis in numbers[1]))
    convolve = lambda *a: lax.conv_general_dilated(*a, strides, padding, spacing, dilation, numbers)
    (operation,) = Program(convolve, x, w).operations
    looped = lambda *a: operation(*a, looped=True)[0]
    assert "conv_general" not in str(jax.make_jaxpr(looped)(x, w))
    assert replaced(convolve, x, w) == (numbers[0] == "NCHW")
    for faster, plain in (*both_ways(convolve, x, w), *both_ways(convolve, x, w, faster=looped)):
        assert_allclose(faster, plain, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "geometry", [[(2, 2)] * 2, [(3, 1)] * 2, [(3, 3), (2, 2), "SAME"], [(2, 3), (1, 2)]]
)
def test_pooling_gives_ties_to_the_first_element(geometry):
    x = np.round(normal(0, 3, 7, 5, 2))
    pool = lambda x: nn.max_pool(x, *geometry)
    assert replaced(pool, x)
    for faster, plain in both_ways(pool, x):
        assert_allclose(faster, plain, rtol=1e-14)


def test_large_windows_and_grouped_filters_are_left_alone():
    x, numbers = normal(0, 1, 4, 4, 2), ("NHWC", "HWIO", "NHWC")
    assert not replaced(lambda x: nn.max_pool(x, (5, 5), (3, 3), "SAME"), x)
    grouped = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, 2)
    assert not replaced(grouped, x, normal(1, 3, 3, 1, 2))


def test_a_losers_tangent_is_ignored_even_if_it_is_not_finite():
    x = np.array([1.0, 0.0, 2.0, 4.0]).reshape(1, 2, 2, 1)
    pool = lambda x: run_quickly(lambda x: nn.max_pool(x, (2, 2), (2, 2)), x**0.5)
    assert jax.jvp(pool, (x,), (np.ones_like(x),))[1].item() == 0.25


def test_checkpoints_and_empty_results_survive():
    convolve = lambda x, w: lax.conv(x, w, (1, 1), "VALID")
    x, w = normal(0, 1, 1, 6, 6), normal(1, 1, 1, 3, 3)
    twice = lambda x, w: jax.checkpoint(convolve)(convolve(x, w), w)
    names = [
        op.name for op in Program(lambda *a: run_quickly(twice, *a), x, w, inlined=()).operations
    ]
    assert {"checkpoint", "remat", "remat2"}.intersection(names)
    assert run_quickly(convolve, x[..., :2, :2], w).shape == (1, 1, 0, 0)
