"""The row of token lists from Parquet, bucketed and padded. Batches are checked by content."""

import functools
import itertools
import os

import data_files
import numpy as np
from peers import closing_iteration
from targets import BEST_PEER, Target, Workload

from shmring import RingLoader, data
from shmring._cli.benchmark.model import Contender, WrongData

DOCUMENTS, LONGEST, BUDGET, IGNORED = 20_000, 8192, 16_384, -100
ROWS = 24  # In the average batch.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def log_normal_lengths(count):
    """Their median is 400 tokens, and their mean 660."""
    return np.random.RandomState(0).lognormal(6, 1, count).clip(1, LONGEST).astype(np.int64)


@functools.cache
def lengths_and_noise():
    noise = np.random.RandomState(1).randint(1, 50_000, DOCUMENTS + LONGEST, np.int32)
    return log_normal_lengths(DOCUMENTS), noise


def document(number):
    """With the dtypes that `datasets` gives these columns. Its first token is its number."""
    lengths, noise = lengths_and_noise()
    tokens = noise[number : number + lengths[number]].copy()
    tokens[0] = number
    return {"input_ids": tokens, "labels": tokens.astype(np.int64)}


def buckets():
    return data.Buckets(lengths_and_noise()[0], BUDGET)


def check(job, batch, number):
    ids, labels, mask = (np.asarray(batch[n]) for n in ("input_ids", "labels", "attention_mask"))
    if not 0 < ids.size <= BUDGET:
        raise WrongData(f"Batch {number} has {ids.size} tokens.")
    for row in range(len(ids)):
        tokens = document(ids[row, 0])["input_ids"]
        for found, real, padding in (ids, tokens, 0), (labels, tokens, IGNORED), (mask, 1, 0):
            if (found[row, : len(tokens)] != real).any() or (
                found[row, len(tokens) :] != padding
            ).any():
                raise WrongData(f"Batch {number} has the wrong row for document {ids[row, 0]}.")


@data_files.written_once
def token_lists(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist(list(map(document, range(DOCUMENTS))))
    pq.write_table(table, folder / "train.parquet", row_group_size=1000)


def ring(job):
    rows = data.Parquet(job.dataset)
    with RingLoader(
        rows,
        batch_sampler=data.Buckets(rows.lengths("input_ids"), BUDGET),
        collate_fn=functools.partial(data.pad, value={"labels": IGNORED}, mask="attention_mask"),
        seed=0,
        output="torch",
        num_workers=job.workers,
    ) as loader:
        yield from loader.forever()


def padded(tokens, labels):
    """The quickest collation that we found for the peers."""
    lengths = np.array(list(map(len, tokens)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {
        "input_ids": np.zeros(mask.shape, np.int32),
        "labels": np.full(mask.shape, IGNORED, np.int64),
        "attention_mask": mask.astype(np.int64),
    }
    for row, length in enumerate(lengths):
        batch["input_ids"][row, :length], batch["labels"][row, :length] = tokens[row], labels[row]
    return batch


def collate(samples):
    return padded([each["input_ids"] for each in samples], [each["labels"] for each in samples])


def collate_tensors(samples):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    tokens, labels = ([each[name] for each in samples] for name in ("input_ids", "labels"))
    lengths = torch.tensor(list(map(len, tokens)))
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long(),
    }


def arrow_table(form="numpy"):
    """Converted once from the Parquet file, and then mapped into memory."""
    data_files.require("datasets")
    folder = token_lists()
    os.environ.update(OFFLINE, HF_HOME=str(data_files.CACHE / "huggingface"))
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_parquet(str(folder / "train.parquet")).with_format(form)


class EndlessBuckets:
    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(buckets()))


def datasets_loader(job, collate=collate):
    import torch

    options = {"num_workers": job.workers, "prefetch_factor": job.prefetch, "collate_fn": collate}
    yield from torch.utils.data.DataLoader(job.dataset, batch_sampler=EndlessBuckets(), **options)


def load_batch(table, keys):
    columns = table[keys]
    return padded(columns["input_ids"], columns["labels"])


def grain_loader(job, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    keys = grain.MapDataset.source(list(buckets())).repeat()
    batches = keys.map(functools.partial(load_batch, job.dataset))
    if processes:
        options = grain.MultiprocessingOptions(job.workers, per_worker_buffer_size=job.prefetch)
        dataset = batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options)
    else:
        dataset = batches.to_iter_dataset(
            grain.ReadOptions(job.workers, job.prefetch * job.workers)
        )
    yield from closing_iteration(dataset)


@data_files.written_once
def token_chunks(folder):
    """litdata's own files, with the documents in the order of one epoch's batches."""
    from litdata.streaming import Cache

    cache, index = Cache(str(folder), chunk_bytes="16MB"), itertools.count()
    for number, keys in enumerate(buckets()):
        for key in keys:
            cache[next(index)] = {"batch": number, **document(key)}
    cache.done()
    cache.merge()


def litdata_loader(job):
    import litdata
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                samples = litdata.StreamingDataset(str(job.dataset), shuffle=False)
                for _, batch in itertools.groupby(samples, lambda sample: sample["batch"]):
                    yield list(batch)

    options = {"num_workers": job.workers, "prefetch_factor": job.prefetch, "collate_fn": collate}
    yield from torch.utils.data.DataLoader(Batches(), None, **options)


def grain_contender(name, processes, setup):
    batches = functools.partial(grain_loader, processes=processes)
    setup = f"Grain maps the same batches of indices over `datasets`' table, {setup}."
    return Contender(name, batches, requires=("grain", "pyarrow"), dataset=arrow_table, setup=setup)


WORKLOADS = [
    Workload(
        "buckets",
        "shmring.data: token lists from Parquet, bucketed and padded",
        token_lists,
        ROWS,
        (
            Contender(
                "shmring",
                ring,
                "ours",
                requires=("torch",),
                setup="`Parquet`, `Buckets` and `pad`, delivering tensors.",
            ),
            Contender(
                "datasets",
                functools.partial(datasets_loader, collate=collate_tensors),
                requires=("torch",),
                dataset=functools.partial(arrow_table, "torch"),
                setup="Hugging Face's memory-mapped table in its torch format, with "
                "`pad_sequence`, under torch's `DataLoader`, with the same batches.",
            ),
            Contender(
                "datasets-numpy",
                datasets_loader,
                requires=("torch",),
                dataset=arrow_table,
                setup="The same in its numpy format, padded in numpy. It is quicker, since "
                "arrays of this size leave a worker faster than tensors do.",
            ),
            grain_contender("grain-threads", False, "in threads"),
            grain_contender("grain-processes", True, "with `mp_prefetch`"),
            Contender(
                "litdata",
                litdata_loader,
                requires=("litdata", "torch"),
                dataset=token_chunks,
                setup="It cannot bucket, so its chunks were written in the order of the batches, "
                "and a `StreamingDataset` reads them straight through, under torch's `DataLoader`.",
            ),
        ),
        check,
        targets=(
            Target("shmring", 5, "datasets"),
            Target("shmring", 5, "datasets-numpy"),
            Target("shmring", 1, BEST_PEER),
        ),
        requires=("pyarrow",),
        warm_batches=100,
        chart=False,
        note=f"{DOCUMENTS:,} texts of log-normal length, within {BUDGET:,} tokens a batch, with "
        "labels and a mask. Every contender has decoded or converted the file before it is timed. "
        "Grain and litdata deliver numpy arrays.",
    )
]
