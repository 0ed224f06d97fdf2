"""What the GPU benchmarks share: options, interleaved trials, timing and the printed result.

A trial is a function that returns its figures in a dict. One that raises is reported and not run
again, and the others go on.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch

from shmring._cli.text import number


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
    return int(text)


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--repeats", type=positive, default=3, help="trials per row (default: %(default)s)")
    add("--limit", type=float, default=3600, help="seconds; rounds that would not fit are left out")
    add("--json", type=Path, help="where to save the results")
    parser.set_defaults(device="cuda")
    return parser


def parse(parser, argv):
    args = parser.parse_args(argv)
    # Under `-m` the fork server does not import the script, so each worker would import torch.
    multiprocessing.set_forkserver_preload([__name__, "shmring.vision", "shmring.torch"])
    args.deadline = time.monotonic() + args.limit
    if args.json and not args.json.absolute().parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"This benchmark needs a CUDA device, and torch {torch.__version__} sees none.")
    return args


def device_name(device):
    return torch.cuda.get_device_name() if device == "cuda" else "CPU (no GPU)"


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def torch_batches(dataset, batch_size, workers, device, transform=lambda batch: batch):
    """Endless batches from torch's DataLoader, set up for speed.

    Its workers persist, its batches are pinned, and the next batch is copied and transformed on a
    second stream while the loop uses this one. Closing the generator ends the workers.
    """
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size,
        num_workers=workers,
        pin_memory=device == "cuda",
        persistent_workers=True,
    )
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    if device == "cpu":
        yield from map(transform, epochs)
        return
    stream, ready = torch.cuda.Stream(), None
    for host in epochs:
        with torch.cuda.stream(stream):
            ahead = transform([field.to("cuda", non_blocking=True) for field in host])
            copied = torch.cuda.Event()
            copied.record()
        if ready is not None:
            batch, event = ready
            torch.cuda.current_stream().wait_event(event)
            for field in batch:
                field.record_stream(torch.cuda.current_stream())
            yield batch
        ready = ahead, copied


def measure(batches, step, workers, seconds, device):
    """Run `step` on each batch. Returns batches a second, and the last batch's number and content.

    The warm-up uses up what the workers prefetched while starting, and lets buffers be pinned.
    Workers tend to finish together, so the timed batches are a whole number for each worker.
    """
    numbered = enumerate(batches)

    def run(count):
        for _ in range(count):
            place, batch = next(numbered)
            step(batch)
        return place, batch

    run(2 * workers + 8)
    synchronize(device)
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < seconds:
        place, batch = run(workers)
        count += workers
    synchronize(device)
    return count / (time.perf_counter() - started), place, batch


def run_rounds(trials, args):
    """Run every trial once a round. Returns each one's summary, the errors and the rounds done."""
    found, errors, rounds = {name: [] for name in trials}, {}, 0
    while rounds < args.repeats:
        started = time.monotonic()
        rounds += 1
        for name, trial in trials.items():
            if name in errors:
                continue
            try:
                found[name].append(trial())
                figures = found[name][-1].items()
                outcome = ", ".join(f"{figure} {value:.4g}" for figure, value in figures)
            except Exception as error:
                outcome = errors[name] = f"{type(error).__name__}: {error}"
                found[name] = []
            # Shown at once, so that a run which is stopped still leaves its figures.
            print(f"round {rounds}, {name}: {outcome}", file=sys.stderr, flush=True)
            gc.collect()
        now = time.monotonic()
        if now + (now - started) > args.deadline:
            break
    return {name: summarize(runs) for name, runs in found.items()}, errors, rounds


def summarize(runs):
    summary = {}
    for figure in runs[0] if runs else ():
        values = [run[figure] for run in runs]
        summary[figure] = {
            "median": statistics.median(values),
            "min": min(values),
            "max": max(values),
        }
    return summary


def cell(figures, figure, scale=1):
    """A figure as `median (min-max)`, or a dash where there is none."""
    if figure not in figures:
        return "-"
    median, low, high = (number(value * scale) for value in figures[figure].values())
    return f"{median} ({low}-{high})"


def ratio(figures, baseline, figure):
    """The ratio of two rows' medians, or a dash if either failed."""
    if not (figures and baseline):
        return "-"
    return f"{figures[figure]['median'] / baseline[figure]['median']:.2f}"


def finish(args, setting, table, record):
    """Print and save the result. Returns the exit status."""
    record = {"device": device_name(args.device), "torch": torch.__version__, **record}
    lines = [f"{record['device']}: {setting}; median (min-max) of {record['rounds']}", table]
    lines += [f"{name} failed. {error}" for name, error in record["errors"].items()]
    record["text"] = "\n".join(lines)
    print(record["text"])
    if args.json:
        args.json.write_text(json.dumps(record, indent=1) + "\n")
    return int(bool(record["errors"]))
