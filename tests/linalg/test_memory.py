"""Every call keeps its budget, or refuses before it allocates."""

from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp.inference.tuning import network as network_tuning
from jaxgp.linalg import backend, host, memory, spectral
from tests.inference.test_dnn2gp import model_l
from tests.marks import quick_only
from tests.networks import normal

NOISE, KEY, MANY = jaxgp.Gaussian(0.1), jax.random.key(0), np.zeros(3_000_000)


def product(w, x):
    return x @ w


def test_a_vocabulary_of_classes_is_refused_at_once_or_taken_in_turns():
    readout, x = normal(0, 4, 50_257), normal(1, 8, 4)

    def fit(x, method):
        problem = lambda w, x: x @ w @ readout, np.eye(4), x, np.arange(8), jaxgp.Categorical()
        return jaxgp.dnn2gp(*problem, prior_precision=1.0, method=method, memory_budget=2e9)

    with pytest.raises(jaxgp.BudgetError, match="50,257 outputs"):
        fit(x, "function")
    with pytest.warns(jaxgp.InputWarning, match="Pass curvature_samples"):
        compiled = jax.jit(lambda x: fit(x, "auto").log_evidence()).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.slow
def test_many_draws_keep_the_budget():
    x, options = normal(0, 5, 900), {"prior_precision": 1.0, "method": "diagonal"}
    posterior = jaxgp.dnn2gp(
        product, np.zeros(900), x, x[:, 0], NOISE, memory_budget=4e6, **options
    )
    for sample_fn in (type(posterior).sample, type(posterior).sample_network):
        compiled = jax.jit(sample_fn, static_argnums=3).lower(posterior, KEY, x, 10_000).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4e6
        assert_allclose(compiled(posterior, KEY, x).var(0), posterior.predict(x).variance, 0.06)


def test_an_update_keeps_the_budget_of_the_fit():
    x, budget = normal(0, 6000, 2), {"memory_budget": 1e8}
    options = {"prior_precision": 1.0, "method": "function"} | budget
    for posterior in (
        jaxgp.condition(jaxgp.RBF(), x[:4], x[:4, 0], NOISE, **budget),
        jaxgp.dnn2gp(product, np.zeros(2), x[:4], x[:4, 0], NOISE, **options),
    ):
        with pytest.raises(jaxgp.BudgetError, match=r"6,004 .* memory_budget is 100 MB"):
            posterior.update(x, x[:, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxgp.RBF()(MANY),
        lambda: jaxgp.RBF().sample(KEY, MANY),
        lambda: model_l().covariance(MANY),
        lambda: model_l().sample(KEY, MANY, len(MANY)),
        lambda: jaxgp.condition(jaxgp.RBF(), [0.0], [0.0], NOISE).sample(KEY, MANY),
        lambda: jaxgp.analysis.infinite_ensemble(jaxgp.RBF(), jaxgp.RBF(), MANY, MANY),
    ],
)
def test_a_result_too_large_for_the_machine_is_refused(call):
    with pytest.raises(jaxgp.BudgetError, match="3,000,000"):
        call()


def test_tuning_takes_another_route_where_no_eigendecomposition_is_possible(monkeypatch):
    monkeypatch.setattr(network_tuning, "largest_eigenproblem", lambda: 0)
    monkeypatch.delattr(network_tuning.spectral, "spectrum_of")
    assert_allclose(jaxgp.tune(model_l(), over="prior_precision").prior_precision, 1.25, rtol=1e-5)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 64 GB with 8 GB free, and a function that writes its system files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(backend, "device", lambda: SimpleNamespace(memory_stats=dict))
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=64e9, available=8e9)
    )
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)
    return write


def test_a_busy_machine_offers_what_is_free_unless_a_budget_is_stated(machine):
    assert memory.available(None) == 8e9
    with memory.budgeted(5e6):
        assert (memory.available(None), memory.available(7e6)) == (5e6, 7e6)
    x = np.zeros(40_000)
    with pytest.raises(jaxgp.BudgetError, match="8 GB free"):
        jaxgp.condition(jaxgp.RBF(), x, x, NOISE, method="dense")


GROUPS = {
    "a job, limited above its own group": {
        "proc/self/cgroup": "0::/slurm/job_7/step_0",
        "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max",
        "sys/fs/cgroup/slurm/job_7/memory.max": 4000,
        "sys/fs/cgroup/slurm/job_7/memory.current": 1500,
        "sys/fs/cgroup/slurm/job_7/memory.stat": "anon 1000\ninactive_file 500",
    },
    "an older container, which sees its own group as the root": {
        "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 1500,
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 0\ntotal_inactive_file 500",
    },
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_control_group_offers_what_is_left_of_its_limit(name, machine):
    machine(GROUPS[name])
    assert memory.available(None) == 3000


def test_a_slurm_job_without_a_group_offers_what_is_left_of_its_grant(machine, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1024")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2**29, vms=0))
    assert memory.available(None) == 2**31 - 2**29


def test_tiles_stay_the_same_while_free_memory_wavers(monkeypatch):
    def tiles(free):
        monkeypatch.setattr(memory, "device_memory", lambda: free)
        return memory.Account(None, np.float32).reserve("A fit", "dense", lambda _: 1e6)

    assert tiles(6e8) == tiles(7e8) == 2**29


@pytest.mark.parametrize("by_name", [False, True])
def test_the_default_device_decides_the_branch_and_the_budget(by_name, monkeypatch):
    cpu = jax.local_devices(backend="cpu")[0]
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 80e9})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu if backend else gpu])
    monkeypatch.setattr(host, "free_memory", lambda: 5e9)
    assert (backend.platform(), memory.available(None)) == ("gpu", 80e9)
    with jax.default_device("cpu" if by_name else cpu):
        assert (backend.platform(), memory.available(None)) == ("cpu", 5e9)


def test_a_gpu_refuses_an_eigendecomposition_that_a_cpu_can_make(monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda: 80e9)
    x = jax.ShapeDtypeStruct((24_000, 1), np.float32)
    draw_fn = lambda x: jaxgp.RBF().sample(KEY, x)
    with backend.assuming("cpu"):
        assert jax.eval_shape(draw_fn, x).shape == (1, 24_000, 1)
    with backend.assuming("gpu"):
        with pytest.raises(jaxgp.BudgetError, match=r"24,000 rows .* on a GPU"):
            jax.eval_shape(draw_fn, x)
        with pytest.raises(jaxgp.BudgetError, match="on a GPU"):
            spectral.require_eigenproblem("A spectrum", 24_000, np.float32)


def test_an_accelerator_gets_large_tiles_from_what_it_has_free(monkeypatch):
    statistics = {"bytes_limit": 80e9, "bytes_in_use": 60e9}
    monkeypatch.setattr(backend, "device", lambda: SimpleNamespace(memory_stats=statistics.copy))

    def tiles(budget):
        return memory.Account(budget, np.float32).reserve("A fit", "dense", lambda _: 2.5e8)

    with backend.assuming("gpu"):
        assert (tiles(70e9), tiles(None)) == (2**35, 2**33)
    with backend.assuming("cpu"):
        assert tiles(70e9) == 2**30


def smooth(kernel, inputs=2, **options):
    x = normal(0, 30, inputs)
    return jaxgp.condition(kernel, x, x[:, 0], NOISE, **options)


PATHS = {  # the kernel, the inputs of a row, the functions and the rows at which they are wanted
    "a sum": (lambda: 2 * jaxgp.RBF() + jaxgp.Matern(), 2, 2, 20_000),
    "long rows": (lambda: jaxgp.RBF(50.0), 3000, 2, 5),
    "a deep limit": (lambda: jaxgp.ntk_kernel(jaxgp.MLP((4,) * 3)), 2, 2, 200),
    "many functions": (jaxgp.RBF, 2, 30_000, 1),
    "many weights": (lambda: jaxgp.jacobian_kernel(product, np.zeros(3000)), 3000, 1000, 5),
}


@pytest.mark.parametrize("name", quick_only(PATHS, "a sum"))
def test_drawn_functions_keep_the_budget(name):
    kernel_fn, inputs, count, rows = PATHS[name]
    posterior, x = smooth(kernel_fn(), inputs, memory_budget=4e6), np.zeros((rows, inputs))
    draw_fn = jax.jit(lambda posterior, x: posterior.sample_functions(KEY, count)(x))
    assert draw_fn.lower(posterior, x).compile().memory_analysis().temp_size_in_bytes < 4e6


@pytest.mark.slow
def test_a_network_s_drawn_functions_keep_the_budget():
    x, options = normal(0, 5, 900), {"prior_precision": 1.0, "memory_budget": 4e6}
    posterior = jaxgp.dnn2gp(product, np.zeros(900), x, x[:, 0], NOISE, **options)
    draw_fn = jax.jit(lambda posterior, x: posterior.sample_functions(KEY, 10_000)(x))
    compiled = draw_fn.lower(posterior, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4e6
    assert_allclose(compiled(posterior, x).var(0), posterior.predict(x).variance, 0.06)
