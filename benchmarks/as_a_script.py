"""The rows that time a whole process: a short script or the command, imports included."""

import contextlib
import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
from rows import Row

HERE = Path(__file__).resolve().parent
WRITE_TABLES = """
from sklearn.datasets import load_wine
table = load_wine(as_frame=True).frame
table.to_csv("wine.csv", index=False)
table.iloc[:, :-1] = table.iloc[:, :-1] ** 0.5
table.to_csv("other.csv", index=False)
"""
ESTIMATOR = """
import numpy as np
from jaxgp.estimators import NeuralGPClassifier, NeuralGPRegressor

def fit(task, rows, columns):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + rng.normal(0, 0.2, rows)
    if task == "regressor":
        return NeuralGPRegressor().fit(x, y)
    return NeuralGPClassifier().fit(x, np.digitize(y, [-0.5, 0.5]))
"""


def script(code: str) -> measure.Work:
    names = {}

    def run():
        measure.count_compilations()
        exec(code, names)

    return measure.Work(run, lambda _: {"variance": names["prediction"].variance})


def estimator(call: str, task: str) -> measure.Work:
    """A first fit with its imports, or a later one of another size. The classes are three."""
    names = {}

    def first():
        exec(ESTIMATOR, names)
        return names["fit"](task, 500, 10)

    if call == "first":
        return measure.Work(first, lambda _: {})
    first()
    return measure.Work(lambda: names["fit"](task, 430, 14), lambda _: {})


def command(table: str) -> list[str]:
    Path(f"{table}.toml").write_text(f'task = "classification"\n[data]\npath = "{table}.csv"\n')
    return ["jaxgp", "run", f"{table}.toml", "--out", table]


def wine(*, again: bool) -> measure.Work:
    subprocess.run([sys.executable, "-c", WRITE_TABLES], check=True)
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
    cli = importlib.import_module("jaxgp.runner.cli")
    cli.keep_compiled_code()  # before the count imports JAX
    if again:
        subprocess.run([sys.executable, "-m", *command("other")], check=True, capture_output=True)

    def run():
        measure.count_compilations()
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main(command("wine")[1:]):
                sys.exit("The run failed.")

    return measure.Work(run, lambda _: {})


def prepare(row: Row) -> measure.Work:
    if row.name == "readme":
        text = (HERE.parent / "README.md").read_text("utf-8")
        return script(re.findall("```python\n(.*?)```", text, re.DOTALL)[0])
    if row.name == "three-gps":
        return script((HERE / "three_gps.py").read_text("utf-8"))
    if row.name.startswith("estimator"):
        return estimator(*row.name.split("-")[1:])
    return wine(again=row.name == "wine-again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        measure.main(prepare)
