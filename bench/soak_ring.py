"""The soak's part for `Ring`: two writers and two readers are killed at random, and replaced.

One more reader, which is never killed, must get each writer's items once each and in order.
"""

import itertools
import multiprocessing
import os
import zlib

import numpy as np
from tqdm import tqdm

from shmring import Field, Ring

WIDTH, MOST_HELD = 40_000, 12  # Too big to be copied out, so every item is a lease.
NOISE = np.random.default_rng(0).integers(0, 256, WIDTH + 1000, np.uint8)
CHECKSUMS = [zlib.crc32(NOISE[offset:][:WIDTH]) for offset in range(1000)]
SPEC = (Field(WIDTH, "uint8"), Field(2, "int64"))  # The bytes; their writer and their number.


def is_wrong(item):
    return zlib.crc32(item[0]) != CHECKSUMS[int(item[1].sum()) % 1000]


def write(ring, writer, _):
    for number in itertools.count():
        item = NOISE[(writer + number) % 1000 :][:WIDTH], np.array([writer, number])
        if number % 2:
            ring.put(item)
        else:
            with ring.write() as out:
                out[0], out[1] = item


def read(ring, number, wrong):
    """It checks each item once more after the next, and then scribbles on it."""
    for item, following in itertools.pairwise(ring.reader(latest=number % 2 == 1)):
        wrong.value += is_wrong(item) + is_wrong(following)
        item[0][::4096] = 0


def endure(items, kills, overwrite, rng, counts, resources):
    """Returns readings of `resources()`."""
    fork, numbers = multiprocessing.get_context("fork"), itertools.count()
    wrong, due = fork.RawValue("q"), set(rng.sample(range(items), kills))
    held, readings, expected = [], [], {}
    with Ring(spec=SPEC, overwrite=overwrite) as ring, ring.reader() as reader:

        def start(job):
            process = fork.Process(target=job, args=(ring, next(numbers), wrong), daemon=True)
            process.start()
            return process

        jobs = (write, write, read, read)
        processes = list(map(start, jobs))
        for done in tqdm(range(items), "Ring", unit="item", disable=None):
            item = reader.read(timeout=30)
            writer, number = item[1].tolist()
            gap = number - expected.get(writer, 0)
            expected[writer] = number + 1
            counts["lost samples"] += 0 if overwrite else max(0, gap)
            counts["repeated samples"] += gap < 0
            counts["wrong rows"] += is_wrong(item)
            if rng.random() < 0.02:
                held.append(item)
                if len(held) > MOST_HELD:
                    counts["wrong rows"] += is_wrong(held.pop(rng.randrange(MOST_HELD)))
            if done in due:
                victim = rng.randrange(len(jobs))
                counts["failed ring processes"] += end(processes[victim])
                processes[victim] = start(jobs[victim])
                counts["ring kills"] += 1
            if done % max(1, items // 40) == 0:
                size = os.fstat(ring._writer.protocol.table.file.fd).st_blocks * 512
                readings.append(resources() | {"ring bytes": size})
                readings[-1]["descriptors"] -= len(
                    reader._reading._subscription._slots._prepared
                )  # Up to 12.
        counts["failed ring processes"] += sum(map(end, processes))
    counts["wrong rows"] += wrong.value + sum(map(is_wrong, held))
    counts["ring items"] += items
    return readings


def end(process):
    """Returns whether it had already ended by itself."""
    process.kill()
    process.join()
    code = process.exitcode
    process.close()
    return code != -9
