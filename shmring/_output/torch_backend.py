"""The backend on torch.cuda."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmring._batch import tensors
from shmring._batch.header import Array, ArraySpec
from shmring._engine.threads import join
from shmring._output.backend import Event, Stream
from shmring._slots.slots import Bytes
from shmring.errors import DeviceError

_PORTABLE = 1


class TorchBackend:
    name = "torch"
    can_keep = True

    def __init__(self, index: int | None) -> None:
        try:
            import torch
        except ImportError as error:
            raise DeviceError(
                f"A CUDA device needs torch, which does not import ({error}). Install torch, or "
                'install CuPy and pass output="cupy".'
            ) from error
        self._torch: Any = torch
        # Unlike is_available(), this asks NVML and leaves CUDA usable in later forks.
        count = torch.cuda.device_count()
        if not count:
            built = torch.version.cuda or torch.version.hip
            why = "sees no GPU" if built else "was built without CUDA"
            cure = "Check nvidia-smi and CUDA_VISIBLE_DEVICES" if built else "Install a CUDA build"
            raise DeviceError(
                f"CUDA was asked for, but torch {torch.__version__} {why}. {cure}, or pass "
                'device="cpu".'
            )
        if index is not None and index >= count:
            raise DeviceError(
                f"There is no cuda:{index}: torch sees {count} CUDA device(s). Pass a lower index, "
                "or check CUDA_VISIBLE_DEVICES."
            )
        self._index = index
        self._registered: set[int] = set()
        self._registrar: threading.Thread | None = None

    @functools.cached_property
    def _device(self) -> Any:
        torch = self._torch
        index = torch.cuda.current_device() if self._index is None else self._index
        return torch.device("cuda", index)

    def stream(self) -> Stream:
        return self._torch.cuda.Stream(self._device)

    def current_stream(self) -> Stream:
        return self._torch.cuda.current_stream(self._device)

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        # With the device set first, switching streams makes no context on the thread's own device.
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(stream):
            yield

    def record(self, stream: Stream) -> Event:
        event = self._torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        stream.wait_event(event)

    def done(self, event: Event) -> bool:
        return bool(event.query())

    def synchronize(self, event: Event) -> None:
        event.synchronize()

    def seconds(self, first: Event, second: Event) -> float:
        return float(first.elapsed_time(second)) / 1e3

    def register(self, memory: Bytes) -> None:
        cuda, device, address = self._torch.cuda, self._device, memory.ctypes.data
        runtime, faults = cuda.cudart(), list[object]()

        def lock() -> None:
            try:
                cuda.set_device(device)
                if code := int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE)):
                    faults.append(f"CUDA error {code}")
                else:
                    self._registered.add(address)
            except Exception as error:
                faults.append(error)

        # A failure stays pending on its thread, whose next kernel would raise it. torch has no
        # call to clear it, so it ends with this thread.
        self._registrar = threading.Thread(target=lock, name="shmring-register")
        self._registrar.start()
        join(self._registrar)
        if faults:
            raise DeviceError(str(faults[0]))

    def unregister(self, memory: Bytes) -> None:
        if self._registrar is not None:
            join(self._registrar)  # An interrupt may have cut `register` short.
        address = memory.ctypes.data
        if address in self._registered:
            self._registered.remove(address)
            with self._torch.cuda.device(self._device):
                self._torch.cuda.cudart().cudaHostUnregister(address)

    def pinned(self, nbytes: int) -> Bytes:
        torch = self._torch
        with torch.cuda.device(self._device):
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        memory: Bytes = tensor.numpy()
        return memory

    def empty(self, spec: ArraySpec) -> Any:
        return empty_tensor(self._torch, spec, device=self._device)

    def copy_in(self, array: Any, host: Array) -> None:
        array.copy_(tensors.from_numpy(host, None).view(array.dtype), non_blocking=True)

    def transpose(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def is_array(self, value: object) -> bool:
        torch = self._torch
        return bool(
            isinstance(value, torch.Tensor)
            and value.device == self._device
            and value.layout is torch.strided
            and not (value.is_nested or value.is_quantized)
            and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )

    def describe(self, array: Any, offset: int) -> ArraySpec:
        like, torch_dtype = tensors.to_numpy(self._torch.empty(0, dtype=array.dtype, device="cpu"))
        nbytes = array.numel() * like.itemsize
        shape = tuple(array.shape)
        return ArraySpec(offset, nbytes, like.dtype.str, shape, None, True, torch_dtype)

    def clone(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def copy_out(self, host: Array, array: Any) -> None:
        # torch would apply a lazy conjugation or negation on the host, before the bytes are there.
        source = array.detach().resolve_conj().resolve_neg().contiguous()
        self._torch.from_numpy(host).view(array.dtype).copy_(source, non_blocking=True)

    def keep_for(self, array: Any, stream: Stream) -> None:
        array.record_stream(stream)

    def retire(self, stream: Stream) -> None:
        """torch hands its streams out again, and their cached memory with them."""


def empty_tensor(torch: Any, spec: ArraySpec, **where: Any) -> Any:
    dtype = getattr(torch, spec.torch_dtype or _dtype_name(spec.dtype))
    if not torch.is_inference_mode_enabled():
        return torch.empty(spec.shape, dtype=dtype, **where)
    # A batch made ahead may be used after inference mode has ended.
    with torch.inference_mode(False):
        return torch.empty(spec.shape, dtype=dtype, **where)


@functools.cache
def _dtype_name(code: str | np.dtype[Any]) -> str:
    return np.dtype(code).name
