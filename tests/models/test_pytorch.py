"""PyTorch modules, against what PyTorch itself computes. They need the extra `torch`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp import InputError

REASON = "the extra `torch` is not installed"
pytest.importorskip("torchax", reason=REASON)
torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
nn = torch.nn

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
        ((nn.Linear(1, 1), ["bias"]), "must be a function of a name"),
        ((nn.Linear(1, 1), lambda name: False), "No parameter is trainable"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxgp.from_torch(*arguments)
