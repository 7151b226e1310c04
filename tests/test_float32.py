"""In float32, whatever the units and the origin, a result matches float64, warns or is refused."""

import os
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgp
from tests.marks import quick_only
from tests.networks import normal

ROWS = 200


def network(p, x):
    return jnp.tanh(x @ p["w"] + p["b"][None]) @ p["v"] + p["c"][None]


@dataclass
class Problem:
    """One regression, and a network that fits it, in the given units and from the given origin."""

    seed: int
    x_scale: np.ndarray | float = 1.0
    x_shift: np.ndarray | float = 0.0  # in units of the scale, as is y's
    y_scale: float = 1.0
    y_shift: float = 0.0
    noise: float = 0.1

    def predictions(self, name, dtype):
        """Both types are given the same numbers: those that float32 holds."""
        rng, given = np.random.default_rng(self.seed), lambda a: np.float32(a).astype(dtype)
        u, (w, b, v) = (
            rng.normal(size=(ROWS + 20, 3)),
            (rng.normal(size=s) / 2 for s in [(3, 8), 8, (8, 1)]),
        )
        y = np.tanh(u[:ROWS] @ w + b) @ v + self.noise**0.5 * rng.normal(size=(ROWS, 1))
        scale, shift = np.broadcast_to(self.x_scale, 3), np.broadcast_to(self.x_shift, 3)
        x, y = given((u + shift) * scale), given((y + self.y_shift) * self.y_scale)
        kind, method = name.split()[:2]
        options = {"method": method} | {
            "inducing": {"inducing": x[:12]},
            "lowrank": {"rank": 36},
        }.get(method, {})
        data, power = (x[:ROWS], y, jaxgp.Gaussian(self.noise * self.y_scale**2)), self.y_scale**2
        if kind == "network":
            params = {"w": w / scale[:, None], "b": b - shift @ w, "v": v * self.y_scale}
            params = jax.tree.map(given, params | {"c": np.array([self.y_shift * self.y_scale])})
            prior = {"w": 1.0, "b": 1.0, "v": 1 / power, "c": 1 / power}
            posterior = jaxgp.dnn2gp(network, params, *data, prior_precision=prior, **options)
            posterior = posterior.refit() if name.endswith("refitted") else posterior
        else:
            kernel = {
                "rbf": lambda: jaxgp.RBF(given(2 * scale), power),
                "linear": lambda: jaxgp.Linear(given(power / scale**2)) + power,
                "nngp": lambda: power * jaxgp.nngp_kernel(jaxgp.MLP((4,), activation="erf")),
                "ntk": lambda: power * jaxgp.ntk_kernel(jaxgp.MLP((4, 4))),
            }[kind]()
            posterior = jaxgp.condition(kernel, *data, **options)
        return posterior.predict(x[ROWS:])

    def assert_matches_float64(self, name, narrow):
        wide = self.predictions(name, np.float64)
        assert narrow.mean.dtype == np.float32
        assert_allclose(narrow.variance, wide.variance, rtol=0.05)
        assert (np.abs(narrow.mean - wide.mean) < 0.25 * np.sqrt(wide.variance)).all()


METHODS = [
    f"network {m}" for m in ("function", "full", "kronecker", "diagonal", "lowrank", "inducing")
]
METHODS += ["network full refitted", "linear dense", "nngp dense", "ntk dense"]
METHODS += [f"rbf {method}" for method in ("dense", "blocked", "iterative", "inducing")]
every_method = pytest.mark.parametrize(
    "name", quick_only(METHODS, "network kronecker", "rbf dense")
)
scales = st.just(1.0) | st.floats(-4, 6).map(lambda power: 10**power)
shifts = st.just(0.0) | st.floats(0, 6).map(lambda power: 10**power)
for_each_input = lambda strategy: st.tuples(strategy, strategy, strategy).map(np.array)
seeds, noises = st.integers(0, 2**16), st.sampled_from([0.1, 0.01])


@every_method
@settings(max_examples=40)
@given(
    st.builds(
        Problem, seeds, for_each_input(scales), for_each_input(shifts), scales, shifts, noises
    )
)
def test_any_units_match_float64_warn_or_are_refused(name, problem):
    try:
        narrow = problem.predictions(name, np.float32)
    except (jaxgp.PrecisionWarning, jaxgp.ConvergenceWarning, jaxgp.NumericalError):
        return
    problem.assert_matches_float64(name, narrow)


@every_method
@settings(max_examples=6)
@given(seed=seeds, noise=noises)
def test_a_well_scaled_problem_draws_no_warning(name, seed, noise):
    problem = Problem(seed, noise=noise)
    problem.assert_matches_float64(name, problem.predictions(name, np.float32))


@pytest.mark.slow
@settings(max_examples=8)
@given(st.builds(Problem, seeds, scales, shifts, scales, shifts))
def test_matrix_free_is_within_its_sampling_error_or_warns(problem):
    try:
        narrow = problem.predictions("network matrix_free", np.float32)
    except (jaxgp.PrecisionWarning, jaxgp.ConvergenceWarning, jaxgp.NumericalError):
        return
    ratios = narrow.variance / problem.predictions("network full", np.float64).variance
    assert np.abs(np.log(ratios)).max() < 5 * np.sqrt(2 / 32)


@pytest.mark.slow
def test_kronecker_on_raw_protein_rows_warns():
    if "JAXGP_DATA" not in os.environ:
        pytest.skip("needs the protein data: set JAXGP_DATA")
    data = jaxgp.data.load_dataset("protein")
    x, y = np.float32(data.x[:500]), np.float32(data.y[:500])
    params = {"w": normal(0, 9, 8) / x.std(0)[:, None] / 3, "b": np.zeros(8), "v": normal(1, 8, 1)}
    params = jax.tree.map(np.float32, params | {"c": np.zeros(1)})
    with pytest.warns(jaxgp.PrecisionWarning, match='"kronecker" is too ill-conditioned'):
        jaxgp.dnn2gp(
            network, params, x, y, jaxgp.Gaussian(), prior_precision=1.0, method="kronecker"
        )


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 20])
@pytest.mark.parametrize("kind", [jaxgp.RBF, jaxgp.Matern])
def test_a_stationary_kernel_far_from_the_origin_is_as_at_the_origin(kind, inputs):
    near = np.float32(3584 * np.arange(30)[:, None] * np.ones(inputs))
    kernel = kind(11_800.0 * inputs**0.5)
    assert_allclose(kernel(near + np.float32(1.7e9)), kernel(np.float64(near)), atol=1e-5)


def test_targets_far_from_zero_warn_when_fitted():
    x = np.float32(normal(0, 100))
    with pytest.warns(jaxgp.PrecisionWarning, match="Subtract their means"):
        jaxgp.condition(jaxgp.RBF(), x, np.float32(1e5 + np.sin(x)), jaxgp.Gaussian(0.01))


def test_a_column_far_from_zero_is_named():
    x = np.float32(normal(0, 20, 2) + np.array([0, 1e6]))
    problem = lambda w, x: x @ w, np.zeros(2, np.float32), x, np.zeros(20), jaxgp.Gaussian()
    with pytest.warns(jaxgp.PrecisionWarning, match="Column 1 of x"):
        jaxgp.dnn2gp(*problem, prior_precision=1.0, method="diagonal")
