"""Posteriors come back as they were saved, and anything else is a clear error."""

import importlib
import json
import pickle
import pkgutil
import shutil
import warnings
from dataclasses import replace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from flax.core import freeze
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxgp
from jaxgp import InputError
from jaxgp.archive import container
from jaxgp.inference.gp.solver import Solver
from jaxgp.inference.gp.systems import System
from jaxgp.inference.network.curvature.base import Curvature
from jaxgp.inference.process import Process
from jaxgp.likelihoods import Likelihood
from jaxgp.likelihoods.elementwise import _Stepping
from jaxgp.limits.activations.moments import Moments
from jaxgp.limits.activations.recognition import Slopes
from jaxgp.limits.activations.smooth_series import SmoothSeries
from jaxgp.limits.kernel import _Both
from jaxgp.linalg.sharding import flat_mesh
from jaxgp.models.base import Stack
from jaxgp.observations import Shards
from jaxgp.pytrees import pytree
from jaxgp.storage import registry
from jaxgp.storage.codec import Decoder, Encoder
from jaxgp.storage.upgrades import upgraded
from tests.marks import quick_only
from tests.storage import specimens
from tests.storage.specimens import GAUSSIAN, KINDS, MODEL, NEW, OTHER_KINDS, SAVED, X, Y

RELEASED = sorted(file.stem for file in SAVED.glob("*.safetensors"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


def assert_same_leaves(first, second):
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_every_kind_has_a_saved_file():
    assert set(KINDS | OTHER_KINDS) <= set(RELEASED)
    files = map(container.read_file, SAVED.glob("*.safetensors"))
    named = json.dumps([upgraded(header, version) for header, _, version in files])
    assert [name for name in registry.CLASSES if f'"{name}"' not in named] == []


def assert_gives(figures, file, rtol):
    expected = json.loads((SAVED / file).read_text())
    for name, values in expected.items():
        atol = rtol * np.abs(values).max()
        np.testing.assert_allclose(
            figures[name], values, rtol, atol * (name == "covariance"), err_msg=name
        )


@pytest.mark.parametrize("name", RELEASED)
def test_an_earlier_file_loads_predicts_the_same_and_saves_again(name, path):
    posterior = specimens.load(name)
    assert_gives(specimens.figures(name, posterior), f"{name}.json", specimens.tolerance(posterior))
    jaxgp.save(path, posterior)
    assert_same_leaves(jaxgp.load(path, like=specimens.code_for(name)), posterior)


@pytest.mark.parametrize("name", quick_only(RELEASED, "gp-inducing", "diagonal"))
def test_an_earlier_file_gives_the_same_evidence_covariance_update_and_tuning(name):
    posterior = specimens.load(name)
    figures = specimens.further_figures(name, posterior)
    assert_gives(figures, f"{name}.further.json", specimens.tolerance(posterior))


@pytest.mark.slow
def test_error_bars_keep_their_conformal_intervals(path):
    x, y = specimens.X, specimens.Y
    problem = specimens.MODEL.apply, specimens.params(), x, y, specimens.GAUSSIAN
    with warnings.catch_warnings(action="ignore"):  # four rows may well be all noise
        posterior = jaxgp.conformal(jaxgp.error_bars(*problem), -x, y)
    jaxgp.save(path, posterior)
    intervals = [one.predict(specimens.NEW).interval(0.5) for one in (posterior, jaxgp.load(path))]
    np.testing.assert_allclose(*intervals)


def test_an_earlier_checkpoint_is_resumed(tmp_path):
    shutil.copy(SAVED / "checkpoint.npz", tmp_path)
    with np.load(SAVED / "checkpoint.npz") as saved:
        losses = saved["losses"]
    resumed, whole = specimens.train(tmp_path / "checkpoint.npz"), specimens.train(None)
    np.testing.assert_array_equal(resumed.losses[:100], losses)
    np.testing.assert_allclose(resumed.losses, whole.losses, rtol=1e-10)


def test_every_class_that_a_posterior_can_hold_has_a_name():
    for module in pkgutil.walk_packages(jaxgp.__path__, "jaxgp."):
        needs_torch = module.name.startswith("jaxgp.models.torch_")
        if module.name.split(".")[1] in ("inference", "kernels", "models") and not needs_torch:
            importlib.import_module(module.name)

    def finest(base):
        ours = [cls for cls in base.__subclasses__() if cls.__module__.startswith("jaxgp.")]
        return [cls for child in ours for cls in finest(child)] or [base]

    bases = (Process, jaxgp.Kernel, Likelihood, Curvature, Solver, System, Moments, Stack)
    never_saved = {_Both, Slopes, SmoothSeries, _Stepping}
    concrete = {cls for base in bases for cls in finest(base)} - never_saved
    assert [cls for cls in concrete if not registry.class_name(cls)] == []
    assert all(registry.class_name(registry.find_class(name)) == name for name in registry.CLASSES)


def test_data_that_was_spread_over_a_mesh_is_gathered(path):
    whole = jaxgp.load(SAVED / "gp-inducing.safetensors")
    mesh = flat_mesh(jax.sharding.Mesh(np.array(jax.devices()), "rows"))
    shards = Shards.create(whole._process.data, mesh, whole.y.dtype)
    jaxgp.save(path, type(whole)(replace(whole._process, data=shards)))
    assert_same_leaves(jaxgp.load(path), whole)


def line(params, x):
    return x * params["w"]


@pytest.fixture(scope="module")
def line_file(tmp_path_factory):
    """f(x) = w·x through (1, 1) and (2, 2), with unit prior and noise, at its mode w = 5/6."""
    x, path = jnp.array([1.0, 2.0]), tmp_path_factory.mktemp("saved") / "line.safetensors"
    params = {"w": jnp.array(5 / 6)}
    jaxgp.save(path, jaxgp.dnn2gp(line, params, x, x, jaxgp.Gaussian(1.0), prior_precision=1.0))
    return path


@pytest.mark.parametrize("like", [line, lambda params, x: params["w"] * x], ids=["same", "renamed"])
def test_the_users_network_is_supplied_again(line_file, like):
    posterior = jaxgp.load(line_file, like=like)
    prediction = posterior.predict(jnp.array([3.0]))
    actual = [prediction.mean[0], prediction.variance[0], posterior.log_evidence()]
    np.testing.assert_allclose(actual, [2.5, 1.5, -3.150423], rtol=1e-6)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (None, r"needs your own code \(line\)"),
        (lambda params, x: jnp.tanh(x) * params["w"], "predicts differently"),
        (lambda params, x: x * params["v"], "fails on the saved weights"),
    ],
    ids=["none", "another function", "other weights"],
)
def test_a_missing_or_wrong_network_is_refused(line_file, like, message):
    with pytest.raises(InputError, match=message):
        jaxgp.load(line_file, like=like)


def test_a_file_of_our_own_model_refuses_another_architecture():
    file, model = SAVED / "diagonal.safetensors", jaxgp.MLP(hidden=(2,), activation="tanh")
    assert jaxgp.load(file, like=model.apply).method == "diagonal"
    for other in (model.clone(hidden=(3,)), model.clone(activation="relu").apply, line):
        with pytest.raises(InputError, match="another network than the saved MLP"):
            jaxgp.load(file, like=other)


def test_a_file_of_a_limit_refuses_another_architecture():
    file = SAVED / "nngp.safetensors"
    for same in (MODEL.clone(hidden=(9,)), MODEL.apply, jaxgp.load(file)):
        assert jaxgp.load(file, like=same).kernel.blocks(X).shape[1] == MODEL.outputs
    deeper = MODEL.clone(hidden=(2, 2))
    for other in (deeper, MODEL.clone(activation="abs").apply, jaxgp.nngp_kernel(deeper), line):
        with pytest.raises(InputError, match="not the network of the saved kernel"):
            jaxgp.load(file, like=other)


def linen(key):
    model = nn.Dense(1)
    return model.apply, freeze(model.init(key, X))


def nnx_with_state(key):
    graph, params = nnx.split(nnx.Linear(2, 1, rngs=nnx.Rngs(key)))

    def apply_fn(shift, params, x):
        return nnx.merge(graph, params)(x - shift)

    return Partial(apply_fn, jax.random.normal(key, (1, 2))), params


def equinox(key):
    model = eqx.nn.MLP(2, 1, width_size=2, depth=1, activation=jnp.tanh, key=key)
    params, rest = eqx.partition(model, eqx.is_array)
    return lambda params, x: jax.vmap(eqx.combine(params, rest))(x), params


@pytest.mark.parametrize("build", [linen, nnx_with_state, equinox])
def test_any_framework_takes_its_arrays_from_the_file(build, path):
    apply_fn, params = build(jax.random.key(0))
    saved = jaxgp.dnn2gp(apply_fn, params, X, Y, GAUSSIAN, prior_precision=1.0, method="diagonal")
    jaxgp.save(path, saved)
    loaded = jaxgp.load(path, like=build(jax.random.key(1)))
    assert_same_leaves(loaded, saved)


@pytree
class Scaled(jaxgp.RBF):
    """Stands for a kernel class of the user's."""


def test_the_users_kernel_and_loss(path):
    def squared(f, y):
        return jnp.sum((f - y) ** 2)

    classic = jaxgp.load(SAVED / "classic-kernels.safetensors")
    own = {"kernel": Scaled(2.0, 3.0) + 1.0, "likelihood": jaxgp.ConvexLikelihood(squared)}
    saved = type(classic)(replace(classic._process, **own))
    jaxgp.save(path, saved)
    with pytest.raises(InputError, match=r"needs your own code \(Scaled, squared\)"):
        jaxgp.load(path)
    for like in ((squared, Scaled()), saved):
        loaded = jaxgp.load(path, like=like)
        assert (loaded.kernel.left.lengthscale, type(loaded.kernel.left)) == (2.0, Scaled)
        np.testing.assert_array_equal(loaded.predict(NEW[:1]).mean, saved.predict(NEW[:1]).mean)


def test_files_that_are_not_whole_or_not_ours(path):
    good = (SAVED / "nngp.safetensors").read_bytes()
    for content, message in [
        (good[:-1], "truncated"),
        (good[:100], "truncated"),
        (b"", "truncated"),
        (pickle.dumps({"a": 1}), "not a safetensors file"),
        (good[:-1] + bytes([good[-1] ^ 1]), "damaged"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not one that jaxgp.save wrote"),
        (good.replace(b'"version":"1"', b'"version":"9"'), "in format 9.*Upgrade jaxgp"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            jaxgp.load(path)


@pytest.mark.parametrize(
    "outline",
    [
        {"class": "collections:Counter", "fields": {}},
        {"function": "print"},
        {"class": "gaussian", "fields": {"new_field": 1}},
        {"new_kind": 1},
    ],
)
def test_only_listed_names_load(outline, path):
    container.write_file(path, {"posterior": outline}, {})
    with pytest.raises(InputError, match=r"[Uu]pgrade jaxgp"):
        jaxgp.load(path)


def test_float64_without_64_bit_mode_warns():
    with jax.enable_x64(False), pytest.warns(jaxgp.PrecisionWarning, match="64-bit mode is off"):
        assert jaxgp.load(SAVED / "nngp.safetensors").y.dtype == np.float32


def test_what_cannot_be_saved(path):
    posterior = jaxgp.load(SAVED / "nngp.safetensors")
    with pytest.raises(InputError, match="takes a posterior"):
        jaxgp.save(path, GAUSSIAN)
    with pytest.raises(InputError, match="inside jit"):
        jax.jit(lambda posterior: jaxgp.save(path, posterior))(posterior)
    with pytest.raises(FileNotFoundError, match="absent/file"):
        jaxgp.save(path.parent / "absent/file", posterior)
    assert not list(path.parent.iterdir())


def round_trip(value):
    encoder = Encoder()
    outline = json.loads(json.dumps(encoder.encode(value), allow_nan=False))
    return Decoder(encoder.arrays).decode(outline)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.integers() | st.sampled_from(["class", "array", "part"])


@given(st.recursive(scalars, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(keys, x)))
def test_plain_values_survive_exactly(value):
    assert repr(round_trip(value)) == repr(value)


def test_numpy_scalars_in_a_model_come_back_as_plain_numbers():
    model = round_trip(jaxgp.MLP(hidden=(np.int64(4),), weight_variance=np.float32(1.5)))
    assert repr((model.hidden, model.weight_variance)) == "((4,), 1.5)"


def test_keys_and_half_precision_survive():
    key, half = round_trip((jax.random.key(3), jnp.array([1.5], jnp.bfloat16)))
    assert key == jax.random.key(3)
    assert (half.dtype, half.tolist()) == (jnp.bfloat16, [1.5])


def test_code_that_agrees_only_at_the_first_input_is_refused(path):
    x, loss_fn = np.array([0.0, 3000.0]), lambda f, y: ((f - y) ** 2).sum()
    apply_fn, likelihood = lambda w, x: jnp.tanh(x * w), jaxgp.ConvexLikelihood(loss_fn)
    jaxgp.save(
        path, jaxgp.dnn2gp(apply_fn, np.array(1e-3), x, x / 3000, likelihood, prior_precision=1.0)
    )
    assert jaxgp.load(path, like=(apply_fn, loss_fn)).ok
    for like in [
        (lambda w, x: jnp.sin(3 * x * w), loss_fn),
        (lambda w, x: jnp.sin(x * w), loss_fn),
        (lambda w, x: jnp.tanh(jnp.abs(x) * w), loss_fn),
        (apply_fn, lambda f, y: 2 * loss_fn(f, y)),
    ]:
        with pytest.raises(InputError, match="predicts differently"):
            jaxgp.load(path, like=like)


def test_a_file_that_is_mostly_frozen_weights_says_how_to_leave_them_out(tmp_path):
    params = {"table": np.ones((1_300_000, 1)), "head": np.ones(1)}
    apply_fn = lambda params, tokens: params["table"][tokens] @ params["head"]
    problem = apply_fn, params, np.arange(2), np.ones(2), jaxgp.Gaussian(1.0)
    posterior = jaxgp.dnn2gp(*problem, prior_precision=1.0, subset=lambda path: path == "head")
    with pytest.warns(jaxgp.InputWarning, match=r"Frozen weights take 10.* MB.*frozen=False"):
        jaxgp.save(path := tmp_path / "head.safetensors", posterior)
    jaxgp.save(path, posterior, frozen=True)
    jaxgp.save(path, posterior, frozen=False)
    assert path.stat().st_size < 10_000
