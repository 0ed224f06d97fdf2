"""Measure how fast batches reach the GPU with more and more workers, beside torch's DataLoader.

Samples come from memory and there is no step, so the loader alone sets the rate. The last batch of
each trial is compared in full.
"""

import contextlib
import functools
import math
import os
import sys

import numpy as np

from bench import gpu_trials
from shmring import RingLoader
from shmring._cli.benchmark.synthetic import InMemory
from shmring._cli.text import aligned

SHAPE = (64, 3, 224, 224)


def ring_batches(dataset, batch_size, workers, device):
    with RingLoader(dataset, batch_size, num_workers=workers, device=device) as loader:
        yield from loader.forever()


LOADERS = {"shmring": ring_batches, "torch": gpu_trials.torch_batches}


def trial(loader, dataset, workers, args):
    with contextlib.closing(loader(dataset, SHAPE[0], workers, args.device)) as batches:
        rate, place, (images, indices) = gpu_trials.measure(
            batches, lambda batch: None, workers, args.seconds, args.device
        )
        due = [(place * SHAPE[0] + row) % len(dataset) for row in range(SHAPE[0])]
        wanted = np.stack([dataset.expected(index) for index in due])
        if indices.cpu().tolist() != due or not np.array_equal(images.cpu().numpy(), wanted):
            raise RuntimeError(f"Batch {place} has the wrong content.")
    return {"GB/s": rate * wanted.nbytes / 1e9}


def as_table(results, worker_counts):
    table = [["workers", "shmring, GB/s", "torch DataLoader, GB/s", "shmring / torch"]]
    for workers in worker_counts:
        ours, theirs = (results[f"{name}, {workers} workers"] for name in LOADERS)
        cells = [gpu_trials.cell(figures, "GB/s") for figures in (ours, theirs)]
        table.append([str(workers), *cells, gpu_trials.ratio(ours, theirs, "GB/s")])
    return aligned(table)


def main(argv=None):
    parser = gpu_trials.make_parser(__doc__)
    add = parser.add_argument
    add("--workers", type=gpu_trials.positive, nargs="+", default=[2, 8, 15])
    add("--seconds", type=float, default=1.5, help="timed in each trial (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = gpu_trials.parse(parser, argv)

    dataset = InMemory(SHAPE[1:], "float32", SHAPE[0] * 100_000)
    trials = {
        f"{name}, {workers} workers": functools.partial(trial, loader, dataset, workers, args)
        for workers in args.workers
        for name, loader in LOADERS.items()
    }
    results, errors, rounds = gpu_trials.run_rounds(trials, args)
    cpus, batch_bytes = len(os.sched_getaffinity(0)), math.prod(SHAPE) * 4
    record = {
        "cpus": cpus,
        "batch_bytes": batch_bytes,
        "rounds": rounds,
        "results": results,
        "errors": errors,
    }
    setting = f"batches of {batch_bytes / 1e6:.1f} MB from memory, no step, {cpus} CPUs"
    return gpu_trials.finish(args, setting, as_table(results, args.workers), record)


if __name__ == "__main__":
    sys.exit(main())
