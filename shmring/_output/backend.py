"""What the transfer logic needs from CUDA. torch and CuPy each provide it.

Creating a backend checks that the device exists and makes no context. The first call of any
method does, and fixes which device a plain "cuda" means. Streams, events and device arrays are the
library's own objects. Calls that allocate or copy on the device belong inside `on(stream)`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from shmring._batch.header import Array, ArraySpec
from shmring._slots.slots import Bytes

Stream = Any
Event = Any


class Backend(Protocol):
    name: str
    # Whether `keep_for` works. If not, a stream must wait for the readers of the arrays it made
    # before it allocates again.
    can_keep: bool

    def stream(self) -> Stream:
        """A new stream that does not synchronise with the default one."""

    def current_stream(self) -> Stream:
        """This thread's stream on the device. Equal streams compare equal."""

    def on(self, stream: Stream) -> AbstractContextManager[object]:
        """Make the device and `stream` current, for these methods and for the user's callables."""

    def record(self, stream: Stream) -> Event:
        """An event behind all that is queued on `stream`."""

    def wait(self, stream: Stream, event: Event) -> None:
        """Hold back what is queued on `stream` from now on until `event`. The host goes on."""

    def done(self, event: Event) -> bool:
        """Whether `event` has happened. Never sleeps."""

    def synchronize(self, event: Event) -> None:
        """Sleep until `event`."""

    def seconds(self, first: Event, second: Event) -> float:
        """The time between two events that have happened; negative if `second` came first."""

    def register(self, memory: Bytes) -> None:
        """Page-lock a whole mapping, or raise DeviceError and leave CUDA usable."""

    def unregister(self, memory: Bytes) -> None:
        """Undo `register`, if it took effect. No copy may be under way."""

    def pinned(self, nbytes: int) -> Bytes:
        """A page-locked buffer. Keep it until every copy from or to it is done."""

    def empty(self, spec: ArraySpec) -> Any:
        """A contiguous device array of the spec's stored shape, `torch_dtype` applied."""

    def copy_in(self, array: Any, host: Array) -> None:
        """Queue a copy to an `empty` array from `spec.stored(...)`."""

    def transpose(self, array: Any, axes: tuple[int, ...]) -> Any:
        """A view with permuted axes."""

    def is_array(self, value: object) -> bool:
        """Whether `value` is a dense array of this library on this device."""

    def describe(self, array: Any, offset: int) -> ArraySpec:
        """How a device array will lie in host memory at `offset`."""

    def clone(self, array: Any) -> Any:
        """Queue a contiguous copy on the device."""

    def copy_out(self, host: Array, array: Any) -> None:
        """Queue a copy to `describe(array, ...).stored(...)` from a device array."""

    def keep_for(self, array: Any, stream: Stream) -> None:
        """Once `array` is dropped, keep its memory until `stream` has done what it had queued."""

    def retire(self, stream: Stream) -> None:
        """Give back the memory cached for an idle stream that will not be used again."""


@contextmanager
def users_code_on(backend: Backend, stream: Stream) -> Iterator[None]:
    """As `backend.on`. If the block leaves another stream current, `stream` waits for that one."""
    with backend.on(stream):
        try:
            yield
        finally:
            if (left_current := backend.current_stream()) != stream:
                backend.wait(stream, backend.record(left_current))
