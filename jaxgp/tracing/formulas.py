"""Elementwise arithmetic as data, which has no shape or floating type and can be saved."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

_SAME_NAME = "add abs sign square sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh"
# The name that NumPy and jax.numpy, or else SciPy and jax.scipy, give to each primitive.
_NUMPY = {name: name for name in [*_SAME_NAME.split(), "floor", "ceil"]} | {
    **{"add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "rem": "fmod"},
    **{"neg": "negative", "max": "maximum", "min": "minimum", "pow": "power", "not": "invert"},
    **{"eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal", "lt": "less"},
    **{"le": "less_equal", "and": "bitwise_and", "or": "bitwise_or", "is_finite": "isfinite"},
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "atanh")},
}
_SPECIAL = {"erf": "erf", "erfc": "erfc", "logistic": "expit", "lgamma": "gammaln"}
_OTHERS: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda xp, _, a: 1 / xp.sqrt(a),
    "one_minus_square": lambda xp, _, a: (1 + a) * (1 - a),
    "integer_pow": lambda xp, power, a: a**power,
    "clamp": lambda xp, _, low, a, high: xp.clip(a, low, high),
    "select_n": lambda xp, _, which, *cases: functools.reduce(
        lambda chosen, k: xp.where(which == k, cases[k], chosen), range(1, len(cases)), cases[0]
    ),
    "cast": lambda xp, dtype, a: xp.asarray(a).astype(dtype),
    "stop_gradient": lambda xp, _, a: a,
}
ELEMENTWISE = frozenset({*_NUMPY, *_SPECIAL, *_OTHERS})


def elementwise(xp: Any, name: str, setting: Any, *operands: Any) -> Any:
    """One of the `ELEMENTWISE` operations, in NumPy or in jax.numpy."""
    if name in _NUMPY:
        return getattr(xp, _NUMPY[name])(*operands)
    if name in _SPECIAL:
        special = scipy.special if xp is np else jax.scipy.special
        return getattr(special, _SPECIAL[name])(*operands)
    return _OTHERS[name](xp, setting, *operands)


@dataclass(frozen=True)
class Formula:
    """A function of one array h, and perhaps of scalar parameters.

    Attributes:
        name: An `ELEMENTWISE` operation; "h"; "number" or "parameter", which `setting` gives; or
            "rule", a custom derivative, whose operands are the value and then each argument with
            the slope in it.
    """

    name: str
    operands: tuple["Formula", ...] = ()
    setting: Any = None

    def __call__(self, h: Any, *parameters: Any, xp: Any = jnp) -> Any:
        """Its values. They have their true derivatives, whatever rules the formula holds."""
        return self._evaluate(xp, h, parameters, None) + xp.zeros_like(h)

    def slope(self, h: Any, *parameters: Any) -> Any:
        """The derivative in h that JAX would take, with `stop_gradient` and custom rules."""
        fn = lambda u: self._evaluate(jnp, u, parameters, h) + jnp.zeros_like(u)
        return jax.jvp(fn, (h,), (jnp.ones_like(h),))[1]

    def has_true_slopes(self, points: np.ndarray, *parameters: Any) -> bool:
        """Whether `slope` is the derivative of the values, by differences near `points`."""
        ruled, true = (
            np.subtract(*(self._evaluate(np, points + d, parameters, at) for d in (1e-5, -1e-5)))
            for at in (points, None)
        )
        return np.allclose(ruled, true, rtol=1e-4, atol=1e-9)

    def parts(self) -> Iterator["Formula"]:
        """Itself and every formula inside it, each once."""
        seen, waiting = {}, [self]
        while waiting:
            if id(part := waiting.pop()) not in seen:
                seen[id(part)] = part
                waiting += part.operands
        return iter(seen.values())

    def replaced(self, changes: dict["Formula", "Formula"]) -> "Formula":
        if self in changes:
            return changes[self]
        return Formula(self.name, tuple(a.replaced(changes) for a in self.operands), self.setting)

    @property
    def __name__(self) -> str:
        """The functions that it is made of, for messages."""
        names = {part.name for part in self.parts()} & {*_SPECIAL, *_SAME_NAME.split()[1:], "max"}
        return " and ".join(sorted(names)) or "an activation"

    @property
    def varies(self) -> bool:
        """Whether it depends on h."""
        return any(part.name == "h" for part in self.parts())

    def _evaluate(self, xp: Any, h: Any, parameters: Any, base: Any) -> Any:
        """With a `base`, what passes no derivative is held at its value there."""
        known: dict[tuple[int, bool], Any] = {}

        def value(part: Formula, held: bool) -> Any:
            if (id(part), held) not in known:
                known[id(part), held] = computed(part, held)
            return known[id(part), held]

        def computed(part: Formula, held: bool) -> Any:
            name, operands, moving = part.name, part.operands, base is not None and not held
            if name in ("h", "number", "parameter"):
                leaf = part.setting if name == "number" else base if held else h
                return parameters[part.setting] if name == "parameter" else leaf
            if name == "stop_gradient" or name == "rule":
                result = value(operands[0], held or moving)
                for argument, slope in zip(operands[1::2], operands[2::2], strict=True):
                    if moving:
                        step = value(argument, False) - value(argument, True)
                        result = result + value(slope, True) * step
                return result
            setting = h.dtype if name == "cast" and part.setting is None else part.setting
            return elementwise(xp, name, setting, *(value(a, held) for a in operands))

        with np.errstate(all="ignore"):
            return value(self, False)


H = Formula("h")
