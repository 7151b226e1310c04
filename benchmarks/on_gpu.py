"""Run the tests and the benchmarks on this machine's GPU, and print the table for the docs.

    python benchmarks/on_gpu.py            # everything
    python benchmarks/on_gpu.py --no-peer  # other arguments go to run.py

The tests report on standard error, so that the output is the table alone.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# In a process of its own, since this one must not hold the card while the others run.
DESCRIBE = "import jax; d = jax.devices()[0]; print(d.platform, jax.__version__, d.device_kind)"


def python(*arguments: str, **options) -> subprocess.CompletedProcess:
    shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=shared, text=True, **options)


def main() -> int:
    found = python("-c", DESCRIBE, stdout=subprocess.PIPE, check=True).stdout
    platform, version, card = found.strip().split(maxsplit=2)
    if platform != "gpu":
        sys.exit(f'JAX finds no GPU, only a {platform}. Install with pip install ".[cuda,test]".')
    tests = python("-m", "pytest", "-n", "4", "-m", "", "--optimised", stdout=sys.stderr)
    outcome = "Some tests FAILED" if tests.returncode else "All tests passed"
    print(f"On one {card}, with JAX {version}. {outcome}.", flush=True)
    return python("benchmarks/run.py", *sys.argv[1:]).returncode or tests.returncode


if __name__ == "__main__":
    sys.exit(main())
