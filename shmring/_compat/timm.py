"""The insides of timm's transforms: how they draw, and which operations they hold."""

import importlib
import sys
from typing import Any

from shmring._compat import draws
from shmring._compat.releases import Library

_AUGMENT = "timm.data.auto_augment"


def _probe() -> object:
    module = importlib.import_module(_AUGMENT)
    policies = (
        module.rand_augment_transform("rand-m9", {}),
        module.augment_and_mix_transform("augmix-m5", {}),
    )
    return [policy.ops[0].name for policy in policies]


LIBRARY = Library(
    "timm",
    private_names=(),
    otherwise="A dataset with targets rejects its augmentation policies.",
    probe=_probe,
)


def redirect_draws() -> None:
    if sys.modules.get("timm.data"):
        draws.redirect("timm.data", numpy=True)


def operations(transform: Any) -> list[Any]:
    """The operations that an augmentation policy chooses among. Empty for other transforms."""
    return list(transform.ops) if _is_one_of(transform, "RandAugment", "AugMixAugment") else []


def operation_name(transform: Any) -> str | None:
    """Such as "Rotate", if it is one operation of a policy."""
    return str(transform.name) if _is_one_of(transform, "AugmentOp") else None


def _is_one_of(transform: Any, *names: str) -> bool:
    kinds = tuple(getattr(sys.modules.get(_AUGMENT), name, ()) for name in names)
    return isinstance(transform, kinds) and LIBRARY.is_trusted()
