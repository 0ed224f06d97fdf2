import asyncio
import itertools
import random
import threading
import time
import weakref
from collections import namedtuple
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

import numpy as np
import pytest

from shmring import DeviceError, Field, RingMemoryError, ShmringError, get_worker_info
from tests.pipeline.stages import Watched, checked, doubled, fill, fill_queue, make
from tests.support import ring_of, wait_until

pytestmark = pytest.mark.core


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_66_items_make_nine_batches_and_66_results_in_order(workers):
    model = Watched()
    with make(model=model, batch_size=8, num_workers=workers) as pipe:
        future = pipe.submit(range(66))
        assert isinstance(future, Future)
        assert future.result() == doubled(range(66))
    assert [len(batch) for batch in model.batches] == [8] * 8 + [2]


def test_an_empty_request_gives_an_empty_list():
    with make() as pipe:
        assert pipe.submit([]).result(0) == []
        assert list(pipe.map([])) == []
        assert pipe.stats().batches == 0


def test_small_requests_share_a_batch():
    model = Watched()
    with make(model=model, max_wait=60) as pipe:
        futures = [pipe.submit(items) for items in ([1], [2, 3], [4])]
        assert [future.result(30) for future in futures] == [[2], [4, 6], [8]]
    assert model.batches == [[1, 2, 3, 4]]


@pytest.mark.parametrize("max_wait", [0, 0.05])
def test_a_lone_request_goes_after_max_wait(max_wait):
    with make(max_wait=max_wait) as pipe:
        started = time.monotonic()
        assert pipe.submit([5]).result(30) == [10]
        assert time.monotonic() - started >= max_wait - 0.001


def test_requests_that_wait_behind_a_busy_model_share_batches_without_max_wait():
    model = Watched(shut=True)
    with make(model=model, max_wait=0, batch_size=16) as pipe:
        futures = [pipe.submit([item]) for item in range(64)]
        model.open.set()
        assert [future.result()[0] for future in futures] == doubled(range(64))
    assert max(map(len, model.batches)) == 16


def test_the_three_stages_run_at_once(tmp_path):
    together = threading.Barrier(2, timeout=30)

    def preprocess(item, out):
        if item == 2:
            wait_until((tmp_path / "met").exists)
            (tmp_path / "joined").touch()
        return fill(item, out)

    def model(batch):
        if batch["x"][0, 0] == 1:
            together.wait()
            wait_until((tmp_path / "joined").exists)
        return batch["x"] * 2

    def postprocess(row, context):
        if context == 0:
            together.wait()
            (tmp_path / "met").touch()
            wait_until((tmp_path / "joined").exists)
        return checked(row, context)

    with make(preprocess, model, postprocess, batch_size=1) as pipe:
        assert pipe.submit(range(3)).result() == [0, 2, 4]


def test_threads_get_their_own_results_whatever_others_cancel():
    def client(seed):
        draw = random.Random(seed)
        for _ in range(40):
            items = [draw.randrange(10**6) for _ in range(draw.randrange(10))]
            future = pipe.submit(items)
            if draw.random() > 0.2 or not future.cancel():
                assert future.result() == doubled(items)

    with make(max_queue=8) as pipe, ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))


def test_asyncio_awaits_a_request():
    async def serve():
        return await asyncio.gather(*(asyncio.wrap_future(pipe.submit([n])) for n in range(9)))

    with make() as pipe:
        assert asyncio.run(serve()) == [[2 * n] for n in range(9)]


def test_a_full_queue_times_out_or_blocks():
    model = Watched(shut=True)
    with make(model=model, max_queue=8) as pipe, ThreadPoolExecutor(1) as pool:
        futures = fill_queue(pipe, model, 8)
        assert pipe.stats().queued == 8
        with pytest.raises(TimeoutError, match="max_queue=8"):
            pipe.submit([1], timeout=0)
        blocked = pool.submit(pipe.submit, [7])
        assert not wait([blocked], 0.05).done
        model.open.set()
        assert blocked.result().result() == [14]
        assert all(future.result() == [2] * 4 for future in futures)


def test_a_queue_shorter_than_a_batch_or_a_request_still_moves():
    with make(max_queue=2, max_wait=60) as pipe:
        assert pipe.submit(range(40)).result(30) == doubled(range(40))
        assert list(pipe.map(range(9))) == doubled(range(9))


def test_a_cancelled_request_gives_up_its_room_and_never_reaches_the_model():
    model = Watched(shut=True)
    with make(model=model, max_queue=4) as pipe:
        futures = fill_queue(pipe, model, 4)
        assert all(future.cancel() for future in futures)
        assert not wait(futures, 30).not_done
        last = pipe.submit([3], timeout=30)
        model.open.set()
        assert last.result() == [6]
    assert model.batches[1:] == [[3]]


def test_callbacks_may_submit_raise_wait_and_close():
    model, seen = Watched(shut=True), []

    def callback(_):
        more = [pipe.submit(range(8)) for _ in range(20)]
        with pytest.raises(ShmringError, match="cannot wait"):
            more[-1].result()
        pipe.close()
        seen.extend(more)
        raise SystemExit

    with make(model=model, max_queue=4) as pipe:
        pipe.submit([1]).add_done_callback(callback)
        model.open.set()
        wait_until(lambda: seen)
        assert all(future.result() == doubled(range(8)) for future in seen)


def test_map_is_lazy_and_bounded_on_an_endless_stream():
    drawn = itertools.count()
    with make() as pipe:
        results = pipe.map(item for item in drawn)
        assert next(drawn) == 0
        assert list(itertools.islice(results, 500)) == doubled(range(1, 501))
        assert next(drawn) <= 501 + 9 * 4
        del results
        assert not pipe._service.requests.pending
        assert len(ring_of(pipe).slots) <= 8


def test_map_does_not_wait_for_company_at_the_end():
    with make(max_wait=600) as pipe:
        assert list(pipe.map(range(6))) == doubled(range(6))


def test_map_raises_in_turn_and_can_go_on():
    def stream():
        yield from (1, "bad", 3)
        raise OSError("the camera is gone")

    with make() as pipe:
        results = pipe.map(stream())
        assert next(results) == 2
        with pytest.raises(KeyError, match="item 1 of the stream"):
            next(results)
        assert next(results) == 6
        with pytest.raises(OSError, match="camera"):
            next(results)
        assert list(results) == []


def test_pad_gives_full_batches_whose_spare_rows_are_zero():
    model = Watched()
    with make(model=model, pad=True) as pipe:
        assert pipe.submit([1, 2, 3, 4]).result() == [2, 4, 6, 8]
        assert pipe.submit([5]).result() == [10]
    assert model.batches == [[1, 2, 3, 4], [5, 0, 0, 0]]


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("container", [tuple, Pair._make])
def test_the_batch_has_the_structure_of_spec(container):
    spec = container([Field((2,), "int8", initial=7), Field((), "float64")])

    def preprocess(item, out):
        out[1] = item

    with make(preprocess, lambda batch: batch, None, spec=spec) as pipe:
        (result,) = pipe.submit([0.5]).result()
    assert type(result) is type(spec)
    assert (result[0].tolist(), result[1]) == ([7, 7], 0.5)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_that_are_not_forked_get_frames(method):
    def preprocess(item, out):
        out["x"] = item
        return get_worker_info().id

    options = {"start_method": method, "num_workers": 1}
    with make(preprocess, postprocess=lambda row, who: (row[-1], who), **options) as pipe:
        assert pipe.submit([np.arange(10_000, dtype=np.int32)]).result() == [(19_998, 0)]


def test_workers_draw_different_random_numbers():
    def preprocess(item, out):
        fill(item, out)
        return np.random.random()

    with make(preprocess, postprocess=lambda row, draw: draw) as pipe:
        assert len(set(pipe.submit(range(8)).result())) == 8


def test_stats_give_each_stages_time_and_the_latency():
    def slow(stage, seconds):
        return lambda *arguments: time.sleep(seconds) or stage(*arguments)

    with make(slow(fill, 0.002), slow(Watched(), 0.02), slow(checked, 0.001)) as pipe:
        assert "No batch" in str(pipe.stats())
        wait([pipe.submit(range(4)) for _ in range(3)] + [pipe.submit(["bad"])])
    stats = pipe.stats()
    assert (stats.requests, stats.failed, stats.items, stats.batches) == (3, 1, 12, 3)
    assert stats.preprocess_seconds >= 0.024 and stats.postprocess_seconds >= 0.012
    assert stats.model_seconds >= 0.06
    assert 0.02 <= stats.latency_p50 < stats.latency_p99
    assert "p99" in str(stats) and f"Bottleneck: {stats.bottleneck}" in str(stats)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": None}, TypeError, "model must be callable"),
        ({"postprocess": 3}, TypeError, "postprocess must be callable"),
        ({"spec": (3, 4)}, TypeError, "spec must be"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"max_wait": float("nan")}, ValueError, "max_wait"),
        ({"max_wait": "1"}, TypeError, "max_wait"),
        ({"max_queue": 0}, ValueError, "max_queue"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"output": "jax"}, ValueError, "output"),
        ({"output": "numpy", "device": "cuda"}, ValueError, "numpy arrays cannot"),
        ({"device": "cuda:99"}, DeviceError, "(?i)cuda"),
        ({"batch_size": 10**9}, RingMemoryError, "Lower batch_size"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        make(**options)


def test_one_item_in_place_of_a_list_is_refused():
    with make(num_workers=0) as pipe:
        for item in ("cat.jpg", b"data", {"a": 1}, 7):
            with pytest.raises(TypeError, match=r"submit\(\[item\]\)"):
                pipe.submit(item)
        with pytest.raises(ValueError, match="timeout"):
            pipe.submit([1], timeout=-1)


def test_closing_a_map_ends_another_threads_wait():
    model = Watched(shut=True)
    with make(model=model) as pipe, ThreadPoolExecutor(1) as pool:
        results = pipe.map([1])
        waiting = pool.submit(next, results)
        wait_until(lambda: results._awaited)
        results.close()
        assert isinstance(waiting.exception(30), CancelledError)
        model.open.set()


def test_a_map_whose_pipeline_has_closed_keeps_saying_so_and_leaves_the_stream():
    drawn = itertools.count()
    with make() as pipe:
        results = pipe.map(drawn)
    for _ in range(3):
        with pytest.raises(ShmringError, match="closed"):
            next(results)
    assert next(drawn) == 1


def test_a_dropped_map_frees_its_pipeline_though_the_streams_error_is_undelivered():
    pipe = make(model=lambda batch: time.sleep(0.05) or batch["x"] * 2)
    results, alive = pipe.map(1 // n for n in (1, 1, 0)), weakref.ref(pipe)
    assert next(results) == 2
    del pipe, results
    assert alive() is None


def test_a_future_that_the_user_resolves_disturbs_no_other():
    model = Watched(shut=True)
    with make(model=model) as pipe:
        given_up, other = pipe.submit([1]), pipe.submit([2])
        given_up.set_exception(TimeoutError())
        model.open.set()
        assert other.result() == [4] and pipe.submit([3]).result() == [6]
