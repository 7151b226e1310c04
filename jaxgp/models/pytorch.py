"""A PyTorch module as a JAX function of its weights, through torchax."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.pytrees import PyTree


def from_torch(
    module: Any, trainable: Callable[[str], bool] | None = None
) -> tuple[Partial, dict[str, Array]]:
    """`(apply_fn, params)` for a PyTorch module, in evaluation mode. It needs the extra `torch`.

    A dict of inputs goes in as keyword arguments and a tuple as positional ones. Of a Hugging Face
    result, the logits come out. The weights are copied, so the module can change afterwards.

    Args:
        module: A `torch.nn.Module`; or the name on the Hugging Face hub, or the folder, of a model
            for transformers to load.
        trainable: Says of each parameter's name whether it goes in `params`. By default those that
            require a gradient do. The others, and the buffers, are bound to `apply_fn`.
    """
    torch = _environment()[0]
    if isinstance(module, str | os.PathLike):
        module = _pretrained(module)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module must be a torch.nn.Module, but is a {type(module).__name__}.")
    if trainable is not None and not callable(trainable):
        raise InputError(f"trainable must be a function of a name, but is {trainable!r}.")
    weights = dict(module.named_parameters())
    names = [k for k, w in weights.items() if (trainable(k) if trainable else w.requires_grad)]
    if not names:
        raise InputError(f"No parameter is trainable. The last ones are {list(weights)[-4:]}.")
    tensors = weights | dict(module.named_buffers())
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
    params = {name: arrays.pop(name) for name in names}
    hollow = {id(t): torch.nn.Parameter(t.detach().to("meta"), False) for t in weights.values()}
    structure = copy.deepcopy(module, hollow).eval()
    return Partial(TorchModule(structure), arrays), params


@dataclass(frozen=True, eq=False)
class TorchModule:
    """A module without its weights, called as `(frozen, params, x)`."""

    structure: Any

    def __call__(self, frozen: dict[str, Array], params: dict[str, Array], x: PyTree) -> Any:
        torch, environment = _environment()
        # Tensors that a module keeps as plain attributes are constants.
        constants = {
            f"{prefix}.{name}".lstrip("."): _as_array(value)
            for prefix, part in self.structure.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, torch.Tensor)
        }
        x = jax.tree.map(jnp.asarray, dict(x) if isinstance(x, Mapping) else x)
        tensors, x = environment.j2t_iso((constants | frozen | params, x))
        arguments = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        with environment, torch.no_grad(), jax.numpy_rank_promotion("allow"):
            result = torch.func.functional_call(self.structure, tensors, *arguments)
            return environment.t2j_iso(_outputs(result))


def _outputs(result: Any) -> Any:
    if not hasattr(result, "to_tuple"):  # which marks a Hugging Face result
        return result
    return result["logits"] if "logits" in result else result[0]


def _as_array(tensor: Any) -> Array:
    """A copy, in the same type."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == _environment()[0].bfloat16:  # which NumPy lacks
        return checks.cast(tensor.float().numpy(), jnp.bfloat16)
    values = tensor.numpy()
    return checks.cast(values, jax.dtypes.canonicalize_dtype(values.dtype))


def _pretrained(name: Any) -> Any:
    import transformers

    try:
        kinds = transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"]
        kind = getattr(transformers, kinds[0], transformers.AutoModel)
        return kind.from_pretrained(name, attn_implementation="eager")
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot load {os.fspath(name)!r}: {error}") from error


@functools.cache
def _environment() -> tuple[Any, Any]:
    """torch, and a torchax environment with two operations in forms whose layers can be found."""
    try:
        import torch
        import torchax
    except ImportError as error:
        raise InputError(
            f"from_torch needs the extra `torch`, which is not installed ({error}). In a clone of "
            'jaxgp, run pip install -e ".[torch]".'
        ) from error
    with jax.ensure_compile_time_eval():
        environment = torchax.tensor.Environment()

    def call(fn: Callable[..., Array], *arguments: Any, **keywords: Any) -> Any:
        return environment.j2t_iso(fn(*environment.t2j_iso(arguments), **keywords))

    aten = torch.ops.aten
    forms: dict[Any, Any] = {aten.embedding: _embedding, aten.addmm: _addmm}
    for packet, fn in forms.items():
        for operation in (packet, packet.default):
            environment.override_op_definition(operation, functools.partial(call, fn))
    return torch, environment


def _embedding(table: Array, rows: Array, padding_idx: int = -1, *_: Any, **__: Any) -> Array:
    """As in PyTorch, the padding's row takes no derivative."""
    found = jnp.take(table, rows, axis=0)
    return jnp.where((rows == padding_idx)[..., None], jax.lax.stop_gradient(found), found)


def _addmm(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return (a @ b if alpha == 1 else alpha * (a @ b)) + (bias if beta == 1 else beta * bias)
