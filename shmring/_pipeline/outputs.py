"""A model's output taken apart into arrays, and put together again for one item at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

from shmring._batch import tree
from shmring.errors import BatchError

_AS_ITEMS = 'If the model returns one entry for each item, pass outputs="items".'


class ModelOutput:
    """The model's stage replaces `arrays` with host copies. Other leaves stay as they are."""

    def __init__(self, output: Any, keep_type: bool) -> None:
        leaves: list[Any] = []
        self._structure = tree.flatten(output, leaves, keep_type)
        self.arrays = list(filter(_is_array, leaves))
        self._leaves = [_ARRAY if _is_array(leaf) else leaf for leaf in leaves]
        self._entries: list[Any] | None = None

    def row(self, row: int) -> Any:
        """One item's output, where every array has a row for each."""
        return self._assemble(array[row] for array in self.arrays)

    def _assemble(self, arrays: Iterable[Any]) -> Any:
        arrays = iter(arrays)
        leaves = [next(arrays) if leaf is _ARRAY else leaf for leaf in self._leaves]
        return tree.unflatten(self._structure, iter(leaves))


class ItemsOutput(ModelOutput):
    """A list with one entry, of any type, for each item."""

    def row(self, row: int) -> Any:
        if self._entries is None:
            self._entries = self._assemble(self.arrays)
        return self._entries[row]


class OutputChecker:
    """Makes sure that no item can get another's part of the model's output."""

    def __init__(self, per_item: bool) -> None:
        self._per_item = per_item
        # The paths of lists whose length once differed from the batch's, so they hold fields.
        self._field_lists: set[str] = set()

    def split(self, output: Any, rows: int) -> ModelOutput:
        if output is None:
            raise BatchError(
                "The model returned None. Return an array, or a tuple or dict of them."
            )
        if self._per_item:
            return ItemsOutput(_entries(output, rows), keep_type=True)
        self._check(output, rows, "output")
        return ModelOutput(output, keep_type=False)

    def _check(self, value: Any, rows: int, path: str) -> None:
        if (content := tree.items(value)) is None:
            if value is not None:
                _check_leaf(value, rows, path)
            return
        for key, child in content:
            self._check(child, rows, f"{path}[{key!r}]")
        if isinstance(value, list):
            if len(value) != rows:
                self._field_lists.add(path)
            elif path not in self._field_lists and _looks_per_item(value):
                raise BatchError(
                    f"The model's {path} is a list of {rows} like entries, for a batch of {rows}, "
                    f"so they could be items or fields. {_AS_ITEMS} If they are fields with a row "
                    "for each item, return a tuple."
                )


_ARRAY = sentinel("_ARRAY")  # Stands for an array among the leaves.


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _check_leaf(leaf: Any, rows: int, path: str) -> None:
    if not _is_array(leaf):
        raise BatchError(
            f"The model's {path} is a {type(leaf).__name__}. Return an array, or a tuple or dict "
            f"of them, with one row per item. {_AS_ITEMS}"
        )
    if (shape := tuple(leaf.shape))[:1] != (rows,):
        raise BatchError(
            f"The model's {path} has shape {shape}, but the batch has {rows} rows. Return one row "
            f"per item, or pass pad=True if the model's batch size is fixed. {_AS_ITEMS}"
        )


def _looks_per_item(entries: list[Any]) -> bool:
    if len(entries) == 1:  # ONNX Runtime gives a list of one array. One item cannot be mixed up.
        return isinstance(entries[0], Mapping)
    forms = []
    for entry in entries:
        leaves: list[Any] = []
        paths = tree.paths(tree.flatten(entry, leaves))
        arrays = [(str(leaf.dtype), len(leaf.shape)) for leaf in leaves if leaf is not None]
        # Items may differ in size from the third axis on, as masks do. Fields differ in the second.
        widths = [leaf.shape[1] for leaf in leaves if leaf is not None and len(leaf.shape) == 2]
        forms.append((paths, arrays, widths))
    return all(form == forms[0] for form in forms) or any(entry is None for entry in entries)


def _entries(output: Any, rows: int) -> list[Any]:
    listed = isinstance(output, Iterable) and not isinstance(output, (Mapping, str, bytes))
    entries = list(output) if listed else []
    if len(entries) != rows:
        found = f"{len(entries)} entries" if listed else f"a {type(output).__name__}"
        raise BatchError(
            f'With outputs="items" the model must return one entry for each of the batch\'s {rows} '
            f"rows, but it returned {found}."
        )
    return entries
