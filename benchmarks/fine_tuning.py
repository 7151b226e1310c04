"""The two pretrained classifiers, with their data. It needs the extra `torch`."""

import functools

import jax
import numpy as np
import optax
import pretrained_models as models
import transformers

import jaxgp
from jaxgp.data import load_dataset

SIDE = 64  #: CIFAR's images are enlarged to this, as ImageNet's filters see little at 32
IMAGENET_MEAN, IMAGENET_SCALE = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
CLASSES = jaxgp.Categorical()
HEAD = {"subset": "last_layer", "prior_precision": 30.0}
ADAPTERS = {"prior_precision": 1.0}


def images(name, part, rows):
    data = load_dataset(name, part).take(rows)
    x = np.asarray(jax.image.resize(data.x, (len(data), SIDE, SIDE, 3), "bilinear"))
    return ((x - IMAGENET_MEAN) / IMAGENET_SCALE).transpose(0, 3, 1, 2), data.y


def tokens(model, sentences, **padding):
    tokenizer = tokenizer_of(model)
    encoded = tokenizer(list(sentences), truncation=True, return_tensors="np", **padding)
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


@functools.cache
def tokenizer_of(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def sentences(name, part, rows):
    data = load_dataset(name, part).take(rows)
    return tokens(models.MINILM, data.x, padding="max_length", max_length=32), data.y


def resnet(x, y):
    """ResNet-18 with a new head trained on these images: its `apply_fn` and weights."""
    apply_fn, params = jaxgp.from_torch(models.resnet())
    return apply_fn, jaxgp.train_map(apply_fn, params, x, y, CLASSES, **HEAD).params


def minilm(x, y, seed=0):
    """MiniLM with LoRA and a new head, after four passes over these sentences."""
    apply_fn, params = jaxgp.from_torch(models.with_lora(models.minilm()))
    steps = 4 * len(y) // 25
    fit = jaxgp.train_map(
        apply_fn, params, x, y, CLASSES, steps=steps, batch_size=25, key=jax.random.key(seed),
        optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, steps)), **ADAPTERS,
    )  # fmt: skip
    return apply_fn, fit.params
