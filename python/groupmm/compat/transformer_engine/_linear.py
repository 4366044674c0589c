"""`GroupedLinear`: its parameters, options and state."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import UnsupportedOptionError
from ..._pytorch import applying, without_dynamo
from ...torch import compute_dtype
from . import _global_state, _state_dict
from ._launch import is_on, is_traceable
from ._megatron import MegatronExperts
from ._passes import Linear, Parameters, Request, Splits, tensors_of

_INIT_STD = 0.023
_apply_eagerly = applying(Linear)


def _share(name: str, features: int, tp_size: int) -> int:
    if features % tp_size:
        raise ValueError(f"`{name}` is {features}, which `tp_size` {tp_size} does not divide")
    return features // tp_size


def _mark_parallel(parameter: Any, dimension: int) -> None:
    """`dimension` counts from the end, so that it suits a stack too."""
    parameter.tensor_model_parallel = True
    parameter.partition_dim, parameter.partition_stride = parameter.dim() + dimension, 1


def _refuse_distributed(weights: Parameters) -> None:
    """Such a weight is a shard, which Transformer Engine has its owner gather."""
    for index, weight in enumerate(tensors_of(weights)):
        if getattr(weight, "is_distributed_weight", False):
            raise UnsupportedOptionError(
                f"weight {index} is marked `is_distributed_weight`, which is not supported"
            )


def _check_buffer(name: str, buffer: Tensor | None, like: Tensor, columns: int) -> None:
    if buffer is None:
        return
    wanted = f"[{len(like)}, {columns}] of {like.dtype} on {like.device}"
    found = f"{list(buffer.shape)} of {buffer.dtype} on {buffer.device}"
    if found != wanted:
        raise ValueError(f"`{name}` is {found}, but must be {wanted}")
    if buffer.requires_grad:
        raise ValueError(f"`{name}` must not require grad")


class GroupedLinear(MegatronExperts):
    """`num_gemms` linear layers, each of which takes its own consecutive rows of one input.

    The arguments are those of Transformer Engine 2.21. Like its module, this one does no
    communication. `ub_name` and `name` are labels. `save_original_input` asks for what it always
    does. `use_grouped_tensor` only keeps `delay_wgrad_compute` from delaying the biases' gradients.
    The default `device` is a GPU if there is one.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: torch.distributed.ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__()
        _global_state.refuse_quantized_parameters()
        if ub_overlap_rs or ub_overlap_ag:
            option = "ub_overlap_rs" if ub_overlap_rs else "ub_overlap_ag"
            raise UnsupportedOptionError(f"`{option}` is not supported: there is no communication")
        if parallel_mode not in (None, "column", "row"):
            raise ValueError(
                f"`parallel_mode` is {parallel_mode!r}, but must be column, row or None"
            )
        tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        for argument, value, least in (
            ("num_gemms", num_gemms, 0),
            ("in_features", in_features, 0),
            ("out_features", out_features, 0),
            ("tp_size", tp_size, 1),
        ):
            if value < least:
                raise ValueError(f"`{argument}` is {value}, but must be at least {least}")
        if bias and tp_size > 1:
            raise UnsupportedOptionError(f"`bias` is not supported with a `tp_size` of {tp_size}")

        self.num_gemms, self.name, self.ub_name = num_gemms, name, ub_name
        self.in_features = _share(
            "in_features", in_features, tp_size if parallel_mode == "row" else 1
        )
        self.out_features = _share(
            "out_features", out_features, tp_size if parallel_mode == "column" else 1
        )
        self.tp_group, self.tp_size, self.parallel_mode = tp_group, tp_size, parallel_mode
        self.sequence_parallel = sequence_parallel and tp_size > 1
        self.use_bias, self.return_bias, self.apply_bias = (
            bias,
            return_bias,
            bias and not return_bias,
        )
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        if use_grouped_tensor is None:
            use_grouped_tensor = is_on("NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM", False)
        self.save_original_input, self.use_grouped_tensor = save_original_input, use_grouped_tensor
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias and bias
        self.params_dtype = params_dtype or torch.get_default_dtype()
        self.init_method = init_method
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._delayed: deque[Callable[[], None]] | None = deque() if delay_wgrad_compute else None
        self._wgrad_hooks: list[Callable[[], Any]] = []
        self._extra_state: Any = None

        if device is None:
            device = torch.get_default_device()
            device = "cuda" if device.type == "cpu" and torch.cuda.is_available() else device
        self._create_parameters(torch.empty(0, dtype=self.params_dtype, device=device))
        self.reset_parameters()

    def _create_parameters(self, like: Tensor) -> None:
        """In Transformer Engine's order, on which an optimiser's saved state depends."""
        shapes = {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}
        for index in range(self.num_gemms):
            for kind, shape in shapes.items():
                if kind == "bias" and not self.use_bias:
                    setattr(self, f"bias{index}", like)
                elif not self._is_stacked(kind):
                    setattr(self, f"{kind}{index}", nn.Parameter(like.new_empty(shape)))
        for kind, shape in shapes.items():
            if self._is_stacked(kind):
                setattr(self, kind, nn.Parameter(like.new_empty(self.num_gemms, *shape)))

    def _is_stacked(self, kind: str) -> bool:
        return self.single_grouped_weight if kind == "weight" else self.single_grouped_bias

    def _operand(self, kind: str) -> Any:
        """The weights or the biases, as a list or a stack."""
        if self._is_stacked(kind):
            return getattr(self, kind)
        return [getattr(self, f"{kind}{index}") for index in range(self.num_gemms)]

    def _random_state(self) -> contextlib.AbstractContextManager[Any]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = [self.rng_tracker_name] if self.rng_tracker_name else []
        return self.get_rng_state_tracker().fork(*names)  # type: ignore[no-any-return]

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters, unless they are on the meta device, and mark their kind."""
        weights = self._operand("weight")
        biases = tensors_of(self._operand("bias")) if self.use_bias else []
        with torch.no_grad():
            for weight in () if defer_init else weights:
                if weight.is_meta:
                    continue
                with self._random_state():
                    (self.init_method or (lambda x: x.normal_(0, _INIT_STD)))(weight)
            for bias in () if defer_init else biases:
                bias.zero_()

        for weight in tensors_of(weights):
            _mark_parallel(weight, -1 if self.parallel_mode == "row" else -2)
        parameter: Any
        for parameter in biases:
            if self.parallel_mode == "column":
                _mark_parallel(parameter, -1)
            elif self.parallel_mode == "row":
                parameter.sequence_parallel = self.sequence_parallel
        for parameter in self.parameters() if self.need_backward_dw() else ():
            parameter.skip_backward_post_hook = True

    def set_tensor_parallel_group(self, tp_group: torch.distributed.ProcessGroup | None) -> None:
        """Record the group. The parameters keep their shapes."""
        self.tp_group = tp_group

    def forward(
        self,
        inp: Tensor,
        m_splits: Tensor | Sequence[int],
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | list[Tensor]]:
        """[..., in_features] gives [..., out_features]. `m_splits` holds each layer's rows.

        Rows past them are zeros, or left alone in the 2-D buffers `out` and `dgrad_out`. With
        `return_bias`, the biases are returned too instead of being added: as a list, or as the one
        parameter of `single_grouped_bias`.
        """
        _global_state.refuse_quantization()
        sizes = self._check(inp, m_splits)
        x = inp if inp.dim() == 2 else inp.unsqueeze(0).flatten(0, -2)
        x = x if (dtype := compute_dtype(x)) == x.dtype else x.to(dtype)
        _check_buffer("out", out, x, self.out_features)
        _check_buffer("dgrad_out", dgrad_out, x, self.in_features)

        if self.num_gemms == 0:
            y = x[:, :0] @ x.new_empty(0, self.out_features) if out is None else out
        else:
            has_buffers = out is not None or dgrad_out is not None
            is_pure = not (has_buffers or self.fuse_wgrad_accumulation or self.need_backward_dw())
            is_hidden = torch.compiler.is_dynamo_compiling() and not (is_pure and is_traceable())
            multiply = self._multiply_eagerly if is_hidden else self._multiply
            y = multiply(x, sizes, bool(is_first_microbatch), out, dgrad_out)
        y = y if inp.dim() == 2 else y.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return y
        biases = self._operand("bias")
        return y, biases if self.single_grouped_bias else [bias.to(y.dtype) for bias in biases]

    def _multiply(
        self, x: Tensor, sizes: Splits, is_first: bool, out: Tensor | None, dgrad_out: Tensor | None
    ) -> Any:
        weights: Parameters = self._operand("weight")
        biases: Parameters | None = self._operand("bias") if self.apply_bias else None
        _refuse_distributed(weights)
        fuses = self.fuse_wgrad_accumulation
        is_first = is_first and fuses and not _global_state.is_capturing_for_all_microbatches()
        delays_biases = self.need_backward_dw() and not self.use_grouped_tensor
        request = Request(
            weights, biases, sizes, out, dgrad_out, fuses, is_first, self._delayed, delays_biases
        )
        is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        apply: Any = Linear.apply if torch.compiler.is_dynamo_compiling() else _apply_eagerly
        return apply(x, request, is_autocast, *tensors_of(weights), *tensors_of(biases))

    # A compiled backward pass would fix the buffers and flags that it saw when it was traced.
    _multiply_eagerly = without_dynamo(_multiply)

    def _check(self, inp: Tensor, m_splits: Tensor | Sequence[int]) -> Splits:
        if not isinstance(inp, Tensor):
            raise TypeError(f"`inp` is a {type(inp).__name__}, but must be a tensor")
        if inp.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"`inp` has shape {list(inp.shape)}, but `in_features` is {self.in_features}"
            )
        shape = list(m_splits.shape) if isinstance(m_splits, Tensor) else [len(m_splits)]
        if shape != [self.num_gemms]:
            raise ValueError(
                f"`m_splits` has shape {shape}, but must hold a size for each of the "
                f"{self.num_gemms} layers of `num_gemms`"
            )
        return m_splits if isinstance(m_splits, Tensor) else tuple(m_splits)

    def need_backward_dw(self) -> bool:
        """Whether the parameters' gradients wait for `backward_dw`."""
        return self._delayed is not None

    def backward_dw(self) -> None:
        """Add the gradients of the oldest delayed backward pass, if any, and run the hooks."""
        if not self._delayed:
            return
        with torch.no_grad():
            self._delayed.popleft()()
        for hook in self._wgrad_hooks:
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Have `backward_dw` call `hook` once it has added its gradients."""
        self._wgrad_hooks.append(hook)

    def get_extra_state(self) -> Any:
        """Transformer Engine's FP8 scales, if some were loaded. They are kept, but not used."""
        return torch.empty(0, dtype=torch.uint8) if self._extra_state is None else self._extra_state

    def set_extra_state(self, state: Any) -> None:
        self._extra_state = None if _state_dict.is_empty(state) else state
        if self._extra_state is not None:
            warnings.warn(
                "`_extra_state` holds FP8 state, which is kept but not used", stacklevel=2
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """`state` is PyTorch's own copy."""
        _state_dict.merge_extra_states(state, prefix, self.num_gemms)
        for kind in ("weight", "bias") if self.use_bias else ("weight",):
            _state_dict.convert(state, prefix, kind, self.num_gemms, self._is_stacked(kind))
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
