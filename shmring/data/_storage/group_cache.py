"""Decoded row groups, which a process shares with the workers that it starts.

A group is written and dropped only under its exclusive lock, and read only under a lock. Its
`version` is set once it is whole, and cleared before it is dropped. So a process may die anywhere:
the next one to want the group finds it whole, or decodes it again. No process waits while it holds
a lock. The table's other numbers only steer which groups are kept, and need not be exact.
"""

import collections
import io
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shmring._batch.header import Array
from shmring._loader import locality
from shmring._loader.block_shuffle import BlockShuffle
from shmring._os import cpython, forks, regions
from shmring._os.limits import available_bytes
from shmring._os.memory import round_up
from shmring.errors import RingMemoryError

Decode = Callable[[int], Iterable[tuple[Any, int]]]  # A group's pieces, each with its bytes.

_ALWAYS_KEPT_BYTES = 64 << 20
_MOST_DECODED_PER_READ = 8  # Rows. Any more for each that is used count as wasted.
_MOST_MAPPED = 4096
_ALIGNMENT = 64
_PAUSE_SECONDS = 0.0005
# The counters at the start of the table: rows that were decoded in vain, a window's rows that were
# too few, how many are kept in their place, whether the user has been told, and how many groups
# have been dropped.
_WASTED_ROWS, _TOO_FEW_ROWS, _KEPT_ROWS, _HAS_WARNED, _DROPS = _COUNTERS = range(5)


class GroupCache(forks.Owner):
    """Keeps the groups that the loader's window touches. `rows` is how many each group has.

    While it decodes many more rows than are read, it keeps more, up to half of the free memory.
    """

    def __init__(self, rows: Array, inherited: regions.Regions | None = None) -> None:
        self._rows = rows
        self._regions = inherited or regions.create(len(rows) + 1)
        table_region, table_bytes = len(rows), 8 * (len(_COUNTERS) + 4 * len(rows))
        if inherited is None:
            self._regions.write(table_region, 0, memoryview(bytes(table_bytes)))
        table = np.frombuffer(self._regions.view(table_region, table_bytes), np.int64)
        self._counters = table[: len(_COUNTERS)].data
        # For each group. `_pickled_at` is the offset of the list of its pieces, after their arrays.
        columns = table[len(_COUNTERS) :].reshape(4, -1)
        self._version, self._last_used, self._bytes, self._pickled_at = (c.data for c in columns)
        self._mapped: dict[int, tuple[int, list[Any]]] = {}  # The version and the pieces.
        self._window_rows: dict[locality.Locality, int] = {}
        self._drops_seen = 0
        # The last group of this process's latest read, and whether that read did not go back.
        self._furthest, self._goes_forward = 0, True
        self._thread_lock = threading.Lock()
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A process being started shares the groups. Any other pickle begins with none."""
        is_shared = isinstance(self._regions, regions.SharedRegions)
        shares = is_shared and cpython.is_starting_a_child()
        return GroupCache, (self._rows, self._regions if shares else None)

    def after_fork(self) -> None:
        self._thread_lock = threading.Lock()
        if not isinstance(self._regions, regions.SharedRegions):  # A thread may have been writing.
            np.asarray(self._version)[:] = 0

    def read[R](
        self, groups: Iterable[int], rows: int, decode: Decode, copy: Callable[[int, list[Any]], R]
    ) -> dict[int, R]:
        """`copy(group, pieces)` for each group. It takes `rows` rows in all, and keeps no view."""
        waiting = collections.deque(groups)
        with self._thread_lock:
            useful = _MOST_DECODED_PER_READ * locality.current.ranks * rows
            self._counters[_WASTED_ROWS] = max(0, self._counters[_WASTED_ROWS] - useful)
            if waiting:
                self._goes_forward, self._furthest = min(waiting) >= self._furthest, max(waiting)
            try:
                return self._copy_each(waiting, decode, copy)
            except BaseException:  # An interrupt may come anywhere, even within an unlock.
                self._regions.unlock_all()
                raise

    def _copy_each[R](
        self, waiting: collections.deque[int], decode: Decode, copy: Callable[[int, list[Any]], R]
    ) -> dict[int, R]:
        copies, refusals = {}, 0
        while waiting:
            group = waiting.popleft()
            if (pieces := self._try_to_lock(group, decode)) is not None:
                copies[group], refusals = copy(group, pieces), 0
            self._regions.unlock(group)
            if pieces is None:  # Another worker is decoding it, so go on to the next meanwhile.
                waiting.append(group)
                refusals += 1
                if refusals % len(waiting) == 0:
                    time.sleep(_PAUSE_SECONDS)
        return copies

    def _try_to_lock(self, group: int, decode: Decode) -> list[Any] | None:
        """The group's pieces, or None to try again later. Either way, the caller unlocks."""
        is_missing = not self._version[group]
        if not self._regions.try_lock(group, exclusive=is_missing):
            return None
        if not self._version[group]:
            if not is_missing:  # It was dropped just before we had the lock.
                return None
            self._store(group, decode)
        self._last_used[group] = time.monotonic_ns()
        version, pieces = self._mapped.get(group, (0, []))
        if version != self._version[group]:
            self._unmap_old_groups()
            content = self._regions.view(group, self._bytes[group]).toreadonly()
            pickles = pickle.loads(content[self._pickled_at[group] :])
            pieces = [_Unpickler(pickled, content).load() for pickled in pickles]
            self._mapped[group] = self._version[group], pieces
        return pieces

    def _unmap_old_groups(self) -> None:
        """Those that other processes have dropped take no memory, but do take addresses."""
        if self._drops_seen != (drops := self._counters[_DROPS]):
            mapped, self._drops_seen = self._mapped.items(), drops
            self._mapped = {
                group: kept for group, kept in mapped if kept[0] == self._version[group]
            }
        if len(self._mapped) >= _MOST_MAPPED:
            del self._mapped[next(iter(self._mapped))]

    def _store(self, group: int, decode: Decode) -> None:
        def append(data: memoryview) -> int:
            offset = round_up(self._bytes[group], _ALIGNMENT)
            self._bytes[group] = offset + len(data)
            self._regions.write(group, offset, data)
            return offset

        self._drop(group)  # What a killed worker has left.
        try:
            pickles = []
            for piece, nbytes in decode(group):
                self._make_room(group, nbytes)
                _Pickler(stream := io.BytesIO(), append).dump(piece)
                pickles.append(stream.getvalue())
            self._pickled_at[group] = append(memoryview(pickle.dumps(pickles)))
        except BaseException:
            self._drop(group)
            raise
        if not self._goes_forward:  # A pass in order needs each group once, however few its rows.
            self._counters[_WASTED_ROWS] += int(self._rows[group])
        self._version[group] = time.monotonic_ns()

    def _drop(self, group: int) -> None:
        self._version[group] = 0
        self._mapped.pop(group, None)
        self._regions.discard(group)
        self._bytes[group] = 0

    def _make_room(self, group: int, needed: int) -> None:
        """Drop the groups that have gone unused for longest, so that `group` can grow."""
        sizes = np.array(self._bytes)
        held = int(sizes.sum())
        if held + needed <= _ALWAYS_KEPT_BYTES:
            return
        sizes[group] = 0
        others = np.flatnonzero(sizes)
        held_rows = int(self._rows[others].sum() + self._rows[group])
        is_wasteful = self._counters[_WASTED_ROWS] > 2 * held_rows
        most_rows, free = self._rows_to_keep(held_rows, is_wasteful), available_bytes()
        for other in map(int, others[np.argsort(np.asarray(self._last_used)[others])]):
            is_past_memory = held + needed > free - needed
            if held + needed <= _ALWAYS_KEPT_BYTES or not (is_past_memory or held_rows > most_rows):
                break
            if is_past_memory and is_wasteful:
                self._warn_once(held, held_rows)
            if self._try_to_drop(other):
                held, free = held - sizes[other], free + sizes[other]
                held_rows -= self._rows[other]
        if needed > free:
            raise RingMemoryError(
                f"A row group of {self._rows[group]:,} rows needs over "
                f"{self._bytes[group] + needed:,} bytes once decoded, which is more than is "
                "available. Read fewer columns, or write the file with smaller row groups."
            )

    def _rows_to_keep(self, held_rows: int, is_wasteful: bool) -> int:
        if (hint := locality.current) not in self._window_rows:
            self._window_rows[hint] = _rows_in_window(self._rows, hint)
        rows, counters = self._window_rows[hint], self._counters
        if is_wasteful:
            # A known order may only be wider than it seemed, as Packed's rows are. An unknown one
            # that jumps is most likely a full shuffle.
            counters[_KEPT_ROWS] = int(self._rows.sum()) if hint.shuffle is None else 2 * held_rows
            counters[_TOO_FEW_ROWS] = rows
        return max(rows, counters[_KEPT_ROWS]) if counters[_TOO_FEW_ROWS] == rows else rows

    def _try_to_drop(self, group: int) -> bool:
        if is_idle := self._regions.try_lock(group, exclusive=True):
            self._drop(group)
            self._counters[_DROPS] += 1
            self._regions.unlock(group)
        return is_idle

    def _warn_once(self, held: int, held_rows: int) -> None:
        if not self._counters[_HAS_WARNED]:
            self._counters[_HAS_WARNED] = True
            block = int(self._rows.max())
            window = min(16, max(1, held_rows // (4 * block)))
            warnings.warn(
                f"The order jumps between more row groups than fit in memory ({held:,} bytes hold "
                f"{held_rows:,} of {self._rows.sum():,} rows), so it will be slow: groups are "
                f"decoded again and again for a few rows. Pass shuffle=BlockShuffle({block}, "
                f"{window}) to RingLoader, or to Buckets or Mix, or read fewer columns. For "
                "Packed, divide the block by the number of documents in a row.",
                RuntimeWarning,
                stacklevel=1,
            )


def _rows_in_window(rows: Array, hint: locality.Locality) -> int:
    """How many rows the groups have that the loader's workers read from at any one time."""
    shuffle, _, in_progress = hint
    if shuffle is True:
        return int(rows.sum())
    typical = int(np.average(rows, weights=rows.astype(float)))
    if not isinstance(shuffle, BlockShuffle):
        return 3 * typical + in_progress
    # A block that does not begin with a group reaches into one more.
    unaligned = np.mean((np.cumsum(rows) - rows) % shuffle.block != 0)
    touched = max(shuffle.block, typical) + unaligned * min(shuffle.block, typical)
    # Some workers begin the next window while others finish this one.
    windows = 2 + in_progress // (shuffle.block * shuffle.window)
    return int(min(windows * shuffle.window * touched, rows.sum()))


class _Pickler(pickle.Pickler):
    """Writes each array's bytes with `append`, and pickles only where they lie."""

    def __init__(self, stream: io.BytesIO, append: Callable[[memoryview], int]) -> None:
        super().__init__(stream)
        self._append = append

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return None
        return value.shape, value.dtype, self._append(value.ravel().view(np.uint8).data)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, content: memoryview) -> None:
        super().__init__(io.BytesIO(pickled))
        self._content = np.frombuffer(content, np.uint8)

    def persistent_load(self, place: Sequence[Any]) -> Array:
        shape, dtype, offset = place
        return np.ndarray(shape, dtype, self._content, offset)
