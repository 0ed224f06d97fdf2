"""Tensors as numpy arrays and back. Nothing here imports torch before the user has."""

import contextlib
import sys
from typing import Any

import numpy as np
lazy import torch

from shmring._batch.header import Array, is_ml_dtype

_WIDTHS = frozendict({1: "uint8", 2: "int16", 4: "int32", 8: "int64"})


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is plain strided host memory, with nothing hidden in a subclass."""
    return bool(
        tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor of torch's own class, which is no more than its numbers."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    return is_dense(value) and not (value.requires_grad or value.is_conj() or value.is_neg())


def to_numpy(tensor: Any) -> tuple[Array, str | None]:
    """A view of a dense tensor, and the name of its dtype if numpy lacks that."""
    try:
        return tensor.numpy(), None
    except TypeError, RuntimeError:
        pass

    plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach().resolve_conj().resolve_neg()
    try:
        return plain.numpy(), None
    except TypeError:
        bits = plain.view(getattr(torch, _WIDTHS[plain.element_size()]))
        return bits.numpy(), str(plain.dtype).removeprefix("torch.")


def from_numpy(array: Array, torch_dtype: str | None) -> Any:
    torch = sys.modules.get("torch") or __import__("torch")
    try:
        tensor = torch.from_numpy(array)
    except TypeError:
        if not is_ml_dtype(array.dtype):
            raise
        return from_numpy(array.view(_WIDTHS[array.itemsize]), array.dtype.name)
    return tensor if torch_dtype is None else tensor.view(getattr(torch, torch_dtype))


def restore(tensor: Any, cls: type, requires_grad: bool, state: dict[str, Any]) -> Any:
    """Give an unpacked tensor its subclass, gradient flag and attributes back."""
    if not is_tensor(tensor):
        return tensor
    if type(tensor) is not cls:
        tensor = tensor.as_subclass(cls)
    tensor.__dict__.update(state)
    tensor.requires_grad = requires_grad
    return tensor


def has_plain_state(tensor: Any) -> bool:
    """Whether `restore` can rebuild it: a subclass that pickles itself is left to do so."""
    cls: Any = type(tensor)
    return cls in (torch.Tensor, torch.nn.Parameter) or (
        cls.__reduce_ex__ is torch.Tensor.__reduce_ex__
        and cls.__setstate__ is torch.Tensor.__setstate__
        and getattr(cls, "__getstate__", None) is getattr(torch.Tensor, "__getstate__", None)
        and not getattr(cls, "__slots__", ())
    )


def sparse_parts(tensor: Any) -> tuple[Any, ...] | None:
    """The arguments for `build_sparse`, if the tensor is a plain sparse one."""
    if type(tensor) is not torch.Tensor or "sparse" not in str(tensor.layout):
        return None
    _, (layout, parts) = tensor.detach().__reduce_ex__(5)  # type: ignore[no-untyped-call]
    return (layout, *parts)


def build_sparse(layout: Any, *parts: Any) -> Any:
    """Used instead of torch's unpickling, which keeps each sparse tensor, and so its slot."""
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=False)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)


def compact(keys: Any) -> Any:
    """Keys with their tensors cloned, since pickling a slice would send its whole storage."""
    if type(keys) is list and keys and is_tensor(keys[0]):
        return [compact(key) for key in keys]
    return keys.clone() if is_tensor(keys) else keys


def host_copy(array: Any) -> Any:
    """A private copy on the host. A tensor stays a tensor, and any other array becomes numpy's."""
    if is_tensor(array):
        return array.detach().to("cpu", copy=True)
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get"):
        # CuPy copies on the current device's stream, wherever the array is.
        with getattr(array, "device", contextlib.nullcontext()):
            return array.get()
    return np.asarray(array).copy()
