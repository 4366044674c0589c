"""`ragged_dot`, and the two GEMMs that are each other's derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._errors import ArgumentTypeError, ArgumentValueError, UnsupportedOptionError
from ._ffi import Settings, allows_tf32, as_arrays, as_indices, call

_DOT, _WGRAD = "ragged_dot", "ragged_wgrad"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _gemm(
    operation: str, settings: Settings, dtype: DTypeLike, lhs: Array, rhs: Array, sizes: Array
) -> Array:
    inputs = {"lhs": lhs, "rhs": rhs, "group_sizes": sizes}
    return call(operation, settings, inputs, {"out": dtype})["out"]


def _forward(*arguments: Any) -> tuple[Array, tuple[Array, ...]]:
    return _gemm(*arguments), arguments[3:]


def _backward(
    operation: str, settings: Settings, _: DTypeLike, saved: tuple[Array, ...], cotangent: Array
) -> tuple[Array, Array, None]:
    """XLA drops a GEMM whose gradient is not used."""
    lhs, rhs, sizes = saved
    # The cotangent of an f32 result may be rounded to bf16, but f16 lacks the range for it.
    working = cotangent.dtype if lhs.dtype == jnp.float16 else lhs.dtype

    def gemm(kind: str, a: Array, b: Array, transposed: bool = False) -> Array:
        own = settings._replace(transposed=transposed)
        found = _gemm(kind, own, working, a.astype(working), b.astype(working), sizes)
        return found.astype(lhs.dtype)

    if operation == _WGRAD:
        return gemm(_DOT, rhs, cotangent, transposed=True), gemm(_DOT, lhs, cotangent), None
    factors = (cotangent, lhs) if settings.transposed else (lhs, cotangent)
    return gemm(_DOT, cotangent, rhs, not settings.transposed), gemm(_WGRAD, *factors), None


_gemm.defvjp(_forward, _backward)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """`jax.lax.ragged_dot`: each group of the rows of `lhs` [M, K], times its own `rhs` [G, K, N].

    The operands are bfloat16, float16 or float32. Rows past the last group give zeros.
    """
    if group_offset is not None:
        raise UnsupportedOptionError("`group_offset` is not supported, here or in JAX itself")
    if out_sharding is not None:
        whole = functools.partial(
            ragged_dot, precision=precision, preferred_element_type=preferred_element_type
        )
        placed: Array = jax.sharding.auto_axes(whole, out_sharding=out_sharding)(
            lhs, rhs, group_sizes
        )
        return placed
    arrays = as_arrays(lhs=lhs, rhs=rhs, group_sizes=group_sizes)
    for name, dimensions in ("lhs", 2), ("rhs", 3), ("group_sizes", 1):
        if name not in arrays or arrays[name].ndim != dimensions:
            rule = f"`{name}` must have {dimensions} dimensions, but has shape {{}}"
            raise ArgumentValueError(rule, jnp.shape(arrays.get(name, 0)))
    a, b, sizes = arrays.values()
    common = jnp.promote_types(a.dtype, b.dtype)
    wanted = common if preferred_element_type is None else jnp.dtype(preferred_element_type)
    if preferred_element_type is not None and wanted not in (
        jnp.bfloat16,
        jnp.float16,
        jnp.float32,
    ):
        rule = "`preferred_element_type` is {}, but must be bfloat16, float16 or float32"
        raise ArgumentTypeError(rule, wanted)
    # A GEMM writes its operands' type or f32.
    written = common if wanted == common else jnp.dtype(jnp.float32)
    operands = a.astype(common), b.astype(common), as_indices("group_sizes", sizes)
    return _gemm(_DOT, Settings(allows_tf32(precision)), written, *operands).astype(wanted)
