"""Measures how soon workers deliver, and their memory, beside torch's DataLoader.

    python bench/worker_start.py [--repeats 3] [--samples 1280000 1000] [--workers 8 32]

The dataset is a list of paths and labels, as torchvision's ImageFolder holds. Each trial is a new
program under the default start method, so the first epoch includes the start of the fork server.
A time runs from `iter()` until one batch has come from each worker. Memory is the PSS of all child
processes at that moment in the last epoch. Workers are not persistent, and RingLoader restarts its.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import warnings

import torch
import torchvision

import shmring.torch
from shmring import RingLoader
from shmring._cli.text import aligned, duration, number, size
from shmring._os import usage

BATCH_SIZE, EPOCH_COUNT = 8, 2
LOADERS = {
    "torch": torch.utils.data.DataLoader,
    "shmring.torch": shmring.torch.DataLoader,
    "RingLoader": RingLoader,
}
METRICS = {"first epoch": duration, "later epoch": duration, "memory": size}
# torch needs minutes and 10 GB for more samples times workers than this, so it gets one trial.
MAX_REPEATED_SIZE = 20_000_000


class Paths:
    def __init__(self, sample_count):
        self.samples = [
            (f"/data/train/n{index % 1000:08}/{index:09}.JPEG", index % 1000)
            for index in range(sample_count)
        ]
        self.transform = torchvision.transforms.RandomHorizontalFlip()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(torch.zeros(3, 32, 32)), self.samples[index][1]


def run_trial(loader_name, sample_count, worker_count):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = LOADERS[loader_name](Paths(sample_count), BATCH_SIZE, num_workers=worker_count)
    seconds = []
    for _ in range(EPOCH_COUNT):
        start = time.perf_counter()
        iterator = iter(loader)
        labels = [next(iterator)[1] for _ in range(worker_count)]
        seconds.append(time.perf_counter() - start)
        actual = [int(label) for batch in labels for label in batch]
        assert actual == list(range(BATCH_SIZE * worker_count)), actual
        memory = usage.pss_bytes(usage.descendants(os.getpid()))
        del iterator
        if isinstance(loader, RingLoader):
            loader.restart()
    return [*seconds, memory]


def measure_row(sample_count, worker_count, repeat_count):
    """For each loader, the median of each metric. The loaders take turns."""
    trials = {name: [] for name in LOADERS}
    for _, name in itertools.product(range(repeat_count), LOADERS):
        arguments = json.dumps([name, sample_count, worker_count])
        output = subprocess.check_output([sys.executable, __file__, "--trial", arguments])
        trials[name].append(json.loads(output))
    return {
        name: [statistics.median(values) for values in zip(*results, strict=True)]
        for name, results in trials.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--samples", type=int, nargs="+", default=[1_280_000, 1000])
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--trial", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trial:
        print(json.dumps(run_trial(*args.trial)))
        return
    table = [["", *LOADERS]]
    for sample_count, worker_count in itertools.product(args.samples, args.workers):
        repeat_count = args.repeats if sample_count * worker_count <= MAX_REPEATED_SIZE else 1
        baseline, *others = measure_row(sample_count, worker_count, repeat_count).values()
        for index, (metric, show) in enumerate(METRICS.items()):
            cells = [
                f"{show(row[index])} ({number(baseline[index] / row[index])}x)" for row in others
            ]
            title = f"{sample_count:,} paths, {worker_count} workers: {metric}"
            table.append([title, show(baseline[index]), *cells])
    print(aligned(table))


if __name__ == "__main__":
    main()
