"""The command keeps compiled code on disk, and never depends on it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgp.runner.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it sets XDG_CACHE_HOME")
CONFIG = (
    'task = "regression"\nmethods = ["rbf"]\n[data]\nname = "waves"\n[tuning]\nenabled = false\n'
)


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    return ["run", str(tmp_path / "config.toml"), "--out", str(tmp_path / "run"), "--overwrite"]


@pytest.mark.slow
def test_a_run_is_the_same_whatever_state_the_cache_is_in(tmp_path, arguments):
    def run(home, **settings):
        # Importing JAX has set TF_CPP_MIN_LOG_LEVEL here, which a user's shell would lack.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "TF_"))}
        environment |= {"XDG_CACHE_HOME": str(home), "MPLCONFIGDIR": str(tmp_path)} | settings
        command = [sys.executable, "-m", "jaxgp", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "compilation" not in done.stderr
        return (tmp_path / "run" / "predictions.csv").read_text()

    def entries():
        return sorted(tmp_path.glob("jaxgp/compiled/*-cache"))

    expected = run(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false")
    assert not entries()
    assert run(tmp_path) == expected
    kept = entries()
    assert kept
    assert run(tmp_path) == expected
    assert entries() == kept
    for path in kept:
        path.write_bytes(b"cut short")
    Path(str(kept[0]).removesuffix("cache") + "atime").unlink()
    assert run(tmp_path) == expected
    assert kept[0].read_bytes() != b"cut short"
    assert run(tmp_path / "config.toml") == expected  # a file, where no folder can be made


def test_a_program_that_calls_the_command_keeps_its_settings(arguments):
    before = dict(os.environ)
    assert main(arguments) == 0
    assert os.environ == before


def test_xla_keeps_no_cache_of_its_own_beyond_the_limit(tmp_path):
    program = (
        "from jaxgp.runner.cli import keep_compiled_code; keep_compiled_code(); import jax; "
        "print(jax.config.jax_persistent_cache_enable_xla_caches)"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == "none"
