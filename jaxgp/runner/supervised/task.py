"""Fit each method, score it, save the best, and write the run's files."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

import jaxgp
from jaxgp.errors import BudgetError, InputError, NumericalError
from jaxgp.files import write_whole
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jnp
from jaxgp.runner.supervised import scores
from jaxgp.runner.supervised.config import Method, Supervised
from jaxgp.runner.supervised.forecast import columns, forecast
from jaxgp.runner.supervised.kernels import fit_kernel
from jaxgp.runner.supervised.network import fit_network
from jaxgp.runner.supervised.predict import ENCODING_FILE, POSTERIOR_FILE
from jaxgp.runner.supervised.problem import Observed, Problem, load_problem
from jaxgp.runner.tables import Table


def run_supervised(config: Supervised, run: Run, noise_variance: float | None = None) -> None:
    """The whole of either task."""
    problem = load_problem(config.data, config.seed, classification=config.task == "classification")
    methods = _affordable(config, problem)
    run.note(_describe(config, problem, methods))
    outcomes, failures = {}, {}
    for method in run.progress(methods, "methods"):
        evaluate_fn = functools.partial(_evaluate, method, config, problem, run, noise_variance)
        try:
            outcomes[method] = run.step(f"{method} outcome", evaluate_fn)
        except (BudgetError, NumericalError) as error:
            failures[method] = error.with_traceback(None)  # which would keep its arrays alive
    if not outcomes:
        raise failures[methods[0]]
    for method, failure in failures.items():
        run.note(f"{method} is left out. {failure}")
    _report(run, problem, outcomes, _save_best(run, problem, outcomes))


def _affordable(config: Supervised, problem: Problem) -> list[Method]:
    size = len(problem.train) * (problem.encoding.outputs if problem.encoding.classes else 1)
    if size <= config.posterior.kernel_rows:
        return config.methods
    if "dnn2gp" not in config.methods:
        raise InputError(
            f"{config.methods[0]} needs a kernel matrix of {size:,} rows, but "
            f"posterior.kernel_rows is {config.posterior.kernel_rows:,}. Raise that, lower "
            "data.train_rows, or use dnn2gp."
        )
    return ["dnn2gp"]


def _describe(config: Supervised, problem: Problem, methods: list[Method]) -> str:
    train, source = problem.train, config.data.name or Path(str(config.data.path)).name
    inputs = len(problem.encoding.layout.inputs)
    classes = f" ({len(train.classes)} classes)" if train.classes else ""
    held = f"{len(problem.scored):,} are held out" if problem.held_out else "none is held out"
    sentences = [
        f"{source}: predicting {', '.join(map(repr, train.targets))}{classes} from {inputs} "
        f"column{'s' * (inputs > 1)}. {len(train):,} rows train the models and {held}.",
        *train.notes,
    ]
    if skipped := [method for method in config.methods if method not in methods]:
        sentences.append(f"Left out as larger than posterior.kernel_rows: {', '.join(skipped)}.")
    return "\n".join(sentences)


def _evaluate(
    method: Method, config: Supervised, problem: Problem, run: Run, noise_variance: float | None
) -> dict[str, Any]:
    """Fit and predict. The posterior waits among the steps until the best is known."""
    encoding, dtype = problem.encoding, jnp.result_type(float).name
    data = Observed.of(problem, dtype, noise_variance, config.tuning.enabled)
    model = config.model.build(encoding.outputs)
    if method == "dnn2gp":
        posterior = fit_network(model, data, config, run)
    else:
        posterior = fit_kernel(method, model, data, config)
    jaxgp.save(run.step_file(f"{method} posterior"), posterior)
    # One call for the scored rows and the curve, since each new shape is compiled anew.
    grid, count = scores.curve_inputs(problem), len(problem.scored)
    x = problem.scored.x if grid is None else np.concatenate([problem.scored.x, grid])
    result = forecast(posterior, encoding, x, dtype)
    # A density over standardised targets becomes one over the originals through the Jacobian.
    stretch = len(problem.train) * math.fsum(np.log(encoding.targets.scale).ravel())
    return {
        "forecast": {name: values[:count] for name, values in result.items()},
        "curve": {name: values[count:] for name, values in result.items()},
        "log_evidence": float(posterior.log_evidence()) - stretch,
        "hyperparameters": _hyperparameters(posterior, encoding.targets.scale),
    }


def _hyperparameters(posterior: Any, scale: np.ndarray) -> dict[str, str]:
    """The fitted values as text. The noise is in the user's units, and the rest in the model's."""
    names = ("prior_precision", "weight_variance", "bias_variance", "lengthscale", "variance")
    values: dict[str, Any] = {name: getattr(posterior.kernel, name, None) for name in names}
    if isinstance(values["prior_precision"], dict):
        layers = values.pop("prior_precision")["params"]
        layers = [layers[f"Dense_{at}"] for at in range(len(layers))]
        values["weight precision"] = [layer["kernel"] for layer in layers]
        values["bias precision"] = [layer["bias"] for layer in layers]
    if (noise := getattr(posterior.likelihood, "noise_variance", None)) is not None:
        values["noise_variance"] = np.ravel(noise) * scale**2
    return {
        name.replace("_", " "): ", ".join(f"{number:.4g}" for number in np.ravel(value))
        for name, value in values.items()
        if value is not None
    }


def _save_best(run: Run, problem: Problem, outcomes: dict[Method, dict[str, Any]]) -> Method:
    """Keep one method for `jaxgp predict`. Scores on training rows would reward overfitting."""

    def loss(method: Method) -> float:
        if problem.held_out:
            value = scores.score(outcomes[method]["forecast"], problem.scored.y)["nll"]
        else:
            value = -outcomes[method]["log_evidence"]
        return math.inf if math.isnan(value) else value

    best, precision = min(outcomes, key=loss), jnp.result_type(float).name
    write_whole(run.file(POSTERIOR_FILE), run.step_file(f"{best} posterior").read_bytes())
    write_whole(run.file(ENCODING_FILE), problem.encoding.to_json(method=best, precision=precision))
    merit = "the lowest nll on the held-out rows" if problem.held_out else "the highest evidence"
    run.note(
        f"{best}{f', which has {merit},' * (len(outcomes) > 1)} is saved for jaxgp predict. "
        f"{POSTERIOR_FILE} holds every training row and its target, so share this folder only "
        "with those who may see the data."
    )
    return best


def _report(
    run: Run, problem: Problem, outcomes: dict[Method, dict[str, Any]], best: Method
) -> None:
    data, encoding = problem.scored, problem.encoding
    results: dict[str, Any] = {method: outcome["forecast"] for method, outcome in outcomes.items()}
    metrics: dict[str, Any] = {
        method: scores.score(results[method], data.y) | {"log_evidence": outcome["log_evidence"]}
        for method, outcome in outcomes.items()
    }
    metrics["baseline"] = scores.score(scores.baseline(problem), data.y)
    run.metrics(metrics)
    rows = "held-out rows" if problem.held_out else "training rows, which flatter every method"
    records: list[dict[str, Any]] = []
    for method, result in (results | {"baseline": scores.baseline(problem)}).items():
        errors = scores.standard_errors(result, data.y)
        records.append({"method": method})
        for name, value in metrics[method].items():
            records[-1] |= {name: value} | ({f"{name}_se": errors[name]} if name in errors else {})
    caption = f"Scores on the {rows}, with standard errors (se). The baseline ignores the inputs."
    run.table("scores", records, caption)
    if encoding.classes is not None:
        scores.draw_confusion(run, data, results)
    elif scores.curve_inputs(problem) is None:
        scores.draw_parity(run, data, results)
    else:
        scores.draw_curves(run, problem, {name: one["curve"] for name, one in outcomes.items()})
    scores.draw_calibration(run, data, results)
    fitted = [
        {"method": method, "hyperparameter": name, "value": value}
        for method, outcome in outcomes.items()
        for name, value in outcome["hyperparameters"].items()
    ]
    caption = "Hyperparameters, layer by layer. The noise is in the target's units, squared."
    run.table("hyperparameters", fitted, caption, show=False)
    cells = {"row": data.rows} | columns(results[best], encoding, data.y)
    for method in (method for method in results if method != best):
        cells |= {f"{method} {k}": v for k, v in columns(results[method], encoding).items()}
    caption = f"Predictions of {best}, then of the other methods, by row of the data."
    run.table("predictions", Table.from_columns(cells), caption, show=False)
