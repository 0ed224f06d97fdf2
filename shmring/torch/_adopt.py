"""Puts the ring under a loader that someone else built."""

import functools
from typing import Any

import torch.utils.data

from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring._output.transform import TransformArgument
from shmring.torch._loader import DataLoader, Pinning


def adopt(
    loader: Any,
    *,
    device: Any = None,
    device_transform: TransformArgument = None,
    pinning: Pinning | None = None,
) -> Any:
    """The ring-backed equal of `loader`, sharing its dataset, samplers and generator.

    A wrapper from accelerate, timm or WebDataset is changed in place and returned, since others
    may keep it too. Any other loader is left as it is.
    """
    given = {"device": device, "device_transform": device_transform, "pinning": pinning}
    given = {name: value for name, value in given.items() if value is not None}
    if (place := _place_of_inner_loader(loader)) is not None:
        holder, key = place
        holder[key] = adopt(holder[key], **given)
        return loader
    options: dict[str, Any] = {"device": None, "device_transform": None, "pinning": "auto"}
    cls = type(loader)
    if issubclass(cls, DataLoader):
        if not given:
            return loader
        options = {name: getattr(loader, name) for name in options}
    elif not issubclass(cls, torch.utils.data.DataLoader):
        raise TypeError(
            "adopt takes a torch DataLoader, or accelerate's, timm's or WebDataset's wrapper of "
            f"one, not {cls.__name__}. shmring.torch.patch() reaches a loader wherever it is."
        )
    elif _bypasses_ring(loader) or any(hasattr(loader, n) for n in options):
        raise TypeError(
            f"{cls.__name__} makes its own iterator, or has its own device, device_transform or "
            "pinning, so it cannot be adopted. Derive it from shmring.torch.DataLoader instead."
        )
    adopted = _blank(cls)
    state = torch_compat.attributes(loader)
    if type(adopted) is DataLoader:
        # Lightning would rebuild it from these, the first loader's arguments, without ours.
        state = {name: value for name, value in state.items() if not name.startswith("__pl_")}
    vars(adopted).update(state)
    adopted._equip(*(options | given).values())
    return adopted


def _bypasses_ring(loader: object) -> bool:
    return not torch_gate.find_obstacle(loader) and torch_compat.makes_own_iterator(loader)


def _place_of_inner_loader(wrapper: object) -> tuple[Any, Any] | None:
    """A container and a key in it."""
    attributes = getattr(wrapper, "__dict__", {})
    if "base_dataloader" in attributes:  # accelerate's, which passes for a DataLoader itself.
        return attributes, "base_dataloader"
    if isinstance(wrapper, torch.utils.data.DataLoader):
        return None
    if isinstance(attributes.get("loader"), torch.utils.data.DataLoader):  # timm's prefetcher.
        return attributes, "loader"
    stages = attributes.get("pipeline")  # WebLoader's.
    if type(stages) is list and stages and isinstance(stages[0], torch.utils.data.DataLoader):
        return stages, 0
    return None


def _blank(cls: type) -> DataLoader[Any]:
    blank: DataLoader[Any] = object.__new__(_with_ring(cls))
    return blank


@functools.cache
def _with_ring(cls: type) -> type:
    """`cls` with our DataLoader in the place of torch's, so that its own methods stay."""
    if issubclass(cls, DataLoader):
        return cls
    if cls is torch.utils.data.DataLoader:
        return DataLoader

    def reduce(self: object) -> tuple[Any, ...]:
        return _blank, (cls,), vars(self)

    def close(self: Any) -> None:
        if own_close := getattr(cls, "close", None):  # It would hide ours.
            own_close(self)
        DataLoader.close(self)

    return type(cls.__name__, (cls, DataLoader), {"__reduce__": reduce, "close": close})
