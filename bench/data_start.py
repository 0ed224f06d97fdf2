"""How soon `shmring.data` starts: opening, resuming and shuffling at scale. Medians of three.

Files are in the page cache, and each run has a fresh dataset and loader.
"""

import statistics
import time

import data_files

from shmring import RingLoader, data
from shmring._cli.benchmark.runner import machine


def seconds(function):
    times = []
    for _ in range(3):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
        del result
    return statistics.median(times)


def first_batch(dataset, shuffle):
    """From the middle of an epoch."""
    loader = RingLoader(dataset, 256, shuffle=shuffle, num_workers=2)
    loader.load_state_dict({**loader.state_dict(), "batches": len(loader) // 2})
    return loader, next(iter(loader))


def main():
    folder, blocks = data_files.ten_million(), data.BlockShuffle(1000)
    million = f"{folder}/{{000..099}}.tar"
    shards = data.TarShards(folder)
    cases = {
        "opening ten million indexed samples, in 1,000 shards": lambda: data.TarShards(folder),
        "opening a million samples and resuming, BlockShuffle(1000)": lambda: first_batch(
            data.TarShards(million), blocks
        ),
        "the same with shuffle=True": lambda: first_batch(data.TarShards(million), True),
        "resuming in ten billion samples, BlockShuffle(1)": lambda: first_batch(
            range(10**10), data.BlockShuffle(1)
        ),
    }
    print("{cpus} CPUs ({cpu}), 2 workers. Each target is 1 s.".format(**machine()))
    for name, function in cases.items():
        print(f"{name}: {seconds(function):.2f} s")
    each = shards._entries.values.nbytes / len(shards)
    print(f"index: {each:g} bytes a sample, {each / 2:g} a file (the target is 32 a file)")


if __name__ == "__main__":
    main()
