import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from shmring._cli.benchmark import report, runner, synthetic
from shmring._cli.benchmark.contenders import BUILT_IN, LIMIT, QUEUE, stack
from shmring._cli.benchmark.limit import measure_limit
from shmring._cli.benchmark.model import Contender, Unavailable, WrongData
from shmring._cli.benchmark.synthetic import InMemory, in_memory
from shmring._os import usage

pytestmark = pytest.mark.rest


def small():
    return InMemory((5, 7), "float32", 64, source_bytes=1 << 14)


def run(*contenders, repeats=1, patience=60, **options):
    options = {"dataset": small, **options}
    workload = in_memory("small", (4, 5, 7), "float32", contenders=contenders, **options)
    [(_, record)] = runner.run([workload], seconds=0.02, repeats=repeats, patience=patience)
    return record


def run_with_targets(targets, *contenders, goals, repeats=1):
    workload = targets.in_memory(
        "small", (4, 5, 7), "float32", dataset=small, contenders=contenders, targets=goals
    )
    [(_, record)] = targets.run([workload], seconds=0.02, repeats=repeats, thorough=False)
    return record


def plain(job):
    for number in itertools.count():
        yield stack([job.dataset[index] for index in job.indices(number)])


def with_rates(name, *rates, role="peer", log=None):
    """A contender that reports given figures, to test what the runner makes of them."""

    def measure(job):
        with log.open("a+") as file:
            file.seek(0)
            done = file.read().split().count(name)
            file.write(f"{name} ")
        return {"batches_per_s": rates[done]}

    return Contender(name, None, role, measure=measure)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_every_built_in_contender_delivers_the_right_data_and_all_its_figures():
    record = run(*BUILT_IN)
    assert report.problems(record) == []
    for name, entry in json.loads(json.dumps(record))["contenders"].items():
        figures = entry["median"]
        assert figures["bytes_per_s"] == pytest.approx(figures["batches_per_s"] * 4 * (140 + 8))
        if name != "limit":
            assert 0 < figures["wait_p50_s"] <= figures["wait_p99_s"]
            assert figures["first_batch_s"] > 0 and figures["consumer_cpu_s"] > 0
            assert figures["pss_bytes"] >= 0
    assert report.median(record, "shmring", "ring_bytes") > 0


def one_wrong_element(job):
    for arrays, indices in plain(job):
        arrays[1, 2, 3] += 1
        yield arrays, indices


def one_batch_lost(job):
    return (batch for number, batch in enumerate(plain(job)) if number != 3)


def narrowed(job):
    return ((arrays.astype("float16"), indices) for arrays, indices in plain(job))


def rows_missing(job):
    return ((arrays[:-1], indices) for arrays, indices in plain(job))


@pytest.mark.parametrize("batches", [one_wrong_element, one_batch_lost, narrowed, rows_missing])
def test_wrong_data_fails_its_contender_alone(batches):
    record = run(Contender("wrong", batches), Contender("right", plain))
    assert record["contenders"]["wrong"]["reason"].startswith("WrongData: Batch")
    assert record["contenders"]["right"]["status"] == "ok"
    assert report.failed([record])


def test_a_hanging_contender_fails_and_its_processes_end(tmp_path):
    def hangs(job):
        child = subprocess.Popen(["sleep", "60"])
        (tmp_path / "pid").write_text(str(child.pid))
        yield child.wait()

    record = run(Contender("hangs", hangs), patience=1, repeats=3)
    assert "hung" in record["contenders"]["hangs"]["reason"]
    deadline = time.monotonic() + 10
    while not has_ended((tmp_path / "pid").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_contender_that_dies_is_reported_with_its_exit_code():
    record = run(Contender("dies", lambda job: os._exit(7)))
    assert "exit code 7" in record["contenders"]["dies"]["reason"]


def test_a_missing_package_or_dataset_shows_as_missing_and_is_no_failure():
    def no_data():
        raise Unavailable("no pictures here")

    record = run(
        Contender("absent", plain, requires=("a_module_that_is_absent",)),
        Contender("starved", plain, dataset=no_data),
    )
    assert report.problems(record) == [
        "absent is missing: a_module_that_is_absent is not installed",
        "starved is missing: no pictures here",
    ]
    assert not report.failed([record])


def test_a_contender_brings_its_own_dataset_and_check():
    def check(job, batch, number):
        if batch != (job.dataset, number):
            raise WrongData(batch)

    def pairs(job):
        return ((job.dataset, number) for number in itertools.count())

    assert report.problems(run(Contender("own", pairs, dataset=lambda: "mine", check=check))) == []


def test_repeats_are_interleaved_and_give_a_median_with_its_spread(tmp_path):
    log = tmp_path / "log"
    record = run(
        with_rates("a", 90, 130, 100, log=log), with_rates("b", 1, 1, 1, log=log), repeats=3
    )
    assert log.read_text().split() == ["a", "b", "b", "a", "a", "b"]
    assert report.table(record)[1] == ["a", "100", "±20%"]


def test_a_quick_run_repeats_ours_the_leading_peers_and_those_that_targets_name(script, tmp_path):
    targets = script("targets")
    speeds = {"best": 100, "close": 80, "far": 10, "named": 10}
    peers = [with_rates(name, rate, rate, log=tmp_path / "log") for name, rate in speeds.items()]
    ours = with_rates("ours", 5, 5, role="ours", log=tmp_path / "log")
    goals = (targets.Target("ours", 1, "named"),)
    record = run_with_targets(targets, ours, *peers, repeats=2, goals=goals)
    trials = {name: len(entry["trials"]) for name, entry in record["contenders"].items()}
    assert trials == {"ours": 2, "best": 2, "close": 2, "far": 1, "named": 2}


def test_a_target_says_by_how_much_it_was_missed(script, tmp_path):
    targets, log = script("targets"), tmp_path / "log"
    record = run_with_targets(
        targets,
        with_rates("ours", 80, role="ours", log=log),
        with_rates("slow", 10, log=log),
        with_rates("fast", 40, log=log),
        with_rates("limit", 100, role="limit", log=log),
        goals=(
            targets.Target("ours", 10, "slow"),
            targets.Target("ours", 1, targets.BEST_PEER),
            targets.Target("ours", 0.85, "limit"),
            targets.Target("ours", 40, None, at_most=True),
            targets.Target("ours", 2, "absent"),
        ),
    )
    assert [(verdict.measured, verdict.outcome) for verdict in targets.verdicts(record)] == [
        ("8.00x", "missed by 20%"),
        ("2.00x", "met"),
        ("80%", "missed by 6%"),
        ("80.0", "missed by 100%"),
        ("", "not measured"),
    ]


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.parametrize("place", ["thread", "worker"])
def test_the_consumers_cpu_time_counts_its_threads_and_not_its_workers(place):
    def batches(job):
        start = (
            threading.Thread if place == "thread" else multiprocessing.get_context("fork").Process
        )
        for batch in plain(job):
            helper = start(target=spin, args=(0.1,))
            helper.start()
            helper.join()
            yield batch

    record = run(Contender("spins", batches), workers=1, warm_batches=1)
    assert (report.median(record, "spins", "consumer_cpu_s") >= 0.09) == (place == "thread")


@pytest.mark.parametrize(
    "options", [{"collate_fn": stack}, {"threads": 3}], ids=["collate_fn", "threads"]
)
def test_the_limit_and_the_queue_do_the_whole_work(options):
    rotating = replace(LIMIT, name="rotating", measure=partial(measure_limit, arrays=3))
    assert report.problems(run(LIMIT, rotating, QUEUE, **options)) == []


def test_the_limit_is_checked_too():
    def refuse(job, batch, number):
        raise WrongData("not this")

    assert "not this" in run(replace(LIMIT, check=refuse))["contenders"]["limit"]["reason"]


def test_an_in_memory_dataset_reads_all_of_a_source_larger_than_a_cache():
    dataset = InMemory((224, 224, 3), "uint8", 10**6)
    rows = {dataset[index][0].ctypes.data for index in range(dataset.rows)}
    assert len(rows) * 224 * 224 * 3 > 0.99 * synthetic.SOURCE_BYTES >= 100e6


def test_usage_covers_a_child_process():
    script = "import sys,time\nx = b'x' * 50_000_000\nwhile time.process_time() < .1: pass\n"
    script += "print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        assert child.pid in usage.descendants(os.getpid())
        assert usage.cpu_seconds([child.pid]) >= 0.1
        assert 50e6 < usage.pss_bytes([child.pid]) < 100e6
    assert usage.cpu_seconds([child.pid]) == usage.pss_bytes([child.pid]) == 0
