"""Makes a drop-in's batch what torch's pinning, or the user's `.to(device)` of each field, gives.

Those copy a tensor once for each field that holds it. So in `{"input_ids": t, "labels": t}`, a
write to the labels leaves the inputs as they are.
"""

import copy
from collections.abc import MutableMapping
from typing import Any

from shmring._batch import tensors, tree


def separate_fields(batch: Any, pin: bool) -> Any:
    """Copy each tensor or container that occurs again. With `pin`, call each `pin_memory()`."""
    return _visit(batch, pin, {}, ())


def _visit(value: Any, pin: bool, seen: dict[int, Any], enclosing: tuple[int, ...]) -> Any:
    """`seen` keeps each object alive, so that no id is used twice. A batch may contain itself."""
    if value is None or isinstance(value, (str, bytes, int, float)) or id(value) in enclosing:
        return value
    is_repeat = id(value) in seen
    seen[id(value)] = value
    if is_repeat and tensors.is_tensor(value):
        value = value.clone()
    if pin and hasattr(value, "pin_memory"):
        return value.pin_memory()
    if (items := tree.items(value)) is None:
        return value
    before, path = dict(items), (*enclosing, id(value))
    after = {key: _visit(child, pin, seen, path) for key, child in before.items()}
    has_changed = any(after[key] is not before[key] for key in before)
    return _with_content(value, after) if is_repeat or has_changed else value


def _with_content(container: Any, content: dict[Any, Any]) -> Any:
    if not isinstance(container, (list, MutableMapping)):
        return tree.rebuild(tree.node_of(container, ()), list(content.values()))
    clone = copy.copy(container)  # As in torch, it keeps its class and attributes.
    for key, value in content.items():
        clone[key] = value
    return clone
