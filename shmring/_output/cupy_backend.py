"""The backend on CuPy."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmring._batch.header import Array, ArraySpec, dtype_code
from shmring._output.backend import Event, Stream
from shmring._slots.slots import Bytes
from shmring.errors import BatchError, DeviceError

_PORTABLE = 1


class CupyBackend:
    name = "cupy"
    can_keep = False

    def __init__(self, index: int | None) -> None:
        try:
            import cupy
        except ImportError as error:
            raise DeviceError(
                f'output="cupy" needs CuPy, which does not import ({error}). Install the wheel for '
                "your CUDA version: shmring[cupy-cuda12] or shmring[cupy-cuda13]."
            ) from error
        self._cupy: Any = cupy
        self._runtime = runtime = cupy.cuda.runtime
        try:
            count, why = runtime.getDeviceCount(), "the count is 0"
        except (RuntimeError, OSError) as error:
            count, why = 0, str(error)
        if not count:
            raise DeviceError(
                f"CUDA was asked for, but CuPy sees no GPU ({why}). Check nvidia-smi and "
                'CUDA_VISIBLE_DEVICES, or pass output="numpy" and no device.'
            )
        if index is not None and index >= count:
            raise DeviceError(
                f"There is no cuda:{index}: CuPy sees {count} CUDA device(s). Pass a lower index, "
                "or check CUDA_VISIBLE_DEVICES."
            )
        self._index = index

    @functools.cached_property
    def _id(self) -> int:
        return int(self._runtime.getDevice()) if self._index is None else self._index

    def _device(self) -> Any:
        return self._cupy.cuda.Device(self._id)

    def stream(self) -> Stream:
        with self._device():
            return self._cupy.cuda.Stream(non_blocking=True)

    def current_stream(self) -> Stream:
        with self._device():
            return self._cupy.cuda.get_current_stream()

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        with self._device():
            # Leaving `with stream` forgets a stream that the user chose with `use()`.
            before = self._cupy.cuda.get_current_stream()
            try:
                with stream:
                    yield
            finally:
                before.use()

    def record(self, stream: Stream) -> Event:
        with self._device():
            event = self._cupy.cuda.Event(block=True)
            event.record(stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        with self._device():  # The null stream is that of the current device.
            stream.wait_event(event)

    def done(self, event: Event) -> bool:
        return bool(event.done)

    def synchronize(self, event: Event) -> None:
        event.synchronize()

    def seconds(self, first: Event, second: Event) -> float:
        return float(self._cupy.cuda.get_elapsed_time(first, second)) / 1e3

    def register(self, memory: Bytes) -> None:
        with self._device():
            try:
                self._runtime.hostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)
            except self._runtime.CUDARuntimeError as error:
                raise DeviceError(str(error)) from error

    def unregister(self, memory: Bytes) -> None:
        with self._device(), contextlib.suppress(self._runtime.CUDARuntimeError):
            self._runtime.hostUnregister(memory.ctypes.data)

    def pinned(self, nbytes: int) -> Bytes:
        with self._device():
            return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(nbytes or 1), np.uint8, nbytes)

    def empty(self, spec: ArraySpec) -> Any:
        if spec.torch_dtype is not None:
            raise BatchError(
                f"The batch holds a {spec.torch_dtype} tensor, and CuPy has no such dtype. "
                'Pass output="torch", or convert it in the dataset.'
            )
        return self._cupy.empty(spec.shape, np.dtype(spec.dtype).newbyteorder("="))

    def copy_in(self, array: Any, host: Array) -> None:
        self._copy(array.data.ptr, host.ctypes.data, host.nbytes, self._runtime.memcpyHostToDevice)

    def transpose(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self._cupy.ndarray) and value.device.id == self._id

    def describe(self, array: Any, offset: int) -> ArraySpec:
        return ArraySpec(offset, array.nbytes, dtype_code(array.dtype), tuple(array.shape))

    def clone(self, array: Any) -> Any:
        with self._device():  # Or the copy would be made on the current device.
            return array.copy(order="C")

    def copy_out(self, host: Array, array: Any) -> None:
        source = array if array.flags.c_contiguous else self.clone(array)
        self._copy(host.ctypes.data, source.data.ptr, host.nbytes, self._runtime.memcpyDeviceToHost)

    def keep_for(self, array: Any, stream: Stream) -> None:
        """CuPy's pool cannot be told of a second stream."""

    def retire(self, stream: Stream) -> None:
        with self._device():
            self._cupy.get_default_memory_pool().free_all_blocks(stream)

    def _copy(self, to: int, source: int, nbytes: int, kind: int) -> None:
        if nbytes:
            stream = self._cupy.cuda.get_current_stream()
            self._runtime.memcpyAsync(to, source, nbytes, kind, stream.ptr)
