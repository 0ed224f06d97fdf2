import dataclasses
import json
import time
from pathlib import Path

import pytest

from shmring import RingLoader
from tests.engine.support import run
from tests.support import Computed, Numbered

pytestmark = pytest.mark.core


def asleep(value):
    time.sleep(0.02)
    return value


def computing(value):
    until = time.process_time() + 0.02
    while time.process_time() < until:
        pass
    return value


def measured(dataset, step=int, **options):
    with RingLoader(dataset, num_workers=1, **options) as loader:
        for _ in loader:
            step(0)
    return loader.stats()


def test_counts_are_exact_and_outlive_close():
    with RingLoader(Numbered(10), 4, num_workers=2) as loader:
        assert "0 batches" in str(loader.stats())
        list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.restarts, stats.skipped) == (3, 10, 0, 0)
    assert stats.ring_bytes >= 2 * 4 * 65536 and stats.pinning is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 0


def test_waiting_workers_are_told_to_use_threads():
    stats = measured(Computed(20, asleep))
    assert stats.bottleneck == "workers" and stats.wait_p99 >= stats.wait_p50 > 0
    assert str(stats).endswith("raise threads_per_worker.")


def test_computing_workers_are_told_to_use_processes_if_there_are_cores():
    stats = dataclasses.replace(measured(Computed(20, computing)), worker_cpu_wait_share=0)
    assert stats.bottleneck == "workers"
    assert str(dataclasses.replace(stats, cpus=8)).endswith("raise num_workers, up to 8.")
    assert "make samples cheaper" in str(dataclasses.replace(stats, cpus=1))


def test_slow_step_makes_the_consumer_the_bottleneck():
    stats = measured(range(30), asleep)
    assert stats.bottleneck == "consumer" and stats.ring_occupancy > 0.5


def test_slow_device_transform_makes_the_transfer_the_bottleneck():
    stats = measured(range(20), device_transform=asleep)
    assert stats.bottleneck == "transfer" and stats.copy_seconds >= 0.4


def test_slowest_sample_is_named():
    stats = measured(Computed(40, lambda i: time.sleep(0.3 * (i == 17)) or i), batch_size=4)
    index, seconds = stats.slowest[0]
    assert index == 17 and seconds >= 0.3 and "slowest samples: 17 (" in str(stats)


def test_trace_has_worker_copy_and_consumer_spans(tmp_path):
    measured(range(5), device_transform=abs, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = {(tracks[e["tid"]], e["name"]) for e in events if e["ph"] == "X" and e["dur"] >= 0}
    assert {("worker 0", "batch 4"), ("copy", "copy"), ("consumer", "wait")} <= spans


def test_workers_that_wait_for_a_cpu_are_not_told_that_they_wait_for_a_disk(tmp_path):
    main = """
        from tests.support import Computed
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
        try:
            dataset = Computed(80, lambda _: sum(range(200_000)))
            with RingLoader(dataset, 4, num_workers=1) as loader:
                list(loader)
                say(str(loader.stats()).splitlines()[-1])
            say(loader.stats().worker_cpu_wait_share > 0.4)
        finally:
            for other in others:
                other.kill()
                other.wait()
    """
    if not Path("/proc/self/schedstat").exists():
        pytest.skip("this kernel keeps no scheduler statistics")
    advice, kept_after_close = run(tmp_path, main)
    assert "wait for a CPU" in advice and kept_after_close == "True"
