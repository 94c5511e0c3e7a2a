"""Every operation passes through here: it is held to CUDA's rules, and then computed on the CPU."""

import ctypes
import os
import weakref
from functools import cache, partial

shim = ctypes.PyDLL(os.environ["SIMULATED_CUDA_SHIM"], ctypes.RTLD_GLOBAL)
shim.relabel.argtypes = [ctypes.c_void_p, ctypes.c_int]
shim.relabel_storage.argtypes = shim.relabel.argtypes

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from . import nccl  # noqa: E402
from .state import STATE  # noqa: E402

aten = torch.ops.aten
relabel = shim.relabel
HOST = -1
CPU, FAKE = torch.device("cpu"), torch._C._TorchDispatchModeKey.FAKE
SEQUENCES = (list, tuple)
REPEAT = aten.repeat_interleave.Tensor
COPIES = {aten._to_copy, aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size.
WAITING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero}
WAITING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.masked_select, aten.bincount}
_counted = {}  # a weak reference to each storage that STATE.allocated includes


def tensors(value):
    """The tensors in a value, at any depth of lists and tuples."""
    if not isinstance(value, SEQUENCES):
        return [value] if isinstance(value, torch.Tensor) else []
    found = []
    for item in value:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, SEQUENCES) and item and type(item[0]) is not int:  # not a shape
            found += tensors(item)
    return found


def placed(args, kwargs):
    """An operation's tensors: those on the device, and those on the host."""
    on_device, on_host = [], []
    for tensor in tensors((*args, *kwargs.values()) if kwargs else args):
        (on_device if tensor.is_cuda else on_host).append(tensor)
    return on_device, on_host


def compute(function, args, kwargs, result_device, given=None):
    """Call an operation with its tensors labelled as the CPU's, and label its new results as that device's."""
    on_device, on_host = given or placed(args, kwargs)
    labels = [(tensor._cdata, tensor.get_device()) for tensor in on_device]
    for pointer, _ in labels:
        relabel(pointer, HOST)
    try:
        result = function(*args, **kwargs)
        if function.namespace == "c10d":
            nccl.finish(result)
    finally:
        for pointer, index in labels:
            relabel(pointer, index)
    if result_device is not None:
        stay = [tensor._cdata for tensor in on_host]
        for tensor in tensors(result):
            if tensor._cdata not in stay:
                relabel(tensor._cdata, result_device)
    return result


@cache
def _kind(function):
    """Which rules an operation falls under. Asking torch each time would cost more than most operations do."""
    if function.namespace == "aten" and function._can_decompose():
        return "composite"
    for kind, operations in (("copy", COPIES), ("index", INDEXING), ("wait", WAITING)):
        if function.overloadpacket in operations:
            return kind
    return "plain"


class CudaRules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, so no operation needs the wrapper that hides it from the compiler

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if types and any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operations on its local tensors
        kwargs = dict(kwargs) if kwargs else {}
        if torch._C._get_dispatch_mode(FAKE) is not None:
            return function(*args, **kwargs)  # DTensor works out shapes in this way
        given = on_device, on_host = placed(args, kwargs)
        if on_host and function.namespace == "c10d":
            raise RuntimeError("No backend type associated with device type cpu")  # NCCL's own words
        asked = kwargs.get("device")
        if not on_device and not any(isinstance(one, torch.device) and one.type == "cuda" for one in (*args, asked)):
            return function(*args, **kwargs)
        kind = _kind(function)
        if kind == "composite":  # inference mode hands these over whole
            with self:
                return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        device = _result_device(asked, on_device)
        if device not in (None, STATE.device):
            raise RuntimeError(f"{function} on cuda:{device}, but this process owns cuda:{STATE.device}")
        _check_placement(function, kind, args, kwargs, on_host, device)
        if asked is not None and asked.type != "meta":
            kwargs["device"] = CPU
        if STATE.recording is not None:
            return STATE.recording.record(function, args, kwargs)
        result = compute(function, args, kwargs, device, given)
        if device is not None and not function.is_view:
            _count_memory(result)
        return result


def _result_device(asked, on_device):
    if asked is None:
        return on_device[0].get_device()
    if asked.type != "cuda":
        return None
    return STATE.device if asked.index is None else asked.index


def _check_placement(function, kind, args, kwargs, on_host, device):
    if kind == "copy":
        if on_host or device is None:
            _wait("a copy between host and device")
        if device is None:
            STATE.bytes_to_host += args[0].nbytes
    elif kind == "index":
        if not args[0].is_cuda:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if len(args) > 2 and not args[2].is_cuda and args[2].ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device: {function}")
        if any(not index.is_cuda or index.dtype == torch.bool for index in tensors(args[1])):
            _wait("a host or boolean index")
    elif kwargs.get("device") is None:
        for tensor in on_host:  # only a single number may come from the host, and only to be read
            is_written = tensor is args[0] and function._schema.is_mutable
            if tensor.ndim or is_written or function.overloadpacket in (aten.stack, aten.cat):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu: {function}")
    if kind == "wait" or (function is REPEAT and kwargs.get("output_size") is None):
        _wait(function)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _wait(reason):
    STATE.waits += 1
    if STATE.waits_are_errors or STATE.recording is not None:
        raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")


def _count_memory(result):
    for tensor in tensors(result):
        if not tensor.is_cuda or tensor.layout != torch.strided:
            continue
        storage = tensor.untyped_storage()
        if storage._cdata not in _counted:
            _counted[storage._cdata] = weakref.ref(storage, partial(_free, storage._cdata, storage.nbytes()))
            STATE.allocated += storage.nbytes()
            STATE.peak = max(STATE.peak, STATE.allocated)
            if STATE.allocated > STATE.memory - STATE.taken_by_others:
                raise torch.OutOfMemoryError("CUDA out of memory.")


def _free(pointer, size, reference):
    del _counted[pointer]
    STATE.allocated -= size
