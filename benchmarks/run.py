"""Run each row in jaxgp, in its last release and in its peer, and print a Markdown table.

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
from agreement import agreement, closeness
from operations import product_operations
from rows import PRETRAINED, RELEASE, ROWS, Row, neighbours

HERE = Path(__file__).resolve().parent
COLUMNS = (
    "Row", "jaxgp", "Peer", "Ratio", "First call, jaxgp / peer", "Gain, warm / first", "Targets",
    "Compilations", "Peak GB, jaxgp / peer", "Product rate", "Difference", "Notes",
)  # fmt: skip


def worker(python: str | Path, script: str, *arguments: object, **environment: str):
    command = [str(python), str(HERE / script), *map(str, arguments)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"} | environment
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


def run_jaxgp(row: Row, **environment: str) -> dict:
    script = "as_a_script.py" if row.use == "script" else "with_jaxgp.py"
    return worker(sys.executable, script, row.name, **environment)


def targets(row: Row, ours: dict, peer: dict | None, before: dict | None) -> str:
    aims = {
        "ratio": (row.target, peer, "warm"),
        "first ratio": (row.first_target, peer, "first"),
        "gain": (row.gain, before, "warm"),
        "first gain": (row.first_gain, before, "first"),
    }
    listed = [
        f"{name} {aim}" + " **missed**" * (other[clock] / ours[clock] < aim)
        for name, (aim, other, clock) in aims.items()
        if aim and other
    ]
    return ", ".join(listed)


def measure(row: Row, *, alone: bool) -> tuple[list[str], bool]:
    """The row's cells, and whether its results agree."""
    ours, peer, before, equal = run_jaxgp(row), None, None, True
    cells, notes = {"Row": row.name, "jaxgp": f"{ours['warm']:.3g} s"}, [ours["note"]]
    if operations := product_operations(row):
        cells["Product rate"] = f"{operations / ours['warm'] / matmul_rate(row.dtype):.0%}"
    if row.released and not alone:
        before = run_jaxgp(row, PYTHONPATH=str(peers.release(RELEASE)))
        clocks = ["first"] if row.once else ["warm", "first"]
        cells["Gain, warm / first"] = " / ".join(f"{before[k] / ours[k]:.1f}×" for k in clocks)
        cells["Difference"], equal = closeness(row, ours["values"], before["values"])
        notes.append(before["note"] and f"before, {before['note']}")
    if row.settings:
        peer = fastest_peer(row)
        cells |= {"Peer": f"{peer['warm']:.3g} s", "Ratio": f"{peer['warm'] / ours['warm']:.1f}×"}
        cells["Difference"], agrees = agreement(row, ours["values"], peer["values"])
        equal &= agrees
        notes.append(
            peer["setting"] + f", on the {peer['device']}" * (peer["device"] != ours["device"])
        )
    sides = [side for side in (ours, peer) if side]
    if not row.once:
        cells["First call, jaxgp / peer"] = " / ".join(f"{s['first']:.1f}" for s in sides) + " s"
    cells |= {
        "Targets": targets(row, ours, peer, before),
        "Compilations": " from ".join(str(s["compilations"]) for s in (ours, before) if s),
        "Peak GB, jaxgp / peer": " / ".join(f"{side['peak'] / 1e9:.1f}" for side in sides),
        "Notes": "; ".join(filter(None, [*notes, "" if equal else "NOT EQUAL"])),
    }
    return [cells.get(name) or "–" for name in COLUMNS], equal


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
        cells, equal = measure(dataclasses.replace(row, settings=settings), alone=arguments.no_peer)
        all_equal &= equal
        print("| " + " | ".join(cells) + " |", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
