"""Run each row in jaxgp and in its peer, and print a Markdown table.

    python benchmarks/run.py                 # every row
    python benchmarks/run.py relu conv       # the rows whose names contain a word
    python benchmarks/run.py --quick         # only the peer's first setting
    python benchmarks/run.py --search lenet  # many more of them, as a new machine needs
    python benchmarks/run.py --no-peer tanh  # jaxgp alone

Every measurement has a process of its own, one at a time. The exit status is 1 if results differ.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import peers
from agreement import agreement
from operations import product_operations
from rows import PRETRAINED, ROWS, Row, neighbours

HERE = Path(__file__).resolve().parent
COMPILING_SECONDS = 5.0  #: how much longer than a warm call the first is allowed to take
COLUMNS = (
    "Row", "jaxgp", "Peer", "Ratio", "Target", "First call, jaxgp / peer",
    "Peak GB, jaxgp / peer", "Product rate", "Difference", "Peer's setting",
)  # fmt: skip


def worker(python: str | Path, script: str, *arguments: object):
    command = [str(python), str(HERE / script), *map(str, arguments)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        raise ChildProcessError(
            f"{' '.join(command)} gave status {done.returncode}:\n{done.stderr}"
        )
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def matmul_rate(dtype: str) -> float:
    return worker(sys.executable, "matmul_rate.py", dtype)


def run_peer(row: Row, setting: dict) -> dict:
    options = {name: value for name, value in setting.items() if name != "peer"}
    script = f"with_{setting['peer'].replace('-', '_')}.py"
    run = worker(peers.install(setting["peer"]), script, row.name, json.dumps(options))
    described = [f"{name} {value}" for name, value in options.items() if value]
    print(f"{row.name}: {run['warm']:.3g} s for", setting["peer"], *described, file=sys.stderr)
    return run | {"setting": ", ".join([setting["peer"], *described])}


def fastest_peer(row: Row) -> dict:
    """A setting may fail, as a large batch does for lack of memory, so long as another runs."""
    runs = []
    for setting in row.settings:
        try:
            runs.append(run_peer(row, setting))
        except ChildProcessError as error:
            print(error, file=sys.stderr)
    if not runs:
        sys.exit(f"The peer failed at every setting of {row.name}.")
    return min(runs, key=lambda run: run["warm"])


def measure(row: Row) -> tuple[list[str], bool]:
    """The row's cells, and whether its results agree."""
    ours, operations = worker(sys.executable, "with_jaxgp.py", row.name), product_operations(row)
    share = f"{operations / ours['warm'] / matmul_rate(row.dtype):.0%}" if operations else "–"
    sides, versus, notes, equal = [ours], ["–"] * 3, ["–"] * 2, True
    if row.settings:
        peer = fastest_peer(row)
        sides.append(peer)
        ratio = peer["warm"] / ours["warm"]
        target = f"{row.target}×" + ", missed" * (ratio < row.target) if row.target else "–"
        versus = [f"{peer['warm']:.3g} s", f"{ratio:.1f}×", target]
        apart, equal = agreement(row, ours["values"], peer["values"])
        elsewhere = "" if peer["device"] == ours["device"] else f", on the {peer['device']}"
        notes = [apart + ("" if equal else ", NOT EQUAL"), peer["setting"] + elsewhere]
    first = " / ".join(f"{side['first']:.1f}" for side in sides) + " s"
    first += ", missed" * (ours["first"] > ours["warm"] + COMPILING_SECONDS)
    peak = " / ".join(f"{side['peak'] / 1e9:.1f}" for side in sides)
    return [row.name, f"{ours['warm']:.3g} s", *versus, first, peak, share, *notes], equal


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="run only the rows whose names contain one")
    parser.add_argument("--no-peer", action="store_true", help="measure jaxgp alone")
    parser.add_argument("--quick", action="store_true", help="try one setting of the peer")
    parser.add_argument("--search", action="store_true", help="try the settings around them too")
    arguments = parser.parse_args()
    for word in arguments.words:
        if not any(word in row.name for row in ROWS):
            parser.error(f"no row is named like {word!r}: {', '.join(row.name for row in ROWS)}")
    rows = [row for row in ROWS if any(word in row.name for word in arguments.words or [""])]
    if not importlib.util.find_spec("torchax") and any(row.network in PRETRAINED for row in rows):
        print("The pretrained models are left out: they need the extra `torch`.", file=sys.stderr)
        rows = [row for row in rows if row.network not in PRETRAINED]

    for dtype in sorted({row.dtype for row in rows}):
        print(f"Matrix products in {dtype}: {matmul_rate(dtype) / 1e9:.0f} GFLOP/s.")
    print("\n| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    all_equal, tried = True, 0 if arguments.no_peer else 1 if arguments.quick else None
    for row in rows:
        settings = row.settings[:tried]
        settings = neighbours(row, settings) if arguments.search else settings
        cells, equal = measure(dataclasses.replace(row, settings=settings))
        all_equal &= equal
        print("| " + " | ".join(cells) + " |", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
