"""Gives the calls that cudart.c takes from torch to the model of the runtime."""

import contextlib
import ctypes
import functools
import threading
import time
import traceback
from ctypes import c_char_p, c_double, c_int, c_long, c_size_t, c_void_p

import torch

from tests.output import runtime as model
from tests.stand_in import library

# From driver_types.h.
_BLOCKING, _UNTIMED = 1, 2
_HOST_MEMORY, _DEVICE_MEMORY = 1, 2
_CAPTURE_INVALIDATED, _UNKNOWN_ERROR = 901, 999


class _Call(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("arguments", c_long * 4))


class _Stream(ctypes.Structure):
    _fields_ = (("device", c_long), ("capture", c_long))


class _Event(ctypes.Structure):
    _fields_ = (
        ("flags", c_long),
        ("recorded", c_long),  # How often.
        ("reached", c_long),  # Which of those records its stream has come to.
        ("reached_at", c_double),
    )


# torch keeps its memory, events and graphs from one test to the next. Each is by its address.
_device_memory, _pinned_memory, _events, _graphs = {}, {}, {}, {}
_called_in_fork = ctypes.POINTER(c_int).in_dll(library, "stand_in_called_in_fork")
library.stand_in_default_stream.restype = c_long


class StandIn(model.Runtime):
    """The model, as torch's runtime. A method `_on_NAME` answers the call NAME of cudart.c."""

    current = None

    def __init__(self, schedule):
        super().__init__(schedule)
        self.pinned_elsewhere = _pinned_memory
        self._by_address = {library.stand_in_default_stream(s.index): s for s in self.defaults}

    def stream_of(self, stream):
        """The model's stream for one of torch's, or of the simulated CuPy's."""
        if isinstance(stream, model.Stream):
            return stream
        return self._stream(
            stream.cuda_stream or library.stand_in_default_stream(stream.device_index)
        )

    def device(self):
        self.call()
        return torch.cuda.current_device()

    def set_device(self, index):
        torch.cuda.set_device(index)

    def call(self):
        self.read_notes()
        # An exception cannot pass through torch's C++, so `on_call` must not run below it.
        super().call(may_raise=not getattr(self.local, "below_torch", False))

    def check(self):
        super().check()
        called, _called_in_fork[0] = _called_in_fork[0], 0
        assert not called, "A forked child called CUDA."

    def read_notes(self):
        if getattr(self.local, "reading", False) or self.in_fork():
            return
        with self.lock, self._flag("reading"), self._flag("below_torch"):
            while library.stand_in_take_note(ctypes.byref(call := _Call())):
                self._run(call)

    def answer(self, call):
        """Returns CUDA's error code."""
        try:
            with self._flag("below_torch"):
                self.read_notes()
                return self._run(call) or 0
        except BaseException:
            traceback.print_exc()
            return _UNKNOWN_ERROR

    def _run(self, call):
        method = getattr(self, f"_on_{call.name.decode()}")
        return method(*call.arguments[: method.__code__.co_argcount - 1])

    @contextlib.contextmanager
    def _flag(self, name):
        before = getattr(self.local, name, False)
        setattr(self.local, name, True)
        try:
            yield
        finally:
            setattr(self.local, name, before)

    def _stream(self, address):
        with self.lock:
            if address not in self._by_address:
                self._by_address[address] = model.Stream(self, _Stream.from_address(address).device)
            return self._by_address[address]

    # Memory

    def _on_allocated(self, address, nbytes, device):
        (_pinned_memory if device < 0 else _device_memory)[address] = nbytes

    def _on_freed(self, address):
        self.synchronize()  # As cudaFree does.
        nbytes = _device_memory.pop(address, None) or _pinned_memory.pop(address)
        model.libc.munmap(c_void_p(address), c_size_t(nbytes))

    def _on_register(self, address, nbytes):
        return self.register(address, nbytes)

    def _on_unregister(self, address):
        return self.unregister(address)

    def _on_memory_type(self, address, answer):
        if _is_on_device(address):
            c_int.from_address(answer).value = _DEVICE_MEMORY
        elif self.locked(address, 1):
            c_int.from_address(answer).value = _HOST_MEMORY

    def _on_copy(self, to, source, nbytes, stream):
        stream, inward = self._stream(stream), _is_on_device(to)
        if inward and _is_on_device(source):
            self.enqueue(stream, lambda: ctypes.memmove(to, source, nbytes))
        else:
            host, device = (source, to) if inward else (to, source)
            self.memcpy(host, device, nbytes, stream, inward)

    # Streams and events

    def _on_recorded(self, address, number, stream):
        def reach():
            shared.reached_at, shared.reached = due, number

        shared, stream = _Event.from_address(address), self._stream(stream)
        due = max(stream.clock, time.monotonic())
        # torch's allocators may spin on their own events, which are not timed.
        event = model.Event(self, timing=True, blocking=shared.flags & (_BLOCKING | _UNTIMED))
        _events[address] = event
        event.record(stream, reach)

    def _on_hold_stream(self, stream, event):
        if event in _events:
            self._stream(stream).wait_event(_events[event])

    def _on_wait_for_event(self, event):
        _events[event].synchronize()

    def _on_wait_for_stream(self, stream):
        self._stream(stream).synchronize()

    def _on_wait_for_device(self, device):
        self.synchronize(device)

    # Graphs

    def _on_begin_capture(self, stream, is_global):
        self._stream(stream).begin_capture()
        self.capturing_thread = threading.get_ident() if is_global else None

    def _on_end_capture(self, stream, graph):
        _graphs[graph] = self._stream(stream).end_capture().work
        spoiled, self.capture_spoiled, self.capturing_thread = self.capture_spoiled, False, None
        return _CAPTURE_INVALIDATED if spoiled else 0

    def _on_replay(self, graph, stream):
        for work in _graphs[graph]:
            self.enqueue(self._stream(stream), work)


def _is_on_device(address):
    return any(start <= address < start + size for start, size in list(_device_memory.items()))


@ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_Call))
def _answer(call):
    return StandIn.current.answer(call.contents)


def _telling_the_model(method):
    """cudart.c only notes an event's record, and answers a query by itself."""

    @functools.wraps(method)
    def told(event, *arguments, **keywords):
        StandIn.current.call()
        if method.__name__ == "query" and event.cuda_event in _events:
            _events[event.cuda_event].query()
        result = method(event, *arguments, **keywords)
        StandIn.current.read_notes()
        return result

    return told


def connect():
    StandIn.current = StandIn("early")
    c_void_p.in_dll(library, "stand_in_python").value = ctypes.cast(_answer, c_void_p).value
    for name in ("record", "wait", "query", "synchronize"):
        setattr(torch.cuda.Event, name, _telling_the_model(getattr(torch.cuda.Event, name)))
