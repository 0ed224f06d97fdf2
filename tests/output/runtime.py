"""A model of the CUDA runtime, in host memory. It is no GPU, and says nothing of speed.

Queued work really moves bytes, as early or as late as CUDA's ordering rules allow. Allocators
reuse memory at the first legal moment. So a missing wait shows as wrong data. What would be
undefined on a GPU is listed in `violations`.

Real torch reaches it through tests/stand_in, and brings its own allocators and current streams.
Those here are the simulated CuPy's.
"""

import contextlib
import ctypes
import mmap
import os
import random
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Which streams run their work at once. The others run only what the host waits for.
SCHEDULES = ("early", "late", "copies early", "copies late", "random")
INVALID_VALUE, ALREADY_REGISTERED, NOT_REGISTERED = 1, 712, 713

_POLLS_UNTIL_PROGRESS = 20
libc = ctypes.CDLL(None)


class Mark(NamedTuple):
    """The point behind a stream's first `count` operations, and the time it is reached."""

    stream: Stream
    count: int
    time: float

    def passed(self):
        return self.stream.executed >= self.count


class Operation(NamedTuple):
    work: Callable[[], object] | None
    after: Mark | None  # What it waits for.
    held: bool  # Whether it runs only once the host waits for it, whatever the schedule.


class Graph(NamedTuple):
    """Work that a capture noted without running it. Each launch queues it on the same memory."""

    runtime: Runtime
    work: list

    def launch(self):
        for work in self.work:
            self.runtime.launch(work)


class Stream:
    def __init__(self, runtime, device, consumer=False):
        self.runtime, self.index, self.consumer = runtime, device, consumer
        self.queue = deque()
        self.issued = self.executed = 0
        self.clock = 0.0
        self.captured = None  # While a graph is captured: the work that is noted, and not run.
        self.ptr = len(runtime.streams)
        runtime.streams.append(self)

    def mark(self):
        return Mark(self, self.issued, self.clock)

    def use(self):
        self.runtime.set_stream(self)

    def __enter__(self):
        """As in CuPy, a block ends on the enclosing block's stream, whatever `use` chose."""
        vars(self.runtime.local).setdefault("blocks", []).append(self)
        self.use()
        return self

    def __exit__(self, *_):
        blocks = self.runtime.local.blocks
        blocks.pop()
        (blocks[-1] if blocks else self.runtime.defaults[self.index]).use()

    def wait_event(self, event):
        self.runtime.call()
        if event.mark is not None:  # As in CUDA, an event never recorded holds nothing back.
            self.runtime.enqueue(self, None, after=event.mark)

    def synchronize(self):
        self.runtime.call()  # First, as it may queue more.
        self.runtime.reach(self.mark())

    def delay(self, seconds):
        """Stand still this long, and until the host waits for this stream, however slow that is."""
        self.runtime.enqueue(self, None, seconds, held=True)

    def begin_capture(self):
        self.runtime.call()
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None
        return Graph(self.runtime, work)


class Event:
    def __init__(self, runtime, timing, blocking):
        self.runtime, self.timing, self.blocking = runtime, timing, blocking
        self.mark, self.polls = None, 0

    def record(self, stream, when_reached=None):
        self.mark = self.runtime.enqueue(stream, when_reached)

    def query(self):
        self.runtime.call()
        self.polls += 1
        if self.mark is not None and self.polls > _POLLS_UNTIL_PROGRESS:
            self.runtime.force(self.mark)
        return self.mark is None or (self.mark.passed() and time.monotonic() >= self.mark.time)

    def synchronize(self):
        if not self.blocking:
            self.runtime.violations.append("The host spun on an event.")
        if self.mark is not None:
            self.runtime.reach(self.mark)

    def elapsed_time(self, other):
        for event in (self, other):
            if not (event.timing and event.mark and event.mark.passed()):
                raise RuntimeError("Both events must be timed and complete.")
        return (other.mark.time - self.mark.time) * 1e3


class Block:
    """Device memory in one stream's pool, or pinned memory if `stream` is None."""

    def __init__(self, nbytes, stream):
        self.bytes = np.full(nbytes, 0xAB, np.uint8)
        self.address, self.stream = self.bytes.ctypes.data, stream
        self.released = False  # Whether its pool has given it back to the driver.


class Runtime:
    """`copy_seconds` is how long each copy takes. `refusals` says which registrations fail."""

    def __init__(self, schedule="late", devices=2):
        self.schedule, self.devices = schedule, devices
        self.copy_seconds = 0.0
        self.refusals = lambda number: False
        self.on_call = None  # Runs at each call, and may raise.
        self.capturing_thread, self.capture_spoiled = None, False
        self.streams, self.violations, self.threads = [], [], set()
        self.blocks, self.registered = {}, {}
        self.pinned_elsewhere = {}  # The length of each range that is no block, by its address.
        self.calls = self.registrations = self.copies = self.pageable_copies = 0
        self.pending_copies = []  # The host address and length of each.
        self.defaults = [Stream(self, device, consumer=True) for device in range(devices)]
        self.local = threading.local()
        self.free = defaultdict(list)
        self.lock = threading.RLock()
        self._random = random.Random(0)
        self._pid = os.getpid()
        self._forked_calls = mmap.mmap(-1, 1)

    # For tests

    def busy(self, seconds):
        """Queue a kernel that takes this long."""
        self.launch(None, seconds)

    def synchronize(self, device=None):
        self.call()
        for stream in list(self.streams):
            if device in (None, stream.index):
                stream.synchronize()

    def check(self):
        """Nothing undefined has happened, and nothing is still registered."""
        self.on_call = None
        self.synchronize()
        assert not self.violations, self.violations
        assert not self.registered, "Memory is still registered."
        assert not self._forked_calls[0], "A forked child called CUDA."

    # Threads

    def in_fork(self):
        return os.getpid() != self._pid

    def note_fork(self):
        if self.in_fork():
            self._forked_calls[0] = 1

    def call(self, may_raise=True):
        self.note_fork()
        self.calls += 1
        self.threads.add(threading.current_thread().name)
        # In CUDA's "global" mode, some calls from other threads spoil a capture. Here any does.
        self.capture_spoiled |= self.capturing_thread not in (None, threading.get_ident())
        if may_raise and self.on_call is not None:
            self.on_call()

    def device(self):
        self.call()
        return getattr(self.local, "device", 0)

    def set_device(self, index):
        self.local.device = index

    @contextlib.contextmanager
    def on_device(self, index):
        before = self.device()
        self.set_device(index)
        try:
            yield
        finally:
            self.set_device(before)

    def current_stream(self, device=None):
        device = self.device() if device is None else device
        return vars(self.local).get(("stream", device), self.defaults[device])

    def set_stream(self, stream):
        vars(self.local)["stream", stream.index] = stream

    # Streams

    def enqueue(self, stream, work, seconds=0.0, after=None, held=False):
        self.call()
        if stream.captured is not None:
            stream.captured.append(work)
            return stream.mark()
        with self.lock:
            stream.clock = max(stream.clock, time.monotonic(), after.time if after else 0) + seconds
            stream.queue.append(Operation(work, after, held))
            stream.issued += 1
            mark = stream.mark()
            self._run_eager()
        return mark

    def launch(self, work, seconds=0.0):
        """Queue a kernel on the current stream."""
        self.enqueue(self.current_stream(), work, seconds)

    def force(self, mark):
        with self.lock:
            while not mark.passed():
                after = mark.stream.queue[0].after
                if after is not None and not after.passed():
                    self.force(after)
                else:
                    self._step(mark.stream)
                    self._run_eager()

    def reach(self, mark):
        self.call()
        self.force(mark)
        time.sleep(max(0.0, mark.time - time.monotonic()))

    def eager(self, stream):
        if self.schedule == "random":
            return self._random.random() < 0.3
        mine = "copies late" if stream.consumer else "copies early"
        return self.schedule in ("early", mine)

    def _step(self, stream):
        work = stream.queue.popleft().work
        try:
            if work is not None:
                work()
        finally:
            stream.executed += 1

    def _run_eager(self):
        progress = True
        while progress:
            progress = False
            for stream in self.streams:
                while stream.queue and self.eager(stream):
                    _, after, held = stream.queue[0]
                    if held or (after is not None and not after.passed()):
                        break
                    self._step(stream)
                    progress = True

    # Memory

    def allocate(self, nbytes, stream):
        """A block, and a buffer on it whose death frees it."""
        self.call()
        nbytes = -(-max(nbytes, 1) // 512) * 512
        with self.lock:
            free = self.free[stream, nbytes]
            block = free.pop() if free else Block(nbytes, stream)
            self.blocks[block.address] = block
        buffer = (ctypes.c_uint8 * nbytes).from_address(block.address)
        buffer.block = block
        weakref.finalize(buffer, free.append, block).atexit = False
        return block, buffer

    def register(self, address, nbytes):
        """Returns CUDA's error code."""
        self.call()
        self.registrations += 1
        if address % mmap.PAGESIZE or nbytes % mmap.PAGESIZE or self.refusals(self.registrations):
            return INVALID_VALUE
        if any(a < address + nbytes and address < a + n for a, n in self.registered.items()):
            self.violations.append("An address was registered twice.")
            return ALREADY_REGISTERED
        self.registered[address] = nbytes
        return 0

    def unregister(self, address):
        self.call()
        if address not in self.registered:
            return NOT_REGISTERED
        nbytes = self.registered.pop(address)
        if not _mapped(address, nbytes):
            self.violations.append("Memory was unmapped while it was registered.")
        if any(address <= start < address + nbytes for start, _ in self.pending_copies):
            self.violations.append("Memory was unregistered under a copy.")
        return 0

    def locked(self, address, nbytes):
        ranges = [(b.address, len(b.bytes)) for b in list(self.blocks.values()) if not b.stream]
        for start, length in [*self.registered.items(), *self.pinned_elsewhere.items(), *ranges]:
            if start <= address < start + length:
                if address + nbytes > start + length:
                    self.violations.append("A copy ran past the end of a locked range.")
                return True
        return False

    def memcpy(self, host, device, nbytes, stream, inward):
        """An asynchronous copy between two addresses. It keeps neither side alive."""
        if not self.locked(host, nbytes):
            if inward:
                self.pageable_copies += 1  # Only this way, since tests read results back so.
                data = ctypes.string_at(host, nbytes)
                self.enqueue(stream, lambda: ctypes.memmove(device, data, nbytes))
            else:
                self.reach(self.enqueue(stream, lambda: ctypes.memmove(host, device, nbytes)))
            return

        def copy():
            self.pending_copies.remove((host, nbytes))
            if self.locked(host, nbytes) and _mapped(host, nbytes):
                ctypes.memmove(*((device, host) if inward else (host, device)), nbytes)
            else:
                self.violations.append("A copy's host memory was gone when it ran.")

        self.copies += 1
        self.pending_copies.append((host, nbytes))
        try:
            self.enqueue(stream, copy, self.copy_seconds)
        except BaseException:
            self.pending_copies.remove((host, nbytes))
            raise


def _mapped(address, nbytes):
    start, asynchronous = address - address % mmap.PAGESIZE, 1
    length = ctypes.c_size_t(address + nbytes - start)
    return libc.msync(ctypes.c_void_p(start), length, asynchronous) == 0
