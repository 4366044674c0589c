"""Presents CPU tensors to the binding as those of PyTorch for ROCm, under ci/with-emulator.sh.

It patches only what the binding asks of PyTorch, and only for the length of a native call. Each
storage whose address the binding takes is registered with the interpreter, which lets kernels
touch those bytes and no others.
"""

import ctypes
import os
import weakref

import torch

from groupmm import _native

IS_AVAILABLE = "GROUPMM_EMULATOR_DEVICES" in os.environ

hip = ctypes.CDLL("libamdhip64.so.7") if IS_AVAILABLE else None
_base, _storage_address = torch._C.TensorBase, torch.UntypedStorage.data_ptr
_calling = None
_pointed_at = weakref.WeakValueDictionary()


def check(status):
    hip.hipGetErrorString.restype = ctypes.c_char_p
    assert status == 0, hip.hipGetErrorString(status)


def on_host(tensor):
    """Keeps a CPU tensor one to the binding too."""
    tensor.stays_on_host = True
    return tensor


def addresses_of(tensors):
    """The binding never sees these tensors, so they are registered at each call while they live."""
    _pointed_at.update({id(tensor): tensor for tensor in tensors})
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)


def _is_cuda(tensor):
    if _calling:
        return tensor.is_cpu and not hasattr(tensor, "stays_on_host")
    return _base.is_cuda.__get__(tensor)


class Presenter:
    def __init__(self, monkeypatch):
        self.ordinal, self.stream, self.storages = 0, 0, {}
        dense = "multiply", "explain", "segments", "moe", "moe_backward", "quantize", "dequantize"
        of_layers = "explain_moe", "moe_workspace_bytes", "sort_slots", "permute"
        for name in *dense, *of_layers, "index_blocks", "sparse_multiply":
            monkeypatch.setattr(_native, name, self.presenting(getattr(_native, name)))
        self.is_dry, dry_run = False, _native.dry_run

        def on_the_host(work):
            """A dry run has tensors without memory, and tables that are really on the host."""
            with monkeypatch.context() as patches:
                patches.setattr(self, "is_dry", True)
                return dry_run(work)

        monkeypatch.setattr(_native, "dry_run", on_the_host)

    def presenting(self, native):
        def call(*arguments):
            global _calling
            if self.is_dry:
                return native(*arguments)
            _calling = self
            for tensor in _pointed_at.values():
                self.register(tensor.untyped_storage())
            try:
                return native(*arguments)
            finally:
                _calling = None
                # Only that stream: work that went to another is left undone.
                check(hip.hipStreamSynchronize(ctypes.c_void_p(self.stream)))
                while self.storages:
                    check(hip.hipHostUnregister(ctypes.c_void_p(self.storages.popitem()[0])))

        return call

    def register(self, storage):
        address, size = _storage_address(storage), storage.nbytes()
        if size and address not in self.storages:
            check(hip.hipHostRegister(ctypes.c_void_p(address), ctypes.c_size_t(size), 0))
            self.storages[address] = storage  # alive until the kernels have run
        return address


def _data_ptr(tensor):
    address = _base.data_ptr(tensor)
    if _calling:
        _calling.register(tensor.untyped_storage())
    return address


# The binding looks these up once, so they are in place for the whole process.
if IS_AVAILABLE:
    torch.version.hip = "7.0.0"
    torch.Tensor.is_cuda = property(_is_cuda)
    torch.Tensor.get_device = lambda x: _calling.ordinal if _calling else _base.get_device(x)
    torch.Tensor.data_ptr = _data_ptr
    torch.UntypedStorage.data_ptr = lambda x: (_calling.register if _calling else _storage_address)(
        x
    )
    torch._C._cuda_getCurrentRawStream = lambda _: _calling.stream
