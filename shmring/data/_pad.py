"""A `collate_fn` for sequences of different lengths. In a worker it writes into the slot."""

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmring._arguments import choice, integer
from shmring._batch import lossless, stacking, tensors, tree
from shmring._batch.columns import warn_if_subclass_is_lost
from shmring._batch.header import Array
from shmring._batch.spec import as_dtype
from shmring._os.memory import round_up
from shmring.data._padding import mask_of, padded_vectors, write_padded
from shmring.data._samples import as_arrays, is_numeric
from shmring.errors import BatchError

Path = tuple[Any, ...]  # The keys that lead from a sample to one of its fields.


def pad(
    samples: Sequence[Any],
    *,
    value: Any = 0,
    multiple: int = 1,
    fields: Iterable[Any] | None = None,
    side: str | Mapping[Any, str] = "right",
    axis: int | Mapping[Any, int] = 0,
    mask: str | Mapping[Any, str] | None = None,
) -> Any:
    """Stack the samples, with each array or list of numbers padded with `value` to the longest.

    Along a sample's `axis`, the padding goes on `side` and the length is rounded up to a
    `multiple`. Other axes are padded at their end. With `fields`, only those are padded. `mask`
    names a field to add, which is 1 for real entries and 0 for padding. `value`, `side`, `axis` and
    `mask` may be dicts by field name. Set the arguments with `functools.partial`.
    """
    if not len(samples):
        raise BatchError("pad was given no samples.")
    if mask is not None and not (mask and isinstance(mask, (str, Mapping))):
        raise TypeError(f'mask must be a name, such as "attention_mask", not {mask!r:.60}.')
    if fields is not None:
        if iter(fields) is fields:
            raise TypeError("fields is an iterator, which one batch would use up. Pass a list.")
        fields = {fields} if isinstance(fields, str) else set(fields)
    sides = _ByField(side, "right")
    for each in sides.default, *sides.named.values():
        choice("side", each, ("left", "right"))
    multiple, masks = integer("multiple", multiple, 1), _ByField(mask, None)
    padder = _Padder(_ByField(value, 0), sides, _ByField(axis, 0), masks, multiple, fields)
    batch = padder.collate(list(samples), ())
    padder.check_arguments_were_used()
    return batch


class _ByField:
    """An argument that is one value for all fields, or a dict of values by field name."""

    def __init__(self, argument: Any, default: Any) -> None:
        is_dict = hasattr(argument, "keys")
        self.named: Mapping[Any, Any] = argument if is_dict else {}
        self.default = default if is_dict else argument

    def at(self, path: Path) -> Any:
        """The innermost name that has a value counts."""
        for key in reversed(path):
            if key in self.named:
                return self.named[key]
        return self.default


class _Padded(NamedTuple):
    """Where a padded field's real entries lie along its axis."""

    lengths: list[int]
    width: int
    is_left: bool
    is_tensor: bool


@dataclasses.dataclass
class _Padder:
    """It makes one batch."""

    values: _ByField
    sides: _ByField
    axes: _ByField
    masks: _ByField
    multiple: int
    fields: set[Any] | None

    def __post_init__(self) -> None:
        self._names: set[Any] = set()  # Of the fields that were met.
        self._padded: dict[Path, _Padded] = {}
        self._masked: set[Any] = set()  # The names of the fields that have got a mask.
        self._mask_names = {self.masks.default, *self.masks.named.values()} - {None}

    def check_arguments_were_used(self) -> None:
        for what, names in (
            ("a value", self.values.named),
            ("a side", self.sides.named),
            ("an axis", self.axes.named),
            ("a mask", self.masks.named),
            ("padding", self.fields),
        ):
            if names and (unknown := {*names} - self._names):
                raise BatchError(
                    f"pad has {what} for {min(map(repr, unknown))}, but the samples have no such "
                    "field."
                )
        if self._mask_names and not (self._masked and self._masked.issuperset(self.masks.named)):
            raise BatchError(
                f"pad cannot add mask={self.masks.named or self.masks.default!r}. A mask goes "
                'beside a padded field in a dict: make each sample one, such as {"input_ids": '
                "tokens}, and list the field in fields."
            )

    def collate(self, values: list[Any], path: Path) -> Any:
        """`values` is what each sample has at `path`."""
        self._names.update(path[-1:])
        first = values[0]
        if _are_plain_vectors(values) and self._is_to_pad(path):
            return self._pad_vectors(values, path)
        if all(map(is_numeric, values)):
            return self._stack(values, path)
        if dataclasses.is_dataclass(first) and all(type(v) is type(first) for v in values):
            batch = copy.copy(first)
            for field in dataclasses.fields(first):
                column = [getattr(value, field.name) for value in values]
                object.__setattr__(batch, field.name, self.collate(column, (*path, field.name)))
            return batch
        if (content := tree.items(first)) is None or all(map(_is_words, values)):
            if any(is_numeric(value) and np.size(value) for value in values):
                odd = next(value for value in values if not is_numeric(value))
                raise BatchError(
                    f"{_field(path)} holds numbers in some samples, and {odd!r:.60} in another. "
                    "Make them agree in the dataset, as with an empty list."
                )
            return values
        node = tree.node_of(first, tuple(None for _ in content))
        columns = _columns(node, values, path)
        if not self._mask_names or node.kind is not dict:
            content = {key: self.collate(column, (*path, key)) for key, column in columns.items()}
        else:
            content = self._collate_with_masks(columns, path)
        return tree.rebuild(node._replace(keys=tuple(content)), list(content.values()))

    def _collate_with_masks(self, columns: dict[Any, list[Any]], path: Path) -> dict[Any, Any]:
        """The fields of one mapping. Where the samples bring a mask, its entries are kept."""
        content = {
            key: None if key in self._mask_names else self.collate(column, (*path, key))
            for key, column in columns.items()
        }
        masked: dict[Any, list[Any]] = {}  # The fields that each mask stands for.
        for key in columns:
            name = self.masks.at((key,))
            if name is not None and (*path, key) in self._padded:
                masked.setdefault(name, []).append(key)
                self._masked.add(key)
        for name, keys in masked.items():
            padded = self._padded[(*path, keys[0])]
            for key in keys[1:]:
                if self._padded[(*path, key)][:3] != padded[:3]:
                    raise BatchError(
                        f"{keys[0]!r} and {key!r} differ in length or side, so one mask cannot "
                        f"serve both. Say whose it is, as in mask={{{keys[0]!r}: {name!r}}}."
                    )
            self._names.add(name)
            content[name] = _mask(padded, columns.get(name), (*path, name))
        for key in self._mask_names & columns.keys() - masked.keys():
            content[key] = self.collate(columns[key], (*path, key))
        return content

    def _is_to_pad(self, path: Path) -> bool:
        return self.fields is None or not self.fields.isdisjoint(path)

    def _pad_vectors(self, vectors: list[Array], path: Path) -> Array:
        """What `_stack` gives, without its checks on each sample. Most tokens come this way."""
        lengths, dtype, (_, is_left) = [*map(len, vectors)], vectors[0].dtype, self._edge(path, 1)
        width = round_up(max(lengths), self.multiple)
        self._padded[path] = _Padded(lengths, width, is_left, is_tensor=False)
        return padded_vectors(vectors, width, self._padding(path, dtype, None), is_left)

    def _stack(self, values: list[Any], path: Path) -> Any:
        arrays, torch_dtype = as_arrays(values, _field(path))
        if hasattr(values[0], "shape"):
            warn_if_subclass_is_lost(values[0])
        # An empty list says nothing of the dtype, or of the further axes.
        filled = [array for array in arrays if array.size] or arrays[:1]
        if len({array.ndim for array in filled}) > 1:
            shapes = sorted({array.shape for array in filled}, key=len)
            raise BatchError(
                f"{_field(path)} has shape {shapes[0]} in one sample and {shapes[-1]} in another. "
                "Give it equally many axes in all."
            )
        dtypes, axes = {array.dtype for array in filled}, filled[0].ndim
        if len(dtypes) > 1 and not lossless.common(filled):
            raise BatchError(f"No one dtype holds all values of {_field(path)}. Convert them.")
        dtype, is_tensor = np.result_type(*dtypes), any(map(tensors.is_tensor, values))
        if axes and self._is_to_pad(path):
            axis, is_left = self._edge(path, axes)
            shapes = [array.shape if array.ndim == axes else (0,) * axes for array in arrays]
            shape = list(map(max, zip(*shapes, strict=True)))
            shape[axis] = round_up(shape[axis], self.multiple)
            batch = stacking.empty((len(arrays), *shape), dtype)
            write_padded(batch, arrays, self._padding(path, dtype, torch_dtype), axis, is_left)
            lengths = [each[axis] for each in shapes]
            self._padded[path] = _Padded(lengths, shape[axis], is_left, is_tensor)
        else:
            batch = _stack_unpadded(arrays, dtype, path)
        return tensors.from_numpy(batch, torch_dtype) if is_tensor else batch

    def _edge(self, path: Path, axes: int) -> tuple[int, bool]:
        """The axis to pad along, and whether the padding goes on its left."""
        axis = operator.index(self.axes.at(path))
        if not -axes <= axis < axes:
            raise BatchError(
                f"{_field(path)} has no axis {axis}: it has {axes}, not counting the batch's. Give "
                "axis as a dict by field name."
            )
        return axis % axes, self.sides.at(path) == "left"

    def _padding(self, path: Path, dtype: np.dtype[Any], torch_dtype: str | None) -> Any:
        value = self.values.at(path)
        if torch_dtype is not None:  # The array holds only the bits.
            tensor = tensors.from_numpy(np.empty((), dtype), torch_dtype).fill_(value)
            return tensors.to_numpy(tensor)[0]
        if type(value) is int and dtype.kind == "i" and value.bit_length() < 8 * dtype.itemsize:
            return value  # It plainly fits, and the full check is slow.
        if np.ndim(value) or (padding := as_dtype(value, dtype)) is None:
            raise BatchError(
                f"{_field(path)} is {dtype}, which cannot hold the padding {value!r:.60}. "
                "Give pad a value for each field, or convert the field in the dataset."
            )
        return padding


def _columns(node: tree.Node, values: list[Any], path: Path) -> dict[Any, list[Any]]:
    """For each key of `node`, what the containers in `values` have there."""
    if {*map(type, values)} == {dict} and {*map(len, values)} == {len(node.keys)}:
        with contextlib.suppress(KeyError):
            return {key: [value[key] for value in values] for key in node.keys}
    rows: list[list[Any]] = [[] for _ in values]
    for row, value in zip(rows, values, strict=True):
        try:
            tree.flatten_as(node, value, row)
        except tree.StructureMismatch:
            raise BatchError(
                f"{_field(path)} has {node.describe()} in the first sample, but not in all. "
                "Only arrays, tensors and lists of numbers may differ in length. Leave out what "
                "differs, with columns= or decode=."
            ) from None
    return dict(zip(node.keys, map(list, zip(*rows, strict=True)), strict=True))


def _are_plain_vectors(values: list[Any]) -> bool:
    """Whether they are numpy arrays of one axis, and of one dtype of numbers."""
    if {*map(type, values)} != {np.ndarray}:
        return False
    dtype = values[0].dtype
    is_plain = dtype.kind in "biufc" and dtype.isnative
    return is_plain and all(value.ndim == 1 and value.dtype == dtype for value in values)


def _stack_unpadded(arrays: list[Array], dtype: np.dtype[Any], path: Path) -> Array:
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise BatchError(
            f"{_field(path)} has shape {shapes[0]} in one sample and {shapes[-1]} in another. "
            "Give it one shape in the dataset or, if it is a sequence, list it in fields."
        )
    batch = stacking.empty((len(arrays), *shapes[0]), dtype)
    for row, array in enumerate(arrays):
        batch[row] = array
    return batch


def _mask(padded: _Padded, given: list[Any] | None, path: Path) -> Any:
    """`given` is the samples' own mask, if they have one."""
    lengths, width, is_left, is_tensor = padded
    if given is None:
        mask = mask_of(lengths, width, is_left)
    else:
        arrays = as_arrays(given, _field(path))[0] if all(map(is_numeric, given)) else []
        converted = (lossless.convert(array, np.dtype(np.int64)) for array in arrays)
        rows = [array for array in converted if array is not None]
        if [array.shape for array in rows] != [(length,) for length in lengths]:
            raise BatchError(
                f"{_field(path)} is already there, and is not a mask with one integer for each "
                "entry of the padded field. Give mask another name."
            )
        mask = padded_vectors(rows, width, 0, is_left)
    return tensors.from_numpy(mask, None) if is_tensor else mask


def _is_words(value: Any) -> bool:
    return type(value) is list and all(isinstance(word, str | bytes) for word in value)


def _field(path: Path) -> str:
    return "The sample" + "".join(f"[{key!r}]" for key in path)
