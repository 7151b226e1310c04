"""`dnn2gp` against the values that record_laplace_torch.py took from laplace-torch."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgp

RECORDED = json.loads(Path(__file__).with_name("laplace_torch.json").read_text())
MODELS = {
    "mlp": jaxgp.MLP(hidden=(5, 4), outputs=3, activation="tanh"),
    "convnet": jaxgp.ConvNet((3, 2), outputs=3, kernel_size=2, padding="VALID", activation="tanh"),
}
LIKELIHOODS = {
    "regression": jaxgp.Gaussian(RECORDED["noise_variance"]),
    "classification": jaxgp.Categorical(),
}
STRUCTURES = {"full": "full", "function": "full", "diagonal": "diag", "kronecker": "kron"}


@pytest.mark.parametrize("method", STRUCTURES)
@pytest.mark.parametrize("task", LIKELIHOODS)
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.slow
def test_covariance_and_evidence_equal_the_recorded_ones(kind, task, method):
    case = RECORDED[f"{kind} {task}"]
    params = jax.tree.map(np.array, case["params"], is_leaf=lambda node: isinstance(node, list))
    y = np.array(case["y"])
    x, x_test = np.split(np.array(case["x"]), [len(y)])
    posterior = jaxgp.dnn2gp(
        MODELS[kind].apply,
        {"params": params},
        x,
        y,
        LIKELIHOODS[task],
        prior_precision=RECORDED["prior_precision"],
        method=method,
    )
    expected, prediction = case[STRUCTURES[method]], posterior.predict(x_test)
    np.testing.assert_allclose(prediction.mean, expected["mean"], rtol=1e-10)
    variance = np.einsum("mcc->mc", expected["covariance"])
    np.testing.assert_allclose(prediction.variance, variance, rtol=1e-8)
    np.testing.assert_allclose(posterior.log_evidence(), expected["log_evidence"], rtol=1e-8)
