"""Decides whether we may use the internals of the installed release of a library."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shmring._warnings import warn_caller


@dataclass
class Library:
    """One use of a library's internals. Nothing is imported until `is_trusted` is called.

    Any release is trusted that has `private_names` and passes `probe`. Another gets one warning,
    and the caller keeps to public behaviour.
    """

    package: str
    private_names: Sequence[str]  # Each as "module:name.attribute".
    otherwise: str  # What the user gets with another release: a sentence for the warning.
    probe: Callable[[], object] | None = None  # It raises if behaviour that we need has changed.
    # Series such as "2.6", for a library whose internals no probe can check.
    tested: Sequence[str] | None = None
    _has_warned: bool = field(default=False, init=False)

    def is_trusted(self, warn: bool = True) -> bool:
        """Whether we may use its internals. A worker passes `warn=False`: its consumer warns."""
        if self.incompatibility and warn and not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"shmring does not know {self.package} {self.version} ({self.incompatibility}). "
                f"{self.otherwise} Upgrade shmring, or install an earlier {self.package}.",
                RuntimeWarning,
            )
        return not self.incompatibility

    @property
    def version(self) -> str:
        return str(getattr(importlib.import_module(self.package), "__version__", "unknown"))

    @functools.cached_property
    def incompatibility(self) -> str:
        """Why the installed release is not trusted. Empty if it is."""
        if self.tested is not None and ".".join(self.version.split(".")[:2]) not in self.tested:
            return f"it is tested with {', '.join(self.tested)}"
        try:
            for name in self.private_names:
                pkgutil.resolve_name(name)
            if self.probe is not None:
                self.probe()
        except Exception as error:
            return f"its internals have changed: {error}"
        return ""
