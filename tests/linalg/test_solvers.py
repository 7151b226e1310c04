"""Iterative solvers, against dense ones."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxgp.linalg import iterative, newton
from tests.networks import normal


def test_conjugate_gradients_solve_and_give_a_quadratic_form():
    root, b = normal(0, 12, 12), normal(1, 2, 12)
    values, vectors = np.linalg.eigh(matrix := root @ root.T + np.eye(12))
    limits = {"tolerance": 1e-12, "max_iterations": 50}
    solution, convergence, lanczos = iterative.conjugate_gradients(
        lambda v: v @ matrix, b, **limits
    )
    assert_allclose(solution, np.linalg.solve(matrix, b.T).T, rtol=1e-9)
    expected = (b @ vectors) ** 2 @ np.log(values)
    assert_allclose(lanczos.quadrature(jnp.log, convergence.iterations), expected, rtol=1e-9)


def test_newton_s_line_search_holds_a_step_that_would_overshoot():
    objective = lambda w: jnp.sqrt(1 + w**2) + 0.3 * w  # plain steps diverge from 3

    def propose(w):
        slope = jax.grad(objective)(w)
        move = -slope / jax.hessian(objective)(w)
        values = objective(w + newton.trial_lengths(w.dtype) * move)
        return newton.Proposal(move, -slope * move / 2, values)

    found, converged = jax.jit(lambda w: newton.minimise(propose, jnp.add, w, w.dtype))(
        np.array(3.0)
    )
    assert converged
    assert_allclose(found, -0.3 / np.sqrt(1 - 0.3**2), rtol=1e-12)


def test_a_solve_begins_no_step_that_would_pass_its_deadline(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(iterative, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def slow_product(vectors):
        clock.now += 10
        return vectors * np.arange(1.0, 41)[None]

    limits = {"tolerance": 1e-12, "max_iterations": 40, "deadline": 55}
    solve = iterative.conjugate_gradients(slow_product, np.ones((1, 40)), **limits)
    assert (int(solve.convergence.iterations), clock.now) == (4, 50)
