"""Custom calls of XLA, and what both operations do to their arguments first."""

import ctypes
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .. import _native
from .._errors import ArgumentTypeError, UnsupportedOptionError

Arrays = dict[str, Array]

_TARGET = "groupmm"

# JAX passes a handler on when its platform starts, so this starts none.
for _platform, _address in _native.xla_handlers():
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(_address)), _platform)


class Settings(NamedTuple):
    """The fields of `Call` in python/src/xla/call.rs that a forward and a backward pass share."""

    allow_tf32: bool
    transposed: bool = False
    batch_invariant: bool = False
    activation: tuple[tuple[str, Any], ...] | None = None


def call(
    operation: str, settings: Settings, inputs: Arrays, outputs: Mapping[str, DTypeLike]
) -> Arrays:
    """The core checks the call as it is traced, and gives the shapes of its outputs."""
    fields = settings._asdict() | {"activation": settings.activation and dict(settings.activation)}
    text = json.dumps(dict(fields, operation=operation, inputs=[*inputs], outputs=[*outputs]))
    shapes = _native.xla_check(
        text,
        {name: (array.dtype.name, array.shape) for name, array in inputs.items()},
        {name: jnp.dtype(dtype).name for name, dtype in outputs.items()},
    )
    mesh = jax.sharding.get_abstract_mesh()
    placement: dict[str, Any] = {}
    if mesh.manual_axes:
        first = jax.typeof(next(iter(inputs.values())))
        placement = {"sharding": first.sharding.update(spec=jax.P()), "manual_axis_type": first.mat}
    results = [jax.ShapeDtypeStruct(shapes[name], it, **placement) for name, it in outputs.items()]
    found = jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(
        *inputs.values(), call=text
    )
    return dict(zip(outputs, found, strict=True))


def as_arrays(**given: ArrayLike | None) -> Arrays:
    """Those that are not None. Under `shard_map`, all then vary along the same axes of the mesh.

    That cast stands outside our own derivatives, so JAX sums the gradient of a replicated one.
    """
    arrays = {name: jnp.asarray(value) for name, value in given.items() if value is not None}
    own = {name: jax.typeof(array).mat.varying for name, array in arrays.items()}
    axes = frozenset().union(*own.values())
    return {
        name: jax.lax.pcast(array, tuple(sorted(axes - own[name])), to="varying")
        for name, array in arrays.items()
    }


def as_indices(name: str, array: Array) -> Array:
    """In int32 or int64. An unsigned value past int32 stays too large."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ArgumentTypeError(f"`{name}` is {{}}, but must have integers", array.dtype)
    if array.dtype in (jnp.uint32, jnp.uint64):
        array = jnp.minimum(array, 2**31 - 1)
    return array if array.dtype == jnp.int64 else array.astype(jnp.int32)


def allows_tf32(precision: jax.lax.PrecisionLike) -> bool:
    """As in JAX's own products on a GPU, only the highest precision keeps f32 operands whole."""
    given = jax.config.values["jax_default_matmul_precision"] if precision is None else precision
    try:
        levels = [jax.lax.Precision(it) for it in (given if type(given) is tuple else [given])]
    except ValueError:
        rule = "`precision` is {}, but must be a jax.lax.Precision or a pair of them"
        raise UnsupportedOptionError(rule, given) from None
    return jax.lax.Precision.HIGHEST not in levels
