"""Makes a model of transformers call the experts implementation that it was given, or refuse it.

transformers takes any registered name for any model, though only the modules that have its
`use_experts_implementation` ever look at it. It has no hook, so its methods are wrapped.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from . import UnsupportedOptionError
from ._experts_weights import is_packed_here

NAME = "groupmm"

# A name for all, one for each sub-config with "" for the model's own, or None for what configs say.
_Request: TypeAlias = str | dict[str, Any] | None


class _Refusal(UnsupportedOptionError):
    """It keeps its reason, so that an outer model can give it under its own name."""

    reason: str | None


class _Part(NamedTuple):
    path: str
    module: Any
    parent: nn.Module
    wanted: str | None


def _names_used(function: Any) -> set[str]:
    """The attributes and globals that a function and its decorators mention."""
    code = getattr(function, "__code__", None)
    names = set(code.co_names) if isinstance(code, CodeType) else set()
    return names | _names_used(function.__wrapped__) if hasattr(function, "__wrapped__") else names


def _dispatches(module: nn.Module) -> bool:
    """Whether its `forward`, or one that it extends, looks up the experts implementation."""
    for kind in type(module).__mro__:
        if "forward" in vars(kind):
            names = _names_used(vars(kind)["forward"])
            if "_experts_implementation" in names or "forward" not in names:
                return "_experts_implementation" in names
    return False


def _has_hub_kernel(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_replaced = isinstance(forward, MethodType) and forward.__func__ is not type(module).forward
    return is_replaced and hasattr(module, "kernel_layer_name")


def _is_named_experts(part: _Part) -> bool:
    return part.path.rpartition(".")[2] == "experts" or type(part.module).__name__.endswith(
        "Experts"
    )


def _counts_experts(module: nn.Module) -> bool:
    """As a router does. A whole model has that count for its loss, even with no sparse layer."""
    count = getattr(module, "num_experts", None)
    return isinstance(count, int) and count > 1 and not hasattr(module, "post_init")


def _request_in(config: Any) -> dict[str, Any]:
    inner = {key: getattr(config, key, None) for key in config.sub_configs}
    request = {key: _request_in(x) for key, x in inner.items() if x is not None}
    return {"": config._experts_implementation, **request}


def _wanted_by_config(config: Any, request: _Request) -> dict[int, str | None]:
    """By the identity of each config. A name also goes for the sub-configs, and theirs."""
    wanted = {id(config): request.get("") if isinstance(request, dict) else request}
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            wanted |= _wanted_by_config(
                inner, request.get(key) if isinstance(request, dict) else request
            )
    return wanted


def _parts(model: Any, request: _Request) -> list[_Part]:
    """Every module, with the implementation that is asked of it or of the nearest one above."""
    by_config = {} if request is None else _wanted_by_config(model.config, request)

    def visit(path: str, module: nn.Module, parent: nn.Module, wanted: Any) -> Iterator[_Part]:
        config = vars(module).get("config")
        if request is None:
            wanted = getattr(config, "_experts_implementation", None) or wanted
        else:
            wanted = by_config.get(id(config), wanted)
        yield _Part(path, module, parent, wanted)
        for name, child in module.named_children():
            yield from visit(f"{path}.{name}" if path else name, child, module, wanted)

    return list(visit("", model, model, None))


def _mentions_groupmm(request: _Request) -> bool:
    if isinstance(request, dict):
        return any(_mentions_groupmm(entry) for entry in request.values())
    return request == NAME


def is_requested(config: Any) -> bool:
    return _mentions_groupmm(_request_in(config))


def select_everywhere(config: Any) -> None:
    """Unless it names an implementation already."""
    if config._experts_implementation is None and not is_requested(config):
        config._experts_implementation = NAME


def experts_of(model: nn.Module) -> dict[str, tuple[Any, str | None]]:
    """Each module that calls an implementation, and the one that is asked of it, by its path."""
    return {x.path: (x.module, x.wanted) for x in _parts(model, None) if _dispatches(x.module)}


def _fault(part: _Part) -> str | None:
    """Why the part would not run on groupmm, if it is about experts."""
    where = f"`{part.path}` is a {type(part.module).__name__}"
    if _dispatches(part.module):
        is_bypassed = _has_hub_kernel(part.module) or _has_hub_kernel(part.parent)
        return f"{where}, for which `use_kernels` runs a kernel of the Hub" if is_bypassed else None
    # Routers and shared experts lie beside the experts that dispatch.
    is_sparse = _is_named_experts(part) or _counts_experts(part.module)
    if is_sparse and not any(map(_dispatches, part.parent.modules())):
        return f"{where}, which never calls an experts implementation"
    return None


def _refusal(owner: type, reason: str | None) -> _Refusal:
    error = _Refusal(
        f'{{}} cannot use `experts_implementation="{NAME}"`: {{}}', owner.__name__, reason
    )
    error.reason = reason
    return error


def _check(model: Any, request: _Request = None) -> list[_Part]:
    """A model, or a part of one, that has no experts takes any name."""
    parts = _parts(model, request)
    if faulty := [part for part in parts if part.wanted == NAME and _fault(part)]:
        raise _refusal(type(model), _fault(max(faulty, key=_is_named_experts)))
    for path, module, _, name in parts:
        if name not in (None, NAME) and is_packed_here(module):
            rule = 'the packed experts {} run only with `experts_implementation="{}"`, and not "{}"'
            raise UnsupportedOptionError(rule, path, NAME, name)
    if _mentions_groupmm(request):
        wanted = {part.wanted for part in parts if _dispatches(part.module) or _fault(part)}
        if wanted == {None}:
            raise _refusal(type(model), f"{request} names no config that has experts")
    return parts


def _select(parts: list[_Part]) -> None:
    """transformers misses experts whose config is nested or copied, and a user's own models."""
    for _, module, _, wanted in parts:
        config = getattr(module, "config", None)
        is_ours = NAME in (wanted, getattr(config, "_experts_implementation", None))
        if is_ours and wanted is not None and config is not None and _dispatches(module):
            config._experts_implementation_internal = wanted


def _checking_after(method: Callable[..., Any], position: int) -> Callable[..., Any]:
    """For a method that builds or replaces the modules of its argument at `position`."""
    name = list(inspect.signature(method).parameters)[position]

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        _check(arguments[position] if len(arguments) > position else keywords[name])
        return result

    return call


def _checking_constructor(constructor: Any) -> Any:
    @functools.wraps(constructor.__func__)
    def call(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
        request = keywords.get("experts_implementation")
        # An `AutoModel` has moved that argument into the config.
        config = keywords.get("config", arguments[0] if arguments else None)
        if request is None and hasattr(config, "_experts_implementation"):
            request = _request_in(config)
        try:
            result = constructor.__func__(cls, *arguments, **keywords)
        except _Refusal as error:  # of a model inside this one, perhaps
            error.parts = _refusal(cls, error.reason).parts
            raise
        if _mentions_groupmm(request):
            _select(_check(result[0] if isinstance(result, tuple) else result, request))
        return result

    return classmethod(call)


def _checking_setter(setter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def call(self: Any, experts_implementation: _Request) -> None:
        parts = [] if experts_implementation is None else _check(self, experts_implementation)
        setter(self, experts_implementation)
        _select(parts)

    return call


def _checking_keys(setting: Any) -> Any:
    """A config drops the keys that it does not know."""

    def assign(config: Any, request: _Request) -> None:
        if isinstance(request, dict) and _mentions_groupmm(request):
            known = {key: request.get(key) for key in ("", *config.sub_configs)}
            if not _mentions_groupmm(known):
                raise _refusal(type(config), f"{request} names no config that has experts")
        setting.fset(config, request)

    return setting.setter(assign)


@functools.cache
def check_models() -> None:
    """From now on, wherever a model gets the name or new modules."""
    import transformers
    from transformers.quantizers.base import HfQuantizer

    config: Any = transformers.PreTrainedConfig
    config._experts_implementation = _checking_keys(config._experts_implementation)
    model: Any = transformers.PreTrainedModel
    for name in "from_pretrained", "_from_config":
        setattr(model, name, _checking_constructor(inspect.getattr_static(model, name)))
    model.set_experts_implementation = _checking_setter(model.set_experts_implementation)
    for owner, name, position in (
        (model, "post_init", 0),
        (model, "set_use_kernels", 0),
        (HfQuantizer, "preprocess_model", 1),
        (HfQuantizer, "postprocess_model", 1),
    ):
        setattr(owner, name, _checking_after(getattr(owner, name), position))
