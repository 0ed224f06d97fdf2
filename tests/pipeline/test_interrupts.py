"""A signal handler runs at every place where a caller can be, and the pipeline stays sound."""

import itertools
import multiprocessing
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest

from shmring import ShmringError
from tests.pipeline.stages import Watched, doubled, fill, frame, make
from tests.support import wait_until
from tests.traps import Interrupt, Trap, interrupt

# Python drops an exception that strikes while it finalises an object.
pytestmark = [
    pytest.mark.core,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def from_frame(item, out):
    return fill(int(item.max()), out)


def small_queue():
    return make(from_frame, num_workers=1, batch_size=2, max_queue=1, max_wait=0)


def test_an_interrupt_anywhere_in_submit_leaves_the_pipeline_working(on_signal):
    on_signal(interrupt)
    trap = Trap()
    with small_queue() as pipe, ThreadPoolExecutor(1) as other:
        while True:
            try:
                with trap:
                    futures = [pipe.submit([frame(value)]) for value in range(12)]
                    futures[0].cancel()
                    futures[-1].result()
            except Interrupt:
                pass
            answer = other.submit(lambda: pipe.submit([frame(7)], timeout=30).result(30))
            assert answer.result() == [14], trap.sprung
            if not trap.sprung:
                break
    assert len(trap.tried) > 50


def test_an_interrupted_map_goes_on_or_says_that_it_cannot(on_signal):
    on_signal(interrupt)
    trap, outcomes = Trap(), set()
    with small_queue() as pipe:
        while True:
            results, got = pipe.map(map(frame, range(20))), []
            try:
                with trap:
                    got.extend(results)
            except Interrupt:
                try:
                    got.extend(results)
                except ShmringError as error:
                    assert "interrupted" in str(error), trap.sprung
                    with pytest.raises(ShmringError, match="interrupted"):
                        next(results)
                else:
                    assert len(got) == 20, trap.sprung
                outcomes.add(len(got) == 20)
            assert got == doubled(range(len(got))), trap.sprung
            if not trap.sprung:
                break
    assert outcomes == {True, False}


@pytest.mark.parametrize("cancel", [False, True])
def test_close_from_a_signal_handler_is_safe_anywhere(on_signal, cancel):
    trap, threads = Trap(), set(threading.enumerate())
    on_signal(lambda: pipe.close(cancel=cancel))
    while True:
        pipe = make(from_frame, num_workers=0, batch_size=2, max_queue=1, max_wait=0)
        futures = []
        try:
            with trap:
                for value in range(12):
                    futures.append(pipe.submit([frame(value)]))
                futures[-1].exception()
        except CancelledError:
            assert cancel
        except ShmringError as error:
            assert "closed" in str(error), trap.sprung
        pipe.close()
        assert not wait(futures, 30).not_done, trap.sprung
        assert cancel or [f.result()[0] for f in futures] == doubled(range(len(futures)))
        if not trap.sprung:
            break
    assert len(trap.tried) > 50
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_close_that_is_interrupted_anywhere_can_be_finished(on_signal):
    on_signal(interrupt)
    trap, children = Trap(), multiprocessing.active_children()
    while True:
        pipe = make(num_workers=1)
        future = pipe.submit(range(9))
        try:
            with trap:
                pipe.close()
        except Interrupt:
            pipe.close()
        assert future.done() and multiprocessing.active_children() == children, trap.sprung
        if not trap.sprung:
            break


def test_a_future_that_is_left_locked_holds_up_no_other_request():
    model = Watched(shut=True)
    with make(model=model) as pipe:
        locked, later = pipe.submit([1]), pipe.submit([2])
        with locked._condition:  # As an interrupted `concurrent.futures.wait` leaves it.
            model.open.set()
            assert later.result(30) == [4]
        assert locked.result(30) == [2]


def test_map_goes_on_with_a_stream_that_goes_on_after_its_exception():
    with make() as pipe:
        results = pipe.map(map(int, ["1", "x", "3"]))
        assert next(results) == 2
        with pytest.raises(ValueError, match="'x'"):
            next(results)
        assert list(results) == [6]


def test_threads_that_share_a_map_get_each_result_once():
    with make() as pipe, ThreadPoolExecutor(3) as pool:
        shares = pool.map(list, [pipe.map(n for n in range(300))] * 3)
        assert sorted(itertools.chain(*shares)) == doubled(range(300))
