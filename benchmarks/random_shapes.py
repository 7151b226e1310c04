"""Run each kind of work on random shapes, in jaxgp and in its peer, and print Markdown tables.

    python benchmarks/random_shapes.py --seed 2            # everything
    python benchmarks/random_shapes.py limits fits-3       # a kind, or one shape of it
    python benchmarks/random_shapes.py memory              # at ten times the usual sizes
    python benchmarks/random_shapes.py --keep peers.json   # measure each peer only once

Warm calls of one kind share a process. The exit status is 1 if results differ, or if memory grows
too fast. `drawn.py` has the ranges.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import peers
from agreement import agreement
from drawn import KINDS, USUAL, data_bytes, described, drawn, tenfold
from rows import Row
from run import output

PLAIN, JITTED, COLD = "plain call", "inside `jit`", "new process"
TITLES = {
    "limits": "ReLU NNGP and NTK",
    "gradients": "Their gradients",
    "kernels": "DNN2GP kernels",
    "fits": "Kronecker and diagonal fits",
    "predictions": "Their predictions",
}
#: How each kind is called, and the geometric mean and the worst ratio that it then aims for.
TARGETS = {
    "limits": {PLAIN: (10, 4), JITTED: (10, 4)},
    "gradients": {JITTED: (3, 1.5)},
    "kernels": {PLAIN: (3, 1.3), JITTED: (3, 1.3)},
    "fits": {PLAIN: (2, 1.2), COLD: (1, 0.7)},
    "predictions": {PLAIN: None, JITTED: None},
}
SLACK = 2**28  #: bytes by which memory may outgrow the data: a quarter of the default budget


def in_one_process(jobs: list[tuple[Row, dict]]) -> list[dict]:
    """The figures of each row at its setting, which names the peer if it is not jaxgp's."""
    side = jobs[0][1].get("peer", "jaxgp")
    python, arguments = sys.executable if side == "jaxgp" else peers.install(side), []
    for row, setting in jobs:
        arguments += [row.name, json.dumps({k: v for k, v in setting.items() if k != "peer"})]
    start, lines = time.time(), output(python, f"with_{side.replace('-', '_')}.py", *arguments)
    runs = [json.loads(line) for line in lines if line.startswith("{")]
    return [
        run | {"setting": setting, "cold": run["finished"] - start}
        for run, (_, setting) in zip(runs, jobs, strict=True)
    ]


def fastest_peers(rows: list[Row], cold: bool) -> dict[str, dict]:
    """By name, each row's run at its best setting; if `cold`, with that in a new process too."""
    jobs, best = [(row, setting) for row in rows for setting in row.settings], {}
    runs = in_one_process(jobs) if jobs else []
    for row in rows:
        own = [run for run, job in zip(runs, jobs, strict=True) if job[0] is row]
        best[row.name] = run = min(own, key=lambda run: run["warm"])
        if cold:
            run["cold"] = in_one_process([(row, run["setting"] | {"once": True})])[0]["cold"]
    return best


def ours(rows: list[Row], calls: list[str]) -> dict[tuple[str, str], dict]:
    """jaxgp's runs, by the row's name and how it is called."""
    if COLD in calls:
        runs = {row.name: in_one_process([(row, {})])[0] for row in rows}
        return {(name, call): run for name, run in runs.items() for call in calls}
    runs = in_one_process([(row, {"jit": call == JITTED}) for row in rows for call in calls])
    return dict(zip([(row.name, call) for row in rows for call in calls], runs, strict=True))


def summary(kind: str, call: str, ratios: list[float]) -> list[str]:
    found, aims = (statistics.geometric_mean(ratios), min(ratios)), TARGETS[kind][call]
    pairs = zip(aims or (), found, strict=False)
    marked = [f"{aim}×" + " (missed)" * (ratio < aim) for aim, ratio in pairs]
    return [TITLES[kind], call, *(f"{ratio:.2f}×" for ratio in found), ", ".join(marked) or "–"]


def line(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def speed(chosen: dict[str, list[Row]], keep: Path | None) -> bool:
    """Print a line for each shape and then the summary. Returns whether all results agree."""
    known = json.loads(keep.read_text()) if keep and keep.exists() else {}
    ratios, all_equal = defaultdict(list), True
    header("Row", "Shape", "Call", "jaxgp", "Peer", "Ratio", "Difference", "Peer's setting")
    for kind, rows in chosen.items():
        calls = list(TARGETS[kind])
        known |= fastest_peers([row for row in rows if row.name not in known], COLD in calls)
        if keep:
            keep.write_text(json.dumps(known))
        runs = ours(rows, calls)
        for row, call in ((row, call) for row in rows for call in calls):
            run, peer = runs[row.name, call], known[row.name]
            times = [side["cold" if call == COLD else "warm"] for side in (run, peer)]
            difference, equal = agreement(row, run["values"], peer["values"])
            all_equal &= equal
            ratios[kind, call].append(ratio := times[1] / times[0])
            setting = ", ".join(f"{k} {v}" for k, v in peer["setting"].items() if k != "peer")
            line(
                row.name, described(row), call, *(f"{seconds:.3g} s" for seconds in times),
                f"{ratio:.2f}×", difference + "; NOT EQUAL" * (not equal), setting,
            )  # fmt: skip
    header("Work", "Call", "Geometric mean", "Worst", "Targets")
    for (kind, call), found in ratios.items():
        line(*summary(kind, call, found))
    return all_equal


def memory() -> bool:
    """Print how the peak grows at ten times the points. Returns whether the data explain that."""
    header("Work", "Ten times this", "Peak grows by", "Arguments and result grow by")
    all_kept = True
    for row in USUAL:
        small, large = in_one_process([(one, {"once": True}) for one in (row, tenfold(row))])
        growth, data = large["peak"] - small["peak"], data_bytes(tenfold(row)) - data_bytes(row)
        all_kept &= (kept := growth <= data + SLACK)
        peak = f"{growth / 1e6:.0f} MB" + " (too fast)" * (not kept)
        line(TITLES[row.name], described(row), peak, f"{data / 1e6:.0f} MB")
    return all_kept


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="run only these kinds or shapes, or `memory`")
    parser.add_argument("--seed", type=int, default=0, help="which draws the shapes")
    parser.add_argument("--keep", type=Path, help="a file that the peers' figures are kept in")
    arguments = parser.parse_args()
    if arguments.seed < 0:
        parser.error("--seed must not be negative")
    words, chosen = arguments.words or [*KINDS, "memory"], defaultdict(list)
    unknown = set(words) - {"memory"}
    for kind in KINDS:
        for k, row in enumerate(drawn(kind, arguments.seed)):
            if found := {kind, f"{kind}-{k}"} & set(words):
                chosen[kind].append(row)
                unknown -= found
    if unknown:
        parser.error(f"{min(unknown)!r} is not one of {', '.join(KINDS)} or memory, nor a shape")
    equal = not chosen or speed(chosen, arguments.keep)
    kept = "memory" not in words or memory()
    return 0 if equal and kept else 1


if __name__ == "__main__":
    sys.exit(main())
