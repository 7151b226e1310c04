"""What the studies share: scores that are kept as they come, and tables of their means."""

import argparse
import json
import math
from pathlib import Path


def parser_for(name, doc):
    """A command line with `--out`."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs") / name)
    return parser


def kept(path, score_fn):
    """`score_fn()`, or what it gave before."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(score_fn()))
        draft.replace(path)
    return json.loads(path.read_text())


def summary(values):
    """Mean ± standard error, both to the error's second digit."""
    error = values.sem()
    if not error > 0:  # one split, or all alike
        return f"{values.mean():.3g}"
    digits = max(0, 1 - math.floor(math.log10(error)))
    return f"{values.mean():.{digits}f} ± {error:.{digits}f}"


def table(scores, by, columns):
    """Markdown, with a row for each group of a data frame and a `summary` of each column."""
    lines = [[*by, *columns], ["---"] * (len(by) + len(columns))]
    for names, rows in scores.groupby(list(by), sort=False):
        lines.append([*names, *(summary(rows[column]) for column in columns)])
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)
