"""A model's own prior: σw² and σb² for each layer, from the way that its arrays start.

A traced initialiser gives a variance exactly. One array gives only an estimate, and a small one,
such as the bias of a single output, next to nothing. But most models start all their layers by one
rule, and most rules are well known. So each array gets the variance of the most probable rule,
given its own numbers and those of the others. Every array's own estimate is among the rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from jaxgp.errors import InputError
from jaxgp.models.base import Own
from jaxgp.models.summaries import Summary
from jaxgp.pytrees import is_traced
from jaxgp.tracing.linearity import affine_in
from jaxgp.tracing.program import Program
from jaxgp.tracing.roles import Role, require_known

VARIANCES = "weight_variance", "bias_variance"

# A rule is: whether it is uniform, a variance, and the size that this is divided by.
_FAN_IN, _NOTHING, _MEAN_FAN, _LAST_AXIS = range(4)
_RULES = [
    (True, 1 / 3, _FAN_IN),  # Equinox's and PyTorch's
    *(
        (uniform, variance, _FAN_IN) for uniform in (False, True) for variance in (1, 2)
    ),  # LeCun, He
    *((uniform, 1, _MEAN_FAN) for uniform in (False, True)),  # Glorot
    *((False, deviation**2, _NOTHING) for deviation in (1, 0.1, 0.02, 0.01)),
    (False, 1, _LAST_AXIS),  # Flax's, for embeddings
]
_SHARED = 0.95  #: the prior probability that an array follows its model's main rule


def own_prior(
    program: Program,
    roles: Sequence[Role],
    names: Sequence[str],
    summary_fn: Callable[[int], Summary],
    own: Own,
) -> tuple[tuple[Role, ...], tuple[Any, Any]]:
    """The roles under a model's own prior, and σw² and σb² by layer, or None where not `own`.

    A bias or a table that starts at fixed values other than zero gets the role "constant". If it
    only moves the outputs' mean, it counts as zero instead, as a kernel leaves that mean out.
    """
    require_known(roles, names)
    starts = {
        role.leaf: summary_fn(role.leaf) for role in roles if role.drawn and own[role.is_bias]
    }
    biases = {role.leaf: starts[role.leaf] for role in roles if role.is_bias and own[1]}
    if {one.square is None for one in biases.values() if math.prod(one.shape) > 1} == {True}:
        # No bias of several numbers is random, so neither is one of a single number.
        starts |= {k: Summary(one.shape, one.value) for k, one in biases.items() if one.peak}
    fan_ins = {role.layer: role.fan_in for role in roles if role.drawn and not role.is_bias}
    count, biased, settled = len(fan_ins), set(), []
    for role in roles:
        if role.leaf in starts and _is_constant(program, role, starts[role.leaf], names):
            role = role._replace(kind="constant")
        elif role.leaf in starts and role.is_bias:
            if role.layer in biased:  # a second bias has a variance of its own
                fan_ins[count], role = fan_ins[role.layer], role._replace(layer=count)
                count += 1
            biased.add(role.layer)
        settled.append(role)
    layers = range(1 + max((role.layer for role in settled if role.drawn), default=-1))
    variances: list[Any] = [None, None]
    for is_bias in filter(own.__getitem__, (0, 1)):
        drawn = [role for role in settled if role.drawn and role.is_bias == is_bias]
        found = _variances([(starts[role.leaf], fan_ins[role.layer]) for role in drawn])
        by_layer = {r.layer: _tidy(v * r.fan_in) for r, v in zip(drawn, found, strict=True)}
        values = [by_layer.get(layer, 0.0) for layer in layers]
        variances[is_bias] = jnp.array(values) if is_traced(values) else tuple(values)
    return tuple(settled), (variances[0], variances[1])


def _is_constant(program: Program, role: Role, start: Summary, names: Sequence[str]) -> bool:
    """Whether an array is kept as it starts. One that can be neither kept nor drawn is refused."""
    fixed = start.square is None and (is_traced(start.value) or start.value != 0)
    if start.flaw or (fixed and role.kind in ("weights", "embedding")):
        raise InputError(
            f"The model's own prior cannot be read from {names[role.leaf]}, which is no fresh "
            f"draw with a mean of zero and one variance: {start.flaw or 'it is not random'}. "
            f"Give {VARIANCES[role.is_bias]} to draw it anew, or a prior_precision."
        )
    if not fixed or (affine := affine_in(program, [role.leaf])) is None:
        return fixed
    return not affine.factors.isdisjoint(program.downstream(range(len(names))))


def require_normal_sums(program: Program, role: Role, start: Summary, name: str) -> None:
    """Refuse a first layer whose few inputs leave its units far from normal, if a sine reads them.

    A kernel takes every array as normal. After a sum of d numbers with an excess kurtosis κ, both
    kernels of a sine are then out by about 0.1 κ / d of their diagonal.
    """
    reached = program.downstream([role.leaf])
    waves = (one for one in program.operations if one.name in ("sin", "cos"))
    if abs(start.kurtosis) > 0.25 * role.fan_in and any(one.inputs[0] in reached for one in waves):
        raise InputError(
            f"The model's own prior has no Gaussian form: {name} is not normal, and sums only "
            f"{role.fan_in} of its numbers, which a sine tells apart. Initialise it from a normal "
            "distribution, or give weight_variance for the kernel of normal weights."
        )


def _tidy(variance: Any) -> Any:
    """A round number, if it differs from one only by the rounding in a float32 initialiser."""
    if is_traced(variance):
        return variance
    rounded = float(f"{variance:.4g}")
    return rounded if math.isclose(rounded, variance, rel_tol=3e-6) else float(variance)


def _variances(arrays: list[tuple[Summary, int]]) -> list[Any]:
    """The variance of each array, which comes with its layer's fan-in."""
    found = [0.0 if one.square is None else one.square for one, _ in arrays]
    noisy = [k for k, (one, _) in enumerate(arrays) if one.peak is not None]
    for k, variance in zip(
        noisy, _inferred([arrays[k] for k in noisy]) if noisy else (), strict=True
    ):
        found[k] = variance
    return found


def _inferred(arrays: list[tuple[Summary, int]]) -> np.ndarray:
    """For each array, the variance of the most probable rule."""
    rows = [(math.prod(a.shape), a.square, a.peak, fan, (1, *a.shape)[-1]) for a, fan in arrays]
    n, square, peak, fan_in, last = np.array(rows, float).T[..., None]
    sizes = np.hstack([fan_in, n**0, (fan_in + n / fan_in) / 2, last])
    rules, weights = list(_RULES), [1.0] * len(_RULES)
    # An array's own estimates are as likely beforehand as the range of values that they stand for.
    estimates = (False, square, n**-0.5), (True, (peak * (1 + 1 / n)) ** 2 / 3, 1 / n)
    for uniform, estimate, error in estimates:
        for size in (_FAN_IN, _NOTHING):
            rules += [(uniform, variance, size) for variance in estimate[:, 0] * sizes[:, size]]
            weights += list(0.1 * error[:, 0])
    flat, numerators, divisors = map(np.array, zip(*rules, strict=True))
    variance = numerators / sizes[:, divisors]  # (arrays, rules)
    inside = (peak**2 < 3.0001 * variance) & (abs(square / variance - 1) < 6 / np.sqrt(n))
    normal = np.log(2 * np.pi * variance) + square / variance
    likelihood = -n / 2 * np.where(flat, np.where(inside, np.log(12 * variance), np.inf), normal)
    prior = np.log(weights) - math.log(sum(weights))
    alone = np.log(1 - _SHARED) + scipy.special.logsumexp(prior + likelihood, 1, keepdims=True)
    votes = np.logaddexp(np.log(_SHARED) + likelihood, alone)  # for each rule as the main one
    main = prior + votes.sum(0) - votes  # by the votes of the other arrays
    main -= scipy.special.logsumexp(main, 1, keepdims=True)
    prior = np.logaddexp(np.log(_SHARED) + main, np.log(1 - _SHARED) + prior)
    return variance[np.arange(len(arrays)), (prior + likelihood).argmax(1)]
