"""MAP and variational trainers, and the pure steps that they repeat."""

from jaxgp.training.descent import map_step
from jaxgp.training.map import Fit, train_map
from jaxgp.training.objective import map_objective

__all__ = ["Fit", "map_objective", "map_step", "train_map"]
