"""Pipeline against its slowest stage alone, a serial loop and three threads; and a lone request.

    python bench/pipeline.py                        everything, in about a minute
    python bench/pipeline.py --only frames,lone     those rows

Where a case says that its model waits, the model sleeps as a thread does while a GPU computes. No
GPU is used. Every library is held to one thread, so that each busy stage has one core.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import queue
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import threadpoolctl
from tqdm import tqdm

from shmring import Field, Pipeline, vision
from shmring._cli.benchmark.runner import machine
from shmring._cli.text import aligned, duration, number
from shmring._os.cpus import usable_cpus

BATCH = 8
SHARE_TARGET, ADDED_TARGET = 0.9, 1e-3
WARM_BATCHES = 12


@dataclass(frozen=True)
class Case:
    about: str
    items: list
    spec: dict
    preprocess: Callable
    model: Callable
    postprocess: Callable

    def buffer(self, rows=BATCH):
        return {name: np.zeros((rows, *f.shape), f.dtype) for name, f in self.spec.items()}

    def fill(self, item, batch, row):
        return self.preprocess(item, {name: array[row, ...] for name, array in batch.items()})


def make_cases(workers):
    rng, letterbox = np.random.default_rng(0), vision.Letterbox(320)

    def picture(width, height):
        smooth = cv2.resize(rng.integers(0, 236, (24, 32, 3), np.uint8), (width, height))
        return smooth + rng.integers(0, 20, smooth.shape, np.uint8)

    jpegs = [cv2.imencode(".jpg", picture(640, 480))[1].tobytes() for _ in range(16)]
    frames = [picture(1280, 720) for _ in range(8)]
    boxes = rng.random((BATCH, 300, 6), np.float32) * (320, 320, 320, 320, 1, 80)
    weights = rng.random((3072, 3072), np.float32)
    words = [" ".join(map(str, rng.integers(0, 10**6, 4000))) for _ in range(16)]

    def waits(seconds):
        def model(batch):
            if seconds:
                time.sleep(seconds)
            return boxes[: len(next(iter(batch.values())))]

        return model

    def computes(batch):
        pixels = batch["image"][:, ::10, ::10].reshape(-1, 3072).astype(np.float32)
        for _ in range(3):
            pixels = np.tanh(pixels @ weights)
        return boxes[: len(pixels)]

    def decode(rows, placement):
        return placement.to_original(rows[rows[:, 4] > 0.9])

    def tokenize(text, out):
        out["ids"][...] = [int(word) * 31 % 50_000 for word in text.split()]

    def rank(rows, context):
        return [sorted(rows.tolist(), key=lambda row: -row[n % 4] * row[4])[0] for n in range(8)]

    def images(about, items, model):
        return Case(about, items, letterbox.spec, letterbox.preprocess, model, decode)

    ids = {"ids": Field(4000, "int64")}
    throughput = {
        "waiting-model": images("JPEG letterbox; the model waits 30 ms", jpegs, waits(0.03)),
        "decode-bound": images(
            "JPEG letterbox; the model waits briefly", jpegs, waits(0.004 / workers)
        ),
        "frames": images("720p frames; the model waits 10 ms", frames, waits(0.01)),
        "cpu-model": images("JPEG letterbox; the model computes on one core", jpegs, computes),
        "python-stages": Case(
            "pre- and postprocess in pure Python; the model waits 4 ms",
            *(words, ids, tokenize, waits(0.004), rank),
        ),
    }

    def store(item, out):
        out["x"][...] = item

    latency = {
        "number": Case("", [1], {"x": Field((), "int64")}, store, waits(0), lambda rows, _: 0),
        "JPEG": images("", jpegs, waits(0)),
        "720p frame": images("", frames, waits(0)),
    }
    return throughput, latency


# Each of these yields once for every item it finishes, without end.


def preprocess_loop(case, workers):
    batch = case.buffer()
    for row, item in zip(itertools.cycle(range(BATCH)), itertools.cycle(case.items)):
        yield case.fill(item, batch, row)


def model_loop(case, workers):
    batch = case.buffer()
    while True:
        yield from case.model(batch)


def postprocess_loop(case, workers):
    batch = case.buffer()
    contexts = [case.fill(case.items[0], batch, row) for row in range(BATCH)]
    output = case.model(batch)
    while True:
        yield from map(case.postprocess, output, contexts, strict=True)


def serial(case, workers):
    batch, items = case.buffer(), itertools.cycle(case.items)
    while True:
        contexts = [case.fill(next(items), batch, row) for row in range(BATCH)]
        yield from map(case.postprocess, case.model(batch), contexts, strict=True)


def three_threads(case, workers):
    """By hand: warm buffers, bounded queues, and as many preprocessing threads as workers."""
    free, filled, inferred = queue.Queue(), queue.Queue(), queue.Queue(2)
    stop, items = threading.Event(), itertools.cycle(case.items)
    for _ in range(3):
        free.put(case.buffer())

    def prepare():
        with ThreadPoolExecutor(workers) as pool:
            each = pool.map if workers > 1 else map
            while not stop.is_set():
                batch, chunk = free.get(), list(itertools.islice(items, BATCH))
                filled.put((batch, list(each(case.fill, chunk, [batch] * BATCH, range(BATCH)))))
        filled.put(None)

    def infer():
        for batch, contexts in iter(filled.get, None):
            output = case.model(batch).copy()
            free.put(batch)
            inferred.put((output, contexts))
        inferred.put(None)

    for stage in (prepare, infer):
        threading.Thread(target=stage, daemon=True).start()
    try:
        while True:
            yield from map(case.postprocess, *inferred.get(), strict=True)
    finally:
        stop.set()
        while inferred.get() is not None:
            pass


def open_pipeline(case, workers, **options):
    stages = case.preprocess, case.model, case.postprocess
    return Pipeline(*stages, spec=case.spec, batch_size=BATCH, num_workers=workers, **options)


def pipeline(case, workers):
    with open_pipeline(case, workers) as pipe:
        yield from pipe.map(itertools.cycle(case.items))


def rate(loop, case, workers, seconds, warm=1):
    """Items a second, over whole batches."""
    with contextlib.closing(loop(case, workers)) as results:
        for _ in range(warm * BATCH):
            next(results)
        started = time.perf_counter()
        for batches in itertools.count(1):
            for _ in range(BATCH):
                next(results)
            if (elapsed := time.perf_counter() - started) >= seconds:
                return batches * BATCH / elapsed


def preprocess_rate(case, workers, seconds):
    """As many processes as the Pipeline has workers, with no hand-over."""
    context = multiprocessing.get_context("fork")
    rates, together = context.SimpleQueue(), context.Barrier(workers)

    def run():
        together.wait()
        rates.put(rate(preprocess_loop, case, workers, seconds))

    processes = [context.Process(target=run) for _ in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A preprocessing process failed.")
    return sum(rates.get() for _ in processes)


def summary(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def measure_throughput(name, case, workers, seconds, repeats):
    trials = {
        "preprocess": lambda: preprocess_rate(case, workers, seconds * 0.6),
        "model": lambda: rate(model_loop, case, workers, seconds * 0.6),
        "postprocess": lambda: rate(postprocess_loop, case, workers, seconds * 0.6),
        "serial": lambda: rate(serial, case, workers, seconds),
        "three threads": lambda: rate(three_threads, case, workers, seconds, WARM_BATCHES),
        "Pipeline": lambda: rate(pipeline, case, workers, seconds, WARM_BATCHES),
    }
    found = {contender: [] for contender in trials}
    for contender in tqdm(list(trials) * repeats, name, leave=False, disable=None):
        found[contender].append(trials[contender]())
    rates = {contender: summary(values) for contender, values in found.items()}
    slowest = min(("preprocess", "model", "postprocess"), key=lambda s: rates[s]["median"])
    share = rates["Pipeline"]["median"] / rates[slowest]["median"]
    return {"about": case.about, "items_per_s": rates, "slowest": slowest, "share": share}


def measure_latency(case, workers, seconds, repeats):
    """Each request finds the pipeline asleep, and alternates with the same work done in line."""
    batch, direct, piped, added = case.buffer(1), [], [], []

    def in_line(item):
        context = case.fill(item, batch, 0)
        case.postprocess(case.model(batch)[0], context)

    def timed(call, item):
        time.sleep(0.001)
        started = time.perf_counter()
        call(item)
        return time.perf_counter() - started

    for _ in range(repeats):
        with open_pipeline(case, workers, max_wait=0) as pipe:
            calls = in_line, lambda item: pipe.submit([item]).result()
            items = itertools.islice(itertools.cycle(case.items), 20 + int(200 * seconds))
            pairs = np.array([[timed(call, item) for call in calls] for item in items])[19:]
        direct += pairs[:, 0].tolist()
        piped += pairs[:, 1].tolist()
        added.append(float(np.median(pairs[:, 1] - pairs[:, 0])))
    return {
        "in_line_s": statistics.median(direct),
        "pipeline_s": statistics.median(piped),
        "pipeline_p99_s": float(np.percentile(piped, 99)),
        "added_s": summary(added),
    }


def spread(figure, show=number):
    half = (figure["max"] - figure["min"]) / 2 / abs(figure["median"])
    return f"{show(figure['median'])} ±{half:.0%}"


def report(record):
    verdict = {True: "met", False: "MISSED"}
    if rows := record["throughput"]:
        columns = ("serial", "three threads", "Pipeline")
        table = [["items/s", "slowest stage", "alone", *columns, "share", "target 90%"]]
        for name, row in rows.items():
            figures = [spread(row["items_per_s"][key]) for key in (row["slowest"], *columns)]
            share = f"{row['share']:.0%}", verdict[row["share"] >= SHARE_TARGET]
            table.append([name, row["slowest"], *figures, *share])
        print(aligned(table), *(f"{name}: {row['about']}" for name, row in rows.items()), sep="\n")
        print("A model that waits sleeps, standing in for a GPU. No GPU was used.\n")
    if rows := record["latency"]:
        table = [["lone request", "in line", "Pipeline", "p99", "added", "target 1 ms"]]
        for name, row in rows.items():
            times = [duration(row[key]) for key in ("in_line_s", "pipeline_s", "pipeline_p99_s")]
            met = verdict[row["added_s"]["median"] < ADDED_TARGET]
            table.append([name, *times, spread(row["added_s"], duration), met])
        print(aligned(table), end="\n\n")
    print(
        "{workers} workers, batches of 8; medians of {repeats}, ± half the range.".format(**record)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=lambda text: text.split(","), metavar="A,B", help="cases, or `lone`")
    add("--seconds", type=float, default=0.6, help="a trial's timed window (default: %(default)s)")
    add("--repeats", type=int, default=3, help="trials per contender (default: %(default)s)")
    add("--workers", type=int, default=min(4, max(1, usable_cpus() - 1)), help="(%(default)s)")
    add("--json", type=Path, help="where to save the figures")
    args = parser.parse_args()
    if min(args.seconds, args.repeats, args.workers) <= 0:
        parser.error("--seconds, --repeats and --workers must be above 0")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    cv2.setNumThreads(0)
    threadpoolctl.threadpool_limits(1)
    throughput, latency = make_cases(args.workers)
    known = [*throughput, "lone"]
    if unknown := set(args.only or ()) - set(known):
        parser.error(f"no case is called {min(unknown)!r}; choose from {', '.join(known)}")
    chosen, how = args.only or known, (args.workers, args.seconds, args.repeats)
    record = {
        "machine": machine(),
        "workers": args.workers,
        "repeats": args.repeats,
        "throughput": {
            n: measure_throughput(n, c, *how) for n, c in throughput.items() if n in chosen
        },
        "latency": {n: measure_latency(c, *how) for n, c in latency.items() if "lone" in chosen},
    }
    report(record)
    if args.json:
        args.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
