"""Whether two files give a column the same type.

A writer that has met only nulls or empty lists cannot know their type, and states the type `null`.
That agrees with any other, at any depth.
"""

from typing import Any, NamedTuple

import pyarrow as pa

from shmring.data._formats.arrow_columns import is_bytes, is_list, is_text


class ColumnType(NamedTuple):
    """Plain values, since an Arrow type may need its writer's library to be unpickled."""

    name: str
    outline: Any  # A list's is a list of one, a struct's is a dict, and any other's is its name.

    def agrees_with(self, other: ColumnType) -> bool:
        return _agree(self.outline, other.outline)


def column_type(kind: Any) -> ColumnType:
    """The same for any two types that give the same values, as string and large_string do."""
    outline = _outline(kind)
    return ColumnType(_name(outline), outline)


def _outline(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return _outline(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _outline(kind.value_type)
    if pa.types.is_struct(kind):
        return {field.name: _outline(field.type) for field in kind}
    if pa.types.is_map(kind):
        return f"map<{column_type(kind.key_type).name}, {column_type(kind.item_type).name}>"
    if is_list(kind):
        return [_outline(kind.value_type)]
    return "string" if is_text(kind) else "binary" if is_bytes(kind) else str(kind)


def _name(outline: Any) -> str:
    if isinstance(outline, dict):
        return f"struct<{', '.join(f'{key}: {_name(field)}' for key, field in outline.items())}>"
    return f"list<{_name(outline[0])}>" if isinstance(outline, list) else str(outline)


def _agree(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return _agree(one[0], other[0])
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_agree(one[key], other[key]) for key in one)
    return one == other or "null" in (one, other)
