"""The one walk through tuples, lists and mappings. Anything else is a leaf.

`flatten` takes a value apart into its leaves and a `Structure`, and `unflatten` builds one like it
around other leaves. `reachable` only looks, and so can enter dataclasses and survive cycles too.
"""

import contextlib
import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Optional

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


class Node(NamedTuple):
    """One container: its kind, its keys or indices, and the structure under each."""

    kind: type  # dict, list, tuple, or a named tuple's class.
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]
    template: Any = None  # A subclass of dict or UserDict, which is rebuilt as a copy of this.

    def describe(self) -> str:
        return f"keys {list(self.keys)}" if self.kind is dict else f"length {len(self.keys)}"


Structure = Optional[Node]  # None is a leaf.  # noqa: UP045


class StructureMismatch(Exception):
    """At `path` there is `value`, where `node` was expected."""

    def __init__(self, node: Node, value: Any) -> None:
        self.node, self.value = node, value
        self.path: tuple[Any, ...] = ()


def items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys or indices, each with its content. None for a leaf."""
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    return value.items() if isinstance(value, Mapping) else None


def node_of(container: Any, children: tuple[Structure, ...], keep_type: bool = True) -> Node:
    """Without `keep_type`, any mapping will be rebuilt as a dict."""
    kind = type(container)
    if isinstance(container, (tuple, list)):
        if not hasattr(kind, "_make"):
            kind = list if isinstance(container, list) else tuple
        return Node(kind, tuple(range(len(container))), children)
    copied = keep_type and kind is not dict and isinstance(container, (dict, UserDict))
    return Node(dict, tuple(container), children, container if copied else None)


def flat(kind: type, keys: Iterable[Any]) -> Node:
    """A container that holds only leaves. The `keys` of a tuple or a list are its indices."""
    keys = tuple(keys)
    return Node(kind, keys, (None,) * len(keys))


def flatten(value: Any, leaves: list[Any], keep_type: bool = True) -> Structure:
    """The value's structure. Its leaves are added to `leaves`."""
    if (content := items(value)) is None:
        leaves.append(value)
        return None
    children = tuple([flatten(child, leaves, keep_type) for _, child in content])
    return node_of(value, children, keep_type)


def flatten_as(structure: Structure, value: Any, leaves: list[Any]) -> None:
    """As `flatten`, for a value that must have `structure`. A mapping's order does not matter."""
    if structure is None:
        leaves.append(value)
        return
    kind, keys, children, _ = structure
    if kind is dict:
        fits = isinstance(value, (dict, Mapping)) and value.keys() == set(keys)
    else:
        fits = isinstance(value, (tuple, list)) and len(value) == len(keys)
    if not fits:
        raise StructureMismatch(structure, value)
    for key, child in zip(keys, children, strict=True):
        if child is None:
            leaves.append(value[key])
            continue
        try:
            flatten_as(child, value[key], leaves)
        except StructureMismatch as mismatch:
            mismatch.path = (key, *mismatch.path)
            raise


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    return rebuild(structure, [unflatten(child, leaves) for child in structure.children])


def rebuild(node: Node, content: list[Any]) -> Any:
    """One container like the one that `node` describes."""
    if node.kind is not dict:
        make: Callable[[Any], Any] = getattr(node.kind, "_make", node.kind)
        return make(content)
    plain = dict(zip(node.keys, content, strict=True))
    return plain if node.template is None else replaced(node.template, plain)


def replaced(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy with other content under some keys or indices. A read-only mapping becomes a dict."""
    if isinstance(container, (tuple, list)):
        content = [changes.get(index, child) for index, child in enumerate(container)]
        return getattr(container, "_make", type(container))(content)
    with contextlib.suppress(TypeError):
        clone = copy.copy(container)
        for key, value in changes.items():
            clone[key] = value
        return clone
    return {**container, **changes}


def key_of(batch: Any, name: Any, default: tuple[str, int], argument: str) -> Any:
    """The key or index of the field `name`, which the user gave as `argument`.

    If `name` is None, `default` has a mapping's key and a sequence's index.
    """
    is_mapping = isinstance(batch, Mapping)
    if name is None:
        name = default[0] if is_mapping else default[1]
    if is_mapping or isinstance(name, str):
        names = list(batch if is_mapping else getattr(batch, "_fields", ()))
        if name in names:
            return name if is_mapping else names.index(name)
    else:
        names = list(range(len(batch)))
        if -len(batch) <= name < len(batch):
            return name % len(batch)
    raise KeyError(f"The batch has no field {name!r}, only {names}. Name one with {argument}.")


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    leaves: list[Any] = []
    structure = flatten(value, leaves)
    return unflatten(structure, iter([function(leaf) for leaf in leaves]))


def paths(structure: Structure) -> list[tuple[Any, ...]]:
    """For each leaf, the keys that lead to it."""
    if structure is None:
        return [()]
    branches = zip(structure.keys, structure.children, strict=True)
    return [(key, *path) for key, child in branches for path in paths(child)]


def is_plain(structure: Structure) -> bool:
    """Whether structures that equal this one give equal batches. 1 and True are equal keys."""
    if structure is None:
        return True
    if structure.kind is dict and (
        structure.template is not None or not {*map(type, structure.keys)} <= {str}
    ):
        return False
    return all(map(is_plain, structure.children))


def reachable(root: Any) -> Iterator[Any]:
    """Each object, containers included, that containers and dataclasses lead to from `root`."""
    seen: dict[int, Any] = {}  # It keeps each object alive, so that no id is used twice.
    left = [root]
    while left:
        value = left.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if (content := items(value)) is not None:
            left += [child for _, child in content]
        elif dataclasses.is_dataclass(value):
            left += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
