"""Drop-ins for torch's data loading. See docs/torch.md."""

# First, since under `shmring run` its import ends by importing the modules below.
import torch as _torch  # noqa: F401

from shmring.torch._adopt import adopt
from shmring.torch._dataset import RingIterableDataset
from shmring.torch._loader import DataLoader
from shmring.torch._patch import patch
from shmring.torch._stateful.loader import StatefulDataLoader

__all__ = ["DataLoader", "RingIterableDataset", "StatefulDataLoader", "adopt", "patch"]
