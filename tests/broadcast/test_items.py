"""What writers give and readers get, within one process."""

import collections
import dataclasses
import gc
import threading

import numpy as np
import pytest

from shmring import BatchError, Field, Ring, RingError
from shmring._broadcast.protocol import Protocol
from tests.broadcast.support import (
    SPEC,
    WIDTH,
    item,
    number_of,
    numbers,
    open_rings,
    put,
    slots_made,
    write,
)
from tests.support import wait_until

pytestmark = pytest.mark.light

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Note:
    text: str
    values: np.ndarray


def test_with_no_reader_a_full_ring_makes_writers_wait_and_loses_nothing(publish):
    with Ring(slots=3, spec=SPEC) as ring:
        for number in range(3):
            publish(ring, number, timeout=0)
        with pytest.raises(TimeoutError, match="it has no reader"):
            publish(ring, 3, timeout=0.01)
        ring.finish()
        assert numbers(ring.reader()) == numbers(ring.reader()) == [0, 1, 2]


def test_writers_wait_for_the_slowest_reader_until_it_closes(publish):
    with Ring(slots=2, spec=SPEC) as ring, ring.reader() as fast, ring.reader() as slow:
        for number in range(2):
            publish(ring, number)
            assert number_of(fast.read()) == number
        with pytest.raises(TimeoutError, match="slowest reader"):
            publish(ring, 2, timeout=0)
        assert number_of(slow.read()) == 0 and ring.readers == 2
        publish(ring, 2, timeout=0)
        slow.close()
        publish(ring, 3, timeout=0)
        assert numbers([fast.read(), fast.read()]) == [2, 3] and ring.readers == 1


def test_what_no_reader_has_had_waits_for_the_next_reader():
    with Ring(slots=2) as ring:
        with ring.reader() as first:
            for number in range(5):
                put(ring, number)
                first.read()
        put(ring, 5), put(ring, 6)
        with pytest.raises(TimeoutError):
            put(ring, 7, timeout=0)
        assert number_of(ring.reader().read()) == 5


def test_overwriting_never_waits_and_readers_count_what_they_miss(publish):
    with Ring(slots=3, spec=SPEC, overwrite=True) as ring:
        oldest, newest = ring.reader(), ring.reader(latest=True)
        for number in range(10):
            publish(ring, number, timeout=0)
        late = ring.reader()
        assert number_of(newest.read()) == 9 and newest.dropped == 9
        with pytest.raises(TimeoutError):
            newest.read(timeout=0.01)
        publish(ring, 10)
    assert (numbers(oldest), oldest.dropped) == ([8, 9, 10], 8)
    assert (numbers(late), late.dropped) == ([8, 9, 10], 1)
    assert (numbers(newest), newest.dropped) == ([10], 9)


@pytest.mark.parametrize("overwrite", [False, True])
def test_held_items_never_change_and_block_nobody(publish, overwrite):
    with Ring(slots=2, spec=SPEC, overwrite=overwrite) as ring, ring.reader() as reader:
        held = []
        for number in range(200):
            publish(ring, number, timeout=0)
            held.append(reader.read()["data"][5:])
        assert slots_made(ring) < 25
    assert all((part == number).all() for number, part in enumerate(held))


def test_a_plain_loop_copies_nothing_and_needs_two_more_slots():
    with Ring(slots=4, spec=SPEC) as ring, ring.reader() as reader:
        for number in range(100):
            write(ring, number)
            found = reader.read()
            assert isinstance(found["data"].base.base, memoryview)
        assert slots_made(ring) <= 6


def test_a_reader_that_changes_its_item_changes_nobody_elses():
    with Ring() as ring, ring.reader() as one, ring.reader() as other:
        put(ring, 1)
        mine, theirs = one.read(), other.read()
        mine["data"] += 5
        assert (mine["data"] == 6).all()
        assert number_of(theirs) == number_of(ring.reader().read()) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_an_array_kept_from_a_write_block_is_cut_off_from_the_ring(fails):
    with Ring(slots=1, spec=SPEC) as ring, ring.reader() as reader:
        try:
            with ring.write() as out:
                out["data"], out["number"] = np.full(WIDTH, 7), 7
                kept = out["data"]
                if fails:
                    raise KeyError
        except KeyError:
            write(ring, 7)
        kept[:100] = -1
        assert number_of(reader.read()) == 7
        for number in range(10):
            write(ring, number)
            kept[:100] = -1
            assert number_of(reader.read()) == number
        assert (kept[100:] == 7).all()
        with pytest.raises(RingError, match="block has ended"):
            out["number"] = 1


def test_a_block_that_raises_or_forgets_a_field_publishes_nothing():
    with Ring(slots=2, spec=SPEC) as ring:
        for _ in range(20):
            with pytest.raises(ZeroDivisionError), ring.write() as out:
                out["number"] = 1 // 0
        with pytest.raises(BatchError, match="'data' was not written"), ring.write() as out:
            out["number"] = out["data"].size
        with pytest.raises(BatchError, match="has shape"), ring.write() as out:
            out["data"] = 1
        with pytest.raises(BatchError, match="cannot leave its process"):
            ring.put(threading.Lock())
        write(ring, 5)
        ring.finish()
        assert numbers(ring.reader()) == [5] and slots_made(ring) == 1


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 17, 24, 25])
def test_small_fields_are_checked_and_padding_is_reset(size):
    spec = Pair(Field(size, "uint8"), Field(4, "int16", initial=-1))
    with Ring(slots=1, spec=spec, overwrite=True) as ring, ring.reader() as reader:
        assert ring.spec == spec
        for level in range(256):
            with ring.write() as (left, right):
                left[:], right[: level % 3] = level, level
            found = reader.read()
            assert found.left.tolist() == [level] * size
            assert found.right.tolist() == [level] * (level % 3) + [-1] * (4 - level % 3)
        if size:
            with pytest.raises(BatchError, match="not written"), ring.write():
                pass


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32", "float64"])
def test_a_number_that_was_only_looked_at_never_shows_an_older_items(dtype):
    with Ring(slots=1, spec=[Field((), dtype)], overwrite=True) as ring:
        for _ in range(3):
            with ring.write() as out:
                out[0] = True
        try:
            with ring.write() as (_,):
                pass
        except BatchError:
            assert dtype != "uint8"
        else:
            assert dtype == "uint8" and ring.reader().read() == (0,)


def test_any_writer_finds_a_slot_of_a_large_ring_in_a_few_looks(name, monkeypatch):
    looks, look = [], Protocol._try_claim
    monkeypatch.setattr(Protocol, "_try_claim", lambda *given: looks.append(1) or look(*given))
    with Ring(name, slots=500, overwrite=True) as ring, Ring.attach(name) as late:
        for writer in [ring] * 700 + [late] * 700 + ([ring] + [late] * 99) * 5:
            looks.clear()
            writer.put(0)
            assert len(looks) <= 5
        assert slots_made(ring) == 501


GRID = np.arange(60_000.0).reshape(200, 300)


@pytest.mark.parametrize(
    "batch",
    [
        *(None, b"", b"x" * 10**6, "text", 5, GRID, GRID.T, GRID[::2, ::3], np.array(3.5)),
        *(np.zeros((0, 3)), np.array(["a", "bc"]), np.arange(3).astype(">i4"), np.float32(2)),
        np.array([1, "a"], object),
        np.zeros(3, "i4, f8"),
        np.arange(3).astype("datetime64[s]"),
        {"a": GRID, "b": GRID[0], 1: [None, Pair(GRID[1], "x")]},
        {True: GRID[0]},
        {1: GRID[0]},
        collections.OrderedDict(a=GRID[0]),
        *((), {}, (GRID, GRID[0]), [GRID[0]], Pair(GRID[0], GRID[1]), Note("n", GRID)),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_put_carries_whatever_a_loader_can(batch):
    with Ring(slots=1) as ring, ring.reader() as reader:
        for _ in range(3):
            ring.put(batch)
            found = reader.read()
            assert type(found) is type(batch) and repr(found) == repr(batch)
            if isinstance(batch, Note):
                assert np.array_equal(found.values, batch.values)
            else:
                np.testing.assert_equal(found, batch)


def test_items_may_grow_and_shrink():
    with Ring(slots=2) as ring, ring.reader() as reader:
        for size in [10, 10**7, 3, 10**5, 3 * 10**7, 0, 10**6] * 2:
            ring.put(np.full(size, size % 251, np.uint8))
            found = reader.read()
            assert len(found) == size and (found == size % 251).all()


def test_an_error_in_a_transform_takes_that_items_turn_only():
    def transform(found, rng):
        if number_of(found) == 1:
            raise EOFError("not the end")
        return number_of(found), rng.random()

    with Ring() as ring:
        for number in range(3):
            put(ring, number)
        reader, other = (ring.reader(device_transform=transform) for _ in range(2))
    first = next(reader)
    with pytest.raises(EOFError, match="not the end"):
        next(reader)
    (last,) = reader
    assert (first[0], last[0]) == (0, 2) and last[1] != first[1] and next(other) == first


def test_after_finish_readers_end_and_writers_are_told(publish):
    with Ring(spec=SPEC) as ring, ring.reader() as reader:
        publish(ring, 0)
        with pytest.raises(RingError, match="finished"), ring.write() as out:
            out["data"], out["number"] = item(1).values()
            ring.finish()
        with pytest.raises(RingError, match="finished"):
            publish(ring, 2)
        assert numbers(reader) == [0] and list(reader) == []
        with pytest.raises(EOFError):
            reader.read()


@pytest.mark.parametrize("how", ["with", "finally", "dropped"])
def test_a_creator_that_fails_does_not_pass_for_one_that_finished(how):
    ring = Ring()
    put(ring, 0)
    other = Ring._of_file(None, ring._writer.protocol.table.file)
    if how == "dropped":
        del ring
    else:
        with pytest.raises(KeyError):
            try:
                raise KeyError
            finally:
                ring.close() if how == "finally" else ring.__exit__(KeyError)
    reader = other.reader()
    assert number_of(next(reader)) == 0
    for call in (reader.__next__, reader.__next__, other.finish, lambda: put(other, 1)):
        with pytest.raises(RingError, match="dropped it" if how == "dropped" else "an exception"):
            call()


def test_threads_share_a_ring_and_a_reader():
    found, ring = [], Ring(slots=3, spec=SPEC)
    reader = ring.reader()

    def write_some(first):
        for number in range(first, 900, 3):
            (write if number % 2 else put)(ring, number)

    writers = [threading.Thread(target=write_some, args=(n,)) for n in range(3)]
    readers = [threading.Thread(target=lambda: found.extend(numbers(reader))) for _ in range(2)]
    for thread in writers + readers:
        thread.start()
    for thread in writers:
        thread.join()
    ring.close()
    for thread in readers:
        thread.join()
    assert sorted(found) == list(range(900))


def test_closing_ends_the_wait_of_another_thread(name):
    errors = []

    def wait(call):
        with pytest.raises(RuntimeError, match="closed") as caught:
            call()
        errors.append(caught.type)

    with Ring(name, slots=1) as creator:
        ring, reader = Ring.attach(name), creator.reader()
        ring.put(0), reader.read(), ring.put(1), reader.read()
        with creator.reader():
            for call in (reader.read, lambda: ring.put(2)):
                threading.Thread(target=wait, args=(call,), daemon=True).start()
            with pytest.raises(TimeoutError):
                reader.read(timeout=0.05)
            ring.close(), reader.close()
            wait_until(lambda: len(errors) == 2)


def test_closing_frees_everything_but_what_is_held(name):
    gc.collect()
    before, threads = open_rings(), threading.active_count()
    with Ring(name, spec=SPEC) as ring, Ring.attach(name) as other, other.reader() as reader:
        write(ring, 1), put(other, 2)
        held = reader.read()
    assert number_of(held) == 1 and open_rings() == before + 1
    del held
    assert open_rings() == before and threading.active_count() == threads
    Ring(name).close()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Ring(slots=0), ValueError, "at least 1"),
        (lambda: Ring(slots=10**9), ValueError, "at most 16,384"),
        (lambda: Ring(8), TypeError, "must be a string"),
        (lambda: Ring(""), ValueError, "empty"),
        (lambda: Ring(overwrite="no"), ValueError, "overwrite"),
        (lambda: Ring(spec={"a": (3,)}), TypeError, "shmring.Field"),
        (lambda: Ring(spec=[Field(10**13, "uint8")]), MemoryError, "only"),
        (lambda: Ring().write().__enter__(), RingError, "spec="),
        (lambda: Ring().put(1, timeout=-1), ValueError, "timeout"),
        (lambda: Ring().reader(output="list"), ValueError, "output"),
        (lambda: Ring().reader(pinning="all"), ValueError, "pinning"),
        (lambda: [ring.reader() for ring in [Ring()] * 257], RingError, "256 readers"),
    ],
)
def test_bad_arguments_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
