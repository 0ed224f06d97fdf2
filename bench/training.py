"""The rows of the CPU time that a loader costs the training process itself, for each batch.

The figure covers all threads of that process, and none of its workers. A sleep stands for the
step on the GPU. It is long enough for every loader to keep up, and lets the CPU's caches go cold
between batches, which makes each batch dearer than it is in a loop that only takes batches.
"""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import workloads

from shmring._cli.benchmark.contenders import SHMRING, TORCH


def with_steps(batches, job):
    with closing(batches(job)) as stream:
        for batch in stream:
            yield batch
            time.sleep(job.workload.step_seconds)


def training(name, step_seconds):
    """The workload `name` of workloads.py, with a step after each batch."""
    [workload] = [workload for workload in workloads.WORKLOADS if workload.name == name]
    return replace(
        workload,
        name=f"cpu-{name}",
        title=f"{workload.title}, with steps of {step_seconds * 1000:g} ms",
        contenders=tuple(
            replace(contender, batches=partial(with_steps, contender.batches))
            for contender in (SHMRING, workloads.PATCHED, TORCH)
        ),
        step_seconds=step_seconds,
        targets=(workloads.LIGHT_CONSUMER,),
        duration=1.5,
        chart=False,
        note="Only CPU/batch compares the loaders here. The rates and waits include the step, "
        "which is a sleep.",
    )


WORKLOADS = [
    training("floats", 0.05),
    training("bytes", 0.05),
    training("tokens", 0.05),
    training("jpeg", 0.1),
]
