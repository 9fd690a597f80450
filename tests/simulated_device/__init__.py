"""A second device for PyTorch, in Python, so that CI can test more than the CPU.

Its tensors live in host memory and run the CPU's kernels. As on a GPU, autograd runs its backward
on a thread of its own, an op refuses tensors of two devices, and autocast follows CUDA's lists. It
has no sparse tensors, no FFT, no forward-mode derivatives, no streams and no asynchrony.
`traffic` counts what a GPU would be asked for.

Call `register()` before the process runs any backward. It needs `c++` and a recent torch,
and cannot be undone.
"""

import collections
import contextlib
import ctypes
import functools
import subprocess
import tempfile
import types
from numbers import Number
from pathlib import Path

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

NAME = "simulated"

aten = torch.ops.aten
_CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
_SET = aten.set_.source_Storage_storage_offset
_libraries = []

traffic = collections.Counter()
"""How many kernels were launched, and how many `waits` and `uploads` there were."""
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}

# CUDA's kernels for these take a host tensor as an index, as lengths, or as a scalar.
_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_ctc_loss"}
_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", "floor_divide"}

_LOW_PRECISION = (
    "linear matmul mm bmm mv addmm baddbmm addbmm addmv einsum prelu conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d.input scaled_dot_product_attention"
)
_FULL_PRECISION = (
    "exp log log1p rsqrt pow.Tensor_Scalar softplus layer_norm group_norm nll_loss mse_loss "
    "softmax.int log_softmax.int sum sum.dim_IntList cumsum logsumexp"
)


def _alias(empty, storage, like):
    _SET.redispatch(_CPU_KERNEL, empty, storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(empty, like.is_conj())
    torch._C._set_neg(empty, like.is_neg())
    return empty


def _device_storage(host):
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _on_device(tensor):
    """Return a device tensor that has the memory of a CPU tensor."""
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _alias(empty, _device_storage(tensor.untyped_storage()), tensor)


def _on_host(tensor):
    """Return a CPU tensor that has the memory of a device tensor."""
    if tensor.is_cpu:
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _alias(empty, tensor.untyped_storage().host, tensor)


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _count(name, args):
    if name == "_copy_from" and args[0].is_cpu != args[1].is_cpu:
        traffic["uploads" if args[0].is_cpu else "waits"] += 1
    elif name in _WAITS:
        traffic["waits"] += 1
    elif not name.startswith(("empty", "resize")):
        traffic["launches"] += 1


def _run(op, *args, **kwargs):
    """Run any op with the CPU's kernel."""
    name = op.overloadpacket.__name__
    if name.startswith("_fft"):  # its backward would crash
        raise NotImplementedError(f"{op} is not simulated")
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        if op.is_view or name in ("set_", "is_set_to"):
            return op.redispatch(_CPU_KERNEL, *args, **kwargs)
        _count(name, args)
        takes_scalars = torch.Tag.pointwise in op.tags or name in _HOST_SCALARS
        pairs = {}

        def to_host(tensor):
            is_index = name in _HOST_INDICES and tensor is not args[0]
            is_scalar = takes_scalars and not tensor.ndim
            is_allowed = is_scalar or (
                is_index and not (tensor.is_floating_point() and tensor.ndim)
            )
            if tensor.is_cpu and not (is_allowed or name == "_copy_from"):
                raise RuntimeError(f"Expected all tensors of {op} to be on the same device")
            alias = _on_host(tensor)
            pairs[id(alias)] = (alias, tensor)
            return alias

        def to_device(tensor):
            return pairs[id(tensor)][1] if id(tensor) in pairs else _on_device(tensor)

        kwargs = {key: "cpu" if key == "device" else _map(to_host, v) for key, v in kwargs.items()}
        args = _map(to_host, args)
        # A number that stood for a tensor comes as a number again, which may need another overload.
        pairs_with_schema = zip(args, op._schema.arguments, strict=False)
        has_number = any(
            str(a.type) == "Tensor" and isinstance(v, Number) for v, a in pairs_with_schema
        )
        kernel = op.overloadpacket if has_number else op
        out = args[1].copy_(args[0]) if name == "_copy_from" else kernel(*args, **kwargs)
        for alias, tensor in pairs.values() if op._schema.is_mutable else ():
            if alias.shape != tensor.shape or alias.data_ptr() != tensor.data_ptr():  # resized
                _alias(tensor, _device_storage(alias.untyped_storage()), alias)
        return _map(to_device, out)


def _autocast(op, is_low, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_low else torch.float32

    def cast(tensor):
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_cast and not tensor.is_cpu else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*_map(cast, args), **{key: _map(cast, v) for key, v in kwargs.items()})


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    let_in, keep, new, let_out = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    width = 2 * hidden.shape[1]
    reset, keep = (from_input[:, :width] + from_hidden[:, :width]).sigmoid().chunk(2, 1)
    new = (from_input[:, width:] + reset * from_hidden[:, width:]).tanh()
    return torch.lerp(new, hidden, keep), hidden.new_empty(0)


def _histogram(values, *args):
    """CUDA's takes integers too."""
    return _on_device(_on_host(values).double().histc(*args).to(values.dtype))


def _device_module():
    """Return what `torch.simulated` must offer. Random numbers come from the CPU's generator."""
    module = types.ModuleType(f"torch.{NAME}")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module.manual_seed_all = module.synchronize = lambda *_: None
    module.device = lambda _: contextlib.nullcontext()
    module.get_rng_state = lambda *_: torch.get_rng_state()
    module.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return module


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    host = getattr(storage, "host", None)
    return clone(storage) if host is None else _device_storage(host.clone())


def _load_storage(storage, location):
    return _device_storage(storage) if location.startswith(NAME) else None


def _load_guard():
    home, source = Path(torch.__file__).parent, Path(__file__).with_name("guard.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
        subprocess.run(["c++", source, *flags, "-o", f"{folder}/guard.so"], check=True)
        ctypes.CDLL(f"{folder}/guard.so")


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def lacks(error):
    """Whether an error of PyTorch's is for something that this device does not have."""
    signs = ("Sparse", "is not simulated", "python_dispatch.cpp", "invalid python storage")
    return type(error) in (RuntimeError, NotImplementedError) and any(
        s in str(error) for s in signs
    )


@functools.cache
def register():
    """Give PyTorch the device."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    _load_guard()
    # The device has no allocator, which copying or loading a storage would ask for.
    torch.UntypedStorage.clone = _clone_storage
    torch.UntypedStorage.cpu = lambda storage: getattr(storage, "host", storage)
    torch.serialization.register_package(1, lambda storage: None, _load_storage)
    every, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((every, ops))
    every.fallback(_run, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # PyTorch's generic kernels for these would not reach the fallback.
    for name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
        ops.impl(name, functools.partial(_run, _overload(name)), "PrivateUse1")
    for names, is_low in ((_LOW_PRECISION, True), (_FULL_PRECISION, False)):
        for name in names.split():
            cast = functools.partial(_autocast, _overload(name), is_low)
            ops.impl(name, cast, "AutocastPrivateUse1")
    ops.impl("histc", _histogram, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        ops.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        ops.impl("_thnn_fused_gru_cell", _gru_cell, key)
        # As with CUDA, `module.to(device)` then keeps each `Parameter` object.
        ops.impl(
            "_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key
        )
