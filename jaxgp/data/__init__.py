"""Named data sets and users' files, as NumPy arrays. Nothing here imports JAX."""

from jaxgp.data.catalog import DATASETS
from jaxgp.data.dataset import Dataset
from jaxgp.data.named import load_dataset
from jaxgp.data.scaling import Standardizer
from jaxgp.data.splits import standard_split
from jaxgp.data.tables import read_table

__all__ = ["DATASETS", "Dataset", "Standardizer", "load_dataset", "read_table", "standard_split"]
