"""`python -m jaxgp` is the `jaxgp` command."""

import sys

from jaxgp.runner.cli import main

if __name__ == "__main__":
    sys.exit(main())
