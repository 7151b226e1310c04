"""Frozen dataclasses that JAX can trace: numbers are leaves, structure is static."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast, dataclass_transform

import jax

PyTree: TypeAlias = Any
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def static(**options: Any) -> Any:
    """A field that is part of the structure: a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it with JAX."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def compiled(fn: F) -> F:
    """`jax.jit`, keeping the signature for type checkers, which lose `self` otherwise."""
    return cast(F, jax.jit(fn))


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def row_count(tree: PyTree) -> int:
    """The length of the leading axis that all leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]


def take_rows(tree: PyTree, rows: Any) -> PyTree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def one_row(tree: PyTree) -> PyTree:
    """The shapes and types of a batch of one, for tracing."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype), tree)
