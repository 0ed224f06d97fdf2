"""`shmring index`: saves each shard's index beside it."""

import argparse
import re

from shmring._cli.common import Outcome, UsageError
from shmring.data import JsonLines, TarShards, TFRecords
from shmring.data._storage import indexing
from shmring.data._storage.files import File, LocalFile, close_idle_files
from shmring.data._storage.index import ENTRY, Index, build_beside
from shmring.data._storage.remote import Storage
from shmring.data._storage.sources import in_parallel, names_in
from shmring.data._storage.urls import is_url, shown

SUMMARY = "index tar shards, TFRecords or JSON lines, once for all their users"
DESCRIPTION = """Build the index of each shard, and save it beside the shard as a hidden
file. Copy or upload those with the shards, and no reader has to build its own.

SOURCE is a file, a folder, a glob or a brace pattern."""
EXAMPLES = """  shmring index data/train
  shmring index 'train-{000..127}.tar' 'val-*.tfrecord'"""

# Compressed JSON is passed over, since it often lies beside shards of another kind.
_SHARD_NAMES = re.compile(
    f"{TarShards._names_in_folder.pattern}|{TFRecords._names_in_folder.pattern}"
    r"|\.(?:jsonl?|ndjson)$",
    re.IGNORECASE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="the shards")


def run(args: argparse.Namespace) -> Outcome:
    if urls := [shown(source) for source in args.source if is_url(source)]:
        raise UsageError(f"{urls[0]} is a URL. Index a local copy, and upload the index with it.")
    try:
        groups = names_in(
            args.source, _SHARD_NAMES, "tar, TFRecord or JSON lines file", Storage(None)
        )
    except FileNotFoundError as error:
        raise UsageError(str(error)) from error
    names, samples, warnings = [name for group in groups for name in group], 0, []
    indexes = in_parallel(lambda name: _build(LocalFile(name)), names)
    with indexing.progress_bar(len(names)) as bar:
        for name, index in zip(names, indexes, strict=True):
            samples += len(index.entries) // ENTRY.size
            if index.warning:
                warnings.append(f"{name} {index.warning}")
            bar.update()
    close_idle_files()
    text = f"Indexed {samples:,} samples in {len(names):,} shards."
    record = {"shards": len(names), "samples": samples, "warnings": warnings}
    return Outcome(record, "\n".join([*warnings, text]))


def _build(file: File) -> Index:
    is_tar = TarShards._names_in_folder.search(file.name) or file.read(257, 5) == b"ustar"
    is_json = JsonLines._names_in_folder.search(file.name)
    kind = TarShards if is_tar else JsonLines if is_json else TFRecords
    try:
        return build_beside(file, kind._format)
    except OSError as error:
        raise UsageError(
            f"The index of {file.name} cannot be saved beside it ({error.strerror}). Without this "
            "command, the dataset keeps one in your cache folder."
        ) from error
