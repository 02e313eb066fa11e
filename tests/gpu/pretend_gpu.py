"""A pretend GPU: `python -m pytest -m cuda -p tests.gpu.pretend_gpu` runs the CUDA tests on it.

It is a torch backend whose kernels are the CPU's, so it computes real values. As CUDA does, it refuses to mix its
tensors with the CPU's, has a random generator of its own, and replays graphs that forbid waiting for the host. It has
no streams, and says nothing of speed. torch cannot unregister it, so it needs its own process.
"""

import math
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "pretend"
_MEMORY = 2**32
counts = Counter()  # launches, bytes, syncs (the host waits for a result), uploads, captures and replays.
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_generator = torch.Generator()
_recording = None  # The kernels of the graph that is being captured.
_libraries = []
_sync_debug = {"mode": 0}

_METADATA_ONLY = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default)
_METADATA_ONLY += (aten.view_as_real.default, aten.view_as_complex.default)
_METADATA_ONLY += (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor)
_ALLOCATIONS = (aten.empty, aten.empty_strided, aten.resize_)
_SIZED_BY_VALUES = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.bincount)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
# CUDA has one kernel for each of these, where torch would give an unknown backend many or none.
_WHOLE = (aten.convolution.default, aten.convolution_backward.default, aten.copy_.default)
_WHOLE += (aten._foreach_add_.List, aten._foreach_copy_.default, aten._foreach_mul_.Scalar, aten.index.Tensor)
_WHOLE += (aten.native_layer_norm.default, aten.native_group_norm.default, aten.mse_loss.default)
_IN_LOW_PRECISION = (aten.linear.default, aten.baddbmm.default, aten.matmul.default, aten.conv2d.default)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    """A CPU tensor with the same memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().host, *layout)


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _wait(kind, op):
    assert _recording is None, f"{op} spoils a capture, after which CUDA's state cannot be trusted"
    if _sync_debug["mode"] == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {op}")
    counts[kind] += 1


def _count(op, args, tensors, written):
    """Refuse what CUDA refuses."""
    packet, on_cpu = op.overloadpacket, [own for own in tensors if not _is_ours(own)]
    if packet is aten.copy_ and on_cpu:
        return _wait("uploads" if _is_ours(args[0]) else "syncs", op)
    if packet in _INDEXING and _is_ours(args[0]):
        indices = [own for own in args[1] if own is not None]
        if any(own.dtype == torch.bool for own in indices):
            _wait("syncs", op)
        for own in indices:
            if not _is_ours(own):
                _wait("uploads", op)
                on_cpu = [other for other in on_cpu if other is not own]
    if any(own.ndim for own in on_cpu) or not all(map(_is_ours, written)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME} and cpu.")
    if packet in (aten._local_scalar_dense, aten.equal, *_SIZED_BY_VALUES):
        _wait("syncs", op)
    counts["launches"] += packet not in (*_ALLOCATIONS, aten._local_scalar_dense)


@contextmanager
def _own_generator():
    callers = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    torch.rand(1)  # One seed gives other numbers here than on the CPU.
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(callers)


def _compute(op, args, kwargs):
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        return op(*args, **kwargs)


def _tensors(values):
    return [own for own in tree_leaves(values) if isinstance(own, torch.Tensor)]


def _kernel(op, *args, **kwargs):
    if op in _METADATA_ONLY:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if op is aten._foreach_copy_.default and not all(map(_is_ours, _tensors(args))):
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source)
        return None
    if op is aten._copy_from.default:
        return _kernel(aten.copy_.default, args[1], args[0])
    declared = op._schema.arguments
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):  # torch has unwrapped them.
        is_tensor = (isinstance(own.type, torch.TensorType) for own in declared)
        args = [torch.as_tensor(own) if wanted else own for own, wanted in zip(args, is_tensor, strict=False)]
    given = dict(zip((own.name for own in declared), args, strict=False)) | kwargs
    written = _tensors([given.get(own.name) for own in declared if own.is_write])
    tensors = _tensors((args, kwargs))
    _count(op, args, tensors, written)
    if op.overloadpacket is aten.empty and math.prod(args[0]) > _MEMORY:
        raise torch.OutOfMemoryError("The pretend GPU is out of memory.")
    hosts = {id(own): _on_host(own) for own in tensors}
    host_args, host_kwargs = tree_map(lambda own: hosts[id(own)] if id(own) in hosts else _on_host(own), (args, kwargs))
    results = _compute(op, host_args, host_kwargs)
    for own in filter(_is_ours, written):
        if (host := hosts[id(own)]).shape != own.shape or host.stride() != own.stride():
            _point_at(own, host)
    arguments = {id(hosts[id(own)]): own for own in tensors}
    if op.overloadpacket not in _ALLOCATIONS:
        touched = {own.data_ptr(): own for own in _tensors((list(hosts.values()), results))}.values()
        read_and_written = [own for own in written if any(own is other for other in _tensors(args))]
        n_bytes = sum(min(own.nbytes, own.untyped_storage().nbytes()) for own in [*touched, *read_and_written])
        counts["bytes"] += n_bytes
        if _recording is not None:
            _recording.append((op, host_args, host_kwargs, results, n_bytes))

    def returned(value):
        if not isinstance(value, torch.Tensor):
            return value
        return arguments[id(value)] if id(value) in arguments else _on_device(value)

    return tree_map(returned, results)


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(*(own.to(dtype) if _is_ours(own) and own.dtype == torch.float32 else own for own in args), **kwargs)


class Graph:
    """Replays the kernels on the same memory, and none of the Python around them."""

    @contextmanager
    def capturing(self, pool=None, stream=None, capture_error_mode="global"):
        global _recording
        _recording = self._kernels = []
        counts["captures"] += 1
        try:
            yield
        finally:
            _recording = None

    def pool(self):
        return None

    def replay(self):
        counts["replays"] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results, n_bytes in self._kernels:
                counts.update({"replayed launches": 1, "replayed bytes": n_bytes})
                for kept, new in zip(_tensors(results), _tensors(_compute(op, args, kwargs)), strict=True):
                    kept.copy_(new)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        super().__init__()


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


def _give_storages_memory():
    """Copying and saving a tensor allocate a storage directly, for which this backend has no allocator."""
    clone, cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
    to = torch.UntypedStorage.to

    def sent(storage):
        return _on_device(torch.empty(0, dtype=torch.uint8).set_(clone(storage))).untyped_storage()

    torch.UntypedStorage.clone = lambda own: sent(own.host) if own.device.type == NAME else clone(own)
    torch.UntypedStorage.cpu = lambda own: clone(own.host) if own.device.type == NAME else cpu(own)
    torch.UntypedStorage.to = lambda own, *, device, **_: sent(own) if device.type == NAME else to(own, device=device)


def install():
    """From now on `device: cuda` means this device."""
    from fa_torch import devices

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    everything, whole = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_kernel, "PrivateUse1")
    for op in _WHOLE:
        whole.impl(op, partial(_kernel, op), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in _IN_LOW_PRECISION:
        whole.impl(op, partial(_autocast, op), "AutocastPrivateUse1")
    _libraries.extend([everything, whole])
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # Module.to keeps the Parameter objects.
    _give_storages_memory()

    stream = SimpleNamespace(wait_stream=lambda other: None)
    torch.Generator = _Generator
    devices.own_gpu = lambda: torch.device(NAME, 0)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_name=lambda device=None: "a pretend GPU",
        get_device_capability=lambda device=None: (9, 0),
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        is_current_stream_capturing=lambda: _recording is not None,
        synchronize=lambda device=None: _wait("syncs", "synchronize"),
        default_generators=(_generator,),
        device=lambda device: nullcontext(),
        Stream=lambda device=None: stream,
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        graph=Graph.capturing,
        CUDAGraph=Graph,
        get_sync_debug_mode=lambda: _sync_debug["mode"],
        set_sync_debug_mode=lambda mode: _sync_debug.update(mode=mode),
    )


def pytest_configure(config):
    install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") or item.get_closest_marker("real_gpu"):
        pytest.skip("it needs a real GPU")


@contextmanager
def counted():
    """What the block adds to the counts."""
    before, added = counts.copy(), Counter()
    yield added
    added.update(counts - before)
