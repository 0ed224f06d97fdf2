"""The round trip over the stand-in for the CUDA runtime, which is no GPU."""

import numpy as np
import pytest
import torch

from shmring._output.choice import choose_backend
from shmring._output.round_trip import ModelStreams, RoundTrip
from tests.output.scenarios import without_timing
from tests.output.simulator import BACKENDS, SCHEDULES, cuda
from tests.pipeline import scenarios
from tests.pipeline.scenarios import SCENARIOS, kept_input, late_weights, plain, reused_output
from tests.pipeline.stages import Watched, double, doubled, fill, make
from tests.support import ring_of

pytestmark = pytest.mark.core

__all__ = ["cuda"]

each_backend = pytest.mark.parametrize("backend", BACKENDS)
START = ModelStreams.start


def no_stall():
    """The schedule delays the streams instead."""


@each_backend
@pytest.mark.parametrize("schedule", [*SCHEDULES, "in", "model", "out"])
def test_results_are_right_whichever_stream_runs_ahead(cuda, monkeypatch, backend, schedule):
    hurry(cuda, monkeypatch, schedule)
    for scenario, pinning in zip(SCENARIOS, ("register", "stage", "auto", "auto"), strict=True):
        scenario(backend, no_stall, pinning=pinning, num_workers=int(scenario is plain))


def hurry(cuda, monkeypatch, schedule):
    """Besides the runtime's schedules: only the pipeline's streams of these names are eager."""

    def start_and_choose(streams):
        START(streams)
        if schedule not in SCHEDULES:
            named = [cuda.stream_of(getattr(streams, f"_{name}")) for name in schedule.split()]
            cuda.eager = named.__contains__

    cuda.schedule = schedule
    monkeypatch.setattr(ModelStreams, "start", start_and_choose)


@each_backend
@pytest.mark.parametrize(
    ("guard", "without", "scenario", "schedule"),
    [
        ("_wait_for_creator", lambda self: None, late_weights, "model"),
        ("_wait_for_input", lambda self, trip: None, plain, "model"),
        ("_wait_for_output", lambda self, trip: None, plain, "out"),
        ("_wait_for_return", lambda self, trip: None, plain, "late"),
        ("_snapshot", lambda self, array: array, reused_output, "in model"),
        ("_lend", lambda self, trip: trip.input, kept_input, "in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_removing_any_guard_gives_wrong_results(
    cuda, monkeypatch, backend, guard, without, scenario, schedule
):
    hurry(cuda, monkeypatch, schedule)
    scenario(backend, no_stall, num_workers=0)
    monkeypatch.setattr(ModelStreams, guard, without)
    without_timing(monkeypatch)
    with pytest.raises(AssertionError, match="is wrong"):
        scenario(backend, no_stall, num_workers=0)
    cuda.violations.clear()


@each_backend
def test_no_slot_is_freed_before_its_copy(cuda, monkeypatch, backend):
    free, early = RoundTrip.release_slot, []

    def checked_free(trip, ring):
        start = trip.memory.ctypes.data
        early.append(any(address == start for address, _ in cuda.pending_copies))
        free(trip, ring)

    def failing(batch):
        raise ValueError

    monkeypatch.setattr(RoundTrip, "release_slot", checked_free)
    plain(backend, no_stall, pinning="register")
    with make(model=failing, device="cuda", output=backend) as pipe:
        assert isinstance(pipe.submit([1]).exception(), ValueError)
        assert early == [False] * 13
        with monkeypatch.context() as patch:
            patch.setattr(ModelStreams, "_drain", lambda self: None)
            pipe.submit([1]).exception()
        assert early[-1]


@each_backend
@pytest.mark.parametrize("refused", [False, True])
def test_every_copy_is_pinned_and_all_is_reused(cuda, backend, refused):
    cuda.refusals, pinned_before = lambda number: refused, len(cuda.pinned_elsewhere)
    stats = plain(backend, no_stall)
    assert stats.pinning == ("stage" if refused else "register") and "pinning" in str(stats)
    assert (cuda.copies, cuda.pageable_copies) == (36, 0)
    assert cuda.registrations <= 8
    pinned = [block for block in cuda.blocks.values() if block.stream is None]
    assert len(pinned) + len(cuda.pinned_elsewhere) - pinned_before <= 2 + 4 * refused
    assert cuda.threads <= {"MainThread", "shmring-model", "shmring-register"}


@each_backend
def test_copies_overlap_the_model_on_its_own_stream(cuda, backend):
    cuda.copy_seconds, streams, spans = 0.004, set(), []
    enqueue = cuda.enqueue

    def noting(stream, work, seconds=0.0, **options):
        mark = enqueue(stream, work, seconds, **options)
        if seconds:
            spans.append((stream, mark.time - seconds, mark.time))
        return mark

    def model(batch):
        streams.add(stream := cuda.stream_of(choose_backend(backend, "cuda").current_stream()))
        stream.delay(0.02)
        return batch["x"]

    cuda.enqueue = noting
    _, stats = scenarios.serve(backend, model)
    (own,) = streams
    kernels = [span for span in spans if span[0] is own]
    beside = {
        s for s, a, b in spans if s is not own and any(a < d and c < b for _, c, d in kernels)
    }
    assert own not in cuda.defaults and len(beside) == 2
    assert stats.model_seconds >= 0.239 and stats.copy_seconds >= 0.095


@each_backend
@pytest.mark.parametrize("pinning", ["register", "stage"])
def test_faults_and_cancelling_leave_later_batches_right(cuda, backend, pinning):
    calls = []

    def model(batch):
        calls.append(result := double(batch))
        if len(calls) == 2:
            raise ValueError("the second batch")
        return result

    with make(model=model, device="cuda", output=backend, pinning=pinning) as pipe:
        futures = [pipe.submit(range(4)), pipe.submit(range(4)), pipe.submit([1, "bad", 2, 3])]
        assert futures[0].result() == doubled(range(4))
        assert [type(future.exception()) for future in futures[1:]] == [ValueError, KeyError]
        for _ in range(10):
            pipe.submit(range(9)).cancel()
        assert pipe.submit(range(41)).result() == doubled(range(41))
        assert len(ring_of(pipe).slots) <= 8


@each_backend
def test_a_broken_device_leaves_no_future_waiting(cuda, backend):
    def broken():
        raise RuntimeError("an illegal memory access was encountered")

    with make(device="cuda", output=backend, pinning="stage") as pipe:
        assert pipe.submit([1]).result() == [2]
        cuda.on_call = broken
        for future in [pipe.submit(range(4)) for _ in range(9)]:
            assert "illegal memory" in str(future.exception())


@each_backend
def test_cancelling_with_batches_in_flight_unregisters_all(cuda, backend):
    gate = Watched(shut=True)

    def model(batch):
        gate({"x": np.zeros((1, 1))})
        return double(batch)

    with make(model=model, device="cuda", output=backend) as pipe:
        future = pipe.submit(range(99))
        assert gate.entered.wait(30) and cuda.registered
        future.cancel()
        gate.open.set()
    assert not cuda.registered and not cuda.pending_copies


def test_the_device_is_the_creators_and_outputs_keep_their_dtype(cuda):
    def model(batch):
        assert batch["x"].device.index == cuda.device() == 1
        return batch["x"].bfloat16(), np.arange(1)

    with cuda.on_device(1):
        pipe = make(fill, model, None, device="cuda")
    with pipe:
        ((row, on_host),) = pipe.submit([3]).result()
    assert type(row) is torch.Tensor and row.dtype == torch.bfloat16 and (row == 3).all()
    assert on_host == 0
