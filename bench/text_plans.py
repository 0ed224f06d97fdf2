"""What `Buckets` and `Packed` save in padding, and what planning them costs.

Lengths are log-normal. Time and memory are each measured in a run of their own, since tracing the
memory slows Python down.
"""

import argparse
import time
import tracemalloc

import numpy as np
from text import BUDGET, LONGEST, ROWS, log_normal_lengths

from shmring import data
from shmring._cli.benchmark.runner import machine


def first_bucket(lengths):
    """Making it sorts the lengths, and the first batch plans the epoch."""
    return next(iter(data.Buckets(lengths, BUDGET)))


def packed(lengths, split=False):
    return data.Packed(range(len(lengths)), LONGEST, lengths=lengths, split=split)


PLANS = {
    "Buckets": first_bucket,
    "Packed": packed,
    "Packed(split=True)": lambda lengths: packed(lengths, split=True),
}


def real_shares(lengths):
    def padded_tokens(batches):
        return sum(len(batch) * lengths[batch].max() for batch in batches)

    at_random = np.array_split(np.arange(len(lengths)), len(lengths) // ROWS)
    tokens = {
        f"random batches of {ROWS}": padded_tokens(at_random),
        "Buckets (the target is 97%)": padded_tokens(data.Buckets(lengths, BUDGET)),
        "Packed (the target is 99.5%)": len(packed(lengths)) * LONGEST,
        "Packed(split=True)": len(packed(lengths, split=True)) * LONGEST,
    }
    return {name: lengths.sum() / count for name, count in tokens.items()}


def cost(plan, lengths):
    """CPU seconds, and the most bytes that it held at once besides the lengths."""
    started = time.process_time()
    plan(lengths)
    seconds = time.process_time() - started
    tracemalloc.start()
    plan(lengths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--documents", type=int, default=10_000_000)
    most = parser.parse_args(argv).documents
    print("{cpus} CPUs ({cpu}).".format(**machine()))
    print(f"Real tokens, of {most // 100:,} documents:")
    for name, share in real_shares(log_normal_lengths(most // 100)).items():
        print(f"  {name}: {share:.2%}")
    for count in most // 10, most:
        share = count / 10_000_000
        print(f"Planning {count:,} documents (the target is {20 * share:g} s, {500 * share:g} MB):")
        lengths = log_normal_lengths(count)
        for name, plan in PLANS.items():
            seconds, peak = cost(plan, lengths)
            print(f"  {name}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
