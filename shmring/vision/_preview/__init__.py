"""A contact sheet of one batch, as the model will get it."""

from shmring.vision._preview.sheet import preview

__all__ = ["preview"]  # A pickle from an earlier release looks for it here.
