"""What jaxgp raises and warns of. Each also derives from the built-in that a caller would guess."""


class JaxgpError(Exception):
    """The base of every error that jaxgp raises on purpose."""


class InputError(JaxgpError, ValueError):
    """An argument or a file is not what was asked for."""


class NumericalError(JaxgpError, ArithmeticError, ValueError):
    """The arguments were valid but the arithmetic failed: a singular matrix, say."""


class BudgetError(JaxgpError, MemoryError):
    """The request does not fit in memory. It is refused before anything is allocated."""


class PrecisionWarning(UserWarning):
    """The floating type is too narrow for the result to be trusted."""


class InputWarning(UserWarning):
    """An argument is valid, but is probably not what was meant."""


class ConvergenceWarning(UserWarning):
    """A search or an iterative solver stopped short of its goal."""
