"""Runs loaders and rings for long under random kills, and checks every batch and every resource.

    python bench/soak.py [--batches 1000000] [--kills 1000] [--cycles 1000] [--seed 0]

It exits with 1 after a wrong, lost or repeated sample, or if memory, descriptors or threads grew.
"""

import argparse
import collections
import contextlib
import math
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import soak_ring
from tqdm import tqdm

from shmring import Field, RingLoader

LENGTH, BATCH = 4000, 2
WIDTH = 17_000  # Two rows are too big to be copied out, so every batch is a lease.
MOST_HELD = 12
TEMPLATE_KILL_PROBABILITY = 0.1  # Together with a worker.
SLACK_BYTES = 8 << 20
NOISE = np.random.default_rng(0).integers(0, 256, WIDTH + 2 * LENGTH, np.uint8)


def row(index, epoch):
    return NOISE[index + epoch % LENGTH :][:WIDTH]


class Indexed:
    epoch = 0

    def __len__(self):
        return LENGTH

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return row(index, self.epoch), index


class Filled(Indexed):
    spec = (Field(WIDTH, "uint8"), Field((), "int64"))

    def fill(self, index, out, rng):
        out[0][:] = row(index, self.epoch)
        out[1][...] = index


# The checksum of the row at each offset, worked out without a loader.
CHECKSUMS = [zlib.crc32(NOISE[offset:][:WIDTH]) for offset in range(2 * LENGTH)]


def wrong_rows(batch, epoch):
    rows, indices = batch
    return sum(
        zlib.crc32(found) != CHECKSUMS[index + epoch % LENGTH]
        for found, index in zip(rows, indices.tolist(), strict=True)
    )


def resident(pid):
    """Private memory. The ring is counted apart."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return 0


def list_worker_pids(loader):
    handles = loader._engine._pool.workers
    return [handle.process.pid for handle in handles if handle and handle.process.pid]


def resources(loader=None):
    children = multiprocessing.active_children()  # Templates, or the processes of a ring.
    pids = list_worker_pids(loader) if loader else [child.pid for child in children]
    workers = list(map(resident, pids))
    return {
        "consumer bytes": resident(os.getpid()),
        "largest worker's bytes": max(workers, default=0),
        "ring bytes": loader.stats().ring_bytes if loader else 0,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "processes": len(workers),
    }


def flat(title, readings):
    """Compare the peaks of the first half and of the last quarter."""
    quarter, good = max(1, len(readings) // 4), True
    for name in readings[0]:
        values = [reading[name] for reading in readings]
        early, late = max(values[: 2 * quarter]), max(values[-quarter:])
        grew = late > early + (SLACK_BYTES if "bytes" in name else 0)
        good &= not grew
        print(f"{title}: {name} {early:,} -> {late:,}{'  GREW' * grew}")
    return good


def kill_one(loader, rng, killed):
    """Kill one of our own workers in a moment, so that the blow falls anywhere in its work."""
    pids = [pid for pid in list_worker_pids(loader) if pid not in killed]
    if not pids:
        return False
    time.sleep(rng.random() * 2e-4)
    if rng.random() < TEMPLATE_KILL_PROBABILITY:
        for template in multiprocessing.active_children():
            template.kill()
    os.kill(pid := rng.choice(pids), signal.SIGKILL)
    killed.append(pid)
    return True


def endure(dataset, batches, kills, rng, counts):
    """Whole epochs, at least `batches` in all, with `kills` at random batches."""
    epochs = math.ceil(batches * BATCH / LENGTH)
    total = epochs * LENGTH // BATCH
    due = sorted(rng.sample(range(total - 100), kills), reverse=True)
    held, readings, done, killed = [], [], 0, collections.deque(maxlen=8)
    title = type(dataset).__name__
    with RingLoader(
        dataset, BATCH, shuffle=True, seed=rng.getrandbits(32), num_workers=2, prefetch=48
    ) as loader:
        for epoch in tqdm(range(epochs), title, unit="epoch", disable=None):
            seen = []
            for batch in loader:
                counts["wrong rows"] += wrong_rows(batch, epoch)
                seen += batch[1].tolist()
                if rng.random() < 0.02:
                    held.append((batch, epoch))
                    if len(held) > MOST_HELD:
                        counts["wrong rows"] += wrong_rows(*held.pop(rng.randrange(MOST_HELD)))
                        counts["held batches checked again"] += 1
                if due and due[-1] <= done and kill_one(loader, rng, killed):
                    due.pop()
                    counts["kills"] += 1
                done += 1
            counts["lost samples"] += LENGTH - len(set(seen))
            counts["repeated samples"] += len(seen) - len(set(seen))
            readings.append(resources(loader))
        counts["restarts"] += loader.stats().restarts
    counts["wrong rows"] += sum(wrong_rows(*entry) for entry in held)
    counts["batches"] += done
    return flat(title, readings)


def cycle(count, rng, counts):
    """Open, read a little, and close or drop. One batch outlives each loader."""
    readings = []
    for number in tqdm(range(count), "Cycles", disable=None):
        loader = RingLoader(rng.choice([Indexed, Filled])(), BATCH, shuffle=True, num_workers=2)
        epoch = iter(loader)
        batches = [next(epoch) for _ in range(rng.randrange(1, 8))]
        if number % 2:
            loader.close()
        del loader, epoch
        counts["wrong rows"] += sum(wrong_rows(batch, 0) for batch in batches)
        counts["open/close cycles"] += 1
        del batches
        readings.append(resources())
    return flat("Cycles", readings) and not readings[-1]["processes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("batches", 1_000_000), ("kills", 1000), ("cycles", 1000), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.cycles < 1 or not 0 <= 100 * args.kills <= args.batches or args.batches < 1:
        parser.error("give at least one batch and one cycle, and 100 batches for each kill")
    warnings.filterwarnings("ignore", "Worker .* takes over")
    tqdm.monitor_interval = 0  # Its thread would be counted, and forked.
    rng, counts, half = random.Random(args.seed), collections.Counter(), args.kills // 2
    steady = [
        endure(Indexed(), math.ceil(args.batches / 2), args.kills - half, rng, counts),
        endure(Filled(), math.ceil(args.batches / 2), half, rng, counts),
        cycle(args.cycles, rng, counts),
    ]
    for title, overwrite in ("Ring", False), ("Overwriting ring", True):
        items = math.ceil(args.batches / 4)
        steady.append(flat(title, soak_ring.endure(items, half, overwrite, rng, counts, resources)))
    for name, count in sorted(counts.items()):
        print(f"{name}: {count:,}")
    faults = counts["wrong rows"] + counts["lost samples"] + counts["repeated samples"]
    faults += counts["failed ring processes"]
    passed = all(steady) and not faults and counts["restarts"] == counts["kills"] == args.kills
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
