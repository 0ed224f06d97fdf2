"""What collecting `stats()` costs, as a share of the CPU time that a batch takes in all.

A run with and a run without differ by less than their noise. So this times the collecting alone:
the calls that one batch makes in the consumer, and the clock readings in its worker.
"""

import time
import timeit

from shmring import RingLoader
from shmring._cli.benchmark.synthetic import InMemory
from shmring._engine.meter import Meter
from shmring._engine.records import Result, Task

SHAPES = [((8, 2048), "int64"), ((8, 224, 224, 3), "uint8"), ((64, 224, 224, 3), "uint8")]


def collecting_seconds(rows):
    meter, clock = Meter(), time.monotonic
    task = Task(1, range(rows))
    meter.delivered(clock(), rows)
    for row in range(5):
        meter.worked([(task, Result("batch", slowest_seconds=1.0, slowest_row=row))])
    result = Result("batch", started=clock(), ended=clock(), slowest_seconds=1e-6, slowest_row=0)
    answers = [(task, result)]

    def one_batch():
        longest, before = 0.0, clock()
        for _ in range(rows):
            now = clock()
            if now - before > longest:
                longest = now - before
            before = now
        clock(), clock(), time.process_time(), time.process_time()
        meter.worked(answers)
        meter.delivered(clock(), rows)

    return min(timeit.repeat(one_batch, number=5000, repeat=5)) / 5000


def batch_seconds(shape, dtype):
    with RingLoader(InMemory(shape[1:], dtype, 2000 * shape[0]), shape[0], num_workers=2) as loader:
        meter = loader._engine._meter
        for _ in range(2):  # The first epoch warms up.
            before = meter.cpu + time.process_time()
            count = sum(1 for _ in loader)
        return (meter.cpu + time.process_time() - before) / count


if __name__ == "__main__":
    for shape, dtype in SHAPES:
        cost, whole = collecting_seconds(shape[0]), batch_seconds(shape, dtype)
        name = "x".join(map(str, shape))
        print(f"{name} {dtype}: {cost * 1e6:.1f} us of {whole * 1e6:.0f} us, {cost / whole:.1%}")
