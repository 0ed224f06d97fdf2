"""Replaces torch's CUDA kernels with its CPU ones, which run when their stream comes to them.

As on a GPU, a queued kernel has only its tensors' addresses, and keeps none of them alive.
"""

import ctypes
import functools
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tests.stand_in import library
from tests.stand_in.bridge import StandIn

_CYCLES_PER_SECOND = 1.5e9

# These launch no kernel, and nor do views.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
_KEPT |= {"_local_scalar_dense", "_efficientzerotensor"}
# The host must see the data before it can return from these.
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_TENSOR = object()  # Stands for one among an operator's arguments.

_replacements = torch.library.Library("aten", "IMPL")


class _Place(NamedTuple):
    """Where a device tensor lies."""

    address: int
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    conjugated: bool
    negated: bool

    def on_host(self):
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = (ctypes.c_char * ((last + 1) * self.dtype.itemsize)).from_address(self.address)
        view = torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)
        view = view.conj() if self.conjugated else view
        return torch._neg_view(view) if self.negated else view


def _host_view_later(tensor):
    """A function that gives the tensor's memory as a host tensor."""
    if not tensor.is_cuda:
        return tensor.clone().detach
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return _Place(tensor.data_ptr(), *layout).on_host


def _device_of(tensors):
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}.")
    return devices.pop()


class _Call:
    """An operator with its arguments, apart from their tensors."""

    def __init__(self, operator, leaves, structure):
        self._operator, self._structure = operator, structure
        self._leaves = [_TENSOR if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def run(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        arguments, keywords = tree_unflatten(leaves, self._structure)
        return self._operator(*arguments, **keywords)


def _tensors_in(value):
    return list(filter(torch.is_tensor, tree_leaves(value)))


def _allocate_results(call, inputs, trial_inputs, device):
    """A trial on the host shows what results there will be, and which of them are inputs."""

    def on_device(result):
        for tensor, trial_input in zip(inputs, trial_inputs, strict=True):
            if result is trial_input:
                return tensor if tensor.shape == result.shape else tensor.resize_(result.shape)
        return torch.empty_like(result, device=device)

    return tree_map_only(torch.Tensor, on_device, call.run(trial_inputs))


@torch.inference_mode()
def _compute(call, sources, targets):
    values = _tensors_in(call.run(source() for source in sources))
    for target, value in zip(targets, values, strict=True):
        if target().data_ptr() != value.data_ptr():
            target().copy_(value)


def _launch(operator, *arguments, **keywords):
    leaves, structure = tree_flatten((arguments, keywords))
    call, inputs = _Call(operator, leaves, structure), _tensors_in(leaves)
    runtime, device = StandIn.current, _device_of(inputs)
    stream = runtime.stream_of(torch.cuda.current_stream(device))
    torch.cuda.check_error(library.cudaGetLastError())  # A launch raises what was left pending.

    if _WAITING.intersection(operator.tags):
        stream.synchronize()
        trial_inputs = [_host_view_later(tensor)().clone() for tensor in inputs]
    else:
        trial_inputs = [torch.zeros_like(tensor, device="cpu") for tensor in inputs]
    results = _allocate_results(call, inputs, trial_inputs, device)
    sources = [_host_view_later(tensor) for tensor in inputs]  # Only now, as `out` may have grown.
    targets = [_host_view_later(tensor) for tensor in _tensors_in(results)]
    runtime.enqueue(stream, functools.partial(_compute, call, sources, targets))
    return results


def _are_alike(*pair):
    """Whether the bytes of one can be copied to the other as they are."""
    forms = {(tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()) for tensor in pair}
    return len(forms) == 1 and all(tensor.is_contiguous() for tensor in pair)


def _copy(target, source, non_blocking=False):
    """Only a conversion on one device is a kernel. Any other copy is torch's own code."""
    copy = torch.ops.aten.copy_.default
    if target.device == source.device and not _are_alike(target, source):
        return _launch(copy, target, source)
    StandIn.current.call()
    own_code = torch.DispatchKeySet(torch.DispatchKey.CPU)  # One function serves every device.
    return copy.redispatch(own_code, target, source, non_blocking)


def _sleep(cycles):
    StandIn.current.stream_of(torch.cuda.current_stream()).delay(cycles / _CYCLES_PER_SECOND)


def replace():
    torch.cuda._sleep = _sleep
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are overridden.
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, short_name = full_name.partition("::")
            name, _, overload = short_name.partition(".")
            if namespace != "aten" or name in _KEPT:
                continue
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                _replacements.impl(short_name, functools.partial(_launch, operator), "CUDA")
        _replacements.impl("copy_", _copy, "CUDA")
