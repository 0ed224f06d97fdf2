"""Writes the folder `by_tools` with each format's own tool. The tests only read it.

    pip install megatron-core datatrove tokenizers dolma ai2-olmo-core litdata tensorflow-cpu
    python tests/data/formats/write_by_tools.py [TOOL ...]

The tools are large, and may each go in an environment of their own. docs/data.md names the
releases that wrote the files.
"""

import contextlib
import importlib.util
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("by_tools")
# The first token of each folder. Those of the wide one do not fit in 16 bits.
FIRST = {"narrow": 40_000, "wide": 70_000}
RECORDS = 3


def documents(width):
    return np.split(np.arange(60) + FIRST[width], [10, 35])


def megatron(folder):
    import torch
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    for width in FIRST:
        (folder / width).mkdir()
        prefix, dtype = folder / width / "text_document", DType.optimal_dtype(FIRST[width] + 60)
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
        for document in documents(width):
            builder.add_item(torch.from_numpy(document))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")


def megatron_sentences(folder):
    """As its preprocessing writes with --split-sentences. The second document is empty."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{folder}/text_sentence.bin", np.uint16)
    first, second, third = documents("narrow")
    for document, lengths in [(first, [4, 6]), ([], []), (second, [25]), (third, [1, 20, 4])]:
        builder.add_document(document, lengths)
    builder.finalize(f"{folder}/text_sentence.idx")


def datatrove(folder):
    import tokenizers
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    for width in FIRST:
        words = {str(token): token for token in range(FIRST[width] + 60)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        texts = [" ".join(map(str, document)) for document in documents(width)]
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            tokenizer.save("tokenizer.json")
            step = DocumentTokenizer(
                str(folder / width),
                tokenizer_name_or_path="tokenizer.json",
                eos_token=None,
                shuffle_documents=False,
                save_loss_metadata=True,
            )
            step.run(Document(text, str(number)) for number, text in enumerate(texts))


def dolma(folder):
    # Only the writer's own modules are run. The packages' `__init__` would download a model.
    (root,) = importlib.util.find_spec("dolma").submodule_search_locations
    for part in ("", "core", "tokenizer"):
        package = types.ModuleType(f"dolma.{part}".rstrip("."))
        package.__path__ = [f"{root}/{part}"]
        sys.modules[package.__name__] = package
    from dolma.tokenizer.data_types import TokenizerOutput
    from dolma.tokenizer.memmap_writer import MemmapWriter

    for width, dtype in zip(FIRST, (np.uint16, np.uint32), strict=True):
        with MemmapWriter(str(folder / width / "part-0-00000"), dtype, max_tokens=100) as writer:
            for number, document in enumerate(documents(width)):
                writer.write(TokenizerOutput.from_tokens(str(number), "a", number, list(document)))


def olmo(folder):
    from olmo_core.data.utils import write_array_to_disk

    tokens = np.concatenate(documents("wide")).astype(np.uint32)
    write_array_to_disk(tokens, folder / "wide" / "token_ids_part_0000.npy")
    write_array_to_disk(tokens % 2 == 0, folder / "wide" / "labels_mask_part_0000.npy")


def litdata(folder):
    """As litgpt has it write: `optimize` with a `TokensLoader`."""
    import litdata
    import torch

    narrow = [document.astype(np.uint16) for document in documents("narrow")]
    wide = [torch.tensor(document, dtype=torch.int) for document in documents("wide")]
    plain = {"item_loader": litdata.TokensLoader()}
    for name, items, options in [
        ("narrow", narrow, plain),
        ("wide", wide, plain),
        ("compressed", wide, {**plain, "compression": "zstd", "compression_level": "chunk"}),
        ("items", wide, {}),
    ]:
        options = {"chunk_bytes": "1MB", "num_workers": 1, "start_method": "fork", **options}
        litdata.optimize(items.__getitem__, [0, 1, 2], str(folder / name), **options)


def tensorflow(folder):
    import tensorflow as tf

    for compression in ("", "GZIP", "ZLIB"):
        path = folder / (compression.lower() or "plain") / "train-00000-of-00001.tfrecord"
        path.parent.mkdir()
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for number in range(RECORDS):
                example = tf.train.Example()
                example.features.feature["label"].int64_list.value.extend([number, -1])
                example.features.feature["weight"].float_list.value.append(number / 2)
                example.features.feature["text"].bytes_list.value.append(b"record %d" % number)
                writer.write(example.SerializeToString(deterministic=True))


if __name__ == "__main__":
    for write in (megatron, megatron_sentences, datatrove, dolma, olmo, litdata, tensorflow):
        if write.__name__ in sys.argv[1:] or not sys.argv[1:]:
            target = FOLDER.resolve() / write.__name__
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            write(target)
