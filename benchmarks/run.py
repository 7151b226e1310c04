"""Run each fixed row in jaxgp and in its peer, and print a Markdown table.

    python benchmarks/run.py                 # every row
    python benchmarks/run.py tanh conv       # the rows whose names contain a word
    python benchmarks/run.py --quick         # only the peer's first setting
    python benchmarks/run.py --search lenet  # many more of them, as a new machine needs
    python benchmarks/run.py --no-peer tanh  # jaxgp alone
    python benchmarks/run.py --against OLD   # jaxgp beside the one in another checkout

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
from rows import PRETRAINED, ROWS, Row, neighbours

HERE = Path(__file__).resolve().parent
COLUMNS = (
    "Row", "jaxgp", "Peer", "Ratio", "First call, jaxgp / peer", "Target",
    "Compilations", "Peak GB, jaxgp / peer", "Product rate", "Difference", "Notes",
)  # fmt: skip
COMPARED = (
    "Row", "Warm, this / other", "Times faster", "First call, this / other", "Times faster",
    "Compilations", "Difference",
)  # fmt: skip


def worker(python: str | Path, script: str, *arguments: object, **environment: str):
    return json.loads(output(python, script, *arguments, **environment)[-1])


def output(python: str | Path, script: str, *arguments: object, **environment: str) -> list[str]:
    command = [str(python), str(HERE / script), *map(str, arguments)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"} | environment
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        raise ChildProcessError(
            f"{' '.join(command)} gave status {done.returncode}:\n{done.stderr}"
        )
    return done.stdout.splitlines()


@functools.cache
def matmul_rate(dtype: str) -> float:
    return worker(sys.executable, "matmul_rate.py", dtype)


def run_peer(row: Row, setting: dict) -> dict:
    options = {name: value for name, value in setting.items() if name != "peer"}
    script = f"with_{setting['peer'].replace('-', '_')}.py"
    python = sys.executable if setting["peer"] == "sampling" else peers.install(setting["peer"])
    run = worker(python, script, row.name, json.dumps(options))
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


def targets(row: Row, ours: dict, peer: dict) -> str:
    """The ratios to the peer that the row aims for, with a mark on each that it falls short of."""
    aims = {"": (row.target, "warm"), "first call ": (row.first_target, "first")}
    return ", ".join(
        f"{name}{aim}×" + " (missed)" * (peer[clock] / ours[clock] < aim)
        for name, (aim, clock) in aims.items()
        if aim
    )


def compare(row: Row, other: Path, rounds: int) -> tuple[list[str], bool]:
    """The row's cells for this checkout beside another, and whether their results agree.

    They take turns to go first, so that a machine whose speed drifts favours neither.
    """
    trees = [HERE.parent, other.resolve()]
    runs = [[], []]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            runs[side].append(run_jaxgp(row, PYTHONPATH=str(trees[side])))
    cells = [row.name]
    for clock in ("warm", "first"):
        ours, theirs = (min(run[clock] for run in side) for side in runs)
        cells += [f"{ours:.3g} / {theirs:.3g} s", f"{theirs / ours:.2f}×"]
    difference, equal = closeness(row, runs[0][0]["values"], runs[1][0]["values"])
    counts = " / ".join(str(side[0]["compilations"]) for side in runs)
    return [*cells, counts, (difference or "–") + "; NOT EQUAL" * (not equal)], equal


def measure(row: Row) -> tuple[list[str], bool]:
    """The row's cells, and whether its results agree."""
    ours, peer, equal = run_jaxgp(row), None, True
    cells, notes = {"Row": row.name, "jaxgp": f"{ours['warm']:.3g} s"}, [ours["note"]]
    if row.seconds:
        cells["Target"] = f"{row.seconds} s" + " (missed)" * (ours["warm"] > row.seconds)
    if operations := product_operations(row):
        cells["Product rate"] = f"{operations / ours['warm'] / matmul_rate(row.dtype):.0%}"
    if row.settings:
        peer = fastest_peer(row)
        cells |= {"Peer": f"{peer['warm']:.3g} s", "Ratio": f"{peer['warm'] / ours['warm']:.1f}×"}
        cells["Difference"], equal = agreement(row, ours["values"], peer["values"])
        cells["Target"] = targets(row, ours, peer)
        notes.append(peer["note"])
        notes.append(
            peer["setting"] + f", on the {peer['device']}" * (peer["device"] != ours["device"])
        )
    sides = [side for side in (ours, peer) if side]
    if not row.once:
        cells["First call, jaxgp / peer"] = " / ".join(f"{s['first']:.1f}" for s in sides) + " s"
    cells |= {
        "Compilations": str(ours["compilations"]),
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
    parser.add_argument("--against", type=Path, help="a folder that holds another `jaxgp/`")
    parser.add_argument("--rounds", type=int, default=2, help="how often --against runs each")
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "jaxgp" / "__init__.py").exists():
        parser.error(f"{arguments.against} holds no package jaxgp")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for word in arguments.words:
        if not any(word in row.name for row in ROWS):
            parser.error(f"no row is named like {word!r}: {', '.join(row.name for row in ROWS)}")
    rows = [row for row in ROWS if any(word in row.name for word in arguments.words or [""])]
    if not importlib.util.find_spec("torchax") and any(row.network in PRETRAINED for row in rows):
        print("The pretrained models are left out: they need the extra `torch`.", file=sys.stderr)
        rows = [row for row in rows if row.network not in PRETRAINED]

    columns = COMPARED if arguments.against else COLUMNS
    for dtype in [] if arguments.against else sorted({row.dtype for row in rows}):
        print(f"Matrix products in {dtype}: {matmul_rate(dtype) / 1e9:.0f} GFLOP/s.")
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    all_equal, tried = True, 0 if arguments.no_peer else 1 if arguments.quick else None
    for row in rows:
        settings = row.settings[:tried]
        settings = neighbours(row, settings) if arguments.search else settings
        if arguments.against:
            cells, equal = compare(row, arguments.against, arguments.rounds)
        else:
            cells, equal = measure(dataclasses.replace(row, settings=settings))
        all_equal &= equal
        print("| " + " | ".join(cells) + " |", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
