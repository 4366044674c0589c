"""Hands PEFT's adapters on experts to groupmm as factors.

PEFT's `target_parameters` wraps an experts module in a `ParamWrapper` for each of its weights, and
that merges its adapter into a copy of the weight for each call. PEFT has no hook, so three of the
wrapper's methods are wrapped. Its parameters, and so its files, stay as they are.
"""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import UnsupportedOptionError
from ._experts_selection import NAME
from ._experts_weights import PROJECTIONS, is_quantized, plain_shape

# The attribute in which an experts module has its adapters during a call, by their weights' names.
_OFFERS = "groupmm_adapters"


class Adapter(NamedTuple):
    a: Tensor  # [E, K, r], or PEFT's own [E * r, K]
    b: Tensor  # [E, r, N], or [N, r * E]
    scale: float
    experts: int

    def stacked(self) -> "Adapter":
        """`moe` needs no such views, which are costly for the host to differentiate."""
        if self.a.dim() == 3:
            return self
        a = torch.unflatten(self.a, 0, (self.experts, -1))
        b = torch.unflatten(self.b, 1, (-1, self.experts))
        return Adapter(a.mT, b.permute(2, 1, 0), self.scale, self.experts)


class _Offer:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.is_taken = adapter, False


def joined(adapters: list[Adapter]) -> Adapter:
    """Several adapters are one of all their ranks."""
    if len(adapters) == 1:
        return adapters[0]
    adapters = [it.stacked() for it in adapters]
    scaled = torch.cat([it.a * it.scale for it in adapters], 2)
    return Adapter(scaled, torch.cat([it.b for it in adapters], 1), 1.0, len(scaled))


def _adapter_of(wrapper: Any, names: list[str]) -> Adapter:
    a, b, scales, experts = wrapper.lora_A, wrapper.lora_B, wrapper.scaling, wrapper.num_experts
    return joined([Adapter(a[x].weight, b[x].weight, scales[x], experts) for x in names])


def _refusal(reason: str) -> UnsupportedOptionError:
    import peft

    return UnsupportedOptionError(
        'PEFT {} cannot adapt experts that have `experts_implementation="groupmm"`: {}',
        peft.__version__,
        reason,
    )


def take_adapter(module: Any, name: str) -> Adapter | None:
    """The one that the module's weight has in this call. The caller must apply it."""
    if hasattr(module, "parametrizations") and name in module.parametrizations:
        kinds = [type(it).__module__ for it in module.parametrizations[name]]
        if any(kind.startswith("peft.") for kind in kinds):
            raise _refusal(
                f"it has merged an adapter into {name} by a way that groupmm does not know"
            )
    offer: _Offer | None = vars(module).get(_OFFERS, {}).get(name)
    if offer is None:
        return None
    offer.is_taken = True
    return offer.adapter


def lora_arguments(
    first: Adapter | None, second: Adapter | None, dtype: torch.dtype
) -> dict[str, Any]:
    """Those of `moe`, for tokens of that type."""
    if first is None and second is None:
        return {}
    pairs = [
        it and [x if x.dtype == torch.float32 else x.to(dtype) for x in (it.a, it.b)]
        for it in (first, second)
    ]
    scales = [1.0 if it is None else it.scale for it in (first, second)]
    return {"lora_in": pairs[0], "lora_out": pairs[1], "lora_scale": scales}


def _is_ours(wrapper: Any) -> bool:
    module = wrapper.get_base_layer()
    wanted = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return wanted == NAME and wrapper.parameter_name in PROJECTIONS and hasattr(module, "has_gate")


def _is_on_quantized(wrapper: Any) -> bool:
    return _is_ours(wrapper) and is_quantized(wrapper.get_base_layer(), wrapper.parameter_name)


@contextlib.contextmanager
def _offering(wrapper: Any, active: list[str]) -> Iterator[None]:
    if not (names := [name for name in active if name in wrapper.lora_A]):
        yield
        return
    module, offer = wrapper.get_base_layer(), _Offer(_adapter_of(wrapper, names))
    # A module's own `setattr` is slow.
    attributes = vars(module)
    others = attributes.get(_OFFERS, {})
    attributes[_OFFERS] = {**others, wrapper.parameter_name: offer}
    try:
        yield
    finally:
        attributes[_OFFERS] = others
    if not offer.is_taken:
        raise _refusal(f"a {type(module).__name__} ran without groupmm, and so without its adapter")


def _activating(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def _activate_lora(self: Any, active_adapters: list[str]) -> Any:
        return (_offering if _is_ours(self) else theirs)(self, active_adapters)

    return _activate_lora


def _standing_in(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT takes the factors' shapes and type from the weight, whose packed codes have others."""

    def get_param(self: Any) -> Any:
        weight = theirs(self)
        if not _is_on_quantized(self):
            return weight
        module = self.get_base_layer()
        dtype = getattr(module.config, "dtype", None)
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        one = torch.zeros((), dtype=dtype, device=weight.device)
        return one.expand(plain_shape(module, self.parameter_name))

    return get_param


def _refusing_quantized(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def merge(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_on_quantized(self):
            rule = "load the adapter on the model in 16 bits to merge it"
            raise _refusal(
                f"{self.parameter_name} is quantised, so nothing can be added to it; {rule}"
            )
        return theirs(self, *arguments, **keywords)

    return merge


_HOOKS = {"_activate_lora": _activating, "get_param": _standing_in, "merge": _refusing_quantized}


class _Probe(nn.Module):
    """It returns its weight as [E, K, N], with any adapter merged."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.stack = is_transposed, nn.Parameter(torch.zeros(3, 4, 5))

    def forward(self, _: Tensor) -> Tensor:
        return self.stack if self.is_transposed else self.stack.mT


def _means_the_same(is_transposed: bool) -> bool:
    """Whether PEFT's own merge agrees with our reading of its parameters."""
    import peft

    with torch.device("cpu"), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(_Probe(is_transposed)).float()
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=["0.stack"], init_lora_weights=False
        )
        [wrapper] = peft.inject_adapter_in_model(config, model).children()
        a, b, scale, _ = _adapter_of(wrapper, ["default"]).stacked()
        with torch.autocast("cpu", enabled=False):
            return torch.allclose(wrapper(torch.zeros(1)), scale * a @ b, atol=1e-3)


def _fault(wrapper: type) -> str | None:
    if missing := [name for name in _HOOKS if not hasattr(wrapper, name)]:
        return f"its ParamWrapper has no {missing[0]}"
    try:
        agrees = _means_the_same(False) and _means_the_same(True)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return f"its ParamWrapper has changed ({error!r})"
    return None if agrees else "its factors have a layout that groupmm does not know"


def _refusing(theirs: Callable[..., Any], fault: str) -> Callable[..., Any]:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_ours(self):
            raise _refusal(fault)
        return theirs(self, *arguments, **keywords)

    return forward


@functools.cache
def serve_peft() -> None:
    """From now on, if PEFT is installed. If it has changed, our experts refuse it."""
    if importlib.util.find_spec("peft") is None:
        return
    try:
        from peft.tuners.lora import ParamWrapper
    except ImportError:  # `take_adapter` refuses whatever takes its place.
        return
    wrapper: Any = ParamWrapper
    if (fault := _fault(wrapper)) is not None:
        wrapper.forward = _refusing(wrapper.forward, fault)
        return
    for name, wrap in _HOOKS.items():
        theirs = getattr(wrapper, name)
        setattr(wrapper, name, functools.wraps(theirs)(wrap(theirs)))
