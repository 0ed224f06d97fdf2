"""Measure the way to a GPU with 38 MB batches, beside a plain pinned copy and torch's DataLoader.

copy       bytes a second while a batch's copy runs, between CUDA events
delivered  bytes a second that reach the GPU when there is no step; the workers bound it
queued     the share of time in which the GPU has no step to run, when the host never waits for it
synced     the same when the host waits for every step, as `loss.item()` makes it

The targets are a copy at 90% of the plain one's rate, and under 1% of waiting with a 20 ms step.
Trials are interleaved, and each figure is a median. A missed target is reported; only wrong data or
an error gives a non-zero exit status.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import math
import statistics
import sys
import time

import numpy as np
import torch

from bench import gpu_trials
from shmring import RingLoader
from shmring._cli.benchmark.synthetic import InMemory
from shmring._cli.text import aligned

SHAPE = (64, 3, 224, 224)
STEP_SECONDS = 0.02
WARM_UP = 12
PLAIN = "plain pinned copy"
COPY_TARGET, WAIT_TARGET = 0.9, 0.01


def event():
    made = torch.cuda.Event(enable_timing=True)
    made.record()
    return made


def timed(queue):
    start = event()
    queue()
    end = event()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3


def make_step():
    """A kernel that spins for STEP_SECONDS on the default stream, which CuPy shares."""
    cycles = 20_000_000
    for _ in range(8):  # The GPU's clock rises under load.
        cycles = int(cycles * STEP_SECONDS / timed(functools.partial(torch.cuda._sleep, cycles)))
    return functools.partial(torch.cuda._sleep, cycles)


def plain_copy(dataset, args):
    host = torch.from_numpy(np.stack([dataset[n][0] for n in range(SHAPE[0])])).pin_memory()
    device = torch.empty(SHAPE, device="cuda")
    seconds = [timed(lambda: device.copy_(host, non_blocking=True)) for _ in range(WARM_UP + 50)]
    if not torch.equal(device.cpu(), host):
        raise RuntimeError("The plain copy delivered wrong data.")
    return {"copy": host.nbytes / statistics.median(seconds[WARM_UP:])}


def ring(output, pinning, dataset, args):
    options = {"output": output, "pinning": pinning, "num_workers": args.workers}
    with RingLoader(dataset, SHAPE[0], device="cuda", **options) as loader:
        batches = loader.forever()
        figures = consume(batches, dataset, args)
        before = loader.stats()
        for _ in itertools.islice(batches, args.batches):
            pass
        seconds = loader.stats().copy_seconds - before.copy_seconds
    return {"copy": args.batches * batch_bytes() / seconds, **figures}


def data_loader(dataset, args):
    batches = gpu_trials.torch_batches(dataset, SHAPE[0], args.workers, "cuda")
    # Its batches take several times as long, so fewer fill as much time.
    fewer = argparse.Namespace(step=args.step, batches=max(1, args.batches // 3))
    with contextlib.closing(batches):
        return consume(batches, dataset, fewer)


def batch_bytes():
    return math.prod(SHAPE) * 4


def on_host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


def consume(batches, dataset, args):
    """Run the timed phases, and compare the last batch of each in full."""
    numbered = enumerate(batches)

    def phase(count, step):
        for _ in range(count):
            place, (images, indices) = next(numbered)
            step()
        torch.cuda.synchronize()
        ended = time.perf_counter()
        due = list(range(place * SHAPE[0], (place + 1) * SHAPE[0]))
        wanted = np.stack([dataset.expected(index) for index in due])
        if on_host(indices).tolist() != due or not np.array_equal(on_host(images), wanted):
            raise RuntimeError(f"Batch {place} has the wrong content.")
        return ended

    def waiting(synced):
        spans = []

        def step():
            start = event()
            args.step()
            spans.append((start, event()))
            if synced:
                torch.cuda.current_stream().synchronize()

        # The first steps use up what was prefetched during the last comparison.
        phase(WARM_UP + args.batches, step)
        del spans[:WARM_UP]
        busy = sum(start.elapsed_time(end) for start, end in spans)
        return max(0.0, 1 - busy / spans[0][0].elapsed_time(spans[-1][1]))

    phase(WARM_UP, lambda: None)
    stamps = []
    ended = phase(WARM_UP + args.batches, lambda: stamps.append(time.perf_counter()))
    delivered = args.batches * batch_bytes() / (ended - stamps[WARM_UP - 1])
    return {"delivered": delivered, "queued": waiting(False), "synced": waiting(True)}


def contenders():
    outputs = [
        name for name in ("torch", "cupy") if name in sys.modules or importlib.util.find_spec(name)
    ]
    rings = {
        f"shmring, {output}, {pinning}": functools.partial(ring, output, pinning)
        for output in outputs
        for pinning in ("register", "stage")
    }
    return {PLAIN: plain_copy, **rings, "torch DataLoader": data_loader}


def verdicts(results):
    """Whether each of shmring's rows meets each target."""
    plain = results[PLAIN].get("copy", {}).get("median", math.inf)
    return {
        name: {
            "copy": figures["copy"]["median"] >= COPY_TARGET * plain,
            "queued": figures["queued"]["median"] < WAIT_TARGET,
            "synced": figures["synced"]["median"] < WAIT_TARGET,
        }
        for name, figures in results.items()
        if figures and name.startswith("shmring")
    }


def as_table(results, met):
    scales = {"copy": 1e-9, "delivered": 1e-9, "queued": 100, "synced": 100}
    table = [["", "copy, GB/s", "delivered, GB/s", "queued, % waiting", "synced, % waiting"]]
    for name, figures in results.items():
        table.append([name])
        for figure, scale in scales.items():
            verdict = {True: " met", False: " MISSED"}.get(met.get(name, {}).get(figure), "")
            table[-1].append(gpu_trials.cell(figures, figure, scale) + verdict)
    return aligned(table)


def main(argv=None):
    parser = gpu_trials.make_parser(__doc__)
    add, positive = parser.add_argument, gpu_trials.positive
    add("--workers", type=positive, default=2, help="default: %(default)s")
    add("--batches", type=positive, default=50, help="timed per phase (default: %(default)s)")
    args = gpu_trials.parse(parser, argv)

    dataset, args.step = InMemory(SHAPE[1:], "float32", SHAPE[0] * 100_000), make_step()
    trials = {name: functools.partial(run, dataset, args) for name, run in contenders().items()}
    results, errors, rounds = gpu_trials.run_rounds(trials, args)
    record = {
        "workers": args.workers,
        "batch_bytes": batch_bytes(),
        "step_seconds": timed(args.step),
        "rounds": rounds,
        "results": results,
        "targets_met": verdicts(results),
        "errors": errors,
    }
    setting = (
        f"batches of {batch_bytes() / 1e6:.1f} MB, {args.workers} workers, "
        f"a step of {record['step_seconds'] * 1e3:.1f} ms"
    )
    return gpu_trials.finish(args, setting, as_table(results, record["targets_met"]), record)


if __name__ == "__main__":
    sys.exit(main())
