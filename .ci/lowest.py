"""Print pip constraints that pin every dependency to its lower bound. One that has none fails."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if not (bound := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
        sys.exit(f"{requirement} has no lower bound.")
    print(f"{bound[1]}=={bound[2]}")
