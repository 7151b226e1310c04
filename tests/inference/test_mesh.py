"""The number of devices is fixed when JAX starts, so these run in processes of their own."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxgp

COMMAND = [
    sys.executable,
    "-W",
    "error::DeprecationWarning",
    Path(__file__).with_name("mesh_worker.py"),
]


def outputs_of(*argument_lists):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*COMMAND, *arguments], **options) for arguments in argument_lists
    ]
    try:
        return [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("context", [[], ["set_mesh"]], ids=["passed", "set"])
def test_four_devices_agree_with_one(context):
    (output,) = outputs_of(["4", *context])
    assert output.count("agrees") == 7, output


@pytest.mark.slow
def test_two_processes_agree_with_one_device():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    for output in outputs_of(*(["2", address, "2", index] for index in "01")):
        assert output.count("agrees") == 5, output


def test_a_mesh_that_would_be_ignored_is_refused():
    with pytest.raises(jaxgp.InputError, match='mesh is for method="iterative" or "inducing"'):
        jaxgp.condition(jaxgp.RBF(), np.ones(2), np.ones(2), jaxgp.Gaussian(), mesh=object())
