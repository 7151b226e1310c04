"""Training data as something to sum over: arrays, arrays spread over devices, or a stream.

Trainers and posteriors both read their data through these.
"""

from jaxgp.observations.batch import Batch, Term
from jaxgp.observations.reading import Observations, observe, placed, refuse_data, stepping_for
from jaxgp.observations.shards import Shards
from jaxgp.observations.stream import Stream

__all__ = [
    "Batch",
    "Observations",
    "Shards",
    "Stream",
    "Term",
    "observe",
    "placed",
    "refuse_data",
    "stepping_for",
]
