"""Documents packed into rows of one length, with what a model needs to keep them apart."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from shmring._arguments import choice, integer, position
from shmring._batch import lossless, tensors
from shmring._batch.header import Array
from shmring._loader.mixes import MixesSources, PacksDocuments
from shmring._loader.options import kind_of
from shmring.data._formats.documents import Documents
from shmring.data._formats.parquet import Parquet
from shmring.data._lengths import as_lengths, describe, require_at_most
from shmring.data._packing import EndToEnd, Piece, WholeDocuments
from shmring.data._samples import as_arrays, holds_numbers, is_numeric, read_many
from shmring.errors import BatchError

_IGNORED_LABEL = -100  # torch's `cross_entropy` leaves it out by default.
_WITHIN_INT64 = {np.dtype(code) for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4")}
_TOKEN_FIELDS = ("input_ids", "labels")  # They are int64 in a row.

Fields = dict[Any, Array]


class Packed(PacksDocuments):
    """Rows of `length` tokens: of whole documents, or with `split` of documents laid end to end.

    A document is an array of tokens, or a mapping with `input_ids`. Its other arrays are packed
    alike: all of them, or those in `fields`. `lengths` has each document's number of tokens, and is
    needed unless the dataset is a `Parquet` or `Documents`.
    """

    def __init__(
        self,
        dataset: Any,
        length: int,
        *,
        split: bool = False,
        lengths: Any = None,
        fields: Iterable[Any] | None = None,
    ) -> None:
        if kind_of(dataset) == "iterable" or not hasattr(dataset, "__len__"):
            raise TypeError(f"dataset ({type(dataset).__name__}) must be indexed, with a length.")
        if isinstance(dataset, MixesSources):
            raise TypeError(
                "Packed needs each index to be the same document in every epoch, and in a Mix it "
                "is not. Pack each source, and mix those."
            )
        choice("split", split, (True, False))
        self._dataset, self._length = dataset, integer("length", length, 1)
        self._fields = None if fields is None else [fields] if type(fields) is str else list(fields)
        lengths, self._reads_parts = _lengths_and_reads_parts(dataset, lengths)
        self._lengths = lengths = as_lengths(lengths)
        if len(lengths) != len(dataset):
            raise ValueError(
                f"lengths has {len(lengths):,} entries, but the dataset has {len(dataset):,} "
                "samples. Pass one for each."
            )
        if not lengths.any():
            raise ValueError("Every document is empty, so there is nothing to pack.")
        if not split:
            cure = "Pass split=True to go on in the next row, or raise length."
            require_at_most(lengths, self._length, f"the row's length of {length:,}", cure)
        self._rows = (EndToEnd if split else WholeDocuments)(lengths, self._length)
        kind = "end to end" if split else "whole"
        self._packing = f"{kind} in rows of {self._length}, lengths {describe(lengths)}"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Fields:
        pieces = self._rows.pieces(position(index, len(self._rows), "rows"))
        parts = self._read(pieces)
        names = {name: None for part in parts for name in part}
        row = {name: self._join(name, pieces, parts) for name in names}
        # The padding counts as one more document, which keeps it apart from the last.
        sizes = np.array([piece.stop - piece.start for piece in pieces] + [0], np.int64)
        sizes[-1] = self._length - (filled := sizes.sum())
        starts = sizes.cumsum() - sizes
        row["position_ids"] = np.arange(self._length, dtype=np.int64) - starts.repeat(sizes)
        if "labels" not in row:
            row["labels"] = row["input_ids"].copy()
        row["labels"][starts[:-1]] = row["labels"][filled:] = _IGNORED_LABEL
        return row

    @property
    def set_epoch(self) -> Callable[[int], object]:
        """The dataset's own, if it has one. The rows stay the same."""
        method: Callable[[int], object] = self._dataset.set_epoch
        return method

    def _read(self, pieces: list[Piece]) -> list[Fields]:
        # Of a document that spans many rows, only the part is read, if the dataset can do that.
        longest = self._length if self._reads_parts else math.inf
        wanted = [piece.document for piece in pieces if self._lengths[piece.document] <= longest]
        samples = dict(zip(wanted, read_many(self._dataset, wanted), strict=True))
        return [
            self._cut(piece, samples[piece.document])
            if piece.document in samples
            else self._read_part(piece)
            for piece in pieces
        ]

    def _read_part(self, piece: Piece) -> Fields:
        if isinstance(self._dataset, Documents):
            return {"input_ids": self._dataset._part(*piece)}

        def copy(sample: Any) -> Fields:
            return {name: array.copy() for name, array in self._cut(piece, sample).items()}

        part: Fields = self._dataset._rows([piece.document], copy)[0]
        return part

    def _cut(self, piece: Piece, sample: Any) -> Fields:
        fields = self._fields_of(piece.document, sample)
        return {name: array[piece.start : piece.stop] for name, array in fields.items()}

    def _fields_of(self, document: int, sample: Any) -> Fields:
        """The arrays to pack, each with one entry for each token."""
        sample = sample if isinstance(sample, Mapping) else {"input_ids": sample}
        chosen = self._fields
        if chosen is None:
            chosen = [name for name, value in sample.items() if _is_sequence(value)]
        names = ["input_ids", *(["labels"] if "labels" in sample else []), *chosen]
        arrays = {name: _as_array(document, name, sample) for name in dict.fromkeys(names)}
        if (tokens := len(arrays["input_ids"])) != self._lengths[document]:
            raise BatchError(
                f"Document {document} has {tokens:,} tokens, but lengths says "
                f"{self._lengths[document]:,}. Pass the lengths that the dataset's samples have, "
                "after any decode."
            )
        for name, array in arrays.items():
            if len(array) != tokens:
                raise BatchError(
                    f"Document {document} has {tokens:,} tokens, but {len(array):,} entries in "
                    f"{name!r}. Give it one for each token, or name the others in fields=."
                )
        # A row has position_ids of its own. Beside an attention_mask, transformers ignores where
        # they restart, and lets the documents attend to each other.
        if "attention_mask" in arrays and not arrays.pop("attention_mask").all():
            raise BatchError(
                f"Document {document} has zeros in its attention_mask, which a packed row cannot "
                "keep. Tokenize without padding."
            )
        if "position_ids" in arrays and not np.array_equal(arrays["position_ids"], range(tokens)):
            raise BatchError(
                f"Document {document} has position_ids that do not count from 0, and a packed row "
                "has its own. Rename the field, or name the others in fields=."
            )
        return arrays

    def _join(self, name: Any, pieces: list[Piece], parts: list[Fields]) -> Array:
        """One field of the row, with zeros after the last document."""
        for piece, part in zip(pieces, parts, strict=True):
            if name not in part:
                raise BatchError(
                    f"Document {piece.document} has no array {name!r}, though others in its row "
                    "do. Give it one, or name the others in fields=."
                )
        given = [part[name] for part in parts]
        arrays = given if len({array.dtype for array in given}) == 1 else lossless.common(given)
        if arrays is None or len({array.shape[1:] for array in arrays}) > 1:
            raise BatchError(
                f"Documents {[piece.document for piece in pieces]} share a row, but no one dtype "
                f"and shape holds their entries of {name!r}. Convert them in the dataset."
            )
        dtype = np.int64 if name in _TOKEN_FIELDS else arrays[0].dtype
        joined = np.zeros((self._length, *arrays[0].shape[1:]), dtype)
        np.concatenate(arrays, out=joined[: sum(map(len, arrays))])
        return joined


def _lengths_and_reads_parts(dataset: Any, given: Any) -> tuple[Any, bool]:
    """The documents' lengths, and whether a part of a document can be read without the rest."""
    getitem = getattr(type(dataset), "__getitem__", None)
    # A part from `Documents` does not show whether a given length is right.
    if isinstance(dataset, Documents) and given is None:
        return dataset.lengths(), getitem is Documents.__getitem__
    is_plain_parquet = getitem is Parquet.__getitem__ and dataset._decode is None
    if given is not None:
        return given, is_plain_parquet
    if isinstance(dataset, Parquet) and "input_ids" in dataset._table.names:
        return dataset.lengths("input_ids"), is_plain_parquet
    raise TypeError(
        f"This {type(dataset).__name__} is neither Documents nor Parquet with the column "
        "input_ids, so its lengths are unknown. Pass lengths=, with each sample's token count."
    )


def _is_sequence(value: Any) -> bool:
    """Whether it is a tensor, an array or a list that has numbers, even beside nulls."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return any(map(is_numeric, value))
    return bool(getattr(value, "ndim", 0)) and (tensors.is_tensor(value) or holds_numbers(value))


def _as_array(document: int, name: Any, sample: Mapping[Any, Any]) -> Array:
    if name not in sample:
        raise BatchError(f"Document {document} has no {name!r}, only {list(sample)!r:.200}.")
    value, is_tokens = sample[name], name in _TOKEN_FIELDS
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype in _WITHIN_INT64:
        return value  # The usual case.
    value = list(value) if isinstance(value, tuple) else value
    array = None
    if is_numeric(value):
        arrays, torch_dtype = as_arrays([value], f"{name!r} of document {document}")
        array = arrays[0] if arrays[0].ndim and not torch_dtype else None
    if is_tokens and array is not None:
        is_flat_integers = array.ndim == 1 and (array.dtype.kind in "iu" or not len(array))
        array = lossless.convert(array, np.dtype(np.int64)) if is_flat_integers else None
    if array is None:
        wanted = "a flat list or array of integers" if is_tokens else "an array of numbers"
        raise BatchError(f"{name!r} of document {document} must be {wanted}, not {value!r:.80}.")
    return array
