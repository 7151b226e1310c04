"""The command line. Each command imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxgp.errors import JaxgpError


def _run(arguments: argparse.Namespace) -> None:
    from jaxgp.runner.execute import run_config

    folder = run_config(
        arguments.config, arguments.out, arguments.set, overwrite=arguments.overwrite
    )
    print(f"Results are in {folder}; open {folder / 'report.html'}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxgp")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="run the experiment in a config")
    run.add_argument("config", type=Path, metavar="CONFIG.toml")
    run.add_argument("--out", type=Path, metavar="DIR")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    run.add_argument("--overwrite", action="store_true")
    run.set_defaults(command=_run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (JaxgpError, OSError) as error:
        print(f"jaxgp: error: {error}", file=sys.stderr)
        return 1
    return 0
