"""`error_bars`, the likelihoods and `conformal`, on networks that plain AdamW has trained.

    python experiments/as_trained.py STUDY [--out DIR] [--splits 5]

The studies are `sets` and `ranges`, on six regression sets; and `noise`, `outliers` and
`conformal`, on made-up data. All run in float32. Finished splits are kept in DIR.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from plain_training import Net, squared_error, train
from scoring import kept, parser_for, table

import jaxgp
from jaxgp import metrics
from jaxgp.data import Standardizer, load_dataset

SETS = ("yacht", "energy", "concrete", "wine-quality-red", "kin8nm", "power-plant")
MEMBERS, ROWS, TEST_ROWS, LEVEL = 5, 1000, 5000, 0.9


def stopped_early(x, y, seed, model=Net(), loss_fn=squared_error):  # noqa: B008
    """The network's function and weights, its training rows, and the tenth that stopped it."""
    stopping, rest = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) // 10])
    data, held_out = (x[rest], y[rest]), (x[stopping], y[stopping])
    return model.apply, train(model, loss_fn, jax.random.key(seed), data, held_out), data, held_out


def plain(apply_fn, params, held_out, new):
    """The network alone, with the noise variance that suits the held-out rows best."""
    noise = np.mean((apply_fn(params, held_out[0]) - held_out[1]) ** 2)
    return jaxgp.Prediction.certain(apply_fn(params, new), jaxgp.Gaussian(noise))


def compared(train_part, test_part, seed):
    """NLLs in the target's own units, and coverages in percent."""
    inputs, target = Standardizer.fit(train_part.x), Standardizer.fit(train_part.y)
    (x, y), (new, truth) = (
        (np.float32(inputs.apply(part.x)), np.float32(target.apply(part.y))[:, None])
        for part in (train_part, test_part)
    )
    apply_fn, params, data, held_out = stopped_early(x, y, seed)
    posterior = jaxgp.error_bars(apply_fn, params, *data, held_out=held_out)
    ours, factor = posterior.predict(new), posterior.calibration.variance
    both = {
        "plain": plain(apply_fn, params, held_out, new),
        "error_bars": ours,
        "no held_out": jaxgp.Prediction(ours.mean, ours.variance / factor, ours.likelihood),
    }
    nlls = {
        name: float(metrics.nll(one, truth) + np.log(target.scale)) for name, one in both.items()
    }
    return (
        {f"NLL, {name}": nll for name, nll in nlls.items()}
        | {"Difference": nlls["error_bars"] - nlls["plain"]}
        | {f"Coverage, {k}": 100 * float(metrics.coverage(one, truth)) for k, one in both.items()}
    )


def sets(name, split):
    return compared(*(load_dataset(name, part, split=split) for part in ("train", "test")), split)


def ranges(name, split):
    """The test rows are the highest tenth, or the lowest, of one of the most telling inputs."""
    data = load_dataset(name)
    relevance = [abs(np.corrcoef(column, data.y)[0, 1]) for column in data.x.T]
    column = data.x[:, np.argsort(relevance)[-1 - split // 2]] * (-1) ** split
    rest, last = np.split(np.argsort(column, kind="stable"), [round(0.9 * len(data))])
    return compared(data.take(rest), data.take(last), split)


def made_up(seed, rows, noise):
    """x, y and the curve. The noise is "varying", has "outliers", or is "heavy" and varying."""
    rng = np.random.default_rng([seed, rows])
    x = rng.uniform(-2, 2, (rows, 2))
    curve, size = np.sin(2 * x[:, :1]) + x[:, 1:] / 2, 0.2 * np.exp(x[:, :1] * 0.8)
    normal, gross = rng.normal(size=(rows, 1)), rng.uniform(size=(rows, 1)) < 0.05
    errors = {
        "varying": size * normal,
        "outliers": np.where(gross, 3, 0.1) * normal,
        "heavy": size * rng.standard_t(3, (rows, 1)),
    }
    return np.float32(x), np.float32(curve + errors[noise]), curve


def gaussian_loss(f, y):
    return (f[:, :1] - y) ** 2 * jnp.exp(-f[:, 1:]) + f[:, 1:]


def student_loss(f, y):
    return jnp.log1p((f - y) ** 2 / (4 * 0.2**2))


def with_head(x, y, seed):
    return stopped_early(x, y, seed, Net(outputs=2), gaussian_loss)


def noise(_, seed):
    """NLLs where the noise's deviation varies 25-fold."""
    (x, y, _), (new, truth, _) = (made_up(seed, rows, "varying") for rows in (ROWS, TEST_ROWS))
    likelihood = jaxgp.Heteroscedastic()
    members = [with_head(x, y, MEMBERS * seed + k) for k in range(MEMBERS)]
    outputs = jnp.stack([apply_fn(params, new) for apply_fn, params, *_ in members])
    (head_fn, head, rows, _), (apply_fn, params, data, _) = members[0], stopped_early(x, y, seed)
    predictions = {
        "Constant noise": jaxgp.error_bars(apply_fn, params, *data).predict(new),
        "Variance head": jaxgp.Prediction.certain(outputs[0], likelihood),
        "With error_bars": jaxgp.error_bars(head_fn, head, *rows, likelihood).predict(new),
        "Ensemble of five": jaxgp.SampledPrediction(outputs, likelihood),
    }
    nlls = {name: float(metrics.nll(one, truth)) for name, one in predictions.items()}
    return nlls | {"Difference": nlls["With error_bars"] - nlls["Ensemble of five"]}


def outliers(name, seed):
    """The RMSE is from the true curve. The test rows have outliers too."""
    (x, y, _), (new, truth, curve) = (made_up(seed, rows, "outliers") for rows in (300, TEST_ROWS))
    scores = {}
    for title, likelihood, loss_fn in (
        ("Gaussian", jaxgp.Gaussian(), squared_error),
        ("Student's t", jaxgp.StudentT(), student_loss),
    ):
        if name == "network":
            apply_fn, params, data, _ = stopped_early(x, y, seed, loss_fn=loss_fn)
            posterior = jaxgp.error_bars(apply_fn, params, *data, likelihood)
        else:
            posterior = jaxgp.tune(jaxgp.condition(jaxgp.RBF(np.ones(2)), x, y, likelihood))
        prediction = posterior.predict(new)
        scores[f"RMSE, {title}"] = float(metrics.rmse(prediction, np.float32(curve)))
        scores[f"NLL, {title}"] = float(metrics.nll(prediction, truth))
    return scores


def conformal(name, seed):
    """90% intervals from 500 further rows, beside those of the same network's residuals alone."""
    (x, y, _), (further, known, _), (new, truth, _) = (
        made_up(seed, rows, name) for rows in (ROWS, 500, TEST_ROWS)
    )
    apply_fn, params, data, _ = with_head(x, y, seed)
    posterior = jaxgp.error_bars(apply_fn, params, *data, jaxgp.Heteroscedastic())
    lower, upper = jaxgp.conformal(posterior, further, known).predict(new).interval(LEVEL)
    residuals = np.sort(abs(apply_fn(params, further)[:, :1] - known), None)
    half = residuals[int(np.ceil((len(residuals) + 1) * LEVEL)) - 1]
    inside = abs(apply_fn(params, new)[:, :1] - truth) <= half
    return {
        "Coverage": 100 * float(np.mean((lower <= truth) & (truth <= upper))),
        "Width": float(np.mean(upper - lower)),
        "Coverage, residuals": 100 * float(np.mean(inside)),
        "Width, residuals": 2 * float(half),
    }


STUDIES = {
    "sets": (sets, SETS),
    "ranges": (ranges, SETS),
    "noise": (noise, ["varying"]),
    "outliers": (outliers, ["network", "RBF"]),
    "conformal": (conformal, ["varying", "heavy"]),
}


def main():
    parser = parser_for("as_trained", __doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    study_fn, cases = STUDIES[arguments.study]
    scores = pd.DataFrame(
        {"Case": case}
        | kept(
            arguments.out / f"{arguments.study}-{case}-{split}.json",
            functools.partial(study_fn, case, split),
        )
        for case in cases
        for split in range(arguments.splits)
    )
    print(table(scores, ["Case"], scores.columns[1:]))


if __name__ == "__main__":
    main()
