"""The expert layer and its backward pass."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike

from .._errors import ArgumentValueError
from ._ffi import Arrays, Settings, allows_tf32, as_arrays, as_indices, call

_TABLES = "expert_ids", "group_sizes", "expert_map"

# The inputs, the first GEMM's result, and the names of the gradients that are wanted. Those are
# the keys of a dictionary, since what is saved may have no other leaves than arrays.
_Saved = tuple[Arrays, Array, dict[str, None]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(settings: Settings, inputs: Arrays) -> Array:
    return call("moe", settings, inputs, {"y": inputs["x"].dtype})["y"]


def _forward(settings: Settings, primals: dict[str, CustomVJPPrimal]) -> tuple[Array, _Saved]:
    inputs = {name: primal.value for name, primal in primals.items()}
    wanted = [name for name, primal in primals.items() if primal.perturbed and name not in _TABLES]
    found = call("moe", settings, inputs, dict.fromkeys(["y", "saved"], inputs["x"].dtype))
    return found["y"], (inputs, found["saved"], dict.fromkeys(wanted))


def _backward(settings: Settings, saved: _Saved, dy: Any) -> tuple[dict[str, Array | None]]:
    inputs, first, wanted = saved
    gradients: dict[str, Array | None] = dict.fromkeys(inputs)
    if wanted and not isinstance(dy, jax.custom_derivatives.SymbolicZero):
        dtypes = {name: inputs[name].dtype for name in wanted}
        gradients.update(
            call("moe_backward", settings, inputs | {"dy": dy, "saved": first}, dtypes)
        )
    return (gradients,)


_layer.defvjp(_forward, _backward, symbolic_zeros=True)


def moe(
    x: ArrayLike,
    w_in: ArrayLike,
    w_out: ArrayLike,
    expert_ids: ArrayLike | None = None,
    expert_weights: ArrayLike | None = None,
    *,
    expert_map: ArrayLike | None = None,
    group_sizes: ArrayLike | None = None,
    activation: str = "swiglu",
    bias_in: ArrayLike | None = None,
    bias_out: ArrayLike | None = None,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    gate_softcap: float | None = None,
    up_softcap: float | None = None,
    transposed: bool = False,
    precision: jax.lax.PrecisionLike = None,
    batch_invariant: bool = False,
) -> Array:
    """Each token's weighted sum, over its experts, of `activation(x @ w_in) @ w_out`.

    `x` is [T, H], and `expert_ids` and `expert_weights` are [T, top_k]. `w_in` is [E, H, 2I] with
    the gate first, or [E, H, I] without one, and `w_out` is [E, I, H]. With `transposed`, both have
    their last two dimensions swapped, as checkpoints store them. An id that is negative, or E or
    more, adds nothing.

    Rows that are in their experts' order take `group_sizes` in place of `expert_ids`. `precision`
    is that of `ragged_dot`, and the other arguments are those of `groupmm.torch.moe`.
    """
    inputs = as_arrays(
        x=x,
        w_in=w_in,
        w_out=w_out,
        expert_ids=expert_ids,
        expert_weights=expert_weights,
        expert_map=expert_map,
        group_sizes=group_sizes,
        bias_in=bias_in,
        bias_out=bias_out,
    )
    if "x" not in inputs:
        raise ArgumentValueError("`x` is None, but must be an array")
    inputs |= {name: as_indices(name, inputs[name]) for name in _TABLES if name in inputs}
    numbers = {
        "gate_alpha": gate_alpha,
        "gate_limit": gate_limit,
        "gate_softcap": gate_softcap,
        "up_softcap": up_softcap,
    }
    parameters = [(name, str(float(it))) for name, it in numbers.items() if it is not None]
    named = (("name", str(activation)), *parameters)
    settings = Settings(allows_tf32(precision), bool(transposed), bool(batch_invariant), named)
    return _layer(settings, inputs)
