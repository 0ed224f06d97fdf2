"""Compare `shmring.tune` with a full grid, on a CPU-bound, a latency-bound and a mixed dataset.

The fastest of a grid's noisy trials was probably also lucky. So its three fastest settings and
tune's choice are measured again, in turns, and the medians of those runs decide.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np

import shmring
from shmring._cli.text import aligned, number
from shmring._cli.tuning.result import Setting, setting_of
from shmring._cli.tuning.trial import measure
from shmring._os.cpus import usable_cpus
from shmring._progress import Progress

BATCH_SIZE = 16
TARGET = 0.9
FINALISTS, ROUNDS = 3, 3


class Work:
    """Each sample waits for `latency` seconds, then takes `steps` steps of pure Python."""

    def __init__(self, latency, steps):
        self.latency, self.steps = latency, steps
        self.image = np.ones((64, 64, 3), np.uint8)

    def __len__(self):
        return 1 << 16

    def __getitem__(self, index):
        if self.latency:
            time.sleep(self.latency)
        return self.image, sum(step * index % 7 for step in range(self.steps))


DATASETS = {
    "cpu-bound": Work(0, 5000),
    "latency-bound": Work(0.005, 0),
    "mixed": Work(0.002, 5000),
}


def grid():
    """The whole space that `tune` searches, in its own steps of two (four for prefetch)."""
    most = 4 * usable_cpus()
    workers = sorted({usable_cpus(), most, *(1 << n for n in range(most.bit_length()))})
    threads = [1 << n for n in range(BATCH_SIZE.bit_length())]
    return [
        Setting(count, per_worker, depth and depth * count)
        for count, per_worker, depth in itertools.product(workers, threads, (None, 8))
    ]


def compare(name, budget, window):
    dataset = DATASETS[name]

    def speed(setting):
        return measure(dataset, BATCH_SIZE, setting, {"shuffle": True}, window, math.inf)

    result = shmring.tune(dataset, BATCH_SIZE, seconds=budget, progress=False)
    chosen = setting_of(result.chosen)
    settings = Progress(grid(), desc=name, leave=False, disable=None)
    rates = {setting: speed(setting).batches_per_second for setting in settings}
    finalists = sorted(rates, key=rates.get)[-FINALISTS:]
    again = {setting: [] for setting in (*finalists, chosen)}
    for _, setting in itertools.product(range(ROUNDS), again):
        again[setting].append(speed(setting).batches_per_second)
    medians = {setting: statistics.median(runs) for setting, runs in again.items()}
    best = max(finalists, key=medians.get)
    return {
        "tune": {**chosen._asdict(), "batches_per_s": medians[chosen]},
        "best": {**best._asdict(), "batches_per_s": medians[best]},
        "share": medians[chosen] / medians[best],
        "tune_seconds": result.seconds,
        "tune_settings": len(result.trials),
        "grid": [{**setting._asdict(), "batches_per_s": rate} for setting, rate in rates.items()],
    }


def row(name, record):
    def show(entry):
        workers, threads, prefetch, rate = entry.values()
        return [f"{workers}/{threads}/{prefetch or 'auto'}", number(rate)]

    share = record["share"]
    return [
        name,
        f"{record['tune_settings']} in {record['tune_seconds']:.0f} s",
        *show(record["tune"]),
        *show(record["best"]),
        f"{share:.0%}",
        "met" if share >= TARGET else f"missed by {1 - share / TARGET:.0%}",
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=DATASETS, help="one dataset")
    add("--budget", type=float, default=30, help="tune's seconds (default: %(default)s)")
    add("--window", type=float, default=0.3, help="seconds per grid point (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also save every measurement")
    args = parser.parse_args(argv)
    names = [args.only] if args.only else DATASETS
    records = {name: compare(name, args.budget, args.window) for name in names}
    header = ["dataset", "settings tried", "tune", "batches/s", "grid's best", "batches/s", "share"]
    print(aligned([[*header, f"target {TARGET:.0%}"], *itertools.starmap(row, records.items())]))
    print(f"Settings are workers/threads/prefetch. The grid has {len(grid())}.")
    if args.json:
        args.json.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
