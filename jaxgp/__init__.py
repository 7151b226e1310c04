"""Turn neural networks into Gaussian processes: DNN2GP, NNGP and NTK.

The public names are listed in `__init__.pyi`. Each loads on first use, so that the command line
can answer without waiting for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("estimators")  # which needs scikit-learn
