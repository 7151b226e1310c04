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
    """Make `cls` a frozen dataclass and register it with JAX.

    `jax.tree_util.register_dataclass` is not used because on JAX 0.10 it gives classes with the
    same fields equal structures, so `jit` now and then runs one's code for the other.
    """
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in traced], (
            cls,
            *(getattr(node, name) for name in fixed),
        )

    def flatten_with_keys(node: T) -> tuple[Any, tuple[Any, ...]]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: Any, children: Any) -> T:
        return cls(**dict(zip(traced + fixed, (*children, *structure[1:]), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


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


def join_rows(*trees: PyTree) -> PyTree:
    """One tree with the rows of all, in order."""
    return jax.tree.map(lambda *leaves: jax.numpy.concatenate(leaves), *trees)
