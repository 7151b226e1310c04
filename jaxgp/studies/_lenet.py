"""What the studies of LeNet share: their config, images, and MAP and VOGN training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Dataset, load_dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax
from jaxgp.runner.schema import Count, Fraction, Positive, Section, Study

ImageSet = Literal["mnist", "fashion-mnist", "cifar10"]


class Images(Section):
    name: ImageSet = "mnist"
    classes: Annotated[int, Field(ge=2, le=10)] = 10
    """The network is trained and scored on the first so many classes."""
    train: Count | None = None
    """Use only the first so many training images."""
    test: Count | None = None


class Map(Section):
    prior_precision: Positive = 6.0
    epochs: Count = 6


class Vogn(Section):
    """VOGN starts from the MAP weights."""

    prior_precision: Positive = 100.0
    epochs: Count = 3
    rate: Fraction = 0.02


class LeNetStudy(Study):
    precision: Literal["auto", "float32", "float64"] = "float32"
    data: Images = Images()
    batch_size: Count = 128
    map: Map = Map()
    vogn: Vogn = Vogn()


@dataclass(frozen=True, eq=False)
class Trained:
    """LeNet by MAP and by VOGN. `everything` is the training set before classes were dropped."""

    model: Any
    params: Any
    vogn: Any
    everything: Dataset
    train: Dataset
    test: Dataset

    @classmethod
    def create(cls, config: LeNetStudy, run: Run) -> Trained:
        """Train, or pick up the checkpoints of a run that was killed."""
        data = config.data
        everything = images(data.name, "train", data.train)
        test = images(data.name, "test", data.test)
        train, test = (part.take(part.y < data.classes) for part in (everything, test))
        if not len(train) or not len(test):
            raise InputError(
                f"data.train and data.test leave no image of the first {data.classes} classes."
            )
        model = jaxgp.LeNet(outputs=data.classes)
        init_key, map_key, vogn_key = jax.random.split(jax.random.key(config.seed), 3)

        def options(name: str, stage: Map | Vogn) -> dict[str, Any]:
            return {
                "prior_precision": stage.prior_precision,
                "steps": stage.epochs * -(-len(train) // config.batch_size),
                "batch_size": config.batch_size,
                "progress": run.show_progress,
                "checkpoint": run.step_file(name).with_suffix(".npz"),
            }

        problem = train.x, train.y, jaxgp.Categorical()
        start = jax.jit(model.init)(init_key, train.x[:1])
        fit = jaxgp.train_map(
            model.apply, start, *problem, key=map_key, **options("map", config.map)
        )
        vogn = jaxgp.train_variational(
            model.apply, fit.params, *problem, key=vogn_key, rate=config.vogn.rate,
            **options("vogn", config.vogn),
        )  # fmt: skip
        return cls(model, fit.params, vogn, everything, train, test)

    def laplace(self, config: LeNetStudy, method: str, **options: Any) -> Any:
        problem = self.train.x, self.train.y, jaxgp.Categorical()
        prior = config.map.prior_precision
        return jaxgp.dnn2gp(
            self.model.apply, self.params, *problem, prior_precision=prior, method=method, **options
        )


def images(name: str, part: Literal["train", "test"], count: int | None) -> Dataset:
    """Pixels in [0, 1], or in [−1, 1] for colour photographs, whose background is not zero."""
    data = load_dataset(name, part).take(slice(count))
    x = np.asarray(
        2 * data.x - 1 if name == "cifar10" else data.x, jax.dtypes.canonicalize_dtype(float)
    )
    return Dataset(x, data.y, classes=data.classes)
