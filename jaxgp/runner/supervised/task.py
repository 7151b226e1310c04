"""Fit each method, score it, save the best, and write the run's files."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

import jaxgp
from jaxgp.errors import BudgetError, JaxgpError, NumericalError
from jaxgp.runner.folder import Run
from jaxgp.runner.supervised import figures
from jaxgp.runner.supervised.chosen import Chosen, inducing_points, table_of
from jaxgp.runner.supervised.config import Config, Method
from jaxgp.runner.supervised.encoding import ENCODING_FILE, FILLED, POSTERIOR_FILE, Forecast
from jaxgp.runner.supervised.fitting import fit_kernel, fit_network, require_room
from jaxgp.runner.supervised.scores import baseline, score
from jaxgp.runner.supervised.split import Split, load_split


class Outcome(TypedDict):
    """What is kept of one method: its forecasts of the scored rows and of the curve, and more."""

    forecast: Forecast
    curve: Forecast
    scores: dict[str, float]
    hyperparameters: dict[str, str]


def run_supervised(config: Config, run: Run) -> None:
    """The whole of either task. A method that fails is left out, unless all do."""
    split = load_split(config)
    run.note(_describe(config, split))
    outcomes, failures = dict[str, Outcome](), {}
    chosen: dict[str, Chosen] = {}
    table_fn = functools.cache(lambda: table_of(config, split))
    for method in run.progress(config.chosen_methods, "methods"):
        try:
            if method == "dnn2gp" or not config.tuning.enabled:
                require_room(method, config, split)
                outcome = run.step(f"{method} outcome", _fitted, method, config, split, run)
            else:
                one = chosen[method] = Chosen.of(method, config, table_fn(), split.encoding)
                outcome = _outcome(split, one.forecast, one.log_evidence(), one.hyperparameters())
            outcomes[method] = outcome
        except (BudgetError, NumericalError) as error:
            failures[method] = str(error)  # the error itself would keep its arrays alive
    if not outcomes:
        raise JaxgpError("\n".join(failures.values()))
    for method, failure in failures.items():
        run.note(f"{method} is left out. {failure}")
    if chosen and (count := inducing_points(config, table_fn())):
        run.note(
            f"There are more rows than posterior.kernel_rows, so the kernel GPs are approximations "
            f"on {count:,} inducing points."
        )
    _report(run, split, outcomes, _save_best(run, split, outcomes, chosen))


def _describe(config: Config, split: Split) -> str:
    """What is predicted from what, and how the file was read."""
    train, source = split.train, config.data.name or Path(str(config.data.path)).name
    inputs = split.encoding.layout.inputs
    classes = f" ({len(train.classes)} classes)" if train.classes else ""
    held = f"{len(split.scored):,} are held out" if split.held_out else "none is held out"
    sentences = [
        f"{source}: predicting {', '.join(map(repr, train.targets))}{classes} from {len(inputs)} "
        f"column{'s' * (len(inputs) > 1)}. {len(train):,} rows train the models and {held}.",
        *train.notes,
    ]
    if any(reading.gaps for reading in inputs):
        sentences.append(f"{FILLED}, and marked by a further input.")
    return "\n".join(sentences)


def _fitted(method: Method, config: Config, split: Split, run: Run) -> Outcome:
    """That of a posterior, which waits among the steps until the best is known."""
    posterior, values = (
        fit_network(config, split, run) if method == "dnn2gp" else fit_kernel(method, config, split)
    )
    jaxgp.save(run.step_file(f"{method} posterior"), posterior)
    scale = split.encoding.targets.scale
    # A density over standardised targets becomes one over the originals through the Jacobian.
    evidence = float(posterior.log_evidence()) - len(split.train) * math.fsum(np.log(scale).ravel())
    if isinstance(posterior.likelihood, jaxgp.Gaussian):
        values["noise_variance"] = np.ravel(posterior.likelihood.noise_variance) * scale**2
    return _outcome(split, functools.partial(split.encoding.forecast, posterior), evidence, values)


def _outcome(
    split: Split, forecast_fn: Callable[..., Forecast], evidence: float, values: dict[str, Any]
) -> Outcome:
    # One call for the scored rows and the curve, since each new shape is compiled anew.
    both = forecast_fn(np.concatenate([split.scored.x, figures.curve_inputs(split.train)]))
    forecast = {name: array[: len(split.scored)] for name, array in both.items()}
    return Outcome(
        forecast=forecast,
        curve={name: array[len(split.scored) :] for name, array in both.items()},
        scores=score(forecast, split.scored.y) | {"log_evidence": float(evidence)},
        hyperparameters={k: ", ".join(f"{n:.4g}" for n in np.ravel(v)) for k, v in values.items()},
    )


def _save_best(
    run: Run, split: Split, outcomes: dict[str, Outcome], chosen: dict[str, Chosen]
) -> str:
    """Keep one method for `jaxgp predict`. Scores on training rows would reward overfitting."""
    name, sign = ("nll", 1) if split.held_out else ("log_evidence", -1)
    # `fmin` ranks a NaN last.
    best = min(outcomes, key=lambda one: np.fmin(sign * outcomes[one]["scores"][name], np.inf))
    file, encoding = run.step_file(f"{best} posterior"), split.encoding
    if one := chosen.get(best):
        encoding = one.encoding
        jaxgp.save(file, one.solution.posterior(one.table, encoding.precision))
    run.write(POSTERIOR_FILE, file.read_bytes())
    run.write(ENCODING_FILE, encoding.to_json(best))
    merit = "the lowest nll on the held-out rows" if split.held_out else "the highest evidence"
    run.note(
        f"{best}{f', which has {merit},' * (len(outcomes) > 1)} is saved for jaxgp predict. "
        f"{POSTERIOR_FILE} holds every training row and its target, so share this folder only "
        "with those who may see the data."
    )
    return best


def _report(run: Run, split: Split, outcomes: dict[str, Outcome], best: str) -> None:
    """Write the scores, the figures, the hyperparameters and the predictions."""
    train, data, encoding = split
    scores = {method: outcome["scores"] for method, outcome in outcomes.items()}
    scores["baseline"] = score(baseline(split), data.y)
    for method, values in scores.items():
        run.metrics({method: {k: v for k, v in values.items() if not k.endswith("_se")}})
    rows = "held-out rows" if split.held_out else "training rows, which flatter every method"
    caption = f"Scores on the {rows}, with standard errors (se). The baseline ignores the inputs."
    run.table("scores", [{"method": method} | scores[method] for method in scores], caption)

    results = {method: outcome["forecast"] for method, outcome in outcomes.items()}
    if train.classes is not None:
        figures.draw_confusion(run, data, results)
    elif len(figures.curve_inputs(train)):
        figures.draw_curves(run, train, {name: one["curve"] for name, one in outcomes.items()})
    else:
        figures.draw_parity(run, data, results)
    figures.draw_calibration(run, data, results)

    fitted = [
        {"method": method, "hyperparameter": name.replace("_", " "), "value": value}
        for method, outcome in outcomes.items()
        for name, value in outcome["hyperparameters"].items()
    ]
    caption = "Hyperparameters, layer by layer. The noise is in the target's units, squared."
    run.table("hyperparameters", fitted, caption, show=False)
    cells = {"row": data.rows} | encoding.columns(results.pop(best), data.y)
    for method, result in results.items():
        cells |= {f"{method} {name}": values for name, values in encoding.columns(result).items()}
    caption = f"Predictions of {best}, then of the other methods, by row of the data."
    run.table("predictions", cells, caption, show=False)
