"""Pretrained networks as GPs: the time and memory that they take.

    python benchmarks/pretrained.py kernel    # MiniLM's kernel over all its weights
    python benchmarks/pretrained.py language  # distilgpt2 with LoRA, with a label for each token

It needs the extra `torch`. The models come from the Hugging Face hub.
"""

import argparse
import time

import jax
import measure
import numpy as np
import optax
import pretrained_models as models
from fine_tuning import tokenizer_of, tokens

import jaxgp
from jaxgp.data import load_dataset

IGNORED = -100


def timed(fn, *arguments, **keywords):
    return measure.timed(lambda: jax.block_until_ready(fn(*arguments, **keywords)))


def warm(fn, *arguments, **keywords):
    """The seconds of the first call and of a later one, and the result."""
    first, result = timed(fn, *arguments, **keywords)
    later = measure.warm_seconds(lambda: jax.block_until_ready(fn(*arguments, **keywords)))
    return first, later, result


@jax.jit
def gradient(apply_fn, params, x, y):
    """One forward and backward pass of the usual loss."""

    def loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(apply_fn(params, x), y.clip(0))
        return (losses * (y != IGNORED)).sum()

    return jax.grad(loss)(params)


def one_pass(apply_fn, params, x, y, sizes):
    """The seconds of a pass over all the rows, at the fastest of these batch sizes."""

    def all_batches(size):
        batches = (
            jax.tree.map(lambda a, k=k: a[k : k + size], (x, y)) for k in range(0, len(y), size)
        )
        return [gradient(apply_fn, params, *batch) for batch in batches]

    return min(warm(all_batches, size)[1] for size in sizes)


def report(what, first, seconds, unit):
    print(f"{what}: {seconds:.2f} s, or {seconds / unit:.1f} passes; {first:.0f} s the first time.")


def kernel():
    apply_fn, params = jaxgp.from_torch(models.minilm())
    data = load_dataset("sst2", "train").take(slice(36))
    x = tokens(models.MINILM, data.x, padding="max_length", max_length=10)
    unit = one_pass(apply_fn, params, x, data.y, [36])
    own = jaxgp.jacobian_kernel(apply_fn, params)
    report("The mean over outputs", *warm(own, x)[:2], unit)
    report("The blocks", *warm(own.blocks, x)[:2], unit)


def language():
    apply_fn, params = jaxgp.from_torch(models.with_lora(models.gpt(), moved=True))
    text = load_dataset("sst2", "train").x[:200]
    x = tokens(models.GPT, text, padding="max_length", max_length=24)
    following = np.where(x["attention_mask"], x["input_ids"], IGNORED)[:, 1:]
    y = np.pad(following, ((0, 0), (0, 1)), constant_values=IGNORED)
    unit = one_pass(apply_fn, params, x, y, [10])
    *times, posterior = warm(
        jaxgp.dnn2gp, apply_fn, params, x, y, jaxgp.Categorical(ignore=IGNORED),
        prior_precision=100.0, method="kronecker", curvature_samples=1,
    )  # fmt: skip
    report(f"The fit to {(y != IGNORED).sum():,} labels", *times, unit)

    prompt = tokens(models.GPT, ["the film is"])
    likeliest = np.argsort(-posterior.predict(prompt, variance=False).mean[0, -1])[:10]
    first, seconds, prediction = warm(posterior.predict, prompt, outputs=(-1, likeliest))
    print(f"Ten logits after a prompt: {seconds:.2f} s; {first:.0f} s the first time.")
    for token, mean, variance in zip(
        likeliest, *prediction.mean, *prediction.variance, strict=True
    ):
        print(
            f"  {tokenizer_of(models.GPT).decode(int(token))!r}: {mean:.2f} ± {variance**0.5:.2f}"
        )


if __name__ == "__main__":
    studies = {fn.__name__: fn for fn in (kernel, language)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    start = time.perf_counter()
    studies[parser.parse_args().study]()
    minutes, peak = (time.perf_counter() - start) / 60, measure.process_peak() / 1e9
    print(f"\nIn all {minutes:.1f} minutes, with a peak of {peak:.1f} GB.")
