"""The regression and classification tasks and `jaxgp predict`, through the command."""

import csv
import errno
import html
import io
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.preprocessing import StandardScaler

import jaxgp
from jaxgp.estimators import NeuralGPClassifier, NeuralGPRegressor
from jaxgp.inference.tuning import retraining
from jaxgp.runner.cli import main
from jaxgp.runner.supervised.scores import score
from tests.marks import quick_only

ROOT = Path(__file__).parents[2]
NOISE_STD = 40.0
FIXED_RBF = ['methods=["rbf"]', "tuning.enabled=false", f"noise_variance={NOISE_STD**2}"]


@pytest.fixture(autouse=True)
def houses(tmp_path, monkeypatch):
    """Sixty rows in awkward units, with a constant column, written as `houses.csv`."""
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.uniform(40, 200, 60), generator.normal(size=60), np.full(60, 7)])
    y = 5000 + 400 * np.sin(x[:, 0] / 40) + 100 * x[:, 1] + NOISE_STD * generator.normal(size=60)
    monkeypatch.chdir(tmp_path)
    header = "area,age,floors,price"
    np.savetxt("houses.csv", np.column_stack([x, y]), delimiter=",", header=header, comments="")
    Path("houses.toml").write_text('task = "regression"\n[data]\npath = "houses.csv"\n')
    return x, y


def arguments(out, *settings):
    return ["run", "houses.toml", "--out", out, *(f"--set={setting}" for setting in settings)]


def columns(text):
    header, *rows = csv.reader(io.StringIO(text))
    return dict(zip(header, np.array(rows).T, strict=True))


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_run_folder_of_format_1_still_predicts_what_it_did(capsys):
    folder = ROOT / "tests/storage/saved/run"
    assert main(["predict", str(folder), "houses.csv"]) == 0
    now, then = columns(capsys.readouterr().out), columns((folder / "predictions.csv").read_text())
    rows = then["row"].astype(int) - 2
    for name in ("mean", "std"):
        np.testing.assert_allclose(now[name][rows].astype(float), then[name].astype(float), 1e-6)


def test_a_run_folder_of_format_2_still_predicts_what_it_did(capsys):
    """It took 13/01/50 for 2050, and must go on doing so."""
    folder = Path(__file__).parent / "format-2"
    assert main(["predict", str(folder), str(folder / "table.csv")]) == 0
    now, then = columns(capsys.readouterr().out), columns((folder / "predicted.csv").read_text())
    for name in ("row", "mean", "std"):
        np.testing.assert_allclose(now[name].astype(float), then[name].astype(float), 1e-6)


@pytest.mark.parametrize(("fraction", "merit", "sign"), [(0.1, "nll", 1), (0, "log_evidence", -1)])
def test_the_best_method_is_saved_and_said_to_hold_the_data(capsys, fraction, merit, sign):
    methods = ["nngp", "rbf"]  # of which each is the best by one of the two merits
    settings = f"methods={json.dumps(methods)}", f"data.test_fraction={fraction}", *FIXED_RBF[1:]
    assert main(arguments("out", *settings)) == 0
    best = min(methods, key=lambda method: sign * metrics("out")[method][merit])
    assert json.loads(Path("out/encoding.json").read_text())["method"] == best
    saved = jaxgp.load("out/posterior.safetensors")
    assert isinstance(saved.kernel, jaxgp.RBF) == (best == "rbf")
    assert len(saved.x) == len(saved.y) == 60 * (1 - fraction)
    assert "holds every training row and its target" in Path("out/report.html").read_text()
    capsys.readouterr()
    assert main(["predict", "out", "houses.csv"]) == 0
    now, then = columns(capsys.readouterr().out), columns(Path("out/predictions.csv").read_text())
    means = now["mean"][then["row"].astype(int) - 2]
    np.testing.assert_allclose(means.astype(float), then["mean"].astype(float), 1e-9)


def test_predict_reads_a_file_as_the_run_read_its_own(houses, capsys):
    def train(header, *settings):
        lines = [
            f"{a},{['Ely', 'Río'][k % 2]},{y}"
            for k, ((a, *_), y) in enumerate(zip(*houses, strict=True))
        ]
        Path("houses.csv").write_text("\n".join([*header, *lines]), "cp1252")
        assert (
            main([*arguments("out", *FIXED_RBF, "data.encoding=cp1252", *settings), "--overwrite"])
            == 0
        )

    def predict(text):
        Path("new.csv").write_text(text, "cp1252")
        capsys.readouterr()
        status, printed = main(["predict", "out", "new.csv"]), capsys.readouterr()
        return printed.err if status else columns(printed.out)["row"].astype(int).tolist()

    train(["area,town,price", ",,$"])
    assert predict("area,town,price\n,,$\n50,Río,\n") == [3]
    assert predict("area,town,price\n,,ask\n50,Río,1\n") == [2, 3]
    assert "'unknown' is not a number" in predict("area,town,a,b\nunknown,Ely,,\n50,Río,,\n")
    train(["400,410,420"], "data.header=true")
    assert predict("400,410\n50,Río\n60,Ely\n") == [2, 3]
    train([])
    assert predict("50,Río\n60,Ely\n") == [1, 2]
    assert predict("size,place\n60,Ely\n") == [2]
    assert "'unknown' is not a number" in predict("unknown,Ely\n50,Río\n60,Río\n")


@pytest.mark.slow
def test_the_command_trains_as_train_and_tune_does(houses):
    settings = 'methods=["dnn2gp"]', "model.hidden=[3]", "training.steps=30", "data.test_fraction=0"
    assert main(arguments("out", *settings, "tuning.prior_scales=[3, 1]")) == 0
    saved = jaxgp.load("out/posterior.safetensors")
    model, key = jaxgp.MLP((3,), 1, "erf", 1.5), jax.random.split(jax.random.key(0))[0]
    params = model.init(key, saved.x[:1])
    fit = jaxgp.train_and_tune(
        *(model.apply, params, saved.x, saved.y, jaxgp.Gaussian(0.5)),
        prior_precision=jaxgp.matching_precision(model, params),
        prior_scales=[3, 1],
        rounds=3,
        steps=30,
    )
    assert fit.log_evidence[-1] == pytest.approx(float(saved.log_evidence()), rel=1e-6)


def test_results_are_those_of_a_gp_standardised_on_the_training_rows(houses, capsys):
    x, y = houses
    assert main(arguments("out", *FIXED_RBF)) == 0
    written = columns(Path("out/predictions.csv").read_text())
    test = written["row"].astype(int) - 2
    train = np.setdiff1d(np.arange(60), test)
    scaler, scale = StandardScaler().fit(x[train]), y[train].std()
    oracle = GaussianProcessRegressor(
        RBF(np.sqrt(2)), alpha=(NOISE_STD / scale) ** 2, optimizer=None, normalize_y=True
    ).fit(scaler.transform(x[train]), y[train])
    mean, latent = oracle.predict(scaler.transform(x[test]), return_std=True)
    normal = stats.norm(mean, np.hypot(latent, NOISE_STD))
    expected = {"mean": mean, "latent_std": latent, "std": normal.std(), "upper": normal.ppf(0.975)}
    for name, values in (expected | {"observed": y[test]}).items():
        np.testing.assert_allclose(written[name].astype(float), values, rtol=1e-9)
    evidence = oracle.log_marginal_likelihood_value_ - len(train) * np.log(scale)
    assert metrics("out")["rbf"]["log_evidence"] == pytest.approx(evidence, rel=1e-9)
    assert metrics("out")["rbf"]["nll"] == pytest.approx(-normal.logpdf(y[test]).mean(), rel=1e-9)

    lines = [f"hello;{age};{area};7".replace(".", ",") for area, age, _ in x[test]]
    Path("new.csv").write_text("\n".join(["note;AGE;Area;floors", *lines]))
    capsys.readouterr()
    assert main(["predict", "out", "new.csv"]) == 0
    printed = columns(capsys.readouterr().out)
    for name, values in expected.items():
        np.testing.assert_allclose(printed[name].astype(float), values, rtol=1e-9)


def test_gaps_are_filled_from_the_training_rows_and_marked(houses, capsys):
    (x, y), towns = houses, np.array(["Ely", "Rye", "Rye"] * 20)
    area = np.where(np.arange(60) % 7, x[:, 0], np.nan)
    lines = [f"{k + 1},{area[k]},{towns[k]},{y[k]}".replace("nan", "?") for k in range(60)]
    Path("houses.csv").write_text("\n".join(["Id,area,town,price", *lines, "61,50,Ely,"]))
    assert main(arguments("out", *FIXED_RBF, "data.strict=true")) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert main(arguments("out", *FIXED_RBF)) == 0
    report = html.unescape(Path("out/report.html").read_text())
    assert all(
        text in report for text in ("'Id' is left out", "target: row 62", "'area' is missing")
    )

    written = columns(Path("out/predictions.csv").read_text())
    train = np.setdiff1d(np.arange(60), written["row"].astype(int) - 2)
    filled, share = np.nanmean(area[train]), np.mean(towns[train] == "Ely")
    inputs = [np.nan_to_num(area, nan=filled), np.isnan(area), towns == "Ely", towns == "Rye"]
    scaler = StandardScaler().fit(inputs := np.column_stack(inputs)[train])
    alpha = (NOISE_STD / y[train].std()) ** 2
    oracle = GaussianProcessRegressor(RBF(2.0), alpha=alpha, optimizer=None, normalize_y=True)
    oracle.fit(scaler.transform(inputs), y[train])
    Path("new.csv").write_text("town,area\nRye,\nHull,90\n")
    capsys.readouterr()
    assert main(["predict", "out", "new.csv"]) == 0
    printed = capsys.readouterr()
    expected = oracle.predict(scaler.transform([[filled, 1, 0, 1], [90, 0, share, 1 - share]]))
    np.testing.assert_allclose(columns(printed.out)["mean"].astype(float), expected, rtol=1e-9)
    assert "row 3: the training data had no 'Hull'" in printed.err

    mean, std, observed = (written[name].astype(float) for name in ("mean", "std", "observed"))
    error = float(columns(Path("out/scores.csv").read_text())["nll_se"][0])
    assert error == pytest.approx(stats.sem(stats.norm(mean, std).logpdf(observed)))


def test_a_share_of_rows_that_are_all_right_has_a_standard_error():
    errors = score({"probabilities": np.tile([0.9, 0.1], (4, 1))}, np.zeros(4, int))
    assert errors["accuracy_se"] == pytest.approx(stats.sem([1, 1, 1, 1, 1, 0]))


@pytest.mark.slow
def test_the_defaults_find_the_signal_and_the_noise_and_survive_an_interruption(monkeypatch):
    settings = ('methods=["dnn2gp"]', "model.hidden=[8]", "data.test_fraction=0.25")
    assert main(arguments("whole", *settings)) == 0
    scores = metrics("whole")
    assert scores["dnn2gp"]["rmse"] < 2 * NOISE_STD < scores["baseline"]["rmse"] / 2
    fitted = columns(Path("whole/hyperparameters.csv").read_text())
    [noise] = fitted["value"][fitted["hyperparameter"] == "noise variance"]
    assert NOISE_STD / 1.5 < float(noise) ** 0.5 < NOISE_STD * 1.5

    calls, train_map = [], jaxgp.train_map

    def interrupted(*args, **kwargs):
        calls.append(kwargs["checkpoint"].name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train_map(*args, **kwargs)

    monkeypatch.setattr(retraining, "train_map", interrupted)
    assert [main(arguments("resumed", *settings)) for _ in range(2)] == [130, 0]
    assert len(set(calls)) == len(calls) - 1
    assert metrics("resumed") == scores


def test_classification_keeps_the_users_labels(houses, capsys):
    area = houses[0][:, 0]
    labels = np.array(["=small", "mid", "large"])[np.digitize(area, [95, 145])]
    rows = (f"{size};{label}" for size, label in zip(area, labels, strict=True))
    Path("houses.csv").write_text("\n".join(rows))
    assert main(arguments("out", "task=classification", *FIXED_RBF[:2])) == 0
    assert metrics("out")["rbf"]["nll"] < metrics("out")["baseline"]["nll"] - 0.3
    np.save("new.npy", [[50.0], [60], [120], [120], [180], [190]])
    capsys.readouterr()
    assert main(["predict", "out", "new.npy"]) == 0
    printed = columns(capsys.readouterr().out)
    assert printed["predicted"].tolist()[::2] == ["'=small", "mid", "large"]
    total = sum(printed[f"p({label})"].astype(float) for label in set(labels))
    np.testing.assert_allclose(total, 1, rtol=1e-12)


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_same_numbers_in_other_processes(capsys, monkeypatch):
    settings = (*FIXED_RBF, "repeats=2", "sweep.noise_variance=[1000, 2000]")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # The last bits depend on the compiler's settings, so the other process gets those of this one.
    flag = "jax_disable_most_optimizations"
    monkeypatch.setenv(flag.upper(), str(jax.config.values[flag]))
    command = [sys.executable, "-m", "jaxgp", *arguments("killed", *settings)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not Path("killed/points/1-seed-1/metrics.json").exists():
            time.sleep(0.01)
        process.kill()
    assert main(["predict", "killed", "houses.csv"]) == 1
    assert "is unfinished" in capsys.readouterr().err
    assert main(arguments("killed", *settings)) == main(arguments("whole", *settings)) == 0
    assert metrics("killed") == metrics("whole")
    assert main(["predict", "killed", "houses.csv"]) == 1
    assert "is a sweep" in capsys.readouterr().err
    # The first point was fitted and saved by the other process.
    printed = []
    for folder in ("killed", "whole"):
        assert main(["predict", f"{folder}/points/1-seed-0", "houses.csv"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.target=floors"], "'floors' has one value in every training row"),
        (["data.target=prize"], "Did you mean 'price'?"),
        (["data.train_rows=2"], "at least 3 are needed"),
        (["data.name=moons"], 'needs task = "classification"'),
        (["task=classification"], "use regression"),
        ([*FIXED_RBF, "posterior.kernel_rows=9"], "rbf needs a kernel matrix of 54 rows"),
    ],
)
def test_a_mistake_in_the_data_gives_one_message(settings, message, capsys):
    assert main(arguments("out", *settings)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize("task", quick_only(["regression", "classification"], "classification"))
def test_by_default_the_command_fits_what_the_estimators_do(houses, task, capsys):
    x, y = houses[0][:, :2], houses[1] if task == "regression" else np.sign(houses[1] - 5000)
    np.savetxt("houses.csv", np.c_[x, y], delimiter=",", header="a,b,y", comments="")
    sizes = {"exact_rows": 40, "inducing": 30} if task == "regression" else {}
    more = ["posterior.kernel_rows=40", "posterior.inducing=30"] * bool(sizes)
    assert main(arguments("out", f"task={task}", *more)) == 0
    assert list(metrics("out")) == ["nngp", "ntk", "rbf", "baseline"]
    assert ("on 30 inducing points" in capsys.readouterr().out) == bool(sizes)
    written = columns(Path("out/predictions.csv").read_text())
    test = written["row"].astype(int) - 2
    train = np.setdiff1d(np.arange(60), test)
    with warnings.catch_warnings(action="ignore", category=jaxgp.InputWarning):
        model = (NeuralGPRegressor if sizes else NeuralGPClassifier)(**sizes).fit(
            x[train], y[train]
        )
    expected = model.predict(x[test], True)[1] if sizes else model.predict_proba(x[test])[:, 1]
    name = "std" if sizes else next(name for name in reversed(written) if name.startswith("p("))
    ours = written.get(f"{model.kernel_.limit} {name}", written[name])
    np.testing.assert_allclose(ours.astype(float), expected, 1e-6)
    assert main(["predict", "out", "houses.csv"]) == 0  # by the saved posterior
    printed = columns(capsys.readouterr().out)[name][test]
    np.testing.assert_allclose(printed.astype(float), written[name].astype(float), 1e-4, 1e-8)


@pytest.mark.slow
def test_a_given_model_and_noise_are_kept(capsys):
    given = "model.activation=relu", f"noise_variance={NOISE_STD**2}", "precision=float32"
    assert main(arguments("out", 'methods=["nngp"]', *given)) == 0
    assert metrics("out")["nngp"]["rmse"] < 2 * NOISE_STD
    capsys.readouterr()
    assert main(["predict", "out", "houses.csv"]) == 0
    printed = columns(capsys.readouterr().out)
    std, latent = (printed[name].astype(float) for name in ("std", "latent_std"))
    np.testing.assert_allclose(std**2 - latent**2, NOISE_STD**2, 1e-4)


def test_a_kernel_gp_that_is_too_large_is_left_out_with_the_reason(capsys):
    settings = 'methods=["rbf", "dnn2gp"]', "posterior.kernel_rows=9", "tuning.enabled=false"
    assert main(arguments("out", *settings, "model.hidden=[2]", "training.steps=2")) == 0
    assert list(metrics("out")) == ["dnn2gp", "baseline"]
    assert "rbf is left out. rbf needs a kernel matrix of 54 rows" in capsys.readouterr().out


def test_predictions_that_do_not_fit_on_the_disk_are_an_error(monkeypatch, capsys):
    class NearlyFull(io.RawIOBase):
        """An unbuffered file, which takes what fits and fails only when nothing does."""

        room = 100

        def writable(self):
            return True

        def write(self, content):
            if not self.room:
                raise OSError(errno.ENOSPC, "No space left on device")
            taken = min(self.room, len(content))
            self.room -= taken
            return taken

    assert main(arguments("out", *FIXED_RBF)) == 0
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(NearlyFull(), write_through=True))
    assert main(["predict", "out", "houses.csv"]) == 1
    assert "No space left" in capsys.readouterr().err
