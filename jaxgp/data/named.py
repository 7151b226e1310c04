"""Public data sets by name."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from jaxgp.data import catalog, synthetic
from jaxgp.data.dataset import Dataset
from jaxgp.data.downloads import locate
from jaxgp.data.images import read_cifar, read_idx
from jaxgp.data.splits import standard_split
from jaxgp.data.tables import read_table
from jaxgp.errors import InputError


def load_dataset(
    name: str, part: Literal["all", "train", "validation", "test"] = "all", *, split: int = 0
) -> Dataset:
    """A named data set, from `$JAXGP_DATA/<name>/` or else downloaded once to the user's cache.

    Images are float32 in [0, 1], shaped `(n, height, width, channels)`, and their parts are the
    official ones. So are those of text, which is an `(n,)` array of strings. Everything else is
    float64, and its parts are those of `standard_split`.
    """
    if name not in catalog.DATASETS:
        raise InputError(f"name must be one of {', '.join(catalog.DATASETS)}; got {name!r}.")
    if name in catalog.TEXTS:
        return _sentences(name, part)
    if part not in ("all", "train", "test"):
        raise InputError(f"part must be 'all', 'train' or 'test', got {part!r}.")
    if name in catalog.IMAGE_SETS:
        if part != "all":
            return _images(name, training=part == "train")
        train, test = _images(name, training=True), _images(name, training=False)
        return replace(train, x=np.concatenate([train.x, test.x]), y=np.append(train.y, test.y))
    data = _table(name)
    if part == "all":
        return data
    train_rows, test_rows = standard_split(len(data), split)
    return data.take(train_rows if part == "train" else test_rows)


def _images(name: str, *, training: bool) -> Dataset:
    classes: tuple[str, ...]
    if name == "cifar10":
        archive = locate(name, catalog.CIFAR)
        pixels, labels = read_cifar(archive, "data_batch_" if training else "test_batch")
        classes = catalog.CIFAR_CLASSES
    else:
        source, stem = catalog.IDX[name], "train" if training else "t10k"
        pixels = read_idx(locate(name, source.file(f"{stem}-images-idx3")))[..., None]
        labels = read_idx(locate(name, source.file(f"{stem}-labels-idx1")))
        classes = source.classes
    if len(pixels) != len(labels):
        raise InputError(f"Data set '{name}' has {len(pixels)} images but {len(labels)} labels.")
    x = np.divide(pixels, 255, dtype=np.float32, order="C")
    return Dataset(x, labels.astype(np.int32), targets=("label",), classes=classes)


def _sentences(name: str, part: str) -> Dataset:
    source = catalog.TEXTS[name]
    if part not in (parts := ("all", *source.parts)):
        raise InputError(f"The part of {name} must be one of {parts}, but is {part!r}.")
    labels, sentences = [], []
    for resource in source.parts.values() if part == "all" else [source.parts[part]]:
        path = locate(name, resource)
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text: {error}") from error
        rows = {row: line.split(maxsplit=1) for row, line in enumerate(lines, 1) if line.strip()}
        if not rows:
            raise InputError(f"{path} is empty.")
        for row, (label, *sentence) in rows.items():
            if not (label.isdecimal() and int(label) < len(source.classes) and sentence):
                raise InputError(f"Row {row} of {path} is not a label, a space and a sentence.")
            labels.append(int(label))
            sentences.append(sentence[0].strip())
    x, y = np.array(sentences), np.array(labels, np.int32)
    return Dataset(x, y, ("sentence",), ("label",), source.classes)


def _table(name: str) -> Dataset:
    if name == "waves":
        return synthetic.waves()
    if name == "moons":
        return synthetic.moons()
    if name == "snelson":
        x = np.loadtxt(locate(name, catalog.SNELSON_INPUTS), ndmin=2)
        return Dataset(x, np.loadtxt(locate(name, catalog.SNELSON_OUTPUTS)), features=("x",))
    source = catalog.TABLES[name]
    return read_table(locate(name, source.file), classification=source.classification)
