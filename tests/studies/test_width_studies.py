import json
from pathlib import Path

import numpy as np
import pytest

import jaxgp
from jaxgp.data import load_dataset
from jaxgp.runner.execute import run_config

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "configs"


def run(name, folder, *overrides):
    out = run_config(CONFIGS / f"{name}.toml", folder / "run", overrides)
    assert list(out.glob("*.png"))
    return json.loads((out / "metrics.json").read_text())


def test_kernels_and_outputs_converge_at_their_rates(tmp_path):
    options = "widths=[8, 512]", "model.hidden=[1]", "outputs={widths=[8, 32], draws=4000}"
    rates = run("widths", tmp_path, *options, "data.train=8", "seeds=20")
    for name in ("nngp kernel", "ntk kernel"):
        assert abs(rates[name]["exponent"] + 0.5) < 3 * rates[name]["standard_error"] < 0.25
    assert rates["kurtosis"]["exponent"] == pytest.approx(-1, abs=0.15)


def test_training_needs_a_noise_variance(tmp_path):
    with pytest.raises(jaxgp.InputError, match="noise_variance"):
        run("widths", tmp_path, "training.prior_mean='zero'")


def test_networks_end_nearer_the_deep_gp_than_the_nngp(tmp_path):
    distance = run("deep_gp", tmp_path, "widths=[64]", "draws=4000")["distance"]
    assert distance["deep GP"] < 2 * distance["sampling noise"] < distance["NNGP"]


def test_every_method_beats_the_mean_of_the_targets(tmp_path):
    scores = run("finite_infinite", tmp_path, "data={name='waves', splits=2}", "widths=[8]")
    assert set(scores) == {"network 8", "DNN2GP 8", "NNGP", "NTK"}
    spread = load_dataset("waves").y.std()
    for score in scores.values():
        assert score["rmse"] < spread / 2
        assert score["nll"] < np.log(spread * np.sqrt(2 * np.pi * np.e)) - 0.5
    assert scores["network 8"]["nll"] != scores["DNN2GP 8"]["nll"]


def test_a_function_of_the_width_converges_to_the_limit_that_is_read_from_it(tmp_path):
    options = 'networks=["graph", "recurrent"]', "widths=[8, 128]", "rows=4"
    for network in run("architectures", tmp_path, *options).values():
        for fit in network.values():
            assert abs(fit["exponent"] + 0.5) < 3 * fit["standard_error"] < 0.3


def test_mean_field_training_moves_a_wide_kernel_further_than_lazy(tmp_path):
    fits = run("lazy_training", tmp_path, "widths=[16, 128]", "seeds=2", "steps=100", "rows=10")
    assert fits["mean_field"]["movement"] > 3 * fits["lazy"]["movement"]
