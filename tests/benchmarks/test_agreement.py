"""The benchmark's check that both sides computed the same thing can fail."""

import importlib
from pathlib import Path

import pytest

OURS = {"evidence": -100.0, "mean": [[1.0], [2.0]], "variance": [[0.5], [0.25]]}


@pytest.mark.parametrize(
    ("name", "peer", "equal"),
    [
        ("minilm-kronecker-fit", {"evidence": -100.001}, True),
        ("minilm-kronecker-fit", {"evidence": -100.1}, False),
        ("minilm-kronecker-fit", {"evidence": float("nan")}, False),
        ("minilm-kronecker-predict", {"mean": [1.0, 2.0], "variance": [0.5, 0.26]}, False),
        ("full", {"mean": [1.0, 2.0], "variance": [0.5, 0.26]}, True),
        ("finite-width", {"evidence": -110.0}, True),
        ("finite-width", {"evidence": -200.0}, False),
        ("full", {"mean": [1.0, 2.01], "variance": [0.5, 0.25]}, False),
    ],
)
def test_agreement(monkeypatch, name, peer, equal):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    (row,) = (row for row in importlib.import_module("rows").ROWS if row.name == name)
    assert importlib.import_module("agreement").agreement(row, OURS, peer)[1] == equal


def test_a_worker_draws_the_same_shapes_from_their_names(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    drawn = importlib.import_module("drawn")
    for kind in drawn.KINDS:
        rows = drawn.drawn(kind, 5)
        assert [drawn.named(row.name) for row in rows] == rows
        assert {row.n for row in rows} != {row.n for row in drawn.drawn(kind, 6)}
        assert sorted(row.dtype for row in rows) == ["float32"] * 3 + ["float64"] * 3
    for row in drawn.drawn("limits", 5):
        batch = row.settings[-1]["batch"]
        assert row.n % batch == row.m % batch == 0
        assert row.n != row.m


def test_two_checkouts_take_turns_and_each_keeps_its_best_time(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    run, order = importlib.import_module("run"), []

    def measured(row, **environment):
        order.append(environment["PYTHONPATH"] == str(tmp_path.resolve()))
        seconds = [4, 3, 6, 2][len(order) - 1]
        return {"warm": seconds, "first": 10 * seconds, "compilations": 1, "values": OURS}

    monkeypatch.setattr(run, "run_jaxgp", measured)
    cells, equal = run.compare(run.ROWS[0], tmp_path, rounds=2)
    assert order == [False, True, True, False]
    assert cells[1:5] == ["2 / 3 s", "1.50×", "20 / 30 s", "1.50×"]
    assert equal
