"""How a model that makes its own weights starts them, read from its traced `init`.

Most initialisers are an elementwise function of one uniform number. That function is followed in
NumPy, on the nodes of a quadrature, which gives its variance exactly and compiles nothing. Any
other initialiser is run, on enough keys for its variance to be known closely.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.models.adapters import Evaluation
from jaxgp.models.summaries import OFF_CENTRE, Summary
from jaxgp.pytrees import PyTree, is_traced
from jaxgp.tracing.program import Program
from jaxgp.tracing.spans import MOVES

_NUMBERS = 2**18  #: that are drawn from an initialiser which cannot be followed
_Z = np.linspace(-6, 6, 1201)  #: the nodes are Φ(z), so that they reach far into the tails
_WEIGHTS = np.exp(-(_Z**2) / 2) / np.exp(-(_Z**2) / 2).sum()
# These also take a scale that the caller is differentiating.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*MOVES, "stop_gradient", "nextafter"), lambda a, *_: a),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{"div": operator.truediv, "sqrt": lambda a: a**0.5},
}
_FUNCTIONS = _ARITHMETIC | {
    **{"max": np.maximum, "min": np.minimum},
    **{"erf": scipy.special.erf, "erf_inv": scipy.special.erfinv},
}


class Initialiser:
    """What a model's own `init` gives for inputs like x. Only what is asked for is computed.

    Attributes:
        params: The shapes of its weights.
        apply_fn: The model as a function of (params, x), with any state such as batch statistics.
    """

    def __init__(self, model: object, x: PyTree) -> None:
        evaluation = Evaluation(model)

        def init_fn(seed: Array) -> PyTree:
            return evaluation.init(jax.random.key(seed), jax.tree.map(jnp.zeros_like, x))

        traced, (self.params, state) = jax.make_jaxpr(init_fn, return_shape=True)(0)
        self._program = program = Program(traced)
        self._follower = _Follower(program)
        state_leaves = range(len(jax.tree.leaves(self.params)), len(program.results))
        state = jax.tree.unflatten(jax.tree.structure(state), self.values(state_leaves))
        self.apply_fn = Partial(evaluation, state)

    def values(self, leaves: Sequence[int], seed: Any = 0) -> list[Array]:
        """The arrays at those places among the leaves of `params`."""
        with jax.ensure_compile_time_eval():
            return self._program.evaluate([seed], [self._program.results[k] for k in leaves])

    def constant(self, leaf: int) -> Any:
        """That array's one value, if its initialiser plainly gives it one; or else None."""
        found = self._follower.followed(self._program.results[leaf], set())
        return None if found is None or np.ndim(found) else Summary.of(found).value

    def summary(self, leaf: int) -> Summary:
        """How that array starts, whatever the key."""
        program, result = self._program, self._program.results[leaf]
        shape, found = program.shape(result), self._follower.followed(result, set())
        if found is None and result not in self._follower.random:
            return Summary.of(*self.values([leaf]))
        if found is None:
            work = sum(operation.size() for operation in program.leading_to([result]))
            seeds = np.arange(1 + min(_NUMBERS // math.prod(shape), 200 * _NUMBERS // work))
            with jax.ensure_compile_time_eval():
                drawn = Summary.of_draw(*jax.vmap(lambda seed: self.values([leaf], seed))(seeds))
            return replace(drawn, shape=shape, peak=None)
        if not np.ndim(found) or not (is_traced(found) or np.ptp(found)):
            return Summary(shape, Summary.of(found).value)
        mean, square = (found * _WEIGHTS).sum(), (found**2 * _WEIGHTS).sum()
        off_centre = checks.known_false(mean**2 < 1e-6 * square)
        excess = 0.0 if is_traced(found) else float((found**4 * _WEIGHTS).sum() / square**2 - 3)
        return Summary(shape, square=square, flaw=OFF_CENTRE * off_centre, kurtosis=excess)


class _Follower:
    """Follows a program's values back to its constants, and to its arguments, which are random."""

    def __init__(self, program: Program) -> None:
        self.program, self.random = program, program.downstream(range(program.arguments))
        self._makers = {value: one for one in program.operations for value in one.outputs}

    def followed(self, value: int, sources: set[int]) -> Any:
        """A value as one number, or as a function of one uniform number at the nodes; else None.

        `sources` gathers the uniform numbers that have been met.
        """
        program, aval = self.program, self.program.avals[value]
        if (operation := self._makers.get(value)) is None:
            if (constant := program.constants.get(value)) is None or np.ndim(constant):
                return None
            return constant if is_traced(constant) else np.float64(constant)
        if not checks.is_floating(aval):
            return None
        if operation.name == "scan":  # which makes the arrays of a stack of layers
            body = program.body(operation)
            return _Follower(body).followed(body.results[operation.outputs.index(value)], sources)
        if operation.name == "bitcast_convert_type" and value in self.random:
            sources.add(value)  # JAX makes a number in [1, 2) by setting the bits of its mantissa
            return 1 + scipy.special.ndtr(_Z) if len(sources) == 1 else None
        sizes = {program.avals[k].size for k in operation.inputs if k in self.random}
        if operation.name not in _FUNCTIONS or sizes - {aval.size}:  # or repeats random numbers
            return None
        operands = [self.followed(k, sources) for k in operation.inputs]
        fn = (_ARITHMETIC if is_traced(operands) else _FUNCTIONS).get(operation.name)
        return None if fn is None or any(one is None for one in operands) else fn(*operands)
