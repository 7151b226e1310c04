"""PyTorch modules, against what PyTorch itself computes. They need the extra `torch`."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp import InputError

REASON = "the extra `torch` is not installed"
pytest.importorskip("torchax", reason=REASON)
torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
nn, prune = torch.nn, pytest.importorskip("torch.nn.utils.prune")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = {
    "input_ids": np.array([[1, 7, 7, 2], [1, 5, 2, 0]]),
    "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
}


@pytest.fixture(autouse=True)
def default_precision():
    torch.manual_seed(0)
    with jax.enable_x64(False):
        yield


def by_torch(model, x):
    """The flat outputs, and the blocks of the kernel over the weights that require a gradient."""
    if isinstance(x, dict):
        f = model(**{name: torch.tensor(values) for name, values in x.items()}).logits.flatten(1)
    else:
        f = model(torch.tensor(x))
    weights = [w for w in model.parameters() if w.requires_grad]
    rows = (torch.autograd.grad(one, weights, retain_graph=True) for one in f.flatten())
    j = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()
    return f.detach().numpy(), (j @ j.T).reshape(*f.shape, *f.shape).numpy()


def assert_equals_torch(model, x, converted=None):
    apply_fn, params = converted or jaxgp.from_torch(model)
    f, blocks = by_torch(model.eval(), x)
    assert_allclose(apply_fn(params, x).reshape(f.shape), f, atol=1e-5)
    actual = jaxgp.jacobian_kernel(apply_fn, params).blocks(x)
    assert_allclose(actual, blocks, atol=1e-4 * blocks.max())
    return jaxgp.describe(apply_fn, params, x)


def test_a_convolutional_module_is_taken_in_evaluation_mode_and_left_as_it_was():
    normalised = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
    model = nn.Sequential(*normalised, nn.Flatten(), nn.Linear(12, 2))
    model(torch.randn(9, 2, 6, 6))  # which moves the running statistics
    converted = jaxgp.from_torch(model)
    assert model.training
    assert assert_equals_torch(model, torch.randn(3, 2, 6, 6).numpy(), converted).count("⊗") == 2


def test_a_language_model_from_a_folder_has_its_tied_table_factored(tmp_path):
    sizes = {"vocab_size": 8, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.5))
    model.save_pretrained(tmp_path)
    text = assert_equals_torch(model, TOKENS, jaxgp.from_torch(tmp_path))
    assert "an embedding tied to a read-out" in text
    assert all("ln_" in line for line in text.splitlines() if "dense:" in line)


@pytest.mark.slow
def test_a_pretrained_model_with_adapters_is_fitted_and_saved_without_its_frozen_weights(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    adapters = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(kind.from_pretrained(MINILM, attn_implementation="eager"), adapters)
    assert_equals_torch(model, TOKENS)
    posterior = jaxgp.dnn2gp(
        *jaxgp.from_torch(model), TOKENS, [0, 1], jaxgp.Categorical(), prior_precision=1.0
    )
    jaxgp.save(path := tmp_path / "adapters.safetensors", posterior)
    assert path.stat().st_size < 200_000
    shorter = {name: values[:, :3] for name, values in TOKENS.items()}
    loaded = jaxgp.load(path, like=model).predict(shorter)
    assert_allclose(loaded.variance, posterior.predict(shorter).variance, rtol=1e-5)


def test_trainable_picks_the_parameters_and_frozen_ones_keep_their_type():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).bfloat16()
    apply_fn, params = jaxgp.from_torch(model, lambda name: name.startswith("1."))
    assert sorted(params) == ["1.bias", "1.weight"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(apply_fn)} == {"bfloat16"}


def test_bad_arguments_are_named(tmp_path):
    for arguments, message in [
        ((np.tanh,), "must be a torch.nn.Module"),
        ((tmp_path,), "transformers cannot load"),
        ((nn.LazyLinear(1),), "Call it on a batch first"),
        ((nn.Linear(1, 1), ["bias"]), "must be a function of a name"),
        ((nn.Linear(1, 1), lambda name: False), "No parameter is trainable"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxgp.from_torch(*arguments)


def test_pooling_over_the_edge_and_a_transposed_convolution_in_groups():
    model = nn.Sequential(nn.PReLU(), nn.AvgPool2d(2, ceil_mode=True))
    apply_fn, params = jaxgp.from_torch(model)
    assert_allclose(apply_fn(params, np.ones((1, 1, 3, 3), np.float32)), np.ones((1, 1, 2, 2)))
    apply_fn, _ = jaxgp.from_torch(nn.ConvTranspose1d(4, 2, 1, groups=2, bias=False))
    params = {"weight": np.float32([1, 2, 3, 4]).reshape(4, 1, 1)}
    assert_allclose(apply_fn(params, np.ones((1, 4, 1), np.float32)).ravel(), [3, 7])


class Aliased(nn.Module):
    """It writes through a view, which torchax takes for a copy. Only large inputs show it."""

    def forward(self, x):
        x = x.clone()
        x.view(-1).clamp_(max=50)
        return x


class Reversed(nn.Module):
    """Its values are right in JAX, but its own rule for the gradient is lost."""

    class Rule(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 1 * x)
        backward = staticmethod(lambda _, gradient: -gradient)

    def forward(self, x):
        return self.Rule.apply(x)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def around(layer):
    return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.ReLU(), layer), nn.Linear(3, 1))


X = np.float32(np.random.default_rng(0).normal(size=(6, 2)))
PROBLEM = 1000 * X, X[:, 0], jaxgp.Gaussian(1.0)
ENTRIES = {
    "call": lambda f, w: f(w, 1000 * X),
    "kernel": lambda f, w: jaxgp.jacobian_kernel(f, w)(1000 * X),
    "describe": lambda f, w: jaxgp.describe(f, w, 1000 * X),
    "dnn2gp": lambda f, w: jaxgp.dnn2gp(f, w, *PROBLEM, prior_precision=1.0),
    "stream": lambda f, w: jaxgp.train_map(f, w, [PROBLEM[:2]], None, PROBLEM[2], steps=1),
    "wrapped": lambda f, w: jaxgp.train_map(lambda w, x: f(w, x)[:, 0], w, *PROBLEM, steps=1),
    "traced weights": lambda f, w: jax.jit(lambda w: f(w, 1000 * X))(w),
    "after tracers": lambda f, w: (jax.jit(f)(w, X), f(w, 1000 * X)),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_difference_on_the_users_own_inputs_is_refused_by_name(entry):
    converted = jaxgp.from_torch(around(Aliased()))
    with pytest.raises(InputError, match=r"^The submodule '1.1' \(Aliased\).*outputs are"):
        ENTRIES[entry](*converted)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Reversed, "gradients are"), (Branching, "no branch or shape"), (Noisy, "random numbers")],
)
def test_tracers_alone_are_compared_on_made_up_inputs(layer, message):
    apply_fn, params = jaxgp.from_torch(around(layer()))
    with pytest.raises(InputError, match=rf"submodule '1.1' \({layer.__name__}\).*{message}"):
        jax.jit(apply_fn)(params, X)


def test_the_comparison_is_made_once_and_leaves_pytorchs_random_state_alone():
    model, calls = around(nn.Tanh()), []
    model.register_forward_hook(lambda _, x, f: calls.append(len(f)) if f.is_cpu else None)
    apply_fn, params = jaxgp.from_torch(model)
    state = torch.get_rng_state()
    with torch.no_grad():
        jaxgp.dnn2gp(apply_fn, params, X, *PROBLEM[1:], prior_precision=1.0).predict(X)
        apply_fn(params, X)
    assert calls == [4]
    assert torch.equal(state, torch.get_rng_state())


def test_rounding_is_no_difference():
    class Cancelling(nn.Linear):
        def forward(self, x):
            return nn.functional.layer_norm(super().forward(x) + 3e4, (7,))

    apply_fn, params = jaxgp.from_torch(model := Cancelling(2, 7))
    assert_allclose(apply_fn(params, X), model(torch.tensor(X)).detach(), atol=0.1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_that_keeps_its_weights_to_itself_is_refused():
    apply_fn, params = jaxgp.from_torch(torch.jit.script(around(nn.Tanh())))
    with pytest.raises(InputError, match="TorchScript"):
        apply_fn(params, X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_module_that_insists_on_its_type_with_inputs_in_float64(dtype):
    class Typed(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(dtype))

    with jax.enable_x64(True):
        converted = jaxgp.from_torch(Typed(2, 1, bias=False, dtype=dtype))
        assert_allclose(jaxgp.jacobian_kernel(*converted)(np.float64(X)), X @ X.T, atol=0.02)


def test_an_overflow_of_32_bit_integers_is_no_rounding():
    class Hashed(nn.Embedding):
        def forward(self, x):
            return super().forward(x * 1_000_003 % 7)

    apply_fn, params = jaxgp.from_torch(Hashed(7, 2))
    with pytest.raises(InputError, match="outputs are"):
        apply_fn(params, np.array([3000, 5000]))


def test_inputs_that_pytorch_rejects_are_refused():
    apply_fn, params = jaxgp.from_torch(nn.Embedding(3, 2))
    with pytest.raises(InputError, match=r"PyTorch itself cannot run.*index out of range"):
        apply_fn(params, np.array([0, 3]))


class Adapted(nn.Linear):
    """As in loralib, `eval()` adds the adapters to the frozen weights, and then skips them."""

    def __init__(self):
        super().__init__(2, 3)
        self.requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(1, 2)), nn.Parameter(torch.randn(3, 1))
        self.dropout, self.merged = nn.Dropout(), False

    def train(self, mode=True):
        super().train(mode)
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.b @ self.a
            self.merged = not mode

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else self.dropout(x) @ self.a.T @ self.b.T)


@pytest.mark.parametrize(("training", "size"), [(True, 1), (False, 1), (False, 0)])
def test_adapters_that_merge_on_eval_keep_their_variance(training, size):
    (layer := Adapted()).b.data *= size
    model = nn.Sequential(layer).train(training)
    apply_fn, params = jaxgp.from_torch(model)
    assert layer.merged != training
    assert_allclose(apply_fn(params, X), model.eval()(torch.tensor(X)).detach(), atol=1e-5)
    a, b = params["0.a"], params["0.b"]
    expected = X @ a.T @ a @ X.T + (b**2).mean() * X @ X.T
    assert_allclose(jaxgp.jacobian_kernel(apply_fn, params)(X), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["prune", "weight_norm", "spectral_norm", "parametrization"],
)
def test_weights_that_are_computed_from_others(change):
    model = around(change(nn.Linear(3, 3)))
    model(torch.tensor(X))
    assert_equals_torch(model, X)


def test_layers_that_fold_the_batch_into_their_groups_keep_their_rows_apart():
    normalised = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)
    model = nn.Sequential(*normalised, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    assert_equals_torch(model, torch.randn(2, 1, 8, 8).numpy())


def test_tensors_that_a_module_makes_or_stores_as_it_runs():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.scales = nn.LSTM(1, 2, batch_first=True), [torch.tensor([1.0, 2.0])]

        def forward(self, x):
            start = torch.zeros(1, len(x), 2)
            self.states = self.cell(x[..., None], (start, start))[0]
            return self.states[:, -1] * self.scales[0] + torch.arange(2)

    assert_equals_torch(Recurrent(), X)


SMALL = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"initializer_range": 0.5, "bos_token_id": 1, "eos_token_id": 2}
BERT = transformers.BertConfig(**SMALL, intermediate_size=4)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(**SMALL),
        transformers.LlamaConfig(**SMALL, intermediate_size=4, num_key_value_heads=1),
    ],
    ids=["gpt2", "llama"],
)
def test_the_default_attention_with_left_padding(config):
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.config._attn_implementation == "sdpa"
    assert_equals_torch(model, {name: values[:, ::-1].copy() for name, values in TOKENS.items()})


def test_question_answering_gives_both_logits_and_other_pairs_are_refused():
    model = transformers.BertForQuestionAnswering(BERT).eval()
    apply_fn, params = jaxgp.from_torch(model)
    result = model(**{name: torch.tensor(values) for name, values in TOKENS.items()})
    expected = torch.stack([result.start_logits, result.end_logits], 1).detach()
    assert_allclose(jax.jit(apply_fn)(params, TOKENS), expected, atol=1e-5)
    apply_fn, params = jaxgp.from_torch(transformers.BertForPreTraining(BERT))
    with pytest.raises(InputError, match=r"seq_relationship_logits.*Wrap it"):
        apply_fn(params, TOKENS)


def test_a_model_whose_class_transformers_lacks_is_refused(tmp_path):
    transformers.BertForSequenceClassification(BERT).save_pretrained(tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"architectures": ["BertForRanking"]}))
    with pytest.raises(InputError, match="no class BertForRanking"):
        jaxgp.from_torch(tmp_path)


def test_a_posterior_loads_like_its_model_or_the_models_name(tmp_path):
    model = transformers.BertForSequenceClassification(BERT)
    model.save_pretrained(tmp_path)
    problem = *jaxgp.from_torch(tmp_path), TOKENS, [0, 1], jaxgp.Categorical()
    posterior = jaxgp.dnn2gp(*problem, prior_precision=1.0, subset="last_layer")
    jaxgp.save(path := tmp_path / "posterior.safetensors", posterior, frozen=False)
    for like in (model.requires_grad_(False), str(tmp_path)):
        loaded = jaxgp.load(path, like=like).predict(TOKENS)
        assert_allclose(loaded.variance, posterior.predict(TOKENS).variance, rtol=1e-4)
    with pytest.raises(InputError, match="does not hold the same"):
        jaxgp.load(path, like=transformers.BertForSequenceClassification(BERT))
