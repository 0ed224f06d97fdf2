"""A `cupy` module on the model of the runtime, with the names that shmring and its tests use.

The real CuPy has the CUDA runtime built in and compiles its kernels, so it cannot use the stand-in.
"""

import math
import operator
import sys
import types

import numpy as np

from tests.output import runtime as model

_TO_DEVICE, _TO_HOST = 1, 2


class CUDARuntimeError(RuntimeError):
    pass


class ndarray:
    """Views are made at once. Other operations are queued, and keep no array alive."""

    runtime = __cuda_array_interface__ = None

    def __init__(self, raw, buffer):
        self._raw, self._buffer = raw, buffer
        self.shape, self.dtype, self.ndim, self.size = raw.shape, raw.dtype, raw.ndim, raw.size
        self.nbytes, self.strides, self.flags = raw.nbytes, raw.strides, raw.flags
        self.data = types.SimpleNamespace(ptr=raw.ctypes.data)
        self.device = Device(buffer.block.stream.index)

    def __len__(self):
        return len(self._raw)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        return ndarray(self._raw[key if Ellipsis in key else (*key, ...)], self._buffer)

    def __setitem__(self, key, value):
        raw, value = self._raw, getattr(value, "_raw", value)
        self.runtime.launch(lambda: raw.__setitem__(key, value))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def transpose(self, *axes):
        return ndarray(self._raw.transpose(*axes), self._buffer)

    def reshape(self, *shape):
        dense = self if self.flags.c_contiguous else self.copy()
        return ndarray(dense._raw.reshape(*shape), dense._buffer)

    def copy(self, order="C"):
        """As in CuPy, it is made on the current device, after what the array's own has queued."""
        if self.device.id != self.runtime.device():
            self.runtime.current_stream(self.device.id).synchronize()
        return _kernel(np.copy, self)

    def astype(self, dtype, order="K", copy=True):
        return _kernel(lambda raw: raw.astype(dtype), self)

    def sum(self, *args, **kwargs):
        return _kernel(lambda raw: raw.sum(*args, **kwargs), self)

    def mean(self, **kwargs):
        return _kernel(lambda raw: raw.mean(**kwargs), self)

    def std(self, **kwargs):
        return _kernel(lambda raw: raw.std(**kwargs), self)

    def get(self):
        """As in CuPy, it waits for the current device's stream, whichever device has the array."""
        self.runtime.current_stream().synchronize()
        return self._raw.copy()


def _operator(function):
    return lambda left, right: _kernel(function, left, right)


def _in_place(function):
    def queue(left, right):
        target, operand = left._raw, getattr(right, "_raw", right)
        ndarray.runtime.launch(lambda: function(target, operand))
        return left

    return queue


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(ndarray, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


def empty(shape, dtype=float):
    runtime, dtype = ndarray.runtime, np.dtype(dtype)
    shape = (shape,) if isinstance(shape, int) else shape
    block, buffer = runtime.allocate(math.prod(shape) * dtype.itemsize, runtime.current_stream())
    return ndarray(np.ndarray(shape, dtype, block.bytes), buffer)


def asarray(value, dtype=None):
    return value if isinstance(value, ndarray) else _kernel(np.copy, np.array(value, dtype))


def _kernel(function, *args):
    raws = [getattr(arg, "_raw", arg) for arg in args]

    def compute():
        with np.errstate(all="ignore"):
            return np.asarray(function(*raws))

    like = compute()
    result = empty(like.shape, like.dtype)
    target = result._raw
    ndarray.runtime.launch(lambda: np.copyto(target, compute()))
    return result


class Device:
    def __init__(self, id):
        self.id, self._before = id, []

    def use(self):
        ndarray.runtime.set_device(self.id)

    def __enter__(self):
        self._before.append(ndarray.runtime.device())
        self.use()

    def __exit__(self, *_):
        ndarray.runtime.set_device(self._before.pop())


Device.__module__ = "cupy.cuda.device"


class Event(model.Event):
    def __init__(self, block=False, disable_timing=False):
        super().__init__(ndarray.runtime, not disable_timing, block)

    done = property(model.Event.query)

    def __del__(self):
        self.runtime.note_fork()


class Pool:
    """The device's blocks, or the pinned ones."""

    def __init__(self, runtime, pinned=False):
        self.runtime, self.pinned = runtime, pinned

    def total_bytes(self):
        return sum(len(block.bytes) for block in self._own(self.runtime.blocks.values()))

    def used_bytes(self):
        return self.total_bytes() - sum(len(block.bytes) for block in self._cached())

    def n_free_blocks(self):
        return len(self._cached())

    def free_all_blocks(self, stream=None):
        """The bytes stay where they are, since work that is still queued may point at them."""
        self.runtime.call()
        for block in self._cached():
            if stream is None or block.stream is stream:
                self.runtime.free[block.stream, len(block.bytes)].remove(block)
                block.released = True

    def _cached(self):
        return [block for free in list(self.runtime.free.values()) for block in self._own(free)]

    def _own(self, blocks):
        held = [block for block in list(blocks) if not block.released]
        return [block for block in held if (block.stream is None) == self.pinned]


def install(runtime, patch):
    """`patch` is a pytest MonkeyPatch."""

    def stream(non_blocking=False):
        if not non_blocking:
            runtime.violations.append("A stream synchronises with the null stream.")
        return model.Stream(runtime, runtime.device())

    def checked(code):
        if code:
            raise CUDARuntimeError(f"cudaError {code}")

    def memcpy(to, source, size, kind, stream):
        host, device = (source, to) if kind == _TO_DEVICE else (to, source)
        runtime.memcpy(host, device, size, runtime.streams[stream], kind == _TO_DEVICE)

    namespace = types.SimpleNamespace
    cupy = types.ModuleType("cupy")
    cupy.ndarray, cupy.empty, cupy.asarray, cupy.asnumpy = ndarray, empty, asarray, ndarray.get
    cupy.__version__ = "14.2.0"
    cupy.maximum = _operator(np.maximum)
    cupy.get_default_memory_pool = lambda: Pool(runtime)
    cupy.get_default_pinned_memory_pool = lambda: Pool(runtime, pinned=True)
    cupy.cuda = namespace(
        Device=Device,
        Event=Event,
        Stream=stream,
        get_current_stream=runtime.current_stream,
        get_elapsed_time=model.Event.elapsed_time,
        alloc_pinned_memory=lambda size: runtime.allocate(size, None)[1],
        runtime=namespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=lambda: runtime.devices,
            getDevice=runtime.device,
            deviceSynchronize=runtime.synchronize,
            hostRegister=lambda address, size, flags: checked(runtime.register(address, size)),
            hostUnregister=lambda address: checked(runtime.unregister(address)),
            memcpyAsync=memcpy,
            memcpyHostToDevice=_TO_DEVICE,
            memcpyDeviceToHost=_TO_HOST,
        ),
    )
    patch.setattr(ndarray, "runtime", runtime)
    patch.setitem(sys.modules, "cupy", cupy)
