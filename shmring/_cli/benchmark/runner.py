"""Runs trials, each in a fresh process under a watchdog, and gathers them into plain records.

The runner imports what the contenders need but never uses it, so each fork starts quickly and with
the same heap. Whatever a trial started is ended with it, through its own process group.
"""

import contextlib
import datetime
import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from shmring._cli.benchmark import trial
from shmring._cli.benchmark.model import Contender, Figures, Job, Unavailable, Workload
from shmring._os import cpython, usage
from shmring._os.cpus import usable_cpus
from shmring._os.limits import memory_limit
from shmring._os.processes import start_method
from shmring._progress import Progress

Record = dict[str, Any]
Outcome = tuple[str, Any]  # ("ok", figures), ("missing", why) or ("failed", why)

PATIENCE_SECONDS = 60.0
_CLOSE_SECONDS = 5.0
_PACKAGES = (
    *("shmring", "numpy", "torch", "torchvision", "spdl", "grain", "nvidia-dali-cuda120", "ffcv"),
    *("webdataset", "tfrecord", "tensorflow-cpu", "pyzmq", "iceoryx2"),
    *("pyarrow", "datasets", "litdata", "albumentations"),
)


def run(
    workloads: Sequence[Workload],
    *,
    seconds: float,
    repeats: int,
    not_again: Callable[[Workload, dict[str, list[Outcome]]], set[str]] | None = None,
    patience: float = PATIENCE_SECONDS,
) -> Iterator[tuple[str, Record]]:
    """Each workload's name and JSON-safe record. A contender that fails is not tried again.

    After each round of trials, `not_again` may name other contenders to leave out from then on.
    """
    needed = {name for w in workloads for c in w.contenders for name in w.requires + c.requires}
    unavailable = {name: outcome for name in sorted(needed) if (outcome := _import(name))}
    total = repeats * sum(len(workload.contenders) for workload in workloads)
    with Progress(total=total, unit="trial", leave=False, disable=None) as bar:
        for workload in workloads:
            outcomes: dict[str, list[Outcome]] = {
                c.name: [unavailable[n] for n in workload.requires + c.requires if n in unavailable]
                for c in workload.contenders
            }
            settled: set[str] = set()
            for repeat in range(repeats):
                # Alternate the order, so that drift in the machine favours no contender.
                for contender in workload.contenders[:: -1 if repeat % 2 else 1]:
                    bar.set_description(f"{workload.name}: {contender.name}")
                    so_far = outcomes[contender.name]
                    if contender.name not in settled and all(s == "ok" for s, _ in so_far):
                        window = seconds * workload.duration
                        so_far.append(_run_trial(workload, contender, window, patience))
                    bar.update()
                if not_again:
                    settled = not_again(workload, outcomes)
            yield workload.name, _record(workload, outcomes, seconds, repeats)


def say(text: str) -> None:
    """Print without tearing the progress bar."""
    Progress.write(text)
    sys.stdout.flush()


def _import(module: str) -> Outcome | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError):
            return "missing", f"{error.name} is not installed"
        return "failed", f"importing {module}: {error}"
    return None


def _run_trial(
    workload: Workload, contender: Contender, seconds: float, patience: float
) -> Outcome:
    with tempfile.TemporaryFile() as log:
        main = partial(_trial_main, workload, contender, seconds, start_method(None), log.fileno())
        outcome = _watch(main, patience + 2 * seconds)
        # What a peer prints matters only when it fails.
        if outcome[0] == "failed" or contender.role != "peer":
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
    return outcome


def _watch(main: Callable[[Connection], None], deadline: float) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=main, args=(sender,))
    process.start()
    assert process.pid is not None
    try:
        with receiver, sender:
            waited = 0.0
            # Workers inherit the pipes, so neither of them closes when only the trial dies.
            while not wait([receiver], 0.25):
                waited += 0.25
                if process.exitcode is not None and not receiver.poll():
                    return "failed", f"its process ended with exit code {process.exitcode}"
                if waited >= deadline:
                    return "failed", f"hung: no result in {deadline:.0f} s"
            outcome: Outcome = receiver.recv()
            # Let it exit by itself, since that is when some peers remove their shared memory.
            end = time.monotonic() + _CLOSE_SECONDS
            while process.exitcode is None and time.monotonic() < end:
                time.sleep(0.005)
            return outcome
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _trial_main(
    workload: Workload,
    contender: Contender,
    seconds: float,
    method: str,
    log: int,
    sender: Connection,
) -> None:
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        _restore_start_method(method, [*workload.requires, *contender.requires])
        job = Job(workload, contender, (contender.dataset or workload.dataset)(), seconds)
        figures = (contender.measure or workload.measure or trial.measure_stream)(job)
        sender.send(("ok", figures | {name: probe() for name, probe in job.probes.items()}))
    except Unavailable as error:
        sender.send(("missing", str(error)))
    except Exception as error:
        traceback.print_exc()
        sender.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0]))
    for stream in trial.open_streams:
        stream.close()


def _restore_start_method(method: str, modules: list[str]) -> None:
    """A forked trial's default is fork. Its fork server imports what a script's would, untimed."""
    multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_forkserver_preload(["__main__", __name__, *modules])
    cpython.start_helper_processes(method)
    (process := multiprocessing.Process(target=int)).start()
    process.join()


def _record(
    workload: Workload, outcomes: dict[str, list[Outcome]], seconds: float, repeats: int
) -> Record:
    return {
        "title": workload.title,
        "note": workload.note,
        "batch_size": workload.batch_size,
        "workers": workload.workers,
        "threads": workload.threads,
        "chart": workload.chart,
        "base_seconds": seconds,
        "window_seconds": seconds * workload.duration,
        "repeats": repeats,
        "machine": machine(),
        "targets": [],  # Only bench/run.py has any. Readers of `--json` expect the key.
        "contenders": {c.name: _summary(c, outcomes[c.name]) for c in workload.contenders},
    }


def _summary(contender: Contender, outcomes: list[Outcome]) -> Record:
    status, detail = outcomes[-1]
    summary: Record = {"role": contender.role, "setup": contender.setup, "status": status}
    if status != "ok":
        return summary | {"reason": detail}
    trials: list[Figures] = [figures for _, figures in outcomes]
    medians = {name: statistics.median(each[name] for each in trials) for name in trials[0]}
    return summary | {"median": medians, "trials": trials}


def machine() -> Record:
    cpu, virtual = usage.cpu_model()
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "cpu": cpu or platform.machine(),
        "cpus": usable_cpus(),
        "virtual": virtual,
        "memory_bytes": memory_limit()[0],
        "python": platform.python_version(),
        "versions": versions,
        "date": datetime.date.today().isoformat(),
    }
