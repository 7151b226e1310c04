"""Run each row in jaxgp and in neural-tangents, and print a Markdown table.

    python benchmarks/run.py                 # every row
    python benchmarks/run.py relu conv       # the rows whose names contain a word
    python benchmarks/run.py --quick         # only the peer's first setting
    python benchmarks/run.py --no-peer tanh  # jaxgp alone

Every measurement has a process of its own, one at a time. The exit status is 1 if results differ.
"""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peers
from rows import ROWS, Row, tanh_reference

HERE = Path(__file__).resolve().parent
COLUMNS = (
    "Row", "jaxgp", "Peer", "Ratio", "Target", "First call, jaxgp / peer",
    "Peak GB, jaxgp / peer", "Product rate", "Difference", "Peer's setting",
)  # fmt: skip


def worker(python: str | Path, script: str, *arguments: object):
    command = [str(python), str(HERE / script), *map(str, arguments)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def matmul_rate(dtype: str) -> float:
    return worker(sys.executable, "matmul_rate.py", dtype)


def fastest_peer(row: Row) -> dict:
    python = peers.install("neural-tangents")
    runs = [
        worker(python, "with_neural_tangents.py", row.name, *setting) | {"setting": setting}
        for setting in row.settings
    ]
    return min(runs, key=lambda run: run["warm"])


def difference(a, b) -> float:
    """The largest difference between distinct points, relative to the largest such covariance.

    The diagonal is left out: the peer's has the square root of rounding error.
    """
    distinct = ~np.eye(len(a), dtype=bool)
    a, b = np.array(a)[distinct], np.array(b)[distinct]
    return float(np.abs(a - b).max() / np.abs(b).max())


def agreement(row: Row, ours: dict, peer: dict) -> tuple[str, bool]:
    """How the results differ, and whether that is acceptable."""
    if row.network == "tanh":  # the peer's quadrature is not exact, so both face a finer one
        exact = tanh_reference(row.inputs()[row.compared()], row.depth)
        errors = [difference(side["values"], exact) for side in (ours, peer)]
        return "error {:.0e} / {:.0e}".format(*errors), errors[0] <= errors[1]
    apart = difference(ours["values"], peer["values"])
    return f"{apart:.0e}", apart <= (1e-9 if row.dtype == "float64" else 1e-4)


def describe(setting: tuple[int, int]) -> str:
    batch = f"batches of {setting[0]}" if setting[0] else "one batch"
    return f"{batch}, implementation {setting[1]}" if setting[1] else batch


def measure(row: Row) -> tuple[list[str], bool]:
    """The row's cells, and whether its results agree."""
    ours, flops = worker(sys.executable, "with_jaxgp.py", row.name), row.product_flops()
    share = f"{flops / ours['warm'] / matmul_rate(row.dtype):.0%}" if flops else "–"
    sides, versus, notes, equal = [ours], ["–"] * 3, ["–"] * 2, True
    if row.settings:
        peer = fastest_peer(row)
        sides.append(peer)
        ratio = peer["warm"] / ours["warm"]
        target = f"{row.target}×" + ("" if ratio >= row.target else ", missed")
        versus = [f"{peer['warm']:.3g} s", f"{ratio:.1f}×", target]
        apart, equal = agreement(row, ours, peer)
        elsewhere = "" if peer["backend"] == ours["backend"] else f", on the {peer['backend']}"
        notes = [apart + ("" if equal else ", NOT EQUAL"), describe(peer["setting"]) + elsewhere]
    first = " / ".join(f"{side['first']:.1f}" for side in sides) + " s"
    peak = " / ".join(f"{side['peak'] / 1e9:.1f}" for side in sides)
    return [row.name, f"{ours['warm']:.3g} s", *versus, first, peak, share, *notes], equal


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="run only the rows whose names contain one")
    parser.add_argument("--no-peer", action="store_true", help="measure jaxgp alone")
    parser.add_argument("--quick", action="store_true", help="try one setting of the peer")
    arguments = parser.parse_args()
    for word in arguments.words:
        if not any(word in row.name for row in ROWS):
            parser.error(f"no row is named like {word!r}: {', '.join(row.name for row in ROWS)}")
    rows = [row for row in ROWS if any(word in row.name for word in arguments.words or [""])]

    for dtype in sorted({row.dtype for row in rows}):
        print(f"Matrix products in {dtype}: {matmul_rate(dtype) / 1e9:.0f} GFLOP/s.")
    print("\n| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    all_equal, tried = True, 0 if arguments.no_peer else 1 if arguments.quick else None
    for row in rows:
        cells, equal = measure(dataclasses.replace(row, settings=row.settings[:tried]))
        all_equal &= equal
        print("| " + " | ".join(cells) + " |", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
