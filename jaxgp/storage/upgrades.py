"""The header of an earlier format as one of the current format. Arrays never change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Outline = dict[str, Any]


def upgraded(header: Outline, version: int) -> Outline:
    """`header`, taken through the step from each format to the next."""
    for step_fn in _STEPS[version - 1 :]:
        header = _rewritten(header, step_fn)
    return header


def _rewritten(outline: Any, step_fn: Callable[[str, Outline], tuple[str, Outline]]) -> Any:
    """The outline with `step_fn(name, fields)` applied to each instance, innermost first."""
    if isinstance(outline, list):
        return [_rewritten(item, step_fn) for item in outline]
    if not isinstance(outline, dict):
        return outline
    outline = {key: _rewritten(item, step_fn) for key, item in outline.items()}
    return (
        _instance(*step_fn(outline["class"], outline["fields"])) if "class" in outline else outline
    )


def _instance(name: str, fields: Outline) -> Outline:
    return {"class": name, "fields": fields}


_SOLVERS = {
    "exact_posterior": "dense_solver",
    "blocked_posterior": "blocked_solver",
    "iterative_posterior": "iterative_solver",
    "sparse_posterior": "inducing_solver",
}


def _from_1(name: str, old: Outline) -> tuple[str, Outline]:
    """Format 1 has a GP posterior for each method, and format 2 one that holds a solver.

    A limit's list of layers becomes the model of its architecture, and the roots of a network's
    function-space system become the outputs of its anchors.
    """
    if name == "limit_architecture":
        return "architecture", {"model": _instance(name, old)}
    if name == "function_curvature":
        system = old["system"]["fields"]
        view = _instance("view", {"x": old["anchors"], "outputs": system["root"]})
        anchors = {"tuple": [_instance("anchors", {"view": view})]}
        return name, {"anchors": anchors, "factor": system["factor"]}
    if name not in _SOLVERS:
        return "options" if name == "curvature_options" else name, old
    solver = {key: old[key] for key in ("system", "coefficients", "evidence", "ok")}
    if name == "sparse_posterior":
        data = old["data"]
        solver |= {"inputs": old["anchors"], "whitened": old["whitened"]}
    else:
        data = _instance(
            "batch", {"x": old["anchors"], "y": old["y"], "likelihood": old["likelihood"]}
        )
        solver["jitter"] = old["jitter"]
    if name == "iterative_posterior":
        solver |= {"options": old["system"]["fields"]["options"], "ending": old["convergence"]}
    kept = {key: old[key] for key in ("kernel", "likelihood", "ok", "example", "output_shape")}
    return "gp_posterior", kept | {"data": data, "solver": _instance(_SOLVERS[name], solver)}


def _from_2(name: str, old: Outline) -> tuple[str, Outline]:
    """Limits and Monte Carlo kernels keep the rules for roles that they were fitted under."""
    drawn = name in ("architecture", "monte_carlo_kernel")
    return name, old | {"rules": _instance("format_2_rules", {})} if drawn else old


_STEPS = [_from_1, _from_2]
